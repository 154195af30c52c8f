"""Planning for head dims above 256 and for chosen keys."""

import itertools

import pytest
import torch

import fa_sm90
import fa_sm120
from fa_core.backend import Call, Device, Problem
from fa_sm90._toolkit.decode.arguments import SplitLimits
from fa_sm90.wide_backward import variants as backward_variant

HOPPER, AMPERE = Device("cuda", (9, 0)), Device("cuda", (8, 0))
DIMS = (8, 64, 72, 256, 264, 320, 448, 456, 512)


def problems():
    for dim, dim_v, latent in itertools.product((*DIMS, 520, 576), DIMS, (False, True)):
        if dim_v <= dim or not latent:
            yield Problem.of(
                torch.bfloat16, dim, dim_v, latent=latent, key_indices=True, backward=True
            )


def test_the_portable_kernels_fit_99_kb():
    for problem in problems():
        forward, backward = (x.variant for x in fa_sm120.backend.plan(problem, AMPERE).kernels())
        for kernel in (forward, backward.of_queries, backward.of_keys):
            assert kernel.memory.size <= 99 * 1024, problem


def test_hoppers_parts_cover_every_column_once():
    def columns(parts):
        return sorted(column for part in parts for column in range(part.first, part.end))

    forwards = [fa_sm90.backend.plan(problem, HOPPER).variant for problem in problems()]
    forwards = [forward for forward in forwards if "wgmma" in forward.name]
    assert len(forwards) > 50
    for forward in forwards:
        features, parts = forward.features, forward.parts
        assert forward.memory.size <= 227 * 1024
        assert columns(x for x in parts if not x.of_values) == list(range(features.head_dim))
        assert [x.is_accumulated for x in parts] == [False] * (len(parts) - 2) + [True] * 2
        assert columns(parts[-2:])[: features.head_dim_v] == list(range(features.head_dim_v))
        assert all(0 < x.columns <= 256 for x in parts[-2:])


@pytest.mark.parametrize("package", [fa_sm90, fa_sm120])
@pytest.mark.parametrize(
    ("dim", "features", "cause"),
    [
        (512, {"block_mask": True}, "a mask at a head dim above 256"),
        (512, {"bias": torch.float32}, "a bias that is not boolean at a head dim above 256"),
        (512, {"alibi": True}, "alibi_slopes at"),
        (512, {"dropout": True}, "dropout at"),
        (512, {"fp8_kv": True}, "FP8 tensors at"),
        (64, {"key_indices": True, "bias": torch.bool}, "a bias beside key_indices"),
        (64, dict.fromkeys(("key_indices", "backward", "deterministic"), True), "deterministic"),
    ],
)
def test_what_no_kernel_has_is_refused_by_name(package, dim, features, cause):
    problem = Problem.of(torch.bfloat16, dim, dim, **features)
    assert cause in package.backend.decline(problem, HOPPER)


@pytest.mark.parametrize(
    ("dim", "feature"), [(256, "latent"), (257, "latent"), (64, "key_indices")]
)
def test_a_self_test_precedes_them_where_they_have_not_run(dim, feature):
    problem = Problem.of(torch.bfloat16, dim, 64, **{feature: True})
    assert fa_sm90.backend.is_proven(problem, HOPPER)
    assert fa_sm120.backend.is_proven(problem, HOPPER)
    assert not fa_sm120.backend.is_proven(problem, Device("cuda", (12, 0)))


def test_narrow_latent_heads_take_the_usual_kernels():
    plain, latent = (Problem.of(torch.bfloat16, 192, 128, latent=x) for x in (False, True))
    assert fa_sm90.backend.plan(latent, HOPPER) == fa_sm90.backend.plan(plain, HOPPER)


def test_chosen_keys_are_split_by_their_count_and_not_by_the_cache():
    def limits(capacity):
        q, k = (
            torch.empty(2, 3, 72, 8, device="meta"),
            torch.empty(2, capacity, 1, 8, device="meta"),
        )
        indices = torch.empty(2, 3, 1, 512, device="meta")
        call = Call(q, k, k, key_indices=indices)
        return SplitLimits.of(call, 64, 8, 132, routes=False)._replace(capacity=0)

    assert limits(100) == limits(1_000_000)
    assert (limits(100).max_splits, limits(100).blocks) == (4, 2 * 3 * 2 * 4)


@pytest.mark.parametrize(("seq", "kv_heads"), [(512, 32), (8192, 4), (131_072, 1)])
def test_hoppers_backward_keeps_its_weights_within_the_budget(seq, kv_heads, monkeypatch):
    monkeypatch.setattr(backward_variant, "multiprocessors", lambda device: 132)
    q, k = (torch.empty(1, seq, n, 512, dtype=torch.half, device="meta") for n in (32, kv_heads))
    variant = backward_variant.wide_backward_variant(Problem.of(q.dtype, 512, 512))
    slots, _, tiles, heads, *_ = variant.own_arguments(Call(q, k, k))
    assert slots.nbytes <= max(256 << 20, q.nbytes)
    assert tiles * heads >= 64  # or a launch would leave most of the GPU idle
