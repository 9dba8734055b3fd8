"""OpenAI's Responses protocol: requests.py parses it, renderer.py renders its replies, and store.py keeps them."""
