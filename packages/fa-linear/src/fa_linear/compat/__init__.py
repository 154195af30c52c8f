"""Drop-in modules for code that was written for fla, causal-conv1d or vLLM."""
