"""Every family of models matches stock eager attention, or is refused with a clear error.

`FA_ALL_FAMILIES=1` runs them all. Otherwise a sample runs, with one of each kind of trouble.
"""

import os

import pytest
from huggingface_hub import constants

from . import refusals, tiny, verdicts
from .summary import MATCHES, REFUSED, STOCK_FAILS, WRONG

ON_BOTH_ENDS = ("qwen3_5", "gemma3", "llama4_text", "modernbert", "bamba", "doge", "t5")
SAMPLE = (
    *ON_BOTH_ENDS,
    *("distilbert", "esm", "qwen2_vl", "ministral3", "gpt_bigcode", "mobilebert", "bart+decoder"),
    *("bigbird_pegasus", "t5gemma2", "bridgetower", "git", "sam", "deepseek_v32", "wav2vec2"),
)
FAMILIES = tiny.FAMILIES if os.environ.get("FA_ALL_FAMILIES", "0") not in ("", "0") else SAMPLE


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "family",
    [pytest.param(x, marks=[pytest.mark.both_ends] * (x in ON_BOTH_ENDS)) for x in FAMILIES],
)
def test_a_family(family, record_property, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)  # some default configs are downloads
    found = verdicts.judge(family)
    kinds = {name: verdict.kind for name, verdict in found.items()}
    record_property("family", family)
    record_property("verdicts", kinds)
    assert not {name: x.reason for name, x in found.items() if x.kind == WRONG}
    refused = {name: x.reason for name, x in found.items() if x.kind == REFUSED}
    assert not {name: x for name, x in refused.items() if not refusals.is_expected(family, name)}
    if family in SAMPLE:  # on 5.17, stock Llama 4 cannot generate with a static cache
        allowed = {"generation static"} if family == "llama4_text" else set()
        assert {name for name, kind in kinds.items() if kind == STOCK_FAILS} <= allowed, found
    elif not {MATCHES, REFUSED} & set(kinds.values()):
        pytest.skip("stock transformers does not run it at a tiny size")
