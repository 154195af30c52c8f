"""Train a small hybrid model on packed documents that are sharded over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

It uses NCCL if each rank has a GPU of its own, and otherwise gloo on the CPU. The losses are the
same for any number of ranks, up to rounding.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import fa_core.distributed as fa_dist
import fa_linear.distributed as linear_dist

VOCABULARY, HEADS, DIM = 32, 2, 64
WIDTH = HEADS * DIM
LAYOUT = "zigzag"  # all layers must share one


class DeltaLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.gates = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 2 * HEADS)
        self.filter = nn.Parameter(torch.randn(3 * WIDTH, 4) / 2)

    def forward(self, x, **where):
        qkv = linear_dist.causal_conv1d(self.qkv(x), self.filter, activation="silu", **where)
        q, k, v = qkv.unflatten(-1, (3, HEADS, DIM)).unbind(2)
        decay, strength = self.gates(x).float().chunk(2, -1)
        g, beta = functional.logsigmoid(decay) / 16, strength.sigmoid()
        return linear_dist.gated_delta_rule(q, k, v, g, beta, normalize_qk=True, **where).flatten(2)


class AttentionLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, (HEADS + 2) * DIM)

    def forward(self, x, **where):
        q, k, v = self.qkv(x).unflatten(-1, (HEADS + 2, DIM)).split([HEADS, 1, 1], 2)
        return fa_dist.attention(q, k, v, causal=True, **where).flatten(2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.ModuleList([DeltaLayer(), AttentionLayer()])

    def forward(self, tokens, cu_seqlens):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = x + layer(functional.rms_norm(x, (WIDTH,)), cu_seqlens=cu_seqlens, layout=LAYOUT)
        return self.head(x)


def join_group():
    if torch.cuda.device_count() < int(os.environ["LOCAL_WORLD_SIZE"]):
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def train(device, length, steps, compiled):
    torch.manual_seed(0)  # the same weights and text on every rank
    model = Model().to(device)
    forward = torch.compile(model, fullgraph=True) if compiled else model
    text = (torch.randint(1, 3, (1, length + 1)).cumsum(1) % VOCABULARY).to(device)
    tokens, targets = (fa_dist.shard(x, layout=LAYOUT) for x in (text[:, :-1], text[:, 1:]))
    cu_seqlens = torch.tensor([0, length // 5, length - length // 7, length], device=device)

    for step in range(steps):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits = forward(tokens, cu_seqlens)
        loss = functional.cross_entropy(logits[0].float(), targets[0], reduction="sum") / length
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        with torch.no_grad():
            # Each rank has its own tokens' share of the loss and of each gradient.
            dist.all_reduce(loss)
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                total = gradient.contiguous()
                dist.all_reduce(total)
                parameter -= 0.5 * total
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--length", type=int, default=768, help="a multiple of twice the ranks")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    train(join_group(), arguments.length, arguments.steps, arguments.compile)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
