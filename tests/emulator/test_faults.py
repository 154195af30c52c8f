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
# Each thread passes a word to one in another warp. `own` and `other` are their places in shared
# memory.
NAMES = """.reg .b64 word; .reg .b32 own, other, x;
    mov.b64 word, {$r0}; mov.b32 own, {$r1}; mov.b32 other, {$r2};"""
COPY = "cp.async.ca.shared.global [own], [word], 4; cp.async.commit_group;"
WAIT, BARRIER = "cp.async.wait_group 0;", "bar.sync 0;"
PASS_ON = "ld.shared.b32 x, [other]; st.global.b32 [word], x;"


@dataclass(frozen=True)
class Snippet:
    code: str
    name = "snippet"

    def program(self):
        code = f"{{ {NAMES} {self.code} }}"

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
        ("st.global.b32 [word+4], own;", "1024 bytes from the start of an allocation of 1024"),
        ("st.global.b32 [word+2], own;", "not a multiple of 4"),
        ("st.shared.b32 [own+4], other;", "shared address 2048 is out of bounds"),
        ("bar.sync 1, 512;", "deadlock"),
        ("brev.b32 x, own;", "not emulated"),
    ],
)
def test_a_fault_is_named(passes_words, code, message):
    with pytest.raises(RuntimeError, match=message):
        passes_words(code)
