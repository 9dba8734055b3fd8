"""OpenAI's chat and completions protocols: requests.py parses them, and renderer.py writes their replies."""
