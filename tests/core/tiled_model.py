"""Attention in PyTorch, by tiles, rounded where the kernels round. It can be given a fault.

Operands, probabilities and dS have 16 bits, and sums are fp32. Tiles go round a fixed number of
blocks, and `row_max` lags behind the true maximum by the kernels' rule.
"""

import math
from collections import deque
from dataclasses import dataclass
from itertools import pairwise, product

import torch

from fa_core.backend import API_VERSION, Backend, Gradients, Plan, Results, cells, dropout
from fa_core.backend.call import out_dtype
from fa_core.reference import fp8
from fa_core.reference.cache import ReferenceCachePlan

ROWS, KEYS = 256, 128  # of a tile. Its rows come from all the heads of one KV head.
MOST_SLACK = 8 * math.log(2)

FAULTS = (
    "no rescale of the output",
    "no rescale of the row sum",
    "row_max stays that of the first step",
    "the output is carried into the next tile",
    "row_max is carried into the next tile",
    "a row sees one key too few",
    "dK is carried into the next tile",
    "dV is carried into the next tile",
    "delta is not subtracted",
    "the last key tile adds no dQ",
)


class TiledModel(Backend):
    api_version = API_VERSION
    features = frozenset(
        {"backward", "packed", "window", "key_range", "softcap", "sinks", "deterministic"}
        | {"bias", "bias_grad", "alibi", "dropout", "block_mask"}
        | {"kv_cache", "paged", "fp8_kv", "fp8_q", "latent", "key_indices"}
    )

    def __init__(self, blocks, fault=None):
        assert fault in (None, *FAULTS)
        self.blocks, self.fault = blocks, fault

    def plan(self, problem, device):
        return TiledPlan(self)


@dataclass
class TiledPlan(Plan):
    model: TiledModel

    def forward(self, call):
        launch = Launch(self.model)
        return (launch if call.cache_seqlens is None else ReferenceCachePlan(launch)).forward(call)

    def backward(self, call, results, dout, dlse):
        return Launch(self.model).backward(call, results, dout, dlse)


class Launch(Plan):
    def __init__(self, model):
        self.fault, self.blocks, self.registers = model.fault, model.blocks, {}

    def left_by_last_tile(self, name):
        """What the block that takes the next tile still holds of its last one, or None."""
        held = self.registers.setdefault(name, deque(maxlen=self.blocks))
        is_carried = self.fault == f"{name} is carried into the next tile"
        return held[0] if is_carried and len(held) == self.blocks else None

    def start(self, name, fresh):
        stale = self.left_by_last_tile(name)
        if stale is not None:
            common = tuple(slice(min(pair)) for pair in zip(fresh.shape, stale.shape, strict=True))
            fresh[common] = stale[common]
        return fresh

    def forward(self, call):
        dtype, call = out_dtype(call), fp8.dequantised(call, torch.float32)
        out = torch.zeros((*call.q.shape[:-1], call.v.shape[-1]), dtype=dtype)
        lse = torch.full(call.q.shape[:-1], -math.inf)
        for head in kv_heads(call, dtype, self.fault):
            tokens = ROWS // head.group
            for first in range(0, head.q.shape[1], tokens):
                rows = slice(first, first + tokens)
                tile_out, tile_lse = self._query_tile(head, rows)
                head.of_queries(out)[:, rows] = tile_out
                head.of_queries(lse[..., None])[:, rows] = tile_lse
        return Results(out, lse.mT.contiguous())

    def _query_tile(self, head, rows):
        scores, kept = head.scores[:, rows], head.kept[:, rows]
        sinks = head.sinks.expand(-1, scores.shape[1], 1)
        row_max = self.start("row_max", sinks.clamp(min=-3e38))
        row_sum = (sinks - row_max).exp()
        out = self.start("the output", torch.zeros(*scores.shape[:2], head.v.shape[1]))
        for first in range(0, len(head.k), KEYS):
            keys = slice(first, first + KEYS)
            tile_max = scores[..., keys].amax(-1, keepdim=True)
            # A thread holds a quarter of the sum.
            moves = tile_max > row_max + (row_sum / 4).log().clamp(0, MOST_SLACK)
            if self.fault == "row_max stays that of the first step":
                moves &= row_max == -3e38
            new_max = torch.where(moves, tile_max, row_max)
            correction, row_max = (row_max - new_max).exp(), new_max
            probs = (scores[..., keys] - row_max).exp()
            if self.fault != "no rescale of the row sum":
                row_sum = row_sum * correction
            if self.fault != "no rescale of the output" and first:
                out = out * correction
            row_sum = row_sum + probs.sum(-1, keepdim=True)
            out = out + head.rounded(probs * kept[..., keys]) @ head.v[keys]
        self.registers["row_max"].append(row_max)
        self.registers["the output"].append(out)
        factor = torch.where(row_sum == 0, 0, head.dropout_scale / row_sum)
        return out * factor, row_max + row_sum.log()

    def backward(self, call, results, dout, dlse):
        assert dlse is None
        dq, dk, dv = (torch.zeros_like(x) for x in (call.q, call.k, call.v))
        dsinks = None if call.sinks is None else torch.zeros_like(call.sinks)
        dbias = torch.zeros(call.bias.shape) if call.bias_needs_grad else None
        for head in kv_heads(call, call.q.dtype, self.fault):
            incoming, out = (head.of_queries(x).float() for x in (dout, results.out))
            lse = head.of_queries(results.lse.mT[..., None]).nan_to_num(neginf=math.inf)
            delta = (incoming * out).sum(-1, keepdim=True)
            if dsinks is not None:
                dsinks[head.heads] -= ((head.sinks - lse).exp() * delta).sum((1, 2))
            if self.fault == "delta is not subtracted":
                delta = 0
            dq_sums = torch.zeros_like(head.q)
            for first in range(0, len(head.k), KEYS):
                keys = slice(first, first + KEYS)
                probs = (head.scores[..., keys] - lse).exp()
                kept = head.kept[..., keys] * head.dropout_scale
                dscores = probs * (incoming @ head.v[keys].T * kept - delta)
                if dbias is not None:
                    head.of_scores(dbias)[..., keys] += dscores
                dscores = head.rounded(dscores * head.slope_of_cap[..., keys])
                dv_parts = head.rounded(probs * kept).mT @ incoming
                head.of_keys(dv)[keys] = self._key_tile("dV", head, dv_parts)
                head.of_keys(dk)[keys] = self._key_tile(
                    "dK", head, call.scale * dscores.mT @ head.q
                )
                if self.fault != "the last key tile adds no dQ" or keys.stop < len(head.k):
                    dq_sums += dscores @ head.k[keys]
            head.of_queries(dq)[:] = call.scale * dq_sums
        return Gradients(dq, dk, dv, dsinks, dbias)

    def _key_tile(self, name, head, by_head):
        """Each head's part is rounded, as when a small call splits the group among blocks."""
        total = self.start(name, torch.zeros(by_head.shape[1:])) + head.rounded(by_head).sum(0)
        self.registers[name].append(total)
        return total


def kv_heads(call, dtype, fault):
    if call.cu_seqlens_q is None:
        rows, keys = slice(0, call.q.shape[1]), slice(0, call.k.shape[1])
        sequences = [(entry, rows, keys) for entry in range(len(call.q))]
    else:
        spans = (pairwise(x.tolist()) for x in (call.cu_seqlens_q, call.cu_seqlens_k))
        sequences = [(0, slice(*rows), slice(*keys)) for rows, keys in zip(*spans, strict=True)]
    for sequence, number in product(sequences, range(call.k.shape[-2])):
        yield KvHead(call, dtype, fault, *sequence, number)


class KvHead:
    """One KV head of one sequence. Its scores are `(group, rows, keys)`, with -inf if hidden."""

    def __init__(self, call, dtype, fault, entry, rows, keys, number):
        self.dtype, self.entry, self.rows, self.keys, self.number = dtype, entry, rows, keys, number
        self.group = call.q.shape[-2] // call.k.shape[-2]
        self.heads = slice(number * self.group, (number + 1) * self.group)
        self.q = self.of_queries(call.q).float()
        self.k, self.v = self.of_keys(call.k).float(), self.of_keys(call.v).float()
        self.sinks = torch.full((self.group, 1, 1), -math.inf)
        if call.sinks is not None:
            self.sinks = call.sinks[self.heads, None, None]
        self.key = torch.arange(len(self.k))
        self.ahead = self.key - (torch.arange(-self.q.shape[1], 0) + len(self.k))[:, None]

        scores = call.scale * self.q @ self.k.T
        self.slope_of_cap = torch.ones(()).expand_as(scores)
        if call.softcap:
            tanh = (scores / call.softcap).tanh().half().float()  # the instruction's 11 bits
            scores, self.slope_of_cap = call.softcap * tanh, 1 - tanh.square()
        if call.alibi_slopes is not None:
            scores -= self.of_queries(call.alibi_slopes[..., None]) * self.ahead.abs()
        if call.bias is not None and call.bias.dtype != torch.bool:
            scores += self.of_scores(call.bias)
        if call.key_indices is not None:
            scores += self._times_listed(call.key_indices).log()
        self.scores = scores.masked_fill(~self._visible(call, fault), -math.inf)
        self.kept = self._kept(call).expand_as(scores)
        self.dropout_scale = 1 / (1 - call.dropout_p)

    def rounded(self, x):
        return x.to(self.dtype).float()

    def of_queries(self, x):
        return (x[self.entry] if x.ndim == 4 else x)[self.rows, self.heads].transpose(0, 1)

    def of_keys(self, x):
        return (x[self.entry] if x.ndim == 4 else x)[self.keys, self.number]

    def of_scores(self, x):
        return x[self.entry % len(x), self.heads, self.rows, self.keys]

    def _visible(self, call, fault):
        right = call.window_right - (fault == "a row sees one key too few")
        visible = (self.ahead >= -call.window_left) & (self.ahead <= right)
        if call.key_range is not None:
            ranges = call.key_range.view(-1, *call.key_range.shape[-2:])[self.entry, self.rows]
            visible = visible & (self.key >= ranges[:, :1]) & (self.key < ranges[:, 1:])
        if call.bias is not None and call.bias.dtype == torch.bool:
            visible = visible & self.of_scores(call.bias)
        if call.mask_cells is not None:
            own = call.mask_cells[self.entry % len(call.mask_cells), self.heads]
            visible = visible & cells.unpack(own, call.mask_bits)[:, self.rows, self.keys]
        return visible

    def _times_listed(self, indices):
        listed = (indices[self.entry] if indices.ndim == 4 else indices)[self.rows, self.number]
        return (listed[..., None] == self.key).sum(1)

    def _kept(self, call):
        if call.dropout_seed is None:
            return torch.ones(())

        def wrap(x):
            return x & 0xFFFFFFFF

        token = self.entry * call.q.shape[-3] + torch.arange(self.rows.start, self.rows.stop)
        head = torch.arange(self.heads.start, self.heads.stop)
        row = dropout.row_bits(call.dropout_seed.long(), token[:, None], head[:, None, None], wrap)
        return dropout.weight_bits(row, self.key, wrap) >= dropout.threshold(call.dropout_p)
