"""Speculative decoding: drafters, the choice of a draft's length, and the rounds in which a backend verifies drafts."""
