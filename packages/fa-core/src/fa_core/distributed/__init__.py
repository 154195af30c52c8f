"""Attention over a sequence that is sharded among the ranks of a process group."""

from fa_core.distributed.api import attention, shard, unshard

__all__ = ["attention", "shard", "unshard"]
