"""Sharding rules, by which the single-device ops take DTensors. `import_hook` loads them."""

# First, so that the hook never meets a half-imported module of this package.
import torch.distributed.tensor  # noqa: F401
