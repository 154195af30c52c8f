"""A processor as plain data, so that planning and compiling need no GPU."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Device:
    type: str
    capability: tuple[int, int] = (0, 0)

    @staticmethod
    def of(device: torch.device) -> Device:
        if device.type != "cuda":
            return Device(device.type)
        if torch.version.hip:  # ROCm calls its GPUs "cuda", with capabilities like NVIDIA's
            return Device("hip")
        return Device("cuda", torch.cuda.get_device_capability(device))

    @property
    def arch(self) -> str:
        """The compiler's target, such as `sm_90a`."""
        major, minor = self.capability
        return f"sm_{major}{minor}{'a' if major >= 9 else ''}"
