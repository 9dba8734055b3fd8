"""Readers for the ways in which checkpoints store quantised matrices."""
