"""The libraries that are measured. Each is imported only in its own process.

A contender's `load` returns its version and a function that binds a case's tensors to a call.
Whatever a user would make once, such as boundaries or a cache, is made there and not timed.
"""

import inspect
import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from harness.cases import PASSES, AttentionCase, BenchmarkCase, LinearCase
from harness.fp8 import dequantised, quantised
from harness.inputs import (
    boundaries,
    flex_mask,
    key_indices,
    key_range,
    kv_cache,
    linear_options,
    mask_arguments,
    modifier_options,
    rows_to_append,
)

OURS, BASELINE = "fa", "baseline"


class UnsupportedCase(Exception):
    """The contender does not offer what the case needs. That is no failure."""


class WorkerSettings(NamedTuple):
    device: str
    timeout_s: float
    backend: str | None = None  # of fa
    baseline: Path | None = None  # another checkout of fa


class BoundCall(NamedTuple):
    forward: Callable[[], Any]
    # Not timed. From what `forward` returns to the output and, if there is one, the final state.
    outputs: Callable[[Any], tuple[Tensor, ...]] = lambda out: (out,)
    backward: Callable[[], object] | None = None  # autograd's by default


Bind = Callable[..., BoundCall]
Loaded = tuple[Bind, str]


class Contender(NamedTuple):
    label: str
    load: Callable[[WorkerSettings], Loaded]
    caches_on_disk: bool = False  # so other processes can compile for it
    passes: tuple[str, ...] = PASSES


def _decline(**features: object) -> None:
    if needed := [name.replace("_", " ") for name, is_needed in features.items() if is_needed]:
        raise UnsupportedCase(f"it takes no {' and no '.join(needed)}")


def _bind_fa(case: BenchmarkCase, *inputs: Tensor, **options: Any) -> BoundCall:
    import fa_core as fa

    if isinstance(case, LinearCase):
        return _bind_fa_linear(case, *inputs)
    _decline(latent_values_in_FP8_or_appended=case.latent and (case.fp8 or case.append))
    if case.latent:
        inputs, options["dim_v"] = (*inputs, None), case.dim_v
    (q, k, v), scales = quantised(case, *inputs)
    if case.top_k:
        _decline(chosen_keys_with_uneven_lengths=case.uneven)
        options["key_indices"] = key_indices(case, q.device)
    options |= {"causal": case.causal, "window": (case.window - 1, 0) if case.window else None}
    options |= scales
    if case.mask:
        _decline(mask_rule_with_uneven_lengths=case.uneven)
        options["mask"] = fa.block_mask(*mask_arguments(case), device=q.device)
    options |= modifier_options(case, q)
    bounds_q, bounds_k = (boundaries(x, q.device) for x in (case.lengths_q, case.lengths_k))
    if case.cache:
        *cache, table = kv_cache(case, k, v)
        if case.append:  # in 16 bits, as a model hands them over
            options["k"], options["v"] = (rows_to_append(case, x) for x in inputs[1:])
        if isinstance(case.seq_q, tuple):
            q, options["cu_seqlens_q"] = q.flatten(0, 1), bounds_q
        call = partial(fa.attention_with_kvcache, q, *cache, page_table=table, **options)
    elif case.uneven:
        rows = (None if x is None else x.flatten(0, 1) for x in (q, k, v))
        call = partial(fa.attention_varlen, *rows, bounds_q, bounds_k, **options)
    else:
        return BoundCall(partial(fa.attention, q, k, v, **options))
    return BoundCall(call, lambda out: (out.view(*inputs[0].shape[:3], -1),))


def _bind_fa_linear(case: LinearCase, *inputs: Tensor) -> BoundCall:
    import fa_linear

    os.environ["FA_SKIP_SELFTEST"] = "1"  # or a failure would have the reference timed instead
    call = partial(getattr(fa_linear, case.op), *inputs, **linear_options(case, inputs[0].device))
    return BoundCall(call, tuple) if case.final_state else BoundCall(call)


def _bind_key_range(case: BenchmarkCase, *inputs: Tensor, **options: Any) -> BoundCall:
    import fa_core as fa

    _decline(linear_attention=isinstance(case, LinearCase))
    _decline(
        cache=case.cache,
        mask_rule=case.mask,
        modifier=case.modifier,
        other_key_length=case.seq_k,
        FP8=case.fp8,
        latent_values=case.latent,
        chosen_keys=case.top_k,
    )
    ranges = key_range(case, inputs[0].device)
    return BoundCall(partial(fa.attention, *inputs, key_range=ranges, **options))


def _bind_unpaged(case: BenchmarkCase, *inputs: Tensor, **options: Any) -> BoundCall:
    """`attention` or `attention_varlen` on the keys that the cache would hold."""
    _decline(linear_attention=isinstance(case, LinearCase))
    return _bind_fa(case._replace(cache="", append=False), *inputs, **options)


def _bind_plain(case: BenchmarkCase, *inputs: Tensor, **options: Any) -> BoundCall:
    """Without the modifier, or with `causal=True` for a causal rule. Only its time compares."""
    _decline(linear_attention=isinstance(case, LinearCase))
    _decline(other_mask_rule=case.mask not in ("", "causal"))
    plain = case._replace(modifier="", mask="", causal=case.causal or bool(case.mask))
    return _bind_fa(plain, *inputs, **options)


def _bind_16_bit(case: BenchmarkCase, *inputs: Tensor, **options: Any) -> BoundCall:
    """The same call on the values that the FP8 tensors stand for, so that the results compare."""
    _decline(linear_attention=isinstance(case, LinearCase))
    _decline(latent_values=case.latent)
    return _bind_fa(case._replace(fp8=""), *dequantised(case, *inputs), **options)


def _bind_baseline(case: BenchmarkCase, *inputs: Tensor, **options: Any) -> BoundCall:
    import fa_core as fa

    known = inspect.signature(fa.attention).parameters
    _decline(FP8=any(f"{name}_scale" not in known for name in getattr(case, "fp8", "")))
    _decline(mask_rule=getattr(case, "mask", "") and "mask" not in known)
    _decline(latent_values=getattr(case, "latent", False) and "dim_v" not in known)
    _decline(chosen_keys=getattr(case, "top_k", 0) and "key_indices" not in known)
    return _bind_fa(case, *inputs, **options)


def _load_fa(settings: WorkerSettings, bind: Bind = _bind_fa, **options: Any) -> Loaded:
    import fa_core

    backend = f" with the backend {settings.backend}" if settings.backend else ""
    return partial(bind, backend=settings.backend, **options), fa_core.__version__ + backend


def _load_baseline(settings: WorkerSettings) -> Loaded:
    sys.path[:0] = map(str, settings.baseline.glob("packages/*/src"))
    bind, fa_version = _load_fa(settings, _bind_baseline)
    return bind, f"{fa_version} in {Path(sys.modules['fa_core'].__file__).parents[4]}"


def _load_fa4(_: WorkerSettings) -> Loaded:
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")  # read on import
    warnings.filterwarnings("ignore", "Argument aux_data")  # a screenful for each of its compiles
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    def bind(case: BenchmarkCase, *inputs: Tensor) -> BoundCall:
        _decline(linear_attention=isinstance(case, LinearCase))
        _decline(boolean_mask=case.mask, modifier=case.modifier, append=case.append)
        # It has these only on Blackwell.
        _decline(FP8=case.fp8, latent_values=case.latent, chosen_keys=case.top_k)
        q, k, v = inputs
        window = (case.window - 1, 0) if case.window else (None, None)
        options: dict[str, Any] = {"causal": case.causal, "window_size": window}
        if case.cache:
            k, v, options["seqused_k"], options["page_table"] = kv_cache(case, k, v)
        elif case.uneven:
            k, v, options["max_seqlen_k"] = k.flatten(0, 1), v.flatten(0, 1), max(case.lengths_k)
            options["cu_seqlens_k"] = boundaries(case.lengths_k, q.device)
        if isinstance(case.seq_q, tuple) or "cu_seqlens_k" in options:
            q, options["max_seqlen_q"] = q.flatten(0, 1), max(case.lengths_q)
            options["cu_seqlens_q"] = boundaries(case.lengths_q, q.device)
        function = flash_attn_varlen_func if case.cache or case.uneven else flash_attn_func
        call = partial(function, q, k, v, **options)
        return BoundCall(call, lambda pair: (pair[0].view(*inputs[0].shape[:3], -1),))

    return bind, version("flash-attn-4")


def _bind_sdpa(case: BenchmarkCase, *inputs: Tensor, takes_masks: bool = True) -> BoundCall:
    """It reads any cache's keys from a dense tensor, and packed equal lengths as a batch."""
    _decline(linear_attention=isinstance(case, LinearCase))
    shapes = set(zip(case.lengths_q, case.lengths_k, strict=True))
    _decline(uneven_lengths=len(shapes) > 1, window=case.window, FP8=case.fp8)
    _decline(boolean_mask=case.mask and not takes_masks, chosen_keys=case.top_k)
    if case.latent:
        return _bind_sdpa_latent(case, *inputs)
    _decline(causal_mask_that_ends_at_the_last_key=case.causal and case.lengths_q != case.lengths_k)
    if case.uneven:
        batch, rows = len(case.lengths_q), inputs[0].shape[:3]
        even = case._replace(seq_q=case.lengths_q[0], seq_k=case.lengths_k[0], batch=batch)
        bound = _bind_sdpa(even, *(x.view(batch, -1, *x.shape[2:]) for x in inputs))
        return bound._replace(outputs=lambda out: (out.transpose(1, 2).reshape(*rows, -1),))
    q, k, v = (x.transpose(1, 2) for x in inputs)
    mask = case.visible(q.shape[2], k.shape[2], q.device) if case.mask else None
    options = {"is_causal": case.causal and mask is None, "enable_gqa": case.heads != case.kv_heads}
    given = modifier_options(case, inputs[0])
    _decline(ALiBi="alibi_slopes" in given, bias="bias" in given and (case.causal or case.mask))
    options["dropout_p"] = given.get("dropout_p", 0.0)
    call = partial(scaled_dot_product_attention, q, k, v, given.get("bias", mask), **options)
    return BoundCall(call, lambda out: (out.transpose(1, 2),))


def _bind_sdpa_latent(case: AttentionCase, q: Tensor, k: Tensor) -> BoundCall:
    """With the heads as rows, or SDPA would copy the one KV head for each of them."""
    _decline(latent_values_outside_decoding=not case.cache or case.uneven or case.kv_heads > 1)
    _decline(modifier=case.modifier)
    visible = case.visible(q.shape[1], k.shape[1], q.device).repeat_interleave(case.heads, 0)
    rows, keys = q.flatten(1, 2)[:, None], k.transpose(1, 2)
    mask = None if visible.all() else visible
    call = partial(scaled_dot_product_attention, rows, keys, keys[..., : case.dim_v], mask)
    return BoundCall(call, lambda out: (out.reshape(*q.shape[:3], -1),))


def _load_sdpa(_: WorkerSettings, only: str | None = None) -> Loaded:
    # For the whole process, because `sdpa_kernel` around each call would add to its eager time.
    for kernel in ("cudnn", "flash", "mem_efficient", "math") if only else ():
        getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(kernel == only)
    if only != "cudnn":
        return partial(_bind_sdpa, takes_masks=only != "flash"), f"in PyTorch {torch.__version__}"
    if (number := torch.backends.cudnn.version()) is None:
        raise RuntimeError("this PyTorch has no cuDNN")
    return _bind_sdpa, f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def _load_flex(_: WorkerSettings) -> Loaded:
    import torch._functorch.config
    from torch.nn.attention.flex_attention import flex_attention

    def bind(case: BenchmarkCase, *inputs: Tensor) -> BoundCall:
        _decline(linear_attention=isinstance(case, LinearCase))
        _decline(uneven_lengths=case.uneven, cache=case.cache, modifier=case.modifier, FP8=case.fp8)
        _decline(latent_values=case.latent, chosen_keys=case.top_k)
        torch.compiler.reset()  # each case gets kernels for its own shapes and rule
        q, k, v = (x.transpose(1, 2) for x in inputs)
        mask = flex_mask(case, q.device)
        options = {"block_mask": mask, "enable_gqa": case.heads != case.kv_heads}
        call = partial(torch.compile(flex_attention, dynamic=False), q, k, v, **options)
        return BoundCall(call, lambda out: (out.transpose(1, 2),))

    torch._functorch.config.donated_buffer = False  # the backward is repeated
    return bind, f"in PyTorch {torch.__version__}"


def _load_fla(_: WorkerSettings) -> Loaded:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda
    from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd

    def bind_drafts(case: LinearCase, *inputs: Tensor) -> BoundCall:
        """It saves the last token's state over the source, which moves as many bytes."""
        *tokens, state = inputs
        options, v_first = linear_options(case, state.device), case.pool == "vllm"
        table = torch.cat([options["save_indices"][:, 1:], options["state_indices"][:, None]], 1)
        call = partial(
            fused_recurrent_kda_fwd,
            *tokens,
            initial_state=state.mT if v_first else state,
            state_v_first=v_first,
            ssm_state_indices=table,
            num_accepted_tokens=torch.full_like(options["state_indices"], case.seq),
            use_qk_l2norm_in_kernel=True,
        )
        return BoundCall(call, lambda pair: pair[:1])

    def bind(case: BenchmarkCase, *inputs: Tensor) -> BoundCall:
        if isinstance(case, LinearCase) and case.kda and case.drafts:
            return bind_drafts(case, *inputs)
        _decline(other_operation=isinstance(case, AttentionCase) or case.op != "gated_delta_rule")
        _decline(packing=case.sequences)
        function = chunk_kda if case.kda else chunk_gated_delta_rule
        call = partial(function, *inputs, output_final_state=case.final_state)
        return BoundCall(call, lambda pair: tuple(pair[: 1 + case.final_state]))

    return bind, version("fla-core")


def _bind_copy(case: BenchmarkCase, *inputs: Tensor) -> BoundCall:
    """A plain copy that moves as many bytes as the case must."""
    copies = {}
    for pass_name in case.passes:
        elements = case.moved_bytes(pass_name) // 2 // inputs[0].element_size()
        source = inputs[0].new_empty(elements).normal_()
        copies[pass_name] = partial(source.clone().copy_, source)
    return BoundCall(outputs=lambda _: (), **copies)


def bind_float64(case: BenchmarkCase, *inputs: Tensor) -> BoundCall:
    """The definition, for small cases. For fa-linear that is its reference on the CPU."""
    if isinstance(case, LinearCase):
        return _bind_fa_linear(case, *(x.cpu().double() for x in inputs))
    _decline(modifier=case.modifier)
    if case.fp8:
        inputs = tuple(dequantised(case, *(x.double() for x in inputs)))

    chosen = key_indices(case, inputs[0].device) if case.top_k else None

    def one_sequence(entry: int, q: Tensor, k: Tensor, v: Tensor | None = None) -> Tensor:
        v = k[..., : case.dim_v] if v is None else v
        k, v = (x.repeat_interleave(case.heads // case.kv_heads, 1) for x in (k, v))
        visible = case.visible(len(q), len(k), q.device)
        if chosen is not None:
            visible = visible & (chosen[entry].mT == torch.arange(len(k), device=q.device)).any(1)
        scores = torch.einsum("qhd,khd->hqk", q, k) / case.dim**0.5
        return torch.einsum("hqk,khd->qhd", scores.where(visible, -torch.inf).softmax(-1), v)

    def forward() -> Tensor:
        lengths = (case.lengths_q, case.lengths_k, case.lengths_k)[: len(inputs)]
        parts = (x.double().flatten(0, 1).split(n) for x, n in zip(inputs, lengths, strict=True))
        results = map(one_sequence, range(len(case.lengths_q)), *parts)
        return torch.cat(list(results)).unflatten(0, inputs[0].shape[:2])

    return BoundCall(forward)


CONTENDERS = {
    OURS: Contender("fa", _load_fa, caches_on_disk=True),
    BASELINE: Contender("baseline", _load_baseline, caches_on_disk=True),
    "range": Contender("fa by key_range", partial(_load_fa, bind=_bind_key_range), True),
    "det": Contender("fa, deterministic", partial(_load_fa, deterministic=True), True),
    "unpaged": Contender("fa without a cache", partial(_load_fa, bind=_bind_unpaged), True),
    "fa16": Contender("fa in 16 bits", partial(_load_fa, bind=_bind_16_bit), True),
    "plain": Contender("fa without it", partial(_load_fa, bind=_bind_plain), True),
    "flex": Contender("FlexAttention", _load_flex, caches_on_disk=True),
    "fa4": Contender("FlashAttention-4", _load_fa4, caches_on_disk=True),
    "cudnn": Contender("cuDNN", partial(_load_sdpa, only="cudnn")),
    "fa2": Contender("FlashAttention-2", partial(_load_sdpa, only="flash")),
    "sdpa": Contender("SDPA", _load_sdpa),
    # On Hopper its backward needs TileLang.
    "fla": Contender("fla-core", _load_fla, caches_on_disk=True, passes=("forward",)),
    "copy": Contender("a copy", lambda _: (_bind_copy, "")),
    "float64": Contender("float64", lambda _: (bind_float64, "")),
}
