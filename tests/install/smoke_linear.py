"""Run in a fresh installation of fa-linear: a layer's forward and backward, and its decoding."""

from importlib import metadata

import torch

import fa_core as fa

assert metadata.version("fa-linear") == fa.linear.__version__

has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
options = {"device": "cuda" if has_gpu else "cpu", "dtype": torch.bfloat16}
torch.manual_seed(0)
layer = fa.linear.nn.GatedDeltaNet(64, heads=1, v_heads=2, **options)
x = torch.randn(2, 9, 64, **options)
out = layer(x)
out.sum().backward()
assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in layer.parameters())

state = layer.zero_state(2)
decoded = torch.stack([layer.step(token, state) for token in x.unbind(1)], 1)
assert (decoded - out).norm() < 0.03 * out.norm()
print(f"decoding matches the forward on {options['device']}")
