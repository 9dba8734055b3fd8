"""From a model's name to its loaded weights. Start reading at target.py."""
