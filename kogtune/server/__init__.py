"""`kogtune serve`: one engine behind OpenAI's protocol."""
