"""P and dS of the backward in packed arithmetic. Options that need more take the shared code."""

from cutlass import cute

from fa_sm100._toolkit.attention import score_gradients as shared
from fa_sm100._toolkit.primitives import fragment
from fa_sm100._toolkit.primitives.memory import registers
from fa_sm100.pairs import assign, pairs_of
from fa_sm100.tcgen05 import TensorCore


def paired_probs(core: TensorCore, step: shared.ScoreGradients, scores: cute.Tensor) -> cute.Tensor:
    """As `step.probs`."""
    if step.modifiers is not None or step.score.to_tanh is not None:
        return step.probs(scores)
    step.mask()
    with_lse = zip(pairs_of(core, scores), pairs_of(core, step.of_rows("lse")), strict=True)
    assign(scores, [pair.fma(step.score.to_exponent, -lse).exp2() for pair, lse in with_lse])
    return _narrowed(step, scores)


def paired_dscores(
    core: TensorCore, step: shared.ScoreGradients, scaled_probs: cute.Tensor, dprobs: cute.Tensor
) -> cute.Tensor:
    """As `step.dscores`."""
    if step.modifiers is not None:
        return step.dscores(scaled_probs, dprobs)
    pairs, delta = pairs_of(core, dprobs), pairs_of(core, step.of_rows("delta"))
    shared.score_gradients(pairs_of(core, scaled_probs), pairs, delta)
    assign(dprobs, pairs)
    return _narrowed(step, dprobs)


def _narrowed(step: shared.ScoreGradients, exact: cute.Tensor) -> cute.Tensor:
    operand = registers(cute.size(exact), step.dtype)
    fragment.narrow(exact, operand)
    return operand
