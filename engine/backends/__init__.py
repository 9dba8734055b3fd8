"""Ways to decode, behind the interface in base.py."""
