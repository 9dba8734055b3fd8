"""Holds the model in plain torch. It prefills for every backend, and is the reference for accuracy."""
