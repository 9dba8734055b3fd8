"""The store of probes and tunings: its schema, atomic writes and lookup. It imports neither torch nor Optuna."""
