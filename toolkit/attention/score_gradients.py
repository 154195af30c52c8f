"""From a fragment of scores and of dP to P and dS, whether its rows are queries or keys."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass import Float32, cute

from ..primitives import fragment
from ..primitives.memory import registers
from .modifiers import ScoreIndex
from .softmax import ScoreTransform, cap_derivative, score_gradients


class ScoreGradients(NamedTuple):
    """The functions run where their results are needed, so that none holds registers before."""

    score: ScoreTransform
    modifiers: Any
    dtype: Any
    mask: Callable[[], None]
    indices: Callable[[], list[ScoreIndex]]
    of_rows: Callable[[str], list[Float32]]  # each score's "lse" or "delta"

    def probs(self, scores: cute.Tensor) -> cute.Tensor:
        """P. The scores become scaled probs, for `dscores`."""
        probs, size = registers(cute.size(scores), self.dtype), cute.size(scores)
        self.score.cap(scores)
        if self.modifiers is None:
            self.mask()
            self.score.recompute_probs(scores, self.of_rows("lse"), probs)
            return probs
        indices, caps = self.indices(), None
        if self.score.to_tanh is not None:
            caps = [cap_derivative(scores[i]) for i in range(size)]
        self.modifiers.to_exponents(scores, indices)
        self.mask()
        self.modifiers.recompute_probs(scores, caps, indices, probs)
        return probs

    def dscores(self, scaled_probs: cute.Tensor, dprobs: cute.Tensor) -> cute.Tensor:
        if self.modifiers is None:
            score_gradients(scaled_probs, dprobs, self.of_rows("delta"))
        else:
            are_pairs = self.score.to_tanh is not None and self.modifiers.given.dbias is not None
            indices, pair = self.indices(), self.dtype if are_pairs else None
            self.modifiers.score_gradients(
                scaled_probs, dprobs, indices, self.of_rows("delta"), pair
            )
        dscores = registers(cute.size(dprobs), self.dtype)
        fragment.narrow(dprobs, dscores)
        return dscores
