"""Forks while another thread compiles. That compile `ends` by itself, or `waits` for the fork."""

import fcntl
import os
import signal
import sys
import threading

from fa_core.backend import compiler as cache
from fa_core.backend.store import cache_directory

from .adder import Adder, add_to_ten


def main(waits):
    started, forked, program = threading.Event(), threading.Event(), Adder.program

    def announced(self):
        started.set()
        if waits:
            forked.wait()
        return program(self)

    Adder.program = announced
    if waits:
        cache._compiler_lock.patience = 0
    compiler = threading.Thread(target=add_to_ten, args=(1,))
    compiler.start()
    started.wait()
    reader, writer = os.pipe()
    child = os.fork()
    signal.alarm(200)  # so that a hang leaves no process behind
    forked.set()
    if not child:
        os.read(reader, 1)
        print(add_to_ten(1), add_to_ten(2), flush=True)
        os._exit(0)

    compiler.join()
    (path,) = cache_directory().glob("*.lock")
    with path.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    print("unlocked", flush=True)
    os.write(writer, b".")
    os.waitpid(child, 0)


if __name__ == "__main__":
    main(sys.argv[1] == "waits")
