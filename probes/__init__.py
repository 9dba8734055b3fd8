"""Identify the hardware and measure it with microbenchmarks."""
