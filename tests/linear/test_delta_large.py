"""More sequences than a grid axis holds, and tensors addressed past 2^31 elements.

A huge batch repeats a few sequences. The first of them are compared with the oracle, and all
repeats with the first. Their number is prime, so an offset that wraps lands on other values.
"""

import pytest
import torch

from .delta_harness import (
    assert_identical,
    assert_matches,
    check,
    make_inputs,
    on_device,
    run,
)

PERIOD = 11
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
        results[name] = x.view(repeats, PERIOD, *per_sequence)
    first = {name: x[0] for name, x in results.items()}
    assert_matches(first, few._replace(dout=few.v))
    for name, x in results.items():
        differs = [(part != x[0]).flatten(1).any(1) for part in x.split(REPEATS_PER_COMPARISON)]
        for repeat in torch.cat(differs).nonzero().flatten().tolist():
            assert_identical({name: x[repeat]}, {name: x[0]}, f"from sequence {repeat * PERIOD}")


def many_sequences_from_states(device):
    few = make_inputs(
        device, PERIOD, 32, heads=(6, 6), dims=on_device(device, (128, 256), cpu=None)
    )
    check_repeated(few._replace(dfinal_state=None), on_device(device, 1000, cpu=2))


def many_sequences_to_states(device):
    few = make_inputs(
        device, PERIOD, 32, heads=(6, 6), dims=on_device(device, (128, 256), cpu=None)
    )
    check_repeated(few._replace(initial_state=None), on_device(device, 1000, cpu=2))


def many_values(device):
    length, heads, dims = 100, (1, 4), on_device(device, (64, 256), cpu=(16, 16))
    few = make_inputs(
        device, PERIOD, length, heads=heads, dims=dims, states=False, normalize_qk=True
    )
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
