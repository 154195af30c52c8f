"""Run in a fresh installation: a GQA forward and backward.

The arguments are the directory that holds the packages, and those beside core, such as `sm90`.
"""

import importlib.util
import runpy
import sys
from importlib import metadata
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention

import fa_core as fa

home, *packages = sys.argv[1:]
expected_backends = [name for name in packages if name != "linear"]
entries = metadata.entry_points(group="fa_core.backends")
assert sorted(entry.name for entry in entries) == expected_backends
for package in ("core", *packages):
    location = Path(importlib.import_module(f"fa_{package}").__file__)
    assert location.is_relative_to(home), location
    assert location.with_name("py.typed").exists()
assert all(callable(entry.load().plan) for entry in entries)
assert (importlib.util.find_spec("cutlass") is not None) == bool(packages)

capability = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
runs = {"sm90": capability == (9, 0), "sm100": capability[0] == 10, "sm120": capability >= (8, 0)}
device = "cuda" if any(runs[name] for name in expected_backends) else "cpu"
torch.manual_seed(0)
for heads, kv_heads, dim in ((8, 2, 64), (28, 4, 128)):
    inputs = [
        torch.randn(1, 8, count, dim, dtype=torch.bfloat16, device=device, requires_grad=True)
        for count in (heads, kv_heads, kv_heads)
    ]
    exact = scaled_dot_product_attention(
        *(x.double().transpose(1, 2) for x in inputs), is_causal=True, enable_gqa=True
    ).transpose(1, 2)
    expected = (exact.bfloat16(), *torch.autograd.grad(exact.sum(), inputs))
    cu_seqlens = torch.tensor([0, 8], dtype=torch.int32, device=device)
    dense = fa.attention(*inputs, causal=True)
    packed = fa.attention_varlen(*(x[0] for x in inputs), cu_seqlens, cu_seqlens, causal=True)
    for out in (dense, packed[None]):
        actual = (out, *torch.autograd.grad(out.sum(), inputs))
        torch.testing.assert_close(actual, expected, atol=0.06, rtol=0.02)
print(f"forward and backward match on {fa.explain(*inputs).backend}")

if "linear" in packages:
    runpy.run_path(str(Path(__file__).with_name("smoke_linear.py")))
