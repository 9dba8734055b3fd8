"""Resolves a model's name and loads its weights. Start reading at target.py."""
