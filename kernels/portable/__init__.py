"""The monokernel for any GPU, in plain Triton. Start reading at decode.py."""
