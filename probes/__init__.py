"""What the hardware is, and what it does when timed."""
