"""Sharing tunings between hosts, and choosing among past ones."""
