"""Share tunings between hosts, and pin or roll back to past ones."""
