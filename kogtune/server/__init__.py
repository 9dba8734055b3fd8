"""`kogtune serve`: one engine behind OpenAI's protocol. Start reading at app.py."""
