"""What it means that the SDPA hook matches PyTorch."""

import copy

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def results(function, tensors, dtype=None):
    """The output, and the gradient of each tensor that requires one."""
    cast = [x.to(dtype or x.dtype) if x.is_floating_point() else x for x in tensors]
    out = function(*cast)
    leaves = [x for x in cast if x.requires_grad]
    dout = torch.arange(out.numel(), device=out.device).view(out.shape).cos().bfloat16()
    return [out, *(torch.autograd.grad(out, leaves, dout.to(out.dtype)) if leaves else ())]


def assert_accurate(got, plain, exact):
    """Within twice the error of PyTorch in the same dtype, and one ulp of the largest value."""
    for ours, theirs, truth in zip(got, plain, exact, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ulp = torch.finfo(torch.bfloat16).eps * truth.abs().max()
        assert (ours - truth).abs().max() <= 2 * (theirs - truth).abs().max() + ulp


def assert_matches_pytorch(hook, function, tensors, exact_function=None):
    with sdpa_kernel(SDPBackend.MATH):
        exact = results(exact_function or function, tensors, torch.float64)
        plain = results(function, tensors)
    hook.register()
    assert_accurate(results(function, tensors), plain, exact)


def assert_model_matches_pytorch(hook, model, run, x):
    """`run` takes a model and its input."""
    model = model.to(x.device, x.dtype)
    exact = copy.deepcopy(model).double()
    assert_matches_pytorch(hook, lambda x: run(model, x), [x], lambda x: run(exact, x))
