"""The KV pool, its pages, and the prefix cache. manager.py is the scheduler's view of them."""
