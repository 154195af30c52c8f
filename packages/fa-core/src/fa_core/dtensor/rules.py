"""Attention splits by batch, `b`, and by heads, `h`."""

from __future__ import annotations

from fa_core import ops
from fa_core.dtensor.local import Arguments, Rule, present, register
from fa_core.kvcache import ops as cache_ops
from fa_core.modifiers import ops as modifier_ops


def _forward(arguments: Arguments) -> Rule:
    if arguments.get("dropout_p"):
        raise ValueError(
            "dropout_p must be 0 with DTensors, because every rank would drop the same weights"
        )
    b = "b" if arguments["cu_seqlens_q"] is None else ""
    kv = "..." if arguments["k"].shape[-2] == 1 else ".h."  # every rank reads a lone KV head
    leaders = {"q": f"{b}.h.", "k": b + kv, "v": b + kv, "sinks": "h"}
    followers = {"cu_seqlens_q": ".", "cu_seqlens_k": ".", "key_range": f"{b}.."}
    return Rule(leaders, followers | _modifiers(arguments, b), [f"{b}.h.", f"{b}h."])


def _backward(arguments: Arguments) -> Rule:
    leaders, followers, (out, lse) = _forward(arguments)
    followers |= {"out": out, "lse": lse, "dout": out, "dlse": lse}
    return Rule(leaders, followers, [*present(arguments, leaders), followers.get("bias", "")])


def _cache(arguments: Arguments) -> Rule:
    packed, lone = arguments["cu_seqlens_q"] is not None, arguments["k_cache"].shape[2] == 1
    # With pages or boundaries, only the device knows what belongs to a sequence.
    sequences = "b" if arguments["page_table"] is None and not packed else "."
    b, kv = "" if packed else sequences, "..." if lone else ".h."
    leaders = dict.fromkeys(("k_cache", "v_cache"), sequences + kv)
    followers = {"k": b + kv, "v": b + kv, "key_range": f"{b}..", "sinks": "h"}
    followers |= {"cache_seqlens": sequences, "page_table": "..", "cu_seqlens_q": "."}
    (leaders if lone else followers)["q"] = f"{b}.h."
    return Rule(leaders, followers | _modifiers(arguments, b), [f"{b}.h.", f"{b}h."])


def _modifiers(arguments: Arguments, b: str) -> dict[str, str]:
    """These broadcast, so they lack the letter of any axis that is absent or of size 1."""
    axes = {}
    for name, full in (("bias", f"{b}h.."), ("alibi_slopes", f"{b or '.'}h")):
        if arguments.get(name) is not None:
            shape = arguments[name].shape
            pairs = zip(shape, full[len(full) - len(shape) :], strict=True)
            axes[name] = "".join("." if size == 1 else letter for size, letter in pairs)
    return axes


register(ops.attention_forward, _forward, ops.library)
register(ops.attention_backward, _backward, ops.library)
register(modifier_ops.modified_forward, _forward, ops.library)
register(modifier_ops.modified_backward, _backward, ops.library)
register(cache_ops.cache_attend, _cache, ops.library)
register(cache_ops.cache_append_attend, _cache, ops.library)
