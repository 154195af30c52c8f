"""From a fragment of scores and of dP to P and dS, whether its rows are queries or keys."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, cute

from ..primitives import fragment
from ..primitives.branches import keep_branch
from ..primitives.memory import registers
from .modifiers import ScoreIndex
from .softmax import ScoreTransform, cap_derivative


class ScoreGradients(NamedTuple):
    """The functions run where their results are needed, so that none holds registers before."""

    score: ScoreTransform
    modifiers: Any
    dtype: Any
    mask: Callable[[], None]
    indices: Callable[[], list[ScoreIndex]]
    of_rows: Callable[[str], list[Float32]]  # each score's "lse" or "delta"
    has_large_lse: Callable[[], Boolean]  # for the whole warp. Then "lse" is 0
    staged_bias: Any = None

    def probs(self, scores: cute.Tensor) -> cute.Tensor:
        """P. The scores become scaled probs, for `dscores`."""
        probs, size = registers(cute.size(scores), self.dtype), cute.size(scores)
        self.score.cap(scores)
        if self.modifiers is None:
            self.mask()
            self.score.recompute_probs(scores, self.of_rows("lse"), probs)
            return probs
        modifiers, caps = self.modifiers, None
        if self.score.to_tanh is not None:
            caps = [cap_derivative(scores[i]) for i in range(size)]
        modifiers.add_to(scores, self.indices(), self.staged_bias)
        self.mask()
        _when(self.has_large_lse(), lambda: modifiers.normalise_exactly(scores, self.indices()))
        modifiers.recompute_probs(scores, self.of_rows("lse"), caps, self.indices(), probs)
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


def score_gradients(scaled_probs: Any, dprobs: Any, delta: list[Any]) -> None:
    """Turn dP into dS in place, given the delta of each. The items may be pairs of values."""
    for i, row_delta in enumerate(delta):
        dprobs[i] = scaled_probs[i] * (dprobs[i] - row_delta)


@cute.jit
def _when(condition: Boolean, action: Callable[[], None]) -> None:
    if condition:
        keep_branch()
        action()
