"""Attention splits by batch, `b`, and by heads, `h`."""

from __future__ import annotations

from fa_core.backend import Call
from fa_core.backend.dtensor.local import Arguments, Rule, register
from fa_core.ops.attention import append_and_attend, attend_to_cache, attention, rotate_and_attend
from fa_core.ops.library import keeps_statistics, library, with_gradients


def _forward(arguments: Arguments) -> Rule:
    if arguments["dropout_p"]:
        raise ValueError(
            "dropout_p must be 0 with DTensors, because every rank would drop the same weights"
        )
    b = "b" if arguments["cu_seqlens_q"] is None else ""
    kv = "..." if arguments["k"].shape[-2] == 1 else ".h."  # every rank reads a lone KV head
    leaders = {"q": f"{b}.h.", "k": b + kv, "v": b + kv, "sinks": "h"}
    followers = {"cu_seqlens_q": ".", "cu_seqlens_k": ".", "key_range": f"{b}.."}
    followers |= _scales(arguments, b) | _key_indices(arguments, b)
    followers |= {"mask_bits": "..."}
    statistics = f"{b}h.." if keeps_statistics(_call(arguments)) else "."
    results = [f"{b}.h.", f"{b}h.", statistics, "."]
    return Rule(leaders, followers | _modifiers(arguments, b), results)


def _backward(arguments: Arguments) -> Rule:
    leaders, followers, (out, lse, statistics, _) = _forward(arguments)
    followers |= {"out": out, "lse": lse, "statistics": statistics, "dout": out, "dlse": lse}
    axes = leaders | followers
    return Rule(leaders, followers, [axes[x.name] for x in with_gradients(_call(arguments))])


def _call(arguments: Arguments) -> Call:
    return Call._make(arguments[name] for name in Call._fields)


def _cache(arguments: Arguments) -> Rule:
    packed, lone = arguments["cu_seqlens_q"] is not None, arguments["k"].shape[2] == 1
    # With pages or boundaries, only the device knows what belongs to a sequence.
    sequences = "b" if arguments["page_table"] is None and not packed else "."
    b, kv = "" if packed else sequences, "..." if lone else ".h."
    leaders = dict.fromkeys(("k", "v"), sequences + kv)
    followers = {"new_k": b + kv, "new_v": b + kv, "key_range": f"{b}..", "sinks": "h"}
    followers |= {"cache_seqlens": sequences, "page_table": "..", "cu_seqlens_q": "."}
    followers |= _scales(arguments, b) | _key_indices(arguments, b)
    (leaders if lone else followers)["q"] = f"{b}.h."
    return Rule(leaders, followers | _modifiers(arguments, b), [f"{b}.h.", f"{b}h."])


def _rotated(arguments: Arguments) -> Rule:
    leaders, followers, results = _cache(arguments)
    tables = {"cos": "..", "sin": "..", "first_positions": followers["cache_seqlens"]}
    return Rule(leaders, followers | tables, results)


def _scales(arguments: Arguments, b: str) -> dict[str, str]:
    full = (b or ".") + ("." if arguments["k"].shape[-2] == 1 else "h")
    given = (name for name in ("q_scale", "k_scale", "v_scale") if arguments[name] is not None)
    return {name: full[2 - arguments[name].ndim :] for name in given}


def _key_indices(arguments: Arguments, b: str) -> dict[str, str]:
    indices = arguments["key_indices"]
    return {"key_indices": b + ("..." if indices is None or indices.shape[-2] == 1 else ".h.")}


def _modifiers(arguments: Arguments, b: str) -> dict[str, str]:
    """These broadcast, so they lack the letter of any axis that is absent or of size 1."""
    axes = {}
    scores = f"{b}h.."
    for name, full in (("bias", scores), ("mask_cells", scores), ("alibi_slopes", f"{b or '.'}h")):
        if arguments[name] is not None:
            shape = arguments[name].shape
            pairs = zip(shape, full[len(full) - len(shape) :], strict=True)
            axes[name] = "".join("." if size == 1 else letter for size, letter in pairs)
    return axes


register(attention.forward, _forward, library)
register(attention.backward, _backward, library)
register(attend_to_cache, _cache, library)
register(append_and_attend, _cache, library)
register(rotate_and_attend, _rotated, library)
