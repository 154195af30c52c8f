"""Run the attention of transformers models on fa: `register()`, then `"fa_core"`."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

import transformers
from packaging.version import Version
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from fa_core.integrations.transformers import attention, hybrids, keywords, masks, models, packing
from fa_core.integrations.transformers.paged import take_over_continuous_batching

__all__ = ["register"]

_OLDEST, _NEWEST_TESTED = "5.17.0", "5.27.1"


def register(
    *, packing_by_positions: bool | None = None, ignored_arguments: Iterable[str] = ()
) -> None:
    """Make `attn_implementation="fa_core"` available. Calling it again only applies the options.

    With that implementation, delta-rule layers, such as Qwen3.5's and Kimi Linear's, run on
    fa-linear, if it is installed. Models with another implementation compute what they did before.

    Args:
        packing_by_positions: Whether `position_ids` that restart mark packed sequences. They do
            until this is set to False. None keeps the setting.
        ignored_arguments: Keywords that your model passes down to its layers and that do not
            concern attention. Those that fa does not know are otherwise refused.
    """
    if packing_by_positions is not None and not isinstance(packing_by_positions, bool):
        raise TypeError(f"packing_by_positions must be a bool, got {packing_by_positions!r}")
    _check_release(transformers.__version__)
    keywords.ignore(ignored_arguments)
    if packing_by_positions is not None:
        packing.by_positions = packing_by_positions
    AttentionInterface.register(models.NAME, attention.forward)
    AttentionMaskInterface.register(models.NAME, masks.create)
    models.wrap(masking_utils, "and_masks", masks.telling_bands_apart)
    models.watch_choice_of_attention()
    hybrids.reroute_linear_attention()
    take_over_continuous_batching()


def _check_release(release: str) -> None:
    if Version(release).release < Version(_OLDEST).release:
        raise ImportError(f"fa_core needs transformers {_OLDEST} or later, found {release}")
    if Version(release) > Version(_NEWEST_TESTED):
        warnings.warn(
            f"fa_core is tested with transformers {_OLDEST} to {_NEWEST_TESTED}, not with "
            f'{release}: compare your model with attn_implementation="eager"',
            stacklevel=3,
        )
