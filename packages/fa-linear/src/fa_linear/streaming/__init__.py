"""What the memory-bound kernels share: the conv, the norm and the two decode steps."""
