"""The call of a model that is under way, for the functions that transformers calls within it.

Many models pass `position_ids` neither to their mask nor to their attention function. The mask
function therefore looks them up here, and the mask carries the packing to the layers.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fa_core.integrations.transformers import encoding, families, packing


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: ModelCall | None = None


_thread = _Thread()


class ModelCall:
    def __init__(self, config: Any, inputs: Mapping[str, Any]) -> None:
        self.config, self.inputs = config, inputs
        self.is_kept_apart = False  # whether the packing has reached the attention
        self.mask: Any = inputs.get("attention_mask")
        tokens = inputs.get("input_ids")
        tokens = inputs.get("inputs_embeds") if tokens is None else tokens
        # Towers get the text's arguments too, which are not about their tokens.
        is_text = isinstance(tokens, Tensor) and tokens.ndim > 1 and not families.is_tower(config)
        self.tokens: Tensor | None = tokens if is_text else None
        self._starts: list[Tensor | None] = []

    def starts(self) -> Tensor | None:
        """Found on demand, because a model's outer shells only pass their arguments on."""
        if not self._starts:
            self._starts.append(self._find_starts())
        return self._starts[0]

    def is_marked(self) -> bool:
        marks = ("position_ids", "seq_idx", "cu_seq_lens_q")
        return self.tokens is not None and any(self.inputs.get(x) is not None for x in marks)

    def has_dense_mask(self) -> bool:
        mask = self.mask
        return isinstance(mask, Tensor) and mask.ndim == 4 and not encoding.is_ours(mask)

    def has_finished_mask(self) -> bool:
        mask = self.mask
        return isinstance(mask, Mapping) or (isinstance(mask, Tensor) and mask.ndim == 4)

    def is_about(self, config: Any, batch: int, seq: int) -> bool:
        """Whether a mask for this config and these queries is one for the call's tokens."""
        if self.tokens is None or self.tokens.shape[0] != batch or self.tokens.shape[1] != seq:
            return False
        return config is self.config or config is getattr(self.config, "text_config", None)

    def _find_starts(self) -> Tensor | None:
        if self.tokens is None:
            return None
        batch, seq = self.tokens.shape[:2]
        # Whoever writes a dense mask may well restart positions for a shared prefix.
        positions = None if self.has_dense_mask() else self.inputs.get("position_ids")
        return packing.find_starts(batch, seq, positions, self.inputs, self._real_tokens(seq))

    def _real_tokens(self, seq: int) -> Tensor | None:
        # `generate` prepares the masks of a static cache.
        counts = self.mask.get("indexed_attention") if isinstance(self.mask, Mapping) else None
        if isinstance(counts, Tensor) and counts.ndim == 2:  # an indexer's, of real tokens so far
            return counts[:, -seq - 1 :].diff() > 0
        for mask in self.mask.values() if isinstance(self.mask, Mapping) else [self.mask]:
            if isinstance(mask, Tensor) and encoding.is_ours(mask):
                return encoding.real_queries(mask, seq)
            if isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] >= seq:
                return mask[:, -seq:]
        return None


def current() -> ModelCall | None:
    return _thread.call


def make_current(call: ModelCall | None) -> None:
    _thread.call = call
