"""Constrained output: from a JSON schema, regex, choice or grammar to a mask of the tokens that may come next."""
