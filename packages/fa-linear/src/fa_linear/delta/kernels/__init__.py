"""The chunked gated delta rule on tensor cores. docs/linear-kernels.md derives it."""
