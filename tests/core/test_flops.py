"""What `FlopCounterMode` counts, and how much work the reference does."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import fa_core as fa
from fa_core.backend import Call
from fa_core.backend.collectives import Group
from fa_core.backend.sharding import Layout
from fa_core.distributed import ring_ops
from fa_core.reference import keys

from .helpers import cache_call, dense, int32, packed, run_python

# Of `dense()`, as SDPA takes them, with each KV head repeated.
SHAPES = ((2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 6))
FORWARD, BACKWARD = sdpa_flop_count(*SHAPES), sdpa_backward_flop_count((2, 4, 5, 6), *SHAPES)


def counted(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"dropout_p": 0.1}], ids=str)
def test_a_dense_call_counts_as_sdpa(options):
    assert counted(lambda: fa.attention(*dense(), **options)) == FORWARD
    out = fa.attention(*dense(requires_grad=True), **options)
    assert counted(out.sum().backward) == BACKWARD


def test_packed_sequences_are_counted_without_reading_their_lengths():
    qkv, bounds = packed(10, 14, device="meta", requires_grad=True), int32(0, 0, 0).to("meta")
    total = counted(lambda: fa.attention_varlen(*qkv, bounds, bounds).sum().backward())
    assert total == FORWARD + BACKWARD


def test_a_cache_counts_as_full():
    call, full = cache_call(), sdpa_flop_count((2, 4, 1, 8), (2, 4, 9, 8), (2, 4, 9, 6))
    assert counted(lambda: fa.attention_with_kvcache(**call)) == full
    paged = {**call, "k": None, "v": None, "page_table": int32(0, 1, 1, 0).view(2, 2)}
    assert counted(lambda: fa.attention_with_kvcache(**paged)) == 2 * full


def test_a_ring_counts_the_keys_of_every_rank():
    qkv = dense(device="meta", requires_grad=True)
    call = Call(*qkv, needs_grad=True)
    total = counted(
        lambda: ring_ops.attend(call, Layout(Group("ranks", 0, 3), False))[0].sum().backward()
    )
    assert total == 3 * (FORWARD + BACKWARD)


def test_the_counter_may_be_imported_later():
    code = (
        "import torch, fa_core; from torch.utils.flop_counter import flop_registry; "
        "print(torch.ops.fa_core.attend in flop_registry)"
    )
    assert run_python(code).strip() == "True"


def test_the_reference_skips_the_keys_that_key_range_hides(monkeypatch):
    product, sizes = keys._per_row, []

    def recorded(rows, matrix):
        sizes.append(rows.numel() * matrix.shape[-1])
        return product(rows, matrix)

    def work(**mask):
        sizes.clear()
        out = fa.attention(*qkv, **mask)
        return (out, *torch.autograd.grad(out.sum(), qkv)), sum(sizes)

    monkeypatch.setattr(keys, "_per_row", recorded)
    qkv, row = dense(2048, 2048, batch=1, requires_grad=True), torch.arange(2048)
    key_range = torch.stack([row - 63, row + 1], -1)[None]
    (ranged, ranged_work), (banded, banded_work) = work(key_range=key_range), work(window=(63, 0))
    torch.testing.assert_close(ranged, banded)
    assert 0 < ranged_work <= banded_work
    key_range[:, ::5] = 0  # rows that see nothing widen no block
    assert work(key_range=key_range)[1] <= banded_work
