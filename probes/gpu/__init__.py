"""The GPU probes. Each module holds a probe's kernels and the code that times them."""
