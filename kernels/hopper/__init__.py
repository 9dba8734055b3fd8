"""Holds the monokernel for H100 and H200, written in Gluon. Start at decode.py."""
