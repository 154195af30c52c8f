"""No option is lost between a signature and a plan, and none reaches a backend that lacks it."""

import inspect

import pytest
import torch

import fa_core as fa
from fa_core.backend import Call, Problem
from fa_core.backend.call import FEATURES, FIELDS

from .helpers import FakeBackend, dense, fp8, int32

# For each keyword, a value that is not its default, and the feature that this needs.
SAMPLES = {
    "causal": (True, "window"),
    "window": ((2, None), "window"),
    "key_range": (torch.tensor([1, 4]).expand(1, 5, 2), "key_range"),
    "key_indices": (torch.tensor([1, 4]).expand(1, 5, 1, 2), "key_indices"),
    "dim_v": (3, "latent"),
    "mask": (fa.block_mask(torch.eye(5, 7, dtype=torch.bool)), "block_mask"),
    "scale": (3.0, None),
    "softcap": (2.0, "softcap"),
    "sinks": (torch.zeros(4), "sinks"),
    "bias": (torch.ones(7), "bias"),
    "alibi_slopes": (torch.ones(4), "alibi"),
    "dropout_p": (0.5, "dropout"),
    "deterministic": (True, "deterministic"),
    "sm_margin": (8, None),
    "backend": ("spy", None),
    "num_splits": (3, None),
    "page_table": (int32(0).view(1, 1), "paged"),
}
SCALES = ("q_scale", "k_scale", "v_scale")  # which only calls in FP8 take
NOT_OPTIONS = {"return_lse", "out", "max_seqlen_q", "max_seqlen_k", "k", "v", "cu_seqlens_q"}


def operands(options, cast=list):
    q, k, v = cast(dense(batch=1))
    return q, k, None if "dim_v" in options else v


def on_dense(cast=list, **options):
    return fa.attention(*operands(options, cast), **options)


def on_packed(cast=list, **options):
    options |= {name: options[name][0] for name in options.keys() & {"key_range", "key_indices"}}
    rows = (None if x is None else x[0] for x in operands(options, cast))
    return fa.attention_varlen(*rows, int32(0, 5), int32(0, 7), **options)


def on_cache(cast=list, **options):
    return fa.attention_with_kvcache(*operands(options, cast), int32(6), **options)


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    names = [x.name for x in parameters if x.kind is x.KEYWORD_ONLY]
    return [name for name in names if name not in (*NOT_OPTIONS, *SCALES)]


FUNCTIONS = {
    on_dense: fa.attention,
    on_packed: fa.attention_varlen,
    on_cache: fa.attention_with_kvcache,
}
CASES = [(call, name) for call, function in FUNCTIONS.items() for name in keywords(function)]


@pytest.mark.parametrize(("call", "name"), CASES)
def test_every_keyword_changes_what_the_plan_gets(spy, call, name):
    for options in ({}, {}, {name: SAMPLES[name][0]}):  # the second is a repeat, on the fast path
        call(**options)
    plain, repeat, changed = (repr(given[3:]) for given in spy.forwards)
    assert plain == repeat != changed


@pytest.mark.parametrize("call", FUNCTIONS)
@pytest.mark.parametrize("name", SCALES)
def test_every_scale_reaches_its_own_fields(spy, call, name):
    tensor = torch.tensor([2.0, 3.0])
    for scale in (None, None, 2.0, 3.0, tensor):
        call(fp8, **{name: scale})
    for other in SCALES:
        got = [(getattr(x, other), getattr(x, f"{other[0]}_factor")) for x in spy.forwards]
        changed = [(None, 2.0), (None, 3.0), (tensor, 1.0)] if other == name else [(None, 1.0)] * 3
        assert got == [(None, 1.0)] * 2 + changed


@pytest.mark.parametrize("call", FUNCTIONS)
@pytest.mark.parametrize("feature", ["fp8_q", "fp8_kv"])
def test_fp8_needs_its_feature_even_without_a_scale(install, on_hopper, call, feature):
    install("old", FakeBackend()).features = FEATURES - {feature}
    with pytest.raises(ValueError, match=f"FP8.*\n +old: it does not support {feature}\n"):
        call(fp8 if feature == "fp8_q" else lambda qkv: [qkv[0], *fp8(qkv[1:])])


@pytest.mark.parametrize(("call", "name"), [case for case in CASES if SAMPLES[case[1]][1]])
def test_a_backend_is_declined_a_feature_that_it_does_not_list(install, on_hopper, call, name):
    value, feature = SAMPLES[name]
    install("old", FakeBackend()).features = FEATURES - {feature}
    call()
    with pytest.raises(ValueError, match=f"old: it does not support {feature}\n"):
        call(**{name: value})


@pytest.mark.parametrize("name", [x for x in keywords(fa.attention) if SAMPLES[x][1]])
def test_explain_asks_for_the_same_features(spy, name):
    fa.explain(*operands([name]), **{name: SAMPLES[name][0]})
    assert spy.problems[0].features == {SAMPLES[name][1]}


def test_only_a_hint_and_what_every_backend_must_honour_have_no_feature():
    free = {field.name for field in FIELDS if not field.option.feature}
    assert free == {"q", "k", "v", "scale", "backend", "sm_margin"}


def test_the_fields_that_exported_programs_hold_keep_their_places():
    released = (
        "q k v scale window_left window_right needs_grad deterministic backend cu_seqlens_q "
        "cu_seqlens_k cache_seqlens page_table new_k new_v num_splits key_range softcap sinks bias "
        "alibi_slopes bias_needs_grad dropout_p dropout_seed "
        "q_scale k_scale v_scale q_factor k_factor v_factor out_dtype mask_cells mask_bits "
        "dim_v key_indices sm_margin "
    )
    assert (" ".join(Call._fields) + " ").startswith(released)


@pytest.mark.parametrize(
    ("margin", "error"), [(-1, ValueError), (0.0, TypeError), (None, TypeError)]
)
def test_a_wrong_margin_is_named(margin, error):
    with pytest.raises(error, match="sm_margin must"):
        on_dense(sm_margin=margin)


def test_a_misspelt_feature_is_an_error():
    with pytest.raises(TypeError, match="got \\['pakced'\\]"):
        Problem.of(torch.bfloat16, 64, 64, pakced=True)
