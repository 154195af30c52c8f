"""What the benchmarks share. Only the worker processes import PyTorch and the libraries."""
