"""Checkpoints, the torch reference, the KV cache, backends, and text in and out."""
