"""The maths of each phase, shared by both monokernels."""
