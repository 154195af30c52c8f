"""Running a computation on a model with our attention and with stock eager, and judging it."""

import copy
import itertools

import torch
from transformers import PreTrainedModel

from ..linear.compare import assert_matches, peak, rms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32
VOCABULARY = 96

# Two fp32 runs of a whole model that sum in different orders, relative to a tensor's peak.
FP32_TOLERANCE = 1e-4


def variant(model, implementation, dtype=DTYPE):
    """A copy of `model` on the device. Its buffers stay fp32, as after `from_pretrained`."""
    model = copy.deepcopy(model).to(DEVICE)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(DTYPE).to(dtype)
    for part in model.modules():  # the call on T5 misses its stacks, which have their own configs
        if isinstance(part, PreTrainedModel):
            part.set_attn_implementation(implementation)
    return model


def check(model, run, stock_run=None, yardsticks=("eager",)):
    """`run(model)` gives tensors by name. Ours must match those of stock eager in fp32.

    In 16 bits, each tensor's error is judged by that of the worst of the `yardsticks`.
    """
    __tracebackhide__ = True
    stock_run = stock_run or run
    results = run(variant(model, "fa_core"))
    exact = stock_run(variant(model, "eager", torch.float32))
    if torch.float32 == DTYPE:
        floors = {name: FP32_TOLERANCE * peak(x).item() for name, x in exact.items()}
        assert_matches(results, exact, floors=floors)
    else:
        plain = [stock_run(variant(model, name)) for name in yardsticks]
        assert_as_close_as_eager(results, exact, _furthest(plain, exact))


def _furthest(runs, exact):
    return {
        name: max((run[name] for run in runs), key=lambda x: peak(x - right))
        for name, right in exact.items()
    }


def assert_as_close_as_eager(results, exact, plain):
    """No tensor is further from `exact` than twice eager's error in that dtype.

    Eager's error on a tensor of a few elements can be small by luck, so its relative error counts
    as at least the median over all tensors.
    """
    __tracebackhide__ = True
    relative = [rms(plain[name] - x) / rms(x) for name, x in exact.items() if x.any()]
    typical = torch.stack(relative).median()
    floors = {name: (2 * typical * rms(x)).item() for name, x in exact.items()}
    assert_matches(results, exact, plain, floors=floors)


def with_gradients(model, outputs):
    """`outputs`, and the parameters' gradients of a fixed random projection of them."""
    generator = torch.Generator().manual_seed(1)
    weights = torch.randn(outputs.shape, generator=generator).to(outputs.device)
    model.zero_grad()
    (outputs.float() * weights).sum().backward()
    gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    return {"outputs": outputs.detach().clone(), **gradients}


def tokens(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(8, VOCABULARY, shape, generator=generator).to(DEVICE)


def padding_mask(lengths, side):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return (mask.flip(1) if side == "left" else mask).long().to(DEVICE)


def positions(lengths):
    return torch.cat([torch.arange(length) for length in lengths])[None].to(DEVICE)


def boundaries(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)


def sequence_numbers(lengths):
    return torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None].to(DEVICE)


def one_by_one(input_ids, lengths):
    """What a packed batch must give: each sequence run alone."""

    def run(model):
        parts = input_ids.flatten().split(list(lengths))
        logits = torch.cat([model(part[None], use_cache=False).logits[0] for part in parts])
        return with_gradients(model, logits.view(*input_ids.shape, -1))

    return run
