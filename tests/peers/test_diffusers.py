"""diffusers' FlashAttention backends after `fa_core.compat.install()`, in a new process."""

from ..core.helpers import run_python

SCRIPT = """
import fa_core
fa_core.compat.install(shadow=True)

import torch
from types import SimpleNamespace
from diffusers.models.attention_dispatch import dispatch_attention_fn
from fa_core.backend.compiler import loaded_kernel_count
from tests.conformance.harness import assert_matches, dense_inputs

device = "cuda" if torch.cuda.is_available() else "cpu"
x = dense_inputs(SimpleNamespace(device=device), 2, 40, kv_heads=4)
for backend in ("flash", "flash_varlen", "_flash_varlen_3"):
    qkv = [t.clone().requires_grad_() for t in x[:3]]
    out = dispatch_attention_fn(*qkv, backend=backend)
    gradients = torch.autograd.grad(out, qkv, x.dout)
    assert_matches(dict(zip(("out", "dq", "dk", "dv"), (out, *gradients))), x)
    print(backend)
assert (loaded_kernel_count() > 0) == (device == "cuda")
"""


def test_its_backends_run_on_ours():
    assert run_python(SCRIPT).split() == ["flash", "flash_varlen", "_flash_varlen_3"]
