"""The arguments that both programs of a call on a KV cache begin with."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from cutlass import Int32, Int64, cute

from ..attention import symbolic
from ..attention.features import Features
from ..attention.inputs import AttentionInputs, batched
from ..attention.modifiers import Modifiers
from ..attention.scales import Scales
from ..attention.softmax import ScoreTransform
from ..primitives.memory import address_of
from ..primitives.symbolic import scratch_bytes
from .call import Requests


class SharedArguments(NamedTuple):
    inputs: AttentionInputs  # k and v are the caches
    score: ScoreTransform
    modifiers: Any
    scales: Any
    out: cute.Tensor
    lse: cute.Tensor
    table: Int64  # of the requests

    @staticmethod
    def declared(features: Features) -> tuple[Any, ...]:
        return (
            *symbolic.call(features),
            *symbolic.modifiers(features, cache=True),
            *Scales.declared(features),
            symbolic.rows(features, features.head_dim_v),
            symbolic.lse(features),
            scratch_bytes(),
        )

    @staticmethod
    def split(
        features: Features, arguments: tuple[Any, ...]
    ) -> tuple["SharedArguments", Iterator[Any]]:
        """These, and the arguments after them."""
        inputs, others = AttentionInputs.split(arguments)
        score, modifiers, others = Modifiers.split(inputs, features, others)
        rest = iter(others)
        scales = Scales.take(features, rest)
        results = batched(next(rest), 4), batched(next(rest), 3), address_of(next(rest))
        return SharedArguments(inputs, score, modifiers, scales, *results), rest

    def requests(self, count: Int32) -> Requests:
        inputs = self.inputs
        return Requests(self.table, count, inputs.q.shape[1], inputs.cu_seqlens_q is not None)
