"""The fixtures with which tests/core watches the SDPA hook."""

from ..core.conftest import device, install, launches, on_hopper, sdpa_hook

__all__ = ["device", "install", "launches", "on_hopper", "sdpa_hook"]
