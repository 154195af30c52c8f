"""Drop-in modules for code that was written for other libraries: `fla` and `causal_conv1d`."""
