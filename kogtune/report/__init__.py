"""Present probes and tunings to people, as tables for the terminal and as an HTML page."""
