"""What is sent, kept and overlapped, against the formulas in docs/distributed.md."""

import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fa_core.backend import OPEN_SIDE, collectives
from fa_core.backend.sharding import Layout
from fa_core.distributed import schedule
from fa_core.ops.attention import attention

from . import calls
from .calls import attention_call, conv_call, delta_call

FUNCTIONAL = torch.ops._c10d_functional


class Watch:
    """Stands between the library and the functional collectives, and notes what happens."""

    def __init__(self):
        self.events, self.sent, self.saved = [], 0, 0
        self.received, self.most_held, self.margins = [], 0, set()

    def all_to_all_single(self, x, received, sent, group):
        self.events.append("send")
        self.sent += x[0].nbytes * (sum(sent) - sent[torch.distributed.get_rank()])
        # The backend gets aliases, so that only the library's references keep these tensors alive.
        result = FUNCTIONAL.all_to_all_single(x.detach(), received, sent, group).detach()
        self.received.append(weakref.ref(result))
        self.most_held = max(self.most_held, sum(ref() is not None for ref in self.received))
        return result

    def wait_tensor(self, x):
        self.events.append("wait")
        return FUNCTIONAL.wait_tensor(x)

    def noting(self, op):
        def run(call, *arguments):
            self.events.append("compute")
            self.margins.add(call.sm_margin)
            return op(call, *arguments)

        return run

    def save(self, x):
        self.saved += x.nbytes
        return x


def _watch(call, layout="contiguous", **options):
    """What the forward and the backward each did."""
    call = calls.local_part(call, layout)
    leaves = {n: x.requires_grad_() for n, x in call.tensors.items() if x.is_floating_point()}
    forward, backward = Watch(), Watch()
    with (
        mock.patch.object(collectives, "_ops", forward),
        mock.patch.object(attention, "_run_forward", forward.noting(attention._run_forward)),
        torch.autograd.graph.saved_tensors_hooks(forward.save, lambda x: x),
    ):
        out = calls.distributed(call)(**call.tensors, **call.options, layout=layout, **options)
    with (
        mock.patch.object(collectives, "_ops", backward),
        mock.patch.object(attention, "_run_backward", backward.noting(attention._run_backward)),
    ):
        torch.autograd.grad(out, list(leaves.values()), call.gradients["out"])
    return [
        SimpleNamespace(
            events=" ".join(x.events),
            sent=x.sent,
            saved=x.saved,
            held=x.most_held,
            margins=x.margins,
        )
        for x in (forward, backward)
    ]


def _call_and_bytes(world, **options):
    """A bf16 call, and a shard's bytes of q with out, and of k with v."""
    call = attention_call(world, dtype=torch.bfloat16, return_lse=False, **options)
    q, k, v = (call.tensors[name].nbytes // world.size for name in "qkv")
    return call, q + call.gradients["out"].nbytes // world.size, k + v


@pytest.mark.parametrize("method", ["heads", "ring"])
def test_bytes_sent_and_saved_by_attention(world, method):
    call, qo, kv = _call_and_bytes(world)
    n, lse = world.size, 4 * call.tensors["q"][..., 0].numel() // world.size
    expected = {
        "heads": [(qo + kv) * (n - 1) // n] * 2,
        "ring": [(n - 1) * kv, (3 * n - 1) * kv if n > 1 else 0],
    }
    for forward, backward in world.run(_watch, call, method=method):
        assert [forward.sent, backward.sent] == expected[method]
        assert forward.saved == qo + kv + lse


def test_the_default_exchanges_heads_if_they_divide(four_cpus):
    for heads, sends in (((8, 4), 4), ((8, 2), 3)):
        call, _, _ = _call_and_bytes(four_cpus, heads=heads)
        assert four_cpus.run(_watch, call)[0][0].events.count("send") == sends


def test_the_ring_computes_while_it_sends_and_holds_few_shards(four_cpus):
    call, _, _ = _call_and_bytes(four_cpus)
    send, wait = "send ", "wait "  # K and V together, or their gradients
    for forward, backward in four_cpus.run(_watch, call, method="ring"):
        assert forward.events == "compute " + f"{send}compute {wait}" * 3 + "compute"
        first, middle = f"{send}compute {send}{wait}", f"{send}compute {wait}{send}{wait}"
        assert backward.events + " " == f"{first}{middle}{middle}compute {wait}{send}{wait}"
        assert forward.held <= 2
        assert backward.held <= 4


@pytest.mark.parametrize(
    ("method", "given", "margin"),
    [("ring", None, 8), ("ring", 0, 0), ("heads", None, 0), ("heads", 4, 4)],
)
def test_the_ring_leaves_multiprocessors_to_its_transfers(four_cpus, method, given, margin):
    call, _, _ = _call_and_bytes(four_cpus)
    for forward, backward in four_cpus.run(_watch, call, method=method, sm_margin=given):
        assert forward.margins == backward.margins == {margin}


@pytest.mark.parametrize(("layout", "hops"), [("contiguous", 1), ("zigzag", 2)])
def test_a_short_window_visits_only_the_neighbours(four_cpus, layout, hops):
    call, _, kv = _call_and_bytes(four_cpus, window=(3, 0))
    for forward, _ in four_cpus.run(_watch, call, layout, method="ring"):
        assert forward.sent == hops * kv


def test_zigzag_gives_every_rank_the_same_causal_work_in_every_step():
    def work(rank):
        layout = Layout(collectives.Group("", rank, 8), zigzag=True)
        return [
            sum((b.rows.stop - b.rows.start) * (b.keys.stop - b.keys.start) for b in step.blocks)
            for step in schedule.steps(schedule.Geometry(layout, 20, 20, OPEN_SIDE, 0))
        ]

    assert [work(rank) for rank in range(8)] == [[300] + [200] * 7] * 8


@pytest.mark.parametrize("shard", [8, 32])
def test_linear_layers_send_states_in_two_exchanges(world, shard):
    n, options = world.size, {"batch": 1, "shard": shard, "states": False, "dtype": torch.bfloat16}
    delta, conv = delta_call(world, heads=(1, n), **options), conv_call(world, dim=n, **options)
    dk, dv = (delta.tensors[name].shape[3] for name in "kv")
    for call, each in ((delta, 4 * dk * (dk + 2 * dv)), (conv, 2 * 2 * 3)):
        for forward, backward in world.run(_watch, call):
            assert forward.events == backward.events == "send wait send wait"
            assert forward.sent == backward.sent == (n - 1) * each
