"""What the benchmarks share: cases, grids, contenders, a runner and its tables."""
