"""Keeps a host tuned. Only `survey` and `jobs` import torch, and only worker processes import them."""
