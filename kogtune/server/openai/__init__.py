"""OpenAI's chat and completions protocols: requests.py parses them, and responses.py renders their replies."""
