"""Calls on a KV cache: seeded inputs, a model of the append, and the check of a backend."""

from typing import NamedTuple

import torch

import fa_core as fa

from .compare import assert_matches
from .inputs import Inputs, _normal, boundaries
from .key_ranges import with_key_range
from .memory import fill_free_memory_with_nan

CACHES = ("k_cache", "v_cache")
LONG = 500  # keys, from which a sequence is also judged on its own


class CacheInputs(NamedTuple):
    """The tensor arguments of `attention_with_kvcache`."""

    q: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    cache_seqlens: torch.Tensor
    k: torch.Tensor | None = None
    v: torch.Tensor | None = None
    page_table: torch.Tensor | None = None
    cu_seqlens_q: torch.Tensor | None = None
    key_range: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    key_indices: torch.Tensor | None = None

    def map(self, function, names=None):
        tensors = {name: getattr(self, name) for name in names or self._fields}
        return self._replace(**{name: function(x) for name, x in tensors.items() if x is not None})

    def cloned(self):
        return self.map(torch.clone)

    @property
    def capacity(self):
        return self.k_cache.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])

    def rows(self):
        """For each sequence, the index of its part of q, k and v."""
        if self.cu_seqlens_q is None:
            return list(range(len(self.q)))
        plain = Inputs(self.q, self.q, self.q, self.q)
        plain = plain._replace(cu_seqlens_q=self.cu_seqlens_q, cu_seqlens_k=self.cu_seqlens_q)
        return [rows for rows, _ in plain.sequences()]

    def slots(self, entry, start, stop):
        """The page and the row of each of a sequence's keys, and whether that page exists."""
        pages, page_size = self.k_cache.shape[:2]
        key = torch.arange(start, stop, device=self.q.device)
        table = key.new_tensor([entry]) if self.page_table is None else self.page_table[entry]
        page = table.long()[key // max(page_size, 1)]
        return page, key % max(page_size, 1), (page >= 0) & (page < pages)


def cache_inputs(
    backend,
    lengths,
    seq_q=1,
    *,
    new=None,
    capacity=None,
    page_size=None,
    heads=4,
    kv_heads=2,
    dim=64,
    dim_v=None,
    dtype=torch.bfloat16,
    seed=0,
):
    """Sequences of these lengths, with NaN in every other slot. Pages are shuffled.

    A list as `seq_q` packs the queries. `new` rows are appended: by default one for each query,
    and with 0 there is no `k` and `v`.
    """
    packed, batch, dim_v = isinstance(seq_q, list), len(lengths), dim_v or dim
    rows = (sum(seq_q),) if packed else (batch, seq_q)
    new_rows = rows if new is None else (batch, new)
    if capacity is None:
        capacity = max(lengths) + (max(seq_q) if packed else new_rows[1]) + 7
    slots, page_table = (batch, capacity), None
    if page_size:
        width = -(-capacity // page_size)
        slots = (batch * width + 2, page_size)
        order = torch.randperm(slots[0], generator=torch.Generator().manual_seed(seed))
        page_table = order[2:].view(batch, width).to(backend.device, torch.int32)

    shapes = [(*rows, heads, dim)]
    shapes += [(*outer, kv_heads, d) for outer in (slots, new_rows) for d in (dim, dim_v)]
    q, k_cache, v_cache, k, v = _normal(shapes, dtype, backend.device, seed)
    k, v = (None, None) if new == 0 else (k, v)
    cu_seqlens_q = int32(backend, boundaries(seq_q)) if packed else None
    inputs = CacheInputs(q, k_cache, v_cache, int32(backend, lengths), k, v, page_table)
    return _with_nan_in_unused_slots(inputs._replace(cu_seqlens_q=cu_seqlens_q))


def int32(backend, values):
    return torch.tensor(values, dtype=torch.int32, device=backend.device)


def _with_nan_in_unused_slots(inputs):
    unused = inputs.q.new_ones(inputs.k_cache.shape[:2], dtype=torch.bool)
    for entry, length in enumerate(inputs.cache_seqlens.tolist()):
        page, row, _ = inputs.slots(entry, 0, min(max(length, 0), inputs.capacity))
        unused[page, row] = False
    return inputs.map(lambda x: x.masked_fill_(unused[..., None, None], torch.nan), CACHES)


def as_latent_cache(inputs):
    """Make the values the keys' first columns. A call with the option `dim_v` leaves them out."""
    dim_v = inputs.v_cache.shape[-1]
    v = None if inputs.k is None else inputs.k[..., :dim_v]
    return inputs._replace(v_cache=inputs.k_cache[..., :dim_v], v=v)


def with_caches_spread(inputs, elements):
    """The caches as views whose sequences or pages lie far apart, over so many elements."""
    count, size = len(inputs.k_cache), inputs.k_cache[0].numel()
    stride = (elements // (count - 1) // 64 + 1) * 64
    pool = inputs.q.new_empty((count - 1) * stride + 2 * size)
    k_cache, v_cache = (
        pool.as_strided(x.shape, (stride, *x.stride()[1:]), offset).copy_(x)
        for x, offset in ((inputs.k_cache, 0), (inputs.v_cache, size))
    )
    return inputs._replace(k_cache=k_cache, v_cache=v_cache)


def with_cache_key_range(inputs, pattern, seed=0):
    plain = _as_packed(inputs, _append(inputs.cloned()))
    key_range = with_key_range(plain, pattern, seed).key_range
    return inputs._replace(key_range=key_range.view(*inputs.q.shape[:-2], 2))


def _append(inputs):
    """Update the caches as a call should, and return the sequences' new lengths."""
    stops = []
    for entry, (rows, length) in enumerate(
        zip(inputs.rows(), inputs.cache_seqlens.tolist(), strict=True)
    ):
        start = stop = min(max(length, 0), inputs.capacity)
        if inputs.k is not None:
            stop = min(start + len(inputs.k[rows]), inputs.capacity)
            page, row, exists = inputs.slots(entry, start, stop)
            inputs.k_cache[page[exists], row[exists]] = inputs.k[rows][: stop - start][exists]
            inputs.v_cache[page[exists], row[exists]] = inputs.v[rows][: stop - start][exists]
        stops.append(stop)
    return stops


def _as_packed(inputs, lengths):
    """The call of `attention_varlen` on so many keys of each sequence."""
    k, v = ([x.new_zeros(0, *x.shape[2:])] for x in (inputs.k_cache, inputs.v_cache))
    for entry, length in enumerate(lengths):
        page, row, exists = inputs.slots(entry, 0, length)
        for parts, cache in ((k, inputs.k_cache), (v, inputs.v_cache)):
            parts.append(cache.new_zeros(length, *cache.shape[2:]))
            parts[-1][exists] = cache[page[exists], row[exists]]
    q, cu_seqlens_q = inputs.q.flatten(0, -3), inputs.cu_seqlens_q
    if cu_seqlens_q is None:
        cu_seqlens_q = torch.arange(len(lengths) + 1) * inputs.q.shape[1]
    return Inputs(
        q,
        torch.cat(k),
        torch.cat(v),
        dout=q.new_zeros(*q.shape[:-1], inputs.v_cache.shape[-1]),
        sinks=inputs.sinks,
        key_range=None if inputs.key_range is None else inputs.key_range.flatten(0, -2),
        key_indices=None if inputs.key_indices is None else inputs.key_indices.flatten(0, -3),
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=torch.tensor(boundaries(lengths)),
    )


def attend_cache(backend_name, inputs, **options):
    arguments = inputs._asdict() | options
    if "dim_v" in options:
        arguments |= {"v_cache": None, "v": None}
    out, lse = fa.attention_with_kvcache(**arguments, return_lse=True, backend=backend_name)
    return {"out": out, "lse": lse}


def run_cache(backend, inputs, **options):
    """out and lse from this backend. It appends to the caches of `inputs`."""
    fill_free_memory_with_nan(inputs.q.device)
    return attend_cache(backend.name, inputs, **options)


def assert_same_tensors(inputs, expected):
    """Every tensor is as expected, with NaN in the same places."""
    __tracebackhide__ = True
    for name, got, wanted in zip(inputs._fields, inputs, expected, strict=True):
        if got is not None:
            wrong = (got != wanted) & ~(got.isnan() & wanted.isnan())
            assert not wrong.any(), f"{name} is wrong, first at {wrong.nonzero()[0].tolist()}"


def assert_cache_matches(results, before, after, **options):
    """`results` and the tensors `after` a call are right for the copy made `before` it."""
    __tracebackhide__ = True
    lengths = _append(before)
    assert_same_tensors(after, before)
    packed = packed_results(results, before.q)
    assert_sequences_match(assert_matches, packed, _as_packed(before, lengths), **options)


def packed_results(results, q):
    out, lse = results["out"], results["lse"]
    assert out.shape[:-1] == lse.mT.shape == q.shape[:-1]
    assert out.is_contiguous() and lse.is_contiguous()
    return {"out": out.flatten(0, -3), "lse": lse.mT.flatten(0, -2).mT}


def assert_sequences_match(judge, packed, plain, **options):
    __tracebackhide__ = True
    judge(packed, plain, **options)
    # A long sequence has small outputs, whose errors would hide behind a short one's rounding.
    for rows, keys in plain.sequences():
        if keys.stop - keys.start >= LONG:
            judge(*_one_sequence(packed, plain, rows, keys), **options)


def _one_sequence(results, plain, rows, keys):
    q, k, v, dout = plain.q[rows], plain.k[keys], plain.v[keys], plain.dout[rows]
    by_row = {name: getattr(plain, name) for name in ("key_range", "key_indices")}
    by_row = {name: x[None, rows] for name, x in by_row.items() if x is not None}
    inputs = Inputs(q[None], k[None], v[None], dout[None], sinks=plain.sinks, **by_row)
    return {"out": results["out"][None, rows], "lse": results["lse"][None, :, rows]}, inputs


def check_cache(backend, inputs, **options):
    """Run the backend, compare the results and the caches with the oracle, return the results."""
    __tracebackhide__ = True
    before = inputs.cloned()
    results = run_cache(backend, inputs, **options)
    assert_cache_matches(results, before, inputs, **options)
    return results
