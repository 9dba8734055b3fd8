"""Holds the model that both monokernels run, in the subset of Triton that Gluon also accepts. Start at steps.py."""
