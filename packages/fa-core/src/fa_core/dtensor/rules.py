"""Attention splits by batch, `b`, and by heads, `h`."""

from __future__ import annotations

from fa_core import ops
from fa_core.dtensor.local import Arguments, Rule, present, register


def _forward(arguments: Arguments) -> Rule:
    b = "b" if arguments["cu_seqlens_q"] is None else ""
    kv = "..." if arguments["k"].shape[-2] == 1 else ".h."  # every rank reads a lone KV head
    leaders = {"q": f"{b}.h.", "k": b + kv, "v": b + kv, "sinks": "h"}
    followers = {"cu_seqlens_q": ".", "cu_seqlens_k": ".", "key_range": f"{b}.."}
    return Rule(leaders, followers, [f"{b}.h.", f"{b}h."])


def _backward(arguments: Arguments) -> Rule:
    leaders, followers, (out, lse) = _forward(arguments)
    followers |= {"out": out, "lse": lse, "dout": out, "dlse": lse}
    return Rule(leaders, followers, present(arguments, leaders))


register(ops.attention_forward, _forward, ops.library)
register(ops.attention_backward, _backward, ops.library)
