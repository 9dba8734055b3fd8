"""The probes of a GPU. Each file holds its kernels, and the code that times them."""
