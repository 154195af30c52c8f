"""Ways to lay a tensor out in memory. The gaps hold NaN, so that reading one shows."""

import torch


def _embedded(tensor, buffer_shape, select):
    return select(tensor.new_full(buffer_shape, torch.nan)).copy_(tensor)


def _offset(elements):
    return lambda x: _embedded(x, (x.numel() + elements,), lambda b: b[elements:].view(x.shape))


def _wider_rows(extra):
    return lambda x: _embedded(
        x, (*x.shape[:-1], x.shape[-1] + extra), lambda buffer: buffer[..., : x.shape[-1]]
    )


def _every_other(axis):
    def layout(x):
        shape = list(x.shape)
        shape[axis] *= 2
        return _embedded(x, shape, lambda b: b.unflatten(axis, (x.shape[axis], 2)).select(axis, 1))

    return layout


def _swapped(first, second):
    return lambda x: x.transpose(first, second).contiguous().transpose(first, second)


def _expanded(axis):
    return lambda x: x.narrow(axis, 0, min(1, x.shape[axis])).expand_as(x)


# Each works on dense and on packed tensors. The expansions change the values; the rest keep them.
LAYOUTS = {
    "contiguous": lambda x: x,
    "offset_1": _offset(1),
    "offset_8": _offset(8),
    "rows_wider_by_3": _wider_rows(3),
    "rows_wider_by_8": _wider_rows(8),
    "every_other_token": _every_other(-3),
    "every_other_head": _every_other(-2),
    "every_other_element": _every_other(-1),
    "heads_before_tokens": _swapped(-3, -2),
    "heads_outermost": _swapped(0, -2),
    "tokens_innermost": _swapped(-3, -1),
    "expanded_over_heads": _expanded(-2),
    "expanded_over_batch": lambda x: _expanded(0)(x) if x.dim() == 4 else x,
}
