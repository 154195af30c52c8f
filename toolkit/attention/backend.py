"""What the backends of 16-bit tensor-core kernels have in common."""

from __future__ import annotations

from abc import abstractmethod

import torch

from fa_core.backend import Backend, Device, Problem

from .. import API_VERSION

MAX_HEAD_DIM = 256

# Spelt out, so that an option that a later core adds is declined.
TRAINING_FEATURES = frozenset(
    {"backward", "packed", "window", "key_range", "softcap", "sinks", "deterministic"}
    | {"bias", "bias_grad", "alibi", "dropout", "block_mask", "latent"}
)
SERVING_FEATURES = frozenset({"kv_cache", "paged", "fp8_kv", "fp8_q"})


class KernelBackend(Backend):
    api_version = API_VERSION
    capabilities: str  # those that `runs_on` accepts, in words
    max_head_dims = (MAX_HEAD_DIM, MAX_HEAD_DIM)  # of q and k, and of v

    @abstractmethod
    def runs_on(self, capability: tuple[int, int]) -> bool: ...

    def decline(self, problem: Problem, device: Device) -> str | None:
        if device.type != "cuda":
            return f"the tensors are on {device.type}, but must be on a CUDA device"
        if not self.runs_on(device.capability):
            given = "{}.{}".format(*device.capability)
            return f"the GPU has compute capability {given}, but must have {self.capabilities}"
        if problem.dtype not in (torch.bfloat16, torch.float16):
            return f"the dtype of q, k and v is {problem.dtype}, but must be bfloat16 or float16"
        if problem.features >= {"block_mask", "fp8_kv"}:
            return "no kernel takes a mask beside FP8 keys and values"
        dims = {"q and k": problem.head_dim, "v": problem.head_dim_v}
        for (name, dim), limit in zip(dims.items(), self.max_head_dims, strict=True):
            if not 1 <= dim <= limit:
                return f"the head dim of {name} is {dim}, but must be from 1 to {limit}"
        return None
