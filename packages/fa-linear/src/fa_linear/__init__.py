"""Linear attention for PyTorch."""
