"""The arithmetic of one key channel over the 16 tokens of a subchunk. It serves any kind of number.

Two tokens meet at the level at which halving the subchunk first parts them. The decay between them
is the earlier one's until that cut, times the later one's since it. Both are products of `exp(g)`,
so neither exceeds 1, and nothing is divided or subtracted.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import mul
from typing import Any

from fa_linear.delta.kernels.layouts import SUBTILE

Number = Any
Numbers = list[Number]
# For a token and some up to it: the gradients of its q's and k's products with their written keys.
PairGradients = Callable[[int, range], tuple[Numbers, Numbers]]

TOKENS = range(SUBTILE)
LEVELS = range(SUBTILE.bit_length() - 1)


def halves(level: int) -> Iterator[tuple[range, range]]:
    """The earlier and the later tokens of each cut."""
    size = 1 << level
    for cut in range(size, SUBTILE, 2 * size):
        yield range(cut - size, cut), range(cut, cut + size)


def since_start(decays: Sequence[Number], tokens: range = TOKENS) -> Numbers:
    """For each token, the decay from before the first up to and including its own."""
    return list(accumulate((decays[t] for t in tokens), mul))


def until_end(decays: Sequence[Number], tokens: range = TOKENS) -> Numbers:
    """For each token, the decay of those after it."""
    return [*reversed(list(accumulate((decays[t] for t in reversed(tokens[1:])), mul))), 1.0]


@dataclass(frozen=True)
class ChannelGradients:
    """A channel's values by token, and the gradients to which `add_*` adds.

    A key acts twice: it reads the state, and times its strength it is `written`. A token's g is in
    every term that goes from before it to it or beyond. So dg adds up only terms that carry its
    decay, and nothing has to cancel.
    """

    q: Numbers
    k: Numbers
    written: Numbers
    decays: Numbers
    dq: Numbers
    dk: Numbers
    dwritten: Numbers
    dg: Numbers

    def add_arriving(self, dq: Numbers, dk: Numbers) -> None:
        """Given the gradients of q and k as decayed since the subchunk's start."""
        from_here_on: Number = 0.0
        for t, factor in reversed(list(enumerate(since_start(self.decays)))):
            from_here_on = self._arrive(t, factor * dq[t], factor * dk[t], from_here_on)

    def add_leaving(self, dwritten: Numbers, tokens: range = TOKENS) -> None:
        """Given the gradients of these tokens' written keys as decayed until after the last."""
        from_before: Number = 0.0
        factors = until_end(self.decays, tokens)
        for t, term in zip(tokens, map(mul, factors, dwritten), strict=True):
            self.dwritten[t] += term
            self.dg[t] += from_before
            from_before = from_before + self.written[t] * term

    def add_own_scores(self, pair_gradients: PairGradients) -> None:
        """A token's query meets its own key undecayed."""
        for t in TOKENS:
            (dscore,), _ = pair_gradients(t, range(t, t + 1))
            self.dq[t] += dscore * self.written[t]
            self.dwritten[t] += dscore * self.q[t]

    def add_level(self, level: int, pair_gradients: PairGradients) -> None:
        for earlier, later in halves(level):
            self._add_cut(earlier, later, pair_gradients)

    def _add_cut(self, earlier: range, later: range, pair_gradients: PairGradients) -> None:
        written = list(
            map(mul, (self.written[t] for t in earlier), until_end(self.decays, earlier))
        )
        dwritten: Numbers = [0.0] * len(earlier)
        from_here_on: Number = 0.0
        for t, factor in reversed(list(zip(later, since_start(self.decays, later), strict=True))):
            dscores, dsystem = pair_gradients(t, earlier)
            dq, dk = (factor * sum(map(mul, row, written)) for row in (dscores, dsystem))
            from_here_on = self._arrive(t, dq, dk, from_here_on)
            q, k = self.q[t] * factor, self.k[t] * factor
            terms = zip(dwritten, dscores, dsystem, strict=True)
            dwritten = [total + dscore * q + dentry * k for total, dscore, dentry in terms]
        self.add_leaving(dwritten, earlier)

    def _arrive(self, t: int, dq: Number, dk: Number, after: Number) -> Number:
        """Return the sum of the terms that reach this token or, as `after` has, a later one."""
        self.dq[t] += dq
        self.dk[t] += dk
        terms = after + self.q[t] * dq + self.k[t] * dk
        self.dg[t] += terms
        return terms
