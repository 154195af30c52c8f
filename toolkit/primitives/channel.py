"""Rings of shared-memory buffers that pass data from one warp role to another."""

from dataclasses import dataclass, replace
from typing import Any, TypeVar

import cutlass
from cutlass import Boolean, Int32, Int64, cute, extract_mlir_values, new_from_mlir_values

from .memory import load, pointer, shared_base, store
from .scalar import divide, ptx
from .shared_memory import BARRIER_BYTES, SharedMemory
from .tma import make_visible_to_async_readers

Message = TypeVar("Message")


@dataclass(frozen=True)
class Channel:
    """A ring and its barriers. Both ends count the items, and name one by its number.

    A writer calls `acquire`, then `publish` or `expect`. A reader calls `wait`, then `release`.
    Whole warps make these calls, and each warp is one arrival.
    """

    buffers: Int32
    barriers: Int32
    stages: int
    stage_bytes: int
    writers: int
    readers: int
    fenced: bool = False  # it is filled by cp.async and read by tensor cores

    @staticmethod
    def of(memory: SharedMemory, name: str, readers: int, writers: int = 1) -> "Channel":
        buffers, barriers = (shared_base() + at[name] for at in (memory.buffers, memory.barriers))
        return Channel(buffers, barriers, *memory.rings[name], writers, readers)

    def part(self, index: Int32 | int, parts: int) -> "Channel":
        """One of several independent rings that share this one's stages evenly."""
        stages = self.stages // parts
        return replace(
            self,
            buffers=self.buffers + index * stages * self.stage_bytes,
            barriers=self.barriers + index * 2 * stages * BARRIER_BYTES,
            stages=stages,
        )

    def initialise(self) -> None:
        for stage in range(self.stages):
            cute.arch.mbarrier_init(self.full(Int32(stage)), self.writers)
            cute.arch.mbarrier_init(self.empty(Int32(stage)), self.readers)

    def buffer(self, item: Int32) -> Int32:
        return self.buffers + self._stage(item) * self.stage_bytes

    def full(self, item: Int32) -> cute.Pointer:
        return pointer(self.barriers + self._stage(item) * BARRIER_BYTES, Int64)

    def empty(self, item: Int32) -> cute.Pointer:
        return pointer(self.barriers + (self.stages + self._stage(item)) * BARRIER_BYTES, Int64)

    def acquire(self, item: Int32) -> Int32:
        cute.arch.mbarrier_wait(self.empty(item), self._phase(item) ^ 1)
        return self.buffer(item)

    def publish(self, item: Int32) -> None:
        cute.arch.sync_warp()
        _arrive(self.full(item))

    def expect(self, item: Int32, size: Any = None) -> None:
        """Publish the item once this many bytes of asynchronous copies have landed."""
        with cute.arch.elect_one():
            size = self.stage_bytes if size is None else size
            cute.arch.mbarrier_arrive_and_expect_tx(self.full(item), size)

    def publish_copies(self, item: Int32) -> None:
        """Publish the item once this warp's cp.async have landed."""
        self.await_copies(item)
        self.publish(item)

    def await_copies(self, item: Int32) -> None:
        """Before the item is published: make readers wait for this warp's cp.async too."""
        ptx("cp.async.mbarrier.arrive.shared.b64 [{$r0}];", Int32(self.full(item).toint()))

    def wait(self, item: Int32) -> Int32:
        cute.arch.mbarrier_wait(self.full(item), self._phase(item))
        if self.fenced:
            make_visible_to_async_readers()
        return self.buffer(item)

    def release(self, item: Int32) -> None:
        cute.arch.sync_warp()
        _arrive(self.empty(item))

    @cute.jit
    def release_if(self, condition: Boolean, item: Int32) -> None:
        if condition:
            self.release(item)

    def send(self, item: Int32, message: Any) -> None:
        """Pass a nest of named tuples of Int32."""
        buffer = self.acquire(item)
        words = extract_mlir_values(message)
        assert 4 * len(words) <= self.stage_bytes
        with cute.arch.elect_one():
            for i, word in enumerate(words):
                store(buffer + 4 * i, [Int32(word)])
        self.publish(item)

    def receive(self, item: Int32, like: Message) -> Message:
        buffer = self.wait(item)
        count = len(extract_mlir_values(like))
        words = [word for at in range(0, 4 * count, 16) for word in load(buffer + at, Int32, 4)]
        uniform = [cute.arch.make_warp_uniform(word).ir_value() for word in words[:count]]
        self.release(item)
        message: Message = new_from_mlir_values(like, uniform)
        return message

    def _stage(self, item: Int32) -> Int32:
        return divide(item, self.stages)[1]

    def _phase(self, item: Int32) -> Int32:
        return divide(item, self.stages)[0] & 1


@cute.jit
def open_channels(channels: tuple[Channel, ...]) -> None:
    """Initialise the barriers. Every thread of the block calls this before it takes its role."""
    if cute.arch.thread_idx()[0] == 0:
        _initialise(channels)
    cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()


@cute.jit
def pass_over(channels: tuple[Channel, ...], first: Int32, end: Int32) -> None:
    """Take and release items that this warp does not need."""
    for item in cutlass.range(first, end, unroll=1):
        _pass_over(channels, item)


def _pass_over(channels: tuple[Channel, ...], item: Int32) -> None:
    for channel in channels:
        channel.wait(item)
        channel.release(item)


def _initialise(channels: tuple[Channel, ...]) -> None:
    for channel in channels:
        channel.initialise()


def _arrive(barrier: cute.Pointer) -> None:
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive(barrier)
