"""Seeded random shapes, masks and strides."""

from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from .harness import (
    KEY_RANGES,
    LAYOUTS,
    MAIN_DIMS,
    boundaries,
    check,
    dense_inputs,
    packed_inputs,
    with_dlse,
    with_key_range,
    with_sinks,
)


class Features(NamedTuple):
    """What is compiled into a kernel. It is listed, not drawn, to bound the compiles."""

    dim: int
    dim_v: int
    switches: str

    def __str__(self):
        return "-".join([f"{self.dim}x{self.dim_v}", *self.switches.split()])


FEATURES = [
    *(
        Features(dim, dim, switches)
        for dim in MAIN_DIMS
        for switches in (
            "band",
            "packed",
            "key_range deterministic",
            "packed band key_range",
            "packed band key_range softcap sinks deterministic float16",
        )
    ),
    Features(40, 40, ""),
    Features(100, 100, "packed band"),
    Features(192, 128, "packed band"),
]

SEEDED = settings(
    max_examples=12,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # shrinking would rerun a faulty kernel hundreds of times
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)

near_tile_edges = st.builds(
    lambda tile, count, off: tile * count + off,
    st.sampled_from([64, 80, 96, 128]),
    st.integers(1, 3),
    st.integers(-1, 1),
)
lengths = st.one_of(near_tile_edges, st.integers(1, 400))
sides = st.one_of(st.integers(0, 300), near_tile_edges)
bands = st.one_of(
    st.just({"causal": True}),
    st.fixed_dictionaries({"window": st.tuples(sides, st.none() | sides), "causal": st.booleans()}),
    st.fixed_dictionaries({"window": st.tuples(st.none(), sides)}),
)


def draw_tensors(draw, backend, features):
    switches = features.switches.split()
    # With fewer than four heads, one lucky rounding could make plain PyTorch look exact.
    heads, kv_heads = draw(st.sampled_from([(4, 4), (4, 2), (6, 2), (4, 1), (5, 1), (7, 1)]))
    shape = {
        "heads": heads,
        "kv_heads": kv_heads,
        "dim": features.dim,
        "dim_v": features.dim_v,
        "dtype": torch.float16 if "float16" in switches else torch.bfloat16,
        "seed": draw(st.integers(0, 999)),
    }
    if "packed" not in switches:
        return dense_inputs(backend, draw(st.integers(1, 3)), draw(lengths), draw(lengths), **shape)
    maybe_empty = st.one_of(lengths, st.integers(0, 3))
    sequences = draw(st.lists(st.tuples(maybe_empty, maybe_empty), min_size=1, max_size=4))
    cu_q, cu_k = (boundaries(side) for side in zip(*sequences, strict=True))
    total_q, total_k = (cu[-1] + draw(st.sampled_from([0, 1, 150])) for cu in (cu_q, cu_k))
    return packed_inputs(backend, cu_q, cu_k, total_q=total_q, total_k=total_k, **shape)


@pytest.mark.parametrize("features", FEATURES, ids=str)
@SEEDED
@given(data=st.data())
def test_random_case(backend, features, data):
    draw, switches = data.draw, features.switches.split()
    inputs = draw_tensors(draw, backend, features)
    for name in ("q", "k", "v", "dout"):
        layout = LAYOUTS[draw(st.sampled_from(list(LAYOUTS)), label=f"layout of {name}")]
        inputs = inputs._replace(**{name: layout(getattr(inputs, name))})
    if draw(st.booleans(), label="dlse"):
        inputs = with_dlse(inputs)
    if "sinks" in switches:
        inputs = with_sinks(inputs)
    if "key_range" in switches:
        pattern = draw(st.sampled_from(list(KEY_RANGES)), label="key_range")
        inputs = with_key_range(inputs, pattern, seed=draw(st.integers(0, 999)))

    options = {
        "scale": draw(st.sampled_from([None, 0.05, -0.1]), label="scale"),
        "deterministic": "deterministic" in switches,
    }
    if "band" in switches:
        options |= draw(bands)
    if "softcap" in switches:
        options["softcap"] = draw(st.sampled_from([2.0, 30.0]), label="softcap")
    check(backend, inputs, **options)
