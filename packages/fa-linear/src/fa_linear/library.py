"""The namespace of this package's ops, `torch.ops.fa_linear`."""

from __future__ import annotations

import torch

library = torch.library.Library("fa_linear", "DEF")
