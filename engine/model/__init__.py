"""What a model is: its spec, read from `config.json`, and its weights."""
