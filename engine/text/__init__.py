"""Tokenization, incremental detokenization and stop strings."""
