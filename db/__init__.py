"""The store: schema, atomic writes and lookup. Imports neither torch nor Optuna."""
