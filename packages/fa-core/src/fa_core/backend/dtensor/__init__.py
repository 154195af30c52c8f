"""Letting single-device ops take DTensors. Load sharding rules through `import_hook`."""

# First, so that the hook never meets a half-imported module of this package.
import torch.distributed.tensor  # noqa: F401
