"""Compiled kernels on disk: checksummed files in a private directory, published by rename."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import tempfile
from collections.abc import Iterator
from io import FileIO
from pathlib import Path

from fa_core.backend.forking import at_fork

_CHECKSUM_BYTES = hashlib.sha256().digest_size

_lock_files: set[FileIO] = set()


def _close_lock_files() -> None:
    """A child's copy of a locked file would keep it locked if the parent were killed."""
    while _lock_files:
        _lock_files.pop().close()


at_fork(after_in_child=_close_lock_files)


def cache_directory() -> Path:
    """Where kernels are kept: under `FA_CACHE_DIR`, or else the XDG cache directory."""
    if chosen := os.environ.get("FA_CACHE_DIR"):
        return Path(chosen).expanduser() / "kernels"
    xdg = os.environ.get("XDG_CACHE_HOME", "")
    root = xdg if os.path.isabs(xdg) else os.path.expanduser("~/.cache")
    return Path(root) / "fa" / "kernels"


class Entry:
    """One object file. Its checksum is a trailer, which the loader does not read."""

    def __init__(self, name: str) -> None:
        self.path = cache_directory() / f"{name}.o"

    def is_intact(self) -> bool:
        try:
            _require_private(self.path.parent)
            data = self.path.read_bytes()
        except OSError:
            return False
        return hashlib.sha256(data[:-_CHECKSUM_BYTES]).digest() == data[-_CHECKSUM_BYTES:]

    def write(self, code: bytes) -> None:
        self._prepare_directory()
        descriptor, partial = tempfile.mkstemp(dir=self.path.parent, suffix=".partial")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(code + hashlib.sha256(code).digest())
            os.replace(partial, self.path)
        except BaseException:
            os.unlink(partial)
            raise

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Make all others wait for this entry. It only saves work, so it may fail."""
        import fcntl  # POSIX only, like the DSL; the rest of this module is imported anywhere

        def release(lock: FileIO) -> None:
            if not lock.closed:  # as it is in a child
                fcntl.flock(lock, fcntl.LOCK_UN)  # closing would not, while a copy is open

        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                self._prepare_directory()
                lock = stack.enter_context(FileIO(self.path.with_suffix(".lock"), "a"))
                _lock_files.add(lock)
                stack.callback(_lock_files.discard, lock)
                fcntl.flock(lock, fcntl.LOCK_EX)
                stack.callback(release, lock)
            yield

    @contextlib.contextmanager
    def reservation(self) -> Iterator[FileIO | None]:
        """A locked file for the one child that is to build this entry, or None if another has it.

        Unlike `locked`, it makes nobody wait.
        """
        import fcntl

        self._prepare_directory()
        with FileIO(self.path.with_suffix(".reserved"), "a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield None
            else:
                yield lock

    def _prepare_directory(self) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _require_private(self.path.parent)


def _require_private(directory: Path) -> None:
    # Entries are machine code that this process will run.
    status = directory.stat()
    if status.st_uid not in (os.geteuid(), 0) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"another user can write to {directory}")
