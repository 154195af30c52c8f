"""The depthwise causal convolution and its decode step."""
