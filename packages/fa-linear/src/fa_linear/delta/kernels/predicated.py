"""Accesses to global memory that some lanes skip, without a branch."""

from typing import Any

from cutlass import Boolean, Int32, Int64, cute

from fa_linear._toolkit.primitives.scalar import ptx, select


def load_or_zero(wanted: Boolean, address: Int64, dtype: Any, count: int = 1) -> list[Any]:
    """Read 32-bit values from global memory in one access, unless the address is not wanted."""
    targets = [f"{{$w{i}}}" for i in range(count)]
    form = f"v{count}.b32 {{{', '.join(targets)}}}" if count > 1 else f"b32 {targets[0]}"
    zeros = "".join(f"mov.b32 {target}, 0; " for target in targets)
    code = f"{{ .reg .pred p; setp.ne.b32 p, {{$r1}}, 0; {zeros}@p ld.global.{form}, [{{$r0}}]; }}"
    loaded = ptx(code, address, select(wanted, Int32(1), 0), results=(dtype,) * count)
    return list(loaded) if count > 1 else [loaded]


def copy_if(target: Int32, source: Int64, wanted: Boolean, size: Int32 | int = 16) -> None:
    """Start copying `size` of 16 bytes and zero the rest. L2 fetches the whole line."""
    cute.arch.inline_ptx(
        "cp.async.cg.shared.global.L2::128B [{$r0}], [{$r1}], 16, {$r2};",
        read_only_args=[target, source, Int32(size)],
        predicate=wanted,
    )


def store_low_half_if(wanted: Boolean, address: Int64, word: Int32) -> None:
    code = "st.global.b16 [{$r0}], {$r1};"
    cute.arch.inline_ptx(code, read_only_args=[address, word], predicate=wanted)
