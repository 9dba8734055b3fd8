"""Holds the maths of each phase, which both monokernels share."""
