"""How the ops take DTensors: they split by batch, `b`, and by heads or channels, `h`."""

from __future__ import annotations

from string import ascii_lowercase

from fa_core.backend.dtensor.local import Arguments, Rule, present, register
from fa_linear.conv import ops as conv
from fa_linear.delta import ops as delta
from fa_linear.library import library
from fa_linear.norm import ops as norm
from fa_linear.step import ops as step


def _batch(arguments: Arguments, *indices: str) -> str:
    """With boundaries or a pool, only the device knows which state a row belongs to."""
    return "b" if all(arguments[name] is None for name in indices) else "."


def _delta_inputs(arguments: Arguments, tokens: str) -> dict[str, str]:
    qk = ".." if arguments["q"].shape[-2] == 1 else "h."  # every rank reads a lone key head
    g = "h." if arguments["g"].ndim == arguments["v"].ndim else "h"
    rest = {"q": qk, "k": qk, "v": "h.", "g": g, "beta": "h"}
    return {name: tokens + letters for name, letters in rest.items()}


def _delta_forward(arguments: Arguments) -> Rule:
    b = _batch(arguments, "cu_seqlens")
    leaders = _delta_inputs(arguments, f"{b}.") | {"initial_state": f"{b}h.."}
    final_state = [f"{b}h.."] if arguments["return_final_state"] else []
    return Rule(leaders, {"cu_seqlens": "."}, [f"{b}.h.", *final_state, f"{b}h."])


def _delta_backward(arguments: Arguments) -> Rule:
    leaders, followers, (out, *_, saved) = _delta_forward(arguments)
    followers |= {"saved": saved, "dout": out, "dfinal_state": leaders["initial_state"]}
    return Rule(leaders, followers, present(arguments, leaders))


def _delta_step(arguments: Arguments) -> Rule:
    b = _batch(arguments, "state_indices")
    followers = _delta_inputs(arguments, b) | {"state_indices": "."}
    return Rule({"state": f"{b}h.."}, followers, [f"{b}h."])


def _delta_steps(arguments: Arguments) -> Rule:
    indices = {"state_indices": ".", "cu_seqlens": ".", "save_indices": ".."}
    b = _batch(arguments, *indices)
    return Rule({"state": f"{b}h.."}, _delta_inputs(arguments, f"{b}.") | indices, [f"{b}.h."])


def _conv_forward(arguments: Arguments) -> Rule:
    b = _batch(arguments, "cu_seqlens")
    leaders = {"x": f"{b}.h", "weight": "h.", "bias": "h", "initial_state": f"{b}h."}
    final_state = f"{b}h." if arguments.get("return_final_state") else "."
    return Rule(leaders, {"cu_seqlens": "."}, [f"{b}.h", final_state])


def _conv_backward(arguments: Arguments) -> Rule:
    leaders, followers, _ = _conv_forward(arguments)
    followers |= {"dout": leaders["x"], "dfinal_state": leaders["initial_state"]}
    return Rule(leaders, followers, present(arguments, leaders))


def _conv_step(arguments: Arguments) -> Rule:
    b = _batch(arguments, "state_indices")
    followers = {"x": f"{b}h", "weight": "h.", "bias": "h", "state_indices": "."}
    return Rule({"state": f"{b}h."}, followers, [f"{b}h"])


def _conv_steps(arguments: Arguments) -> Rule:
    indices = {"state_indices": ".", "cu_seqlens": "."}
    b = _batch(arguments, *indices)
    followers = {"x": f"{b}.h", "weight": "h.", "bias": "h", "accepted": b, "positions": b}
    return Rule({"state": f"{b}h."}, followers | indices, [f"{b}.h"])


def _norm_forward(arguments: Arguments) -> Rule:
    rows = ascii_lowercase[: arguments["x"].ndim - 1] + "."  # any axis but the last
    return Rule({"x": rows, "gate": rows, "weight": "."}, {}, [rows])


def _norm_backward(arguments: Arguments) -> Rule:
    leaders, _, (rows,) = _norm_forward(arguments)
    return Rule(leaders, {"dout": rows}, present(arguments, leaders))


register(delta.forward, _delta_forward, library)
register(delta.backward, _delta_backward, library)
register(step.delta_step, _delta_step, library)
register(step.delta_steps, _delta_steps, library)
register(conv.conv_forward, _conv_forward, library)
register(conv.conv_backward, _conv_backward, library)
register(conv.conv_step, _conv_step, library)
register(conv.conv_steps, _conv_steps, library)
register(norm.norm_forward, _norm_forward, library)
register(norm.norm_backward, _norm_backward, library)
