"""The search for the fastest config. Start reading at tune.py."""
