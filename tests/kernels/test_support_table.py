"""Holds docs/support.md to what the backends accept."""

import itertools
from pathlib import Path

import pytest
import torch

from fa_core import dispatch
from fa_core.backend import Device, Problem
from fa_core.backend.call import FEATURES as OPTIONS
from fa_core.dispatch import registry

PLAIN = {"dtype": torch.bfloat16, "head_dim": 64, "head_dim_v": 64, "backward": True}
HOPPER, B200 = Device("cuda", (9, 0)), Device("cuda", (10, 0))
INFERENCE = {"backward": False}
FEATURES = {
    "bf16": [{}],
    "fp16": [{"dtype": torch.float16}],
    "fp32 and float64": [{"dtype": torch.float32}, {"dtype": torch.float64}],
    "Head dims 1 to 256": [{x: n} for n in range(1, 257) for x in ("head_dim", "head_dim_v")],
    "Head dims to 576, and to 512 for v": [{"head_dim": 576}, {"head_dim_v": 512}],
    "Larger head dims": [{"head_dim": 577}, {"head_dim_v": 513}],
    "`dim_v`": [{"latent": True}],
    "`key_indices`": [{"key_indices": True, "deterministic": False}],
    "Another head dim for v": [{"head_dim": 96}, {"head_dim_v": 128}],
    "Packed sequences": [{"packed": True}],
    "`causal` and `window`": [{"window": True}],
    **{f"`{name}`": [{name: True}] for name in ("key_range", "softcap", "sinks", "deterministic")},
    "`mask`": [{"block_mask": True}],
    "`bias`": [{"bias": torch.bool}, {"bias": torch.float32, "bias_grad": True}],
    "`alibi_slopes`": [{"alibi": True}],
    "`dropout_p`": [{"dropout": True}],
    "KV cache, dense or paged": [{"kv_cache": True, "paged": x} | INFERENCE for x in (False, True)],
    "FP8 keys and values": [{"fp8_kv": True, "kv_cache": x} | INFERENCE for x in (False, True)],
    "FP8 queries too": [{"fp8_kv": True, "fp8_q": True} | INFERENCE],
}
WIDE = ("Head dims to 576, and to 512 for v", "`key_indices`")


def table(heading):
    """The rows under a heading, by their first cell, each as a dict of its backend columns."""
    page = (Path(__file__).parents[2] / "docs/support.md").read_text()
    lines = page.split(f"## {heading}\n\n")[1].split("\n\n")[0].splitlines()
    titles, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {
        row[0]: {t.strip("`"): cell for t, cell in zip(titles, row, strict=True) if t[0] == "`"}
        for row in rows
    }


def answers(fields, device=None):
    """Without a device, each backend answers for one that it is made for."""
    problem, own = Problem.of(**fields), {"sm100": B200}
    return {
        name: "yes"
        if dispatch.choose(problem, device or own.get(name, HOPPER), name).backend
        else "no"
        for name in (*registry.entry_points(), "reference")
    }


def test_the_table_has_every_feature():
    assert table("Features").keys() == FEATURES.keys()
    changed = {name for changes in itertools.chain(*FEATURES.values()) for name in changes}
    assert changed == OPTIONS | {"dtype", "head_dim", "head_dim_v"}


@pytest.mark.parametrize("feature", FEATURES)
def test_features_alone_and_with_every_switch(feature):
    apart = {"bias", "block_mask", "kv_cache", "paged", "fp8_kv", "fp8_q", "key_indices"}
    if feature in WIDE:
        apart |= {"alibi", "dropout"}
    switches = dict.fromkeys(OPTIONS - apart, True)
    for others, changes in itertools.product(({}, switches), FEATURES[feature]):
        assert answers(PLAIN | others | changes) == table("Features")[feature]


@pytest.mark.parametrize(("capability", "row"), table("Devices").items())
def test_devices(capability, row):
    assert answers(PLAIN, Device("cuda", tuple(map(int, capability.split("."))))) == row


def test_every_backend_says_where_it_has_run():
    assert {name.strip("`") for name in table("What has run where")} == {*answers(PLAIN)}
