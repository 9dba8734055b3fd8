"""The monokernel for H100 and H200, in Gluon. Start reading at decode.py."""
