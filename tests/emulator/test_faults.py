"""The interpreter gives a sound kernel's result, and shows each kind of fault."""

from dataclasses import dataclass

import pytest
import torch
from cutlass import Int32, Int64, cute

from fa_core.backend import Kernel
from fa_sm90._toolkit.primitives import symbolic
from fa_sm90._toolkit.primitives.memory import address_of, shared_base
from fa_sm90._toolkit.primitives.scalar import ptx, thread_index

pytestmark = pytest.mark.slow  # the first one builds the interpreter

THREADS = 256
# Each thread passes a word to one in another warp. $r0 is its address in global memory, $r1 that of
# its place in shared memory, and $r2 the other thread's place.
COPY = "cp.async.ca.shared.global [{$r1}], [{$r0}], 4; cp.async.commit_group;"
WAIT, BARRIER = "cp.async.wait_group 0;", "bar.sync 0;"
PASS_ON = "{ .reg .b32 x; ld.shared.b32 x, [{$r2}]; st.global.b32 [{$r0}], x; }"


@dataclass(frozen=True)
class Snippet:
    code: str
    name = "snippet"

    def program(self):
        code = self.code

        @cute.kernel
        def run(words):
            own, other = (shared_base() + 4 * (thread_index() ^ flip) for flip in (0, THREADS - 1))
            ptx(code, address_of(words) + Int64(4 * thread_index()), own, other)

        @cute.jit
        def launch(words, stream):
            run(words).launch(grid=1, block=THREADS, smem=4 * THREADS, stream=stream)

        return launch, (symbolic.vector(Int32), symbolic.current_stream())


@pytest.fixture
def passes_words(tmp_path, monkeypatch):
    from . import library

    monkeypatch.setenv("FA_CACHE_DIR", str(tmp_path))
    library.interpreter().describe_gpu(1, 4 * THREADS)

    def run(code):
        words = torch.arange(THREADS, dtype=torch.int32)
        library.launcher(Kernel(Snippet(code), "sm_90a"))(words)
        return words.tolist() == list(reversed(range(THREADS)))

    return run


def test_a_sound_kernel(passes_words):
    assert passes_words(COPY + WAIT + BARRIER + PASS_ON)


@pytest.mark.parametrize("kept", [WAIT, BARRIER], ids=["no barrier", "no wait"])
def test_a_missing_wait_gives_wrong_values(passes_words, kept):
    assert not passes_words(COPY + kept + PASS_ON)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("st.global.b32 [{$r0}+4], {$r1};", "1024 bytes from the start of an allocation of 1024"),
        ("st.global.b32 [{$r0}+2], {$r1};", "not a multiple of 4"),
        ("st.shared.b32 [{$r1}+4], {$r2};", "out of bounds"),
        ("bar.sync 1, 512;", "deadlock"),
        ("{ .reg .b32 x; brev.b32 x, {$r1}; }", "not emulated"),
    ],
)
def test_a_fault_is_named(passes_words, code, message):
    with pytest.raises(RuntimeError, match=message):
        passes_words(code)
