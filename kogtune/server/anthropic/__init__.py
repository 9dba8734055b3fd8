"""Anthropic's Messages protocol: requests.py parses it, and renderer.py renders its replies."""
