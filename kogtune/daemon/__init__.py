"""The daemon, which keeps a host's models tuned while they serve. Start reading at loop.py.

The daemon's own process must not import torch. Only `survey` and `jobs` do, and it runs them in worker processes.
"""
