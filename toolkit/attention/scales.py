"""The scales of FP8 tensors, as kernels read them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64

from ..primitives import symbolic
from ..primitives.memory import load_or
from ..primitives.scalar import rounded_product
from .arguments import KernelScale
from .features import Features


class Scales(NamedTuple):
    q: KernelScale
    k: KernelScale
    v: KernelScale

    @staticmethod
    def declared(features: Features) -> tuple[Any, ...]:
        return symbolic.scalars(KernelScale() * 3) if features.fp8_kv else ()

    @staticmethod
    def take(features: Features, arguments: Iterator[Any]) -> Any:
        """None if nothing is FP8."""
        if not features.fp8_kv:
            return None
        return Scales(*(symbolic.take(KernelScale, arguments) for _ in range(3)))

    def of_scores(self, sequence: Int32, kv_head: Int32) -> Float32:
        return value_of(self.q, sequence, kv_head) * value_of(self.k, sequence, kv_head)


def value_of(scale: KernelScale, sequence: Int32, kv_head: Int32) -> Float32:
    index = Int64(sequence) * scale.sequence_stride + Int64(kv_head) * scale.head_stride
    return rounded_product(load_or(Float32(1), scale.address, index), scale.factor)
