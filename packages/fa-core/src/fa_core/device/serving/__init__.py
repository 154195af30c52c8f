"""The four kernels of a call on a KV cache, in order: `plan`, `append`, `attend` and `merge`."""
