"""Computes attention over the paged KV cache. Start at phase.py."""
