"""The kernels for a KV cache, which every architecture shares."""
