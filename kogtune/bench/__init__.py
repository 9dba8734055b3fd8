"""Timing a model, for `kogtune bench` and the tuner."""
