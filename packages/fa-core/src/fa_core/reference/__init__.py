"""The reference backend: plain PyTorch, for any device and floating-point dtype."""

from fa_core.reference.plan import ReferenceBackend

backend = ReferenceBackend()

__all__ = ["backend"]
