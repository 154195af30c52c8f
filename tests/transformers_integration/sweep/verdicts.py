"""Running one family through the scenarios, on the CPU in fp32."""

from typing import NamedTuple

import torch

from fa_core.integrations.transformers import families

from ..harness import FP32_TOLERANCE
from . import scenarios, tiny
from .summary import MATCHES, REFUSED, STOCK_FAILS, WRONG


class Verdict(NamedTuple):
    kind: str
    reason: str = ""


def judge(family):
    """A verdict for each scenario, or one for "build" if it came no further."""
    if refusal := _refusal_at_full_size(family):
        return {"build": refusal}
    try:
        config, stock, inputs = tiny.build(family)
    except tiny.NotBuilt as error:
        return {"build": Verdict(STOCK_FAILS, str(error))}
    try:
        ours = tiny.construct(family, config, "fa_core")
    except Exception as error:
        return {"build": _of_error(error)}
    ours.load_state_dict(stock.state_dict())
    verdicts = {}
    for name, (run, stock_run) in scenarios.of(stock, inputs).items():
        verdicts[name] = _compare(ours, run, stock, stock_run)
        if verdicts[name].kind == WRONG and _sides_with_sdpa(family, ours, stock, run, stock_run):
            verdicts[name] = Verdict(STOCK_FAILS, "eager differs from SDPA, which ours matches")
    return verdicts


def _sides_with_sdpa(family, ours, stock, run, stock_run):
    """Eager is no oracle where a model omits its causal mask, or pools a token that sees no key."""
    try:
        sdpa = tiny.construct(family, stock.config, "sdpa")
    except ValueError:  # the family lacks it
        return False
    sdpa.load_state_dict(stock.state_dict())
    return _compare(ours, run, sdpa, stock_run).kind == MATCHES


def _refusal_at_full_size(family):
    """A refusal needs no weights. Only a family with attention of its own is worth the try."""
    try:
        kind = tiny.model_class(family)
        if families.has_own_attention(kind) or families.tables_of_layers(kind):
            with torch.device("meta"):
                tiny.construct(family, kind.config_class(), "fa_core")
    except Exception as error:
        verdict = _of_error(error)
        return verdict if verdict.kind == REFUSED else None
    return None


def _compare(ours, run, stock, stock_run):
    try:
        exact = stock_run(stock)
        if any(x.isnan().any() for x in exact.values()):
            raise FloatingPointError("NaN")
    except Exception as error:
        return Verdict(STOCK_FAILS, repr(error)[:160])
    try:
        results = run(ours)
    except Exception as error:
        return _of_error(error)
    return _of_results(results, exact)


def _of_error(error):
    is_ours = isinstance(error, ValueError | NotImplementedError) and "fa_core" in str(error)
    return Verdict(REFUSED if is_ours else WRONG, repr(error)[:200])


def _of_results(results, exact):
    if results.keys() != exact.keys():
        return Verdict(WRONG, f"only one has {results.keys() ^ exact.keys()}")
    peaks = {name: _finite(x).abs().max().item() for name, x in exact.items() if x.numel()}
    # A gradient that the softmax cancels, such as that of a bias on the keys, is only noise.
    noise = 1e-6 * max([0, *(x for name, x in peaks.items() if "." in str(name))])
    for name, peak in peaks.items():
        if results[name].shape != exact[name].shape:
            return Verdict(WRONG, f"{name} has the shape {results[name].shape}")
        error = (_finite(results[name]) - _finite(exact[name])).abs().max().item()
        if not error <= FP32_TOLERANCE * peak + (noise if "." in str(name) else 0):
            return Verdict(WRONG, f"{name} is off by {error:.2g}, with a peak of {peak:.2g}")
    return Verdict(MATCHES)


def _finite(x):
    """Forbidden tokens have the lowest logit there is, which would hide every other error."""
    return x.masked_fill(x < -1e30, 0)
