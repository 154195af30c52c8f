"""From a fragment of scores and of dP to P and dS, whether its rows are queries or keys."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass import Float32, cute

from ..primitives import fragment
from ..primitives.memory import registers
from .modifiers import Cell
from .softmax import Score, cap_derivative, score_gradients


class ScoreGradients(NamedTuple):
    """The functions run where their results are needed, so that none holds registers before."""

    score: Score
    modifiers: Any
    dtype: Any
    mask: Callable[[], None]
    cells: Callable[[], list[Cell]]
    of_rows: Callable[[str], list[Float32]]  # each score's "lse" or "delta"

    def weights(self, scores: cute.Tensor) -> cute.Tensor:
        """P. The scores become slopes, for `dscores`."""
        weights, size = registers(cute.size(scores), self.dtype), cute.size(scores)
        self.score.cap(scores)
        if self.modifiers is None:
            self.mask()
            self.score.weights_and_slopes(scores, self.of_rows("lse"), weights)
            return weights
        cells, caps = self.cells(), None
        if self.score.to_tanh is not None:
            caps = [cap_derivative(scores[i]) for i in range(size)]
        self.modifiers.to_exponents(scores, cells)
        self.mask()
        self.modifiers.weights_and_slopes(scores, caps, cells, weights)
        return weights

    def dscores(self, slopes: cute.Tensor, dweights: cute.Tensor) -> cute.Tensor:
        if self.modifiers is None:
            score_gradients(slopes, dweights, self.of_rows("delta"))
        else:
            are_pairs = self.score.to_tanh is not None and self.modifiers.given.dbias is not None
            cells, pair = self.cells(), self.dtype if are_pairs else None
            self.modifiers.score_gradients(slopes, dweights, cells, self.of_rows("delta"), pair)
        dscores = registers(cute.size(dweights), self.dtype)
        fragment.narrow(dweights, dscores)
        return dscores
