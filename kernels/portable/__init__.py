"""Holds the monokernel for any supported GPU, written in plain Triton. Start at decode.py."""
