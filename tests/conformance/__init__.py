"""What every backend must compute. A package joins with a line in `harness/backends.py`.

On a GPU the suite's time goes to compiling: one forward and one backward for each combination of
dtype, head dims (rounded up to 8), packing and options. Shapes, strides, scale and window sizes
are free, so a new test should reuse a combination that is already here.
"""
