"""Keeps daemon threads out of an array's export while the interpreter exits.

An export is the one place where Python code runs beneath Rust's. Before 3.14, CPython ends a daemon thread by
unwinding it wherever it asks for the GIL, and that aborts the process if Rust is on its stack.
"""

import atexit
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

PATIENCE_SECONDS = 2

_exporting: set[object] = set()
_exiting = threading.Event()


@atexit.register
def _wait_for_exports() -> None:
    _exiting.set()
    deadline = time.monotonic() + PATIENCE_SECONDS
    while _exporting and time.monotonic() < deadline:
        time.sleep(0.001)


@contextmanager
def held_off() -> Iterator[None]:
    """The exit waits for this block. Once it has begun, a daemon thread ends here instead."""
    _exporting.add(export := object())
    try:
        if _exiting.is_set() and threading.current_thread().daemon:
            raise SystemExit
        yield
    finally:
        _exporting.discard(export)
