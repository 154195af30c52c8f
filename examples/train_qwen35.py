"""Train a Qwen3.5 stack on packed sequences: stock transformers, fa eager and fa compiled.

The model has the 9B model's width, random weights and a smaller vocabulary. Each step has a new
packing. The exit status is 1 if a run or a check fails.
"""

from __future__ import annotations

import argparse
import gc
import importlib.util
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo.utils import counters

RUNS = ("eager", "compiled", "stock")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

FULL_WIDTH = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
TINY_WIDTH = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
HEAD_DIMS = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
TINY_DEFAULTS = {"tokens": [128], "layers": 2, "vocabulary": 256, "steps": 6, "lr": 3e-3}

MOST_SEQUENCES = 8
WORDS = 1024  # of the vocabulary, that the data uses
WARM_UP = 3  # steps that compile, and record the CUDA graphs
LOSS_TOLERANCE = 0.05  # as a share of how far the eager run's loss falls


class Result(NamedTuple):
    losses: list[float]
    step_seconds: float
    peak_gib: tuple[float, float] | None  # allocated and reserved


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--runs", nargs="+", choices=RUNS, default=RUNS)
    add("--tokens", nargs="+", type=int, default=[2048, 8192], help="in a step")
    add("--layers", type=int, default=8)
    add("--vocabulary", type=int, default=32768, help="the real model has 248320")
    add("--steps", type=int, default=12)
    add("--lr", type=float, default=1e-4)
    add("--positions-only", action="store_true", help="mark packing without cu_seq_lens")
    add("--without-fla", action="store_true", help="keep stock transformers from using fla")
    add("--backend", default="inductor", help="of torch.compile")
    add("--tiny", action="store_true", help="a model and defaults that suit a CPU")
    if parser.parse_args(argv).tiny:
        parser.set_defaults(**TINY_DEFAULTS)
    options = parser.parse_args(argv)
    if options.steps <= WARM_UP:
        parser.error(f"--steps must be above the {WARM_UP} that warm up")
    if DEVICE == "cpu" and not options.tiny:
        parser.error("there is no GPU: pass --tiny")
    return options


def build_model(options: argparse.Namespace, implementation: str) -> torch.nn.Module:
    import transformers  # after `--without-fla` has had its effect

    from fa_core.integrations.transformers import register

    register()
    period = min(4, options.layers)
    kinds = ["linear_attention"] * (period - 1) + ["full_attention"]
    config = transformers.Qwen3_5TextConfig(
        **(TINY_WIDTH if options.tiny else FULL_WIDTH),
        **HEAD_DIMS,
        vocab_size=options.vocabulary,
        num_hidden_layers=options.layers,
        layer_types=[kinds[layer % period] for layer in range(options.layers)],
        use_cache=False,
    )
    torch.manual_seed(0)
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation=implementation, dtype=dtype
        ).train()


def packed_batch(options: argparse.Namespace, tokens: int, step: int) -> dict[str, Tensor]:
    """Sequences that count upwards from a random word. Their number and lengths vary."""
    generator = torch.Generator().manual_seed(step)
    cuts = torch.randperm(tokens - 1, generator=generator)[: 1 + step % (MOST_SEQUENCES - 1)] + 1
    # Empty sequences at the end keep the shape, so that one graph serves every packing.
    edges = torch.full((MOST_SEQUENCES + 1,), tokens)
    edges[0], edges[1 : 1 + len(cuts)] = 0, cuts.sort().values
    lengths, words = edges.diff(), min(WORDS, options.vocabulary)
    position_ids = torch.arange(tokens) - edges[:-1].repeat_interleave(lengths)
    first_words = torch.randint(words, (MOST_SEQUENCES,), generator=generator)
    input_ids = (first_words.repeat_interleave(lengths) + position_ids) % words
    batch = {
        "input_ids": input_ids[None],
        "position_ids": position_ids[None],
        "labels": input_ids.masked_fill(position_ids == 0, -100)[None],
    }
    batch = {name: x.to(DEVICE) for name, x in batch.items()}
    if not options.positions_only:
        batch["cu_seq_lens_q"] = batch["cu_seq_lens_k"] = edges.to(DEVICE, torch.int32)
    return batch


def stock_reads_boundaries() -> bool:
    """Without fla, older releases ignore `cu_seq_lens_q` and later ones refuse it."""
    return DEVICE == "cuda" and sys.modules.get("fla") is not None


def train(options: argparse.Namespace, run: str, tokens: int) -> Result:
    model = build_model(options, "sdpa" if run == "stock" else "fa_core")
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, fused=True)

    def loss_of(batch: dict[str, Tensor]) -> Tensor:
        return model(**batch).loss

    if run == "compiled":
        mode = "reduce-overhead" if options.backend == "inductor" else None
        settings: dict[str, Any] = {"backend": options.backend, "mode": mode}
        loss_of = torch.compile(loss_of, fullgraph=True, dynamic=False, **settings)
    losses, seconds = [], []
    for step in range(options.steps):
        batch = packed_batch(options, tokens, step)
        if run == "stock" and not stock_reads_boundaries():
            batch = {name: x for name, x in batch.items() if not name.startswith("cu_seq_lens")}
        start = time.perf_counter()
        torch.compiler.cudagraph_mark_step_begin()
        loss = loss_of(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # waits for the whole step
        seconds.append(time.perf_counter() - start)
        del loss
    return Result(losses, statistics.median(seconds[WARM_UP:]), peak_gib())


def start_afresh() -> None:
    torch.compiler.reset()
    counters.clear()
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def peak_gib() -> tuple[float, float] | None:
    if DEVICE != "cuda":
        return None
    return torch.cuda.max_memory_allocated() / 2**30, torch.cuda.max_memory_reserved() / 2**30


def compiler_checks(options: argparse.Namespace) -> dict[str, bool]:
    graphs = counters["stats"]["unique_graphs"]
    checks = {
        "no graph break": not counters["graph_break"],
        f"no recompile over {options.steps} packings (graphs: {graphs})": graphs == 1,
    }
    if DEVICE == "cuda" and options.backend == "inductor":
        from torch._inductor.cudagraph_trees import get_manager

        manager = get_manager(torch.cuda.current_device(), create_if_none_exists=False)
        recorded = 0 if manager is None else manager.new_graph_id().id
        checks["no skipped CUDA graph"] = counters["inductor"]["cudagraph_skips"] == 0
        checks[f"one CUDA graph for each direction (recorded: {recorded})"] = recorded == 2
    else:
        print("    not checked: CUDA graphs, which need a GPU and Inductor")
    return checks


def loss_checks(losses: list[float], eager: Result | None) -> dict[str, bool]:
    checks = {"the loss falls": losses[-1] < losses[0]}
    if eager is not None:
        gap = max(abs(a - b) for a, b in zip(losses, eager.losses, strict=True))
        allowed = LOSS_TOLERANCE * (eager.losses[0] - eager.losses[-1])
        checks[f"the loss follows eager's (gap {gap:.2g}, at most {allowed:.2g})"] = gap <= allowed
    return checks


def report(run: str, tokens: int, result: Result) -> None:
    line = f"  {run:<9}{tokens / result.step_seconds:9,.0f} tokens/s"
    line += f"{result.step_seconds * 1e3:9.1f} ms a step"
    if result.peak_gib is not None:
        line += "   peak {:.1f} GiB allocated, {:.1f} reserved".format(*result.peak_gib)
    print(line)
    print("    loss", *(f"{loss:.3f}" for loss in result.losses))


def compare(options: argparse.Namespace, tokens: int) -> bool:
    """Do the chosen runs at one length, and say whether all went well."""
    print(f"{tokens} tokens", flush=True)
    results: dict[str, Result] = {}
    passed = True
    for run in (run for run in RUNS if run in options.runs):
        start_afresh()
        try:
            results[run] = train(options, run, tokens)
        except RuntimeError as error:  # such as running out of memory; the other runs still count
            print(f"  {run} FAILED: {type(error).__name__}: {error}", flush=True)
            passed = False
            continue
        report(run, tokens, results[run])
        checks = compiler_checks(options) if run == "compiled" else {}
        # Stock's linear layers let sequences leak, so its loss need not follow.
        eager = results.get("eager") if run == "compiled" else None
        checks |= loss_checks(results[run].losses, eager)
        for name, holds in checks.items():
            print(f"    {'ok' if holds else 'FAILED'}: {name}", flush=True)
        passed &= all(checks.values())
    for slow, fast in (("stock", "eager"), ("eager", "compiled")):
        if slow in results and fast in results:
            ratio = results[slow].step_seconds / results[fast].step_seconds
            print(f"  {slow} to {fast}: {ratio:.2f}x")
    return passed


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    if options.without_fla:
        sys.modules["fla"] = None  # type: ignore[assignment]
    print(f"Device: {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU'}")
    width = (TINY_WIDTH if options.tiny else FULL_WIDTH)["hidden_size"]
    print(f"Model:  {options.layers} layers of width {width}, vocabulary {options.vocabulary}")
    kernels = [name for name in ("fla", "causal_conv1d") if importlib.util.find_spec(name)]
    print(f"Stock:  sdpa, with {' and '.join(kernels) or 'plain PyTorch'} for the linear layers")
    outcomes = [compare(options, tokens) for tokens in options.tokens]
    print("OK" if all(outcomes) else "FAILED")
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
