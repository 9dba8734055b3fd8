"""Tensor-parallel ranks, and the devices that they run on."""
