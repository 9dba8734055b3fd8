"""The autotuner, which searches for a model's fastest config. Start reading at tune.py."""
