"""The KV cache, and the record of which tokens it holds."""
