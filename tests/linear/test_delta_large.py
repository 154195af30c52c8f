"""More sequences than a grid axis holds, and tensors addressed past 2^31 elements.

A huge batch repeats a few sequences. The first of them are compared with the oracle, and all
repeats with the first. Their number is odd, so an offset that wraps lands on other values.
"""

import pytest
import torch

from . import compare
from .delta_harness import (
    AXES,
    assert_matches,
    check,
    make_inputs,
    on_device,
    run,
)

REPEATS_PER_COMPARISON = 50


def check_repeated(few, repeats, *, packed=False):
    # v doubles as dout, to save memory.
    many = few._replace(dout=None).map(lambda x: x.repeat(repeats, *[1] * (x.ndim - 1)))
    batch, length = many.q.shape[:2]
    if packed:
        many = many.map(lambda x: x.flatten(0, 1)[None], ("q", "k", "v", "g", "beta"))
        many = many._replace(cu_seqlens=torch.arange(batch + 1, device=few.q.device) * length)
    results = run(many._replace(dout=many.v), fill_with_nan=False)
    del many

    for name, x in results.items():
        per_sequence = x.shape[1:] if name.endswith("state") else (length, *x.shape[2:])
        results[name] = x.view(repeats, len(few.q), *per_sequence)
    assert_matches({name: x[0] for name, x in results.items()}, few._replace(dout=few.v))
    faults = [find_odd_repeat(name, x) for name, x in results.items()]
    assert not any(faults), "\n".join(filter(None, faults))


def find_odd_repeat(name, x):
    # Where a sequence lies may decide where the kernels split it, and so how they round.
    bound = 4 * torch.finfo(torch.bfloat16).eps * x[0].abs().max()
    parts = x.split(REPEATS_PER_COMPARISON)
    close = torch.cat([((part - x[0]).abs() <= bound).flatten(1).all(1) for part in parts])
    if close.all():
        return None
    odd = (~close).nonzero().flatten().tolist()
    where = compare.locate(~((x[odd[0]] - x[0]).abs() <= bound), x[odd[0]], x[0], AXES[name])
    return f"{name} differs in {len(odd)} of {len(x)} repeats, {odd[0]} to {odd[-1]}\n{where}"


def many_sequences(device, without):
    few = make_inputs(device, 5, 32, heads=(6, 6), dims=on_device(device, (128, 256), cpu=None))
    check_repeated(few._replace(**{without: None}), on_device(device, 11_000 // 5, cpu=2))


def many_sequences_from_states(device):
    many_sequences(device, without="dfinal_state")


def many_sequences_to_states(device):
    many_sequences(device, without="initial_state")


def many_values(device):
    dims = on_device(device, (64, 256), cpu=None)
    few = make_inputs(device, 3, 320, heads=(1, 4), dims=dims, states=False, normalize_qk=True)
    check_repeated(few, on_device(device, 2**31 // few.v.numel() + 20, cpu=2), packed=True)


def huge_strides(device):
    inputs = make_inputs(device, 2, 130)
    reach = on_device(device, 2**31, cpu=2**20)
    buffer = inputs.q.new_empty(reach + reach // 4)
    for batch_stride, row_stride in [(reach + 1024, 1024), (1024, reach // 128 + 1024)]:
        spread = {}
        for index, name in enumerate(("q", "k", "v", "dout")):
            x = getattr(inputs, name)
            strides = (batch_stride, row_stride, x.shape[-1], 1)
            spread[name] = buffer.as_strided(x.shape, strides, 256 * index).copy_(x)
        check(inputs._replace(**spread))


# One test, so that the tensors of a failed case are never alive beside those of the next.
@pytest.mark.usefixtures("most_of_the_gpu")
def test_large_offsets(device):
    for case in (huge_strides, many_sequences_from_states, many_sequences_to_states, many_values):
        print(case.__name__)
        case(device)
        if device == "cuda":
            print(f"  peak so far: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")
            torch.cuda.empty_cache()
