"""The checks that run inside the ops, where strides and values are known."""

from __future__ import annotations

from torch import Tensor

from fa_core.backend import Call, Rotary, capacity, sequences, slots
from fa_core.backend.slots import Request


def check_values(call: Call) -> None:
    """Raise for the first fault in the lengths or the page table. This waits for the device."""
    sequences.check("cu_seqlens_q", call.cu_seqlens_q, call.q.shape[0])
    writers: dict[tuple[int, int], int] = {}
    for request in slots.requests(call):
        _check_length(request, capacity(call))
        if call.page_table is not None and request.length + request.appended:
            _check_pages(call, call.page_table, request)
            _check_writes(call, request, writers)


def check_positions(rotary: Rotary, *positions: Tensor) -> None:
    """Raise for the first that the tables lack. This waits for the device."""
    rows = rotary.cos.shape[0]
    for given in positions:
        if outside := given[(given < 0) | (given >= rows)].tolist():
            raise ValueError(
                "rotary_cos and rotary_sin must have a row for each position, "
                f"but have {rows} rows and one position is {outside[0]}"
            )


def _check_length(request: Request, capacity: int) -> None:
    entry, _, length, appended = request
    if length < 0:
        raise ValueError(
            f"cache_seqlens must not be negative, but cache_seqlens[{entry}] is {length}"
        )
    if length + appended > capacity:
        raise ValueError(
            f"cache_seqlens and the appended rows must fit the capacity of {capacity}, "
            f"but cache_seqlens[{entry}] is {length} and {appended} rows are appended"
        )


def _check_pages(call: Call, page_table: Tensor, request: Request) -> None:
    page_count, page_size = call.k.shape[:2]
    used = -(-(request.length + request.appended) // page_size)
    for index, page in enumerate(page_table[request.entry, :used].tolist()):
        if not 0 <= page < page_count:
            raise ValueError(
                f"page_table must name one of the cache's {page_count} pages wherever a sequence "
                f"has keys, but page_table[{request.entry}, {index}] is {page}"
            )


def _check_writes(call: Call, request: Request, writers: dict[tuple[int, int], int]) -> None:
    entry, _, length, appended = request
    pages, rows, _ = slots.locate(call, entry, length, length + appended)
    for page, row in zip(pages.tolist(), rows.tolist(), strict=True):
        if (page, row) in writers:
            raise ValueError(
                f"page_table must give each appended row a slot of its own, but sequences "
                f"{writers[page, row]} and {entry} both write row {row} of page {page}"
            )
        writers[page, row] = entry
