"""The delta rule twice more, sharing no code with the library. Autograd gives the gradients.

`recurrence` is the definition, and in float64 the truth. `chunked` is the yardstick: the textbook
chunked form with each matrix product's operands rounded to the dtype under test, as tensor cores
need them. The recurrence in that dtype would be a poor yardstick. Rounding its state at every
token forgives too much, and it corrects its own errors along parallel keys, as no chunk can.
"""

from itertools import accumulate, pairwise

import torch
from torch.nn.functional import pad

CHUNK = 64


def recurrence(q, k, v, g, beta, state, rounded):
    outputs = []
    decays = (g if g.ndim == 4 else g[..., None]).exp()
    per_token = (x[..., None, :].unbind(2) for x in (q, k, v, decays, beta[..., None]))
    for query, key, value, decay, strength in zip(*per_token, strict=True):
        state = decay.mT * state
        state = torch.addcmul(state, key.mT, strength * (value - key @ state))
        outputs.append(query @ state)
    return torch.cat(outputs, 2), state


def chunked(q, k, v, g, beta, state, rounded):
    def product(a, b):
        return rounded(a) @ rounded(b)

    if g.ndim == 4:
        return _chunked_by_channel(q, k, v, g, beta, state, rounded, product)
    outputs = []
    per_chunk = (x.split(CHUNK, 2) for x in (q, k, v, g[..., None], beta[..., None]))
    for queries, keys, values, gates, strengths in zip(*per_chunk, strict=True):
        identity = torch.eye(gates.shape[2], dtype=state.dtype)
        logs = gates.double().cumsum(2)
        pairs = (logs - logs.mT).tril().exp().tril().to(state.dtype)
        before, after = (x.exp().to(state.dtype) for x in (logs, logs[:, :, -1:] - logs))

        system = strengths * (product(keys, keys.mT) * pairs).tril(-1)
        inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
        erasers = product(inverse, strengths * before * keys)
        writes = rounded(product(inverse, strengths * values)) - product(erasers, state)
        scores = product(queries, keys.mT) * pairs
        outputs.append(before * product(queries, state) + product(scores, writes))
        state = before[:, :, -1:] * state + product(keys.mT, after * writes)
    return torch.cat(outputs, 2), state


def _chunked_by_channel(q, k, v, g, beta, state, rounded, product):
    """KDA's decays are inside the products, so both operands are rounded after they are decayed.

    A row of pairs takes its decays from its own token back, which needs no bound on g.
    """
    outputs = []
    per_chunk = (x.split(CHUNK, 2) for x in (q, k, v, g, beta[..., None]))
    for queries, keys, values, gates, strengths in zip(*per_chunk, strict=True):
        length = gates.shape[2]
        identity = torch.eye(length, dtype=state.dtype)
        rows, seen = [], keys[:, :, :0]
        for token, gate in enumerate(gates.exp().split(1, 2)):
            seen = torch.cat([seen * gate, keys[:, :, token : token + 1]], 2)
            own = torch.stack([queries[:, :, token], keys[:, :, token]], 2)
            rows.append(pad(product(own, seen.mT), (0, length - 1 - token)))
        scores, overlaps = torch.stack(rows, 3).unbind(2)
        before = gates.cumsum(2).exp()

        system = strengths * overlaps.tril(-1)
        inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
        erasers = product(inverse, strengths * before * keys)
        writes = rounded(product(inverse, strengths * values)) - product(erasers, state)
        outputs.append(product(before * queries, state) + product(scores, writes))
        state = before[:, :, -1:].mT * state + product(seen.mT, writes)
    return torch.cat(outputs, 2), state


def sequence_rows(inputs):
    """Each packed sequence's `(start, end)`, as the interface reads `cu_seqlens`."""
    total = inputs.q.shape[1]
    return list(
        pairwise(accumulate((min(max(x, 0), total) for x in inputs.cu_seqlens.tolist()), max))
    )


def evaluate(method, inputs, dtype):
    """`(out, final_state)` by `method`, with `dtype` operands and sums in at least fp32."""
    wide = torch.promote_types(dtype, torch.float32)
    q, k, v, g, beta = (x.to(wide).transpose(1, 2) for x in inputs[:5])
    if inputs.normalize_qk:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    key_head = torch.arange(v.shape[1]) // (v.shape[1] // q.shape[1])
    tensors = (q[:, key_head], k[:, key_head], v, g, beta)
    states = inputs.initial_state
    states = v.new_zeros(inputs.state_shape) if states is None else states.to(wide)

    def rounded(x):  # autograd rounds the gradient at the same place
        return x.to(dtype).to(wide)

    if inputs.cu_seqlens is None:
        out, states = method(*tensors, states, rounded)
    else:
        out, states = torch.zeros_like(v), list(states.split(1))
        for index, (start, end) in enumerate(sequence_rows(inputs)):
            if start < end:
                rows = (x[:, :, start:end] for x in tensors)
                out[:, :, start:end], states[index] = method(*rows, states[index], rounded)
        states = torch.cat(states)
    scale = q.shape[-1] ** -0.5 if inputs.scale is None else inputs.scale
    return (scale * out).transpose(1, 2).to(dtype), states
