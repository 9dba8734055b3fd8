"""The model as both monokernels run it, in the subset of Triton that Gluon also takes. Start at steps.py."""
