"""Requests, and the scheduler that runs them. Start reading at scheduler.py."""
