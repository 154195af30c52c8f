"""Continuous batching on a paged KV cache, checked against generation without a cache.

Each step mixes decodes and chunks of prompts in one `attention_with_kvcache` call a layer. Its
tensors always have BUDGET rows and SLOTS sequences, so one CUDA graph serves every step.
"""

import copy
import itertools
import random
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, rms_norm

import fa_core as fa

VOCABULARY, LAYERS, HEADS, KV_HEADS, DIM, MAX_LENGTH = 512, 2, 4, 2, 64, 512
WIDTH = HEADS * DIM
BUDGET, SLOTS = 192, 4  # tokens and requests in a step
PAGES, PAGE_SIZE = 56, 16  # too few for all requests at once, so they wait and reuse pages


class Decoder(nn.Module):
    """A small transformer with random weights. The caller supplies its attention."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(MAX_LENGTH, WIDTH)
        qkv = (HEADS + 2 * KV_HEADS) * DIM
        shapes = ((WIDTH, qkv), (WIDTH, WIDTH), (WIDTH, 2 * WIDTH), (2 * WIDTH, WIDTH))
        self.layers = nn.ModuleList(
            nn.ModuleList(nn.Linear(*shape, bias=False) for shape in shapes) for _ in range(LAYERS)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        for weight in self.layers.parameters():  # large enough for attention to move the logits
            nn.init.normal_(weight, std=weight.shape[1] ** -0.5)

    def forward(self, tokens: Tensor, positions: Tensor, attention: Callable, rows: Tensor):
        """The logits that follow the tokens in `rows`."""
        x = self.tokens(tokens) + self.positions(positions)
        for layer, (qkv, mix, up, down) in enumerate(self.layers):
            heads = qkv(rms_norm(x, (WIDTH,))).unflatten(1, (-1, DIM))
            x = x + mix(attention(layer, *heads.split((HEADS, KV_HEADS, KV_HEADS), 1)).flatten(1))
            x = x + down(gelu(up(rms_norm(x, (WIDTH,)))))
        return self.head(rms_norm(x[rows], (WIDTH,))).float()


@dataclass
class Request:
    arrival: int  # the step
    tokens: list[int]  # the prompt, and then what is generated
    length: int  # at which it is finished
    cached: int = 0
    pages: list[int] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)  # kept only for the check


class Runner:
    """Runs a step from tensors whose shapes and addresses never change."""

    def __init__(self, model: Decoder, device: str) -> None:
        self.model, self.graph = model, None
        shape = (LAYERS, 2, PAGES, PAGE_SIZE, KV_HEADS, DIM)  # unused slots may hold anything
        self.cache = torch.full(shape, torch.nan, dtype=torch.bfloat16, device=device)
        self.tokens, self.positions, self.cache_seqlens, self.cu_seqlens_q, self.page_table = (
            torch.zeros(size, dtype=torch.int32, device=device)
            for size in (BUDGET, BUDGET, SLOTS, SLOTS + 1, (SLOTS, MAX_LENGTH // PAGE_SIZE))
        )
        if device == "cuda":
            self._forward()  # compiles; every sequence is empty, so nothing is written
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.logits = self._forward()

    def _attention(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        layout = {"page_table": self.page_table, "cu_seqlens_q": self.cu_seqlens_q}
        return fa.attention_with_kvcache(
            q, *self.cache[layer], self.cache_seqlens, k=k, v=v, causal=True, **layout
        )

    def _forward(self) -> Tensor:
        last_rows = (self.cu_seqlens_q[1:] - 1).clamp(min=0)
        return self.model(self.tokens, self.positions, self._attention, last_rows)

    def step(self, batch: list[tuple[Request, int]]) -> Tensor:
        """Feed each request that many more tokens. Return the logits after its last one."""

        def fill(tensor: Tensor, values: list, padding: object) -> None:
            tensor.copy_(torch.tensor(values + [padding] * (len(tensor) - len(values))))

        # Spare slots are sequences without rows, and spare rows belong to no sequence.
        rows = [(r.tokens[i], i) for r, count in batch for i in range(r.cached, r.cached + count)]
        no_pages = [-1] * self.page_table.shape[1]
        fill(self.tokens, [token for token, _ in rows], 0)
        fill(self.positions, [position for _, position in rows], 0)
        fill(self.cu_seqlens_q, [0, *itertools.accumulate(n for _, n in batch)], len(rows))
        fill(self.cache_seqlens, [r.cached for r, _ in batch], 0)
        fill(self.page_table, [r.pages + no_pages[len(r.pages) :] for r, _ in batch], no_pages)
        if self.graph is None:
            self.logits = self._forward()
        else:
            self.graph.replay()
        return self.logits[: len(batch)].cpu()


def schedule(running: list[Request]) -> list[tuple[Request, int]]:
    """Share out the budget. The shortest work goes first, so a prompt never holds up a decode."""
    batch, left = [], BUDGET
    for request in sorted(running, key=lambda r: len(r.tokens) - r.cached):
        if count := min(len(request.tokens) - request.cached, left):
            batch.append((request, count))
            left -= count
    return batch


def serve(runner: Runner, requests: list[Request]) -> None:
    waiting, running, free_pages = deque(requests), [], list(range(PAGES))
    for now in itertools.count():
        # A request takes all of its pages when it is admitted, so none is ever preempted.
        while waiting and waiting[0].arrival <= now and len(running) < SLOTS:
            needed = -(-waiting[0].length // PAGE_SIZE)
            assert needed <= PAGES, "the request would wait for ever"
            if needed > len(free_pages):
                break
            waiting[0].pages = [free_pages.pop() for _ in range(needed)]
            running.append(waiting.popleft())
        if not (batch := schedule(running)):
            if waiting:
                continue
            return
        if any(count > 1 for _, count in batch):
            print(f"step {now:3}, new tokens of each request: {[count for _, count in batch]}")
        for (request, count), logits in zip(batch, runner.step(batch), strict=True):
            request.cached += count
            if request.cached == len(request.tokens):  # or else its prompt has more chunks
                request.tokens.append(int(logits.argmax()))
                request.logits.append(logits)
            if len(request.tokens) == request.length:
                free_pages += request.pages
                running.remove(request)


def plain_attention(_: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (x.repeat_interleave(HEADS // KV_HEADS, dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * DIM**-0.5
    future = torch.ones_like(scores[0], dtype=torch.bool).triu(1)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -torch.inf).softmax(-1), v)


def is_right(model: Decoder, request: Request, device: str) -> bool:
    """Whether the logits are at most twice as far from fp32's as those of plain bf16.

    Rounding can flip a near-tie, and two free generations then part for good. So the plain model
    is fed the served tokens, and one causal pass gives the logits of each of its steps.
    """
    count, tokens = len(request.logits), torch.tensor(request.tokens[:-1], device=device)
    positions = torch.arange(len(tokens), device=device)
    plain, exact = (
        copied(tokens, positions, plain_attention, positions[-count:]).cpu()
        for copied in (model, copy.deepcopy(model).float())
    )
    error, plain_error = ((x - exact).abs().max() for x in (torch.stack(request.logits), plain))
    same = (exact.argmax(1) == torch.tensor(request.tokens[-count:])).sum()
    print(
        f"prompt of {request.length - count:3}: {same:2} of {count:2} tokens are fp32's choice, "
        f"largest error of a logit {error:.3f} (plain bf16: {plain_error:.3f})"
    )
    return bool(error <= 2 * plain_error)


@torch.no_grad()
def main() -> int:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, draw, requests = Decoder().to(device, torch.bfloat16), random.Random(0), []
    for index, size in enumerate((40, 450, 3, 210, 97, 330, 16, 150)):
        prompt = draw.choices(range(VOCABULARY), k=size)
        requests.append(Request(2 * index, prompt, length=size + draw.randint(8, 24)))
    serve(Runner(model, device), requests)
    wrong = sum(not is_right(model, request, device) for request in requests)
    print(f"FAILED: {wrong} requests are more than twice as far as plain bf16" if wrong else "OK")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
