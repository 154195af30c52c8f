"""Seeded random calls on a KV cache."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from .harness import KEY_RANGES, LAYOUTS, with_sinks
from .harness.kvcache import CACHES, cache_inputs, check_cache, with_cache_key_range
from .test_random import SEEDED, Features, bands, lengths

# Other tests compile these too.
FEATURES = [
    Features(64, 64, "key_range"),
    Features(64, 64, "packed"),
    Features(64, 64, "packed paged"),
    Features(128, 128, ""),
    Features(128, 128, "packed paged key_range softcap sinks float16"),
    Features(100, 100, "paged"),
    Features(256, 256, "paged sinks"),
]
WRITABLE_LAYOUTS = [name for name in LAYOUTS if not name.startswith("expanded")]


def draw_tensors(draw, backend, features):
    switches = features.switches.split()
    query_counts = st.integers(1, 9) | st.integers(10, backend.size(200, cpu=20))
    cache_lengths = st.integers(0, 3) | lengths | st.integers(400, backend.size(3000, cpu=450))
    cached = draw(st.lists(cache_lengths, min_size=1, max_size=4), label="lengths")
    if "packed" in switches:
        seq_q, new = [draw(query_counts | st.just(0)) for _ in cached], draw(st.none() | st.just(0))
    else:
        seq_q, new = draw(query_counts), draw(st.none() | st.integers(0, 20))
    heads, kv_heads = draw(st.sampled_from([(4, 4), (4, 2), (6, 2), (5, 1), (7, 1), (16, 1)]))
    return cache_inputs(
        backend,
        cached,
        seq_q,
        new=new,
        page_size=draw(st.sampled_from([1, 3, 16, 48, 64, 256])) if "paged" in switches else None,
        heads=heads,
        kv_heads=kv_heads,
        dim=features.dim,
        dim_v=features.dim_v,
        dtype=torch.float16 if "float16" in switches else torch.bfloat16,
        seed=draw(st.integers(0, 999)),
    )


@pytest.mark.parametrize("features", FEATURES, ids=str)
@SEEDED
@given(data=st.data())
def test_random_case(backend, features, data):
    draw, switches = data.draw, features.switches.split()
    inputs = draw_tensors(draw, backend, features)
    for name in ("q", "k", "v", *CACHES):
        choices = WRITABLE_LAYOUTS if name in CACHES else list(LAYOUTS)
        inputs = inputs.map(LAYOUTS[draw(st.sampled_from(choices), label=name)], [name])
    if "sinks" in switches:
        inputs = with_sinks(inputs)
    if "key_range" in switches:
        pattern = draw(st.sampled_from(list(KEY_RANGES)), label="key_range")
        inputs = with_cache_key_range(inputs, pattern, seed=draw(st.integers(0, 999)))

    options = draw(bands) | {
        "scale": draw(st.sampled_from([None, 0.05, -0.1]), label="scale"),
        "num_splits": draw(st.sampled_from([None, 1, 2, 7, 200]), label="num_splits"),
        "deterministic": draw(st.booleans(), label="deterministic"),
    }
    if "softcap" in switches:
        options["softcap"] = draw(st.sampled_from([2.0, 30.0]), label="softcap")
    check_cache(backend, inputs, **options)
