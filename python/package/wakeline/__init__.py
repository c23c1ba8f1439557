"""Await the GPU work of PyTorch, CuPy, JAX, numba, cuda.core and pyopencl.

    await wakeline.ready(x)   # x: a stream, an event or an array
    wakeline.wait(x)          # the same for code that blocks

A wait learns how long the work takes, gives up the core for most of it, and spins only across its end.
"""

import math
import sys
import time
from collections.abc import Coroutine, Hashable
from typing import Any

from . import _loop, _native, _objects
from ._types import Device, DeviceError, Stats

__all__ = ["Device", "DeviceError", "Stats", "devices", "mark", "ready", "stats", "wait"]
__version__ = _native.VERSION


def _pending(key: Hashable) -> _native.Pending:
    if key is None:
        caller = sys._getframe(2)
        key = (caller.f_code.co_filename, caller.f_lineno)
    try:
        return _native.Pending(hash(key))
    except TypeError as error:
        raise TypeError(f"key must be hashable, such as a string or a tuple: {error}") from None


def ready(x: object, *, key: Hashable = None) -> Coroutine[Any, Any, None]:
    """Returns a coroutine that ends when the work that is queued on `x` now has finished.

    `x` is a stream, an event or an array. Work that is queued after this call is not waited for, even if the
    coroutine is awaited later or the event is recorded again. Cancelling it stops only the wait.

    Durations are learnt for each `key`, which defaults to the caller's line. Give one, such as the batch size,
    if one line awaits work of different lengths.

    Raises:
        DeviceError: The work failed.
        TypeError: `x` is of no type that is accepted.
        ValueError: `x` is closed, or is a stream that is capturing a graph.
        RuntimeError: This process is a fork of one that had used a driver through wakeline.

    >>> await wakeline.ready(torch.cuda.current_stream())  # doctest: +SKIP
    """
    pending = _pending(key)
    return _loop.ready(pending, _objects.add(pending, x))


def wait(x: object, timeout: float | None = None, *, key: Hashable = None) -> None:
    """Blocks until the work that is queued on `x` now has finished. Other threads run, and Ctrl-C interrupts it.

    It takes and raises what `ready` does.

    Raises:
        TimeoutError: The work had not finished after `timeout` seconds. It goes on, and may be waited for again.

    >>> wakeline.wait(event, timeout=5)  # doctest: +SKIP
    """
    if timeout is not None and math.isnan(timeout):
        raise ValueError("timeout must be a number of seconds or None, not NaN")
    start = time.monotonic()
    deadline = math.inf if timeout is None else start + timeout
    pending = _pending(key)
    try:
        for array in _objects.add(pending, x):
            while not _objects.is_computed(array):
                now = time.monotonic()
                if now >= deadline:
                    raise _timed_out(timeout)
                time.sleep(_objects.pause(now - start))
        if not pending.block(deadline - time.monotonic()):
            raise _timed_out(timeout)
    finally:
        pending.close()


def _timed_out(timeout: float | None) -> TimeoutError:
    return TimeoutError(f"the work had not finished after {timeout} s")


def mark(stream: object) -> None:
    """Says that the work on `stream` is nearly done at this point, which helps where its length is unpredictable.

    The next wait for the stream parks until the device gets here, and then has only the rest to forecast. Leave
    a few hundred microseconds of steady work after the mark. It changes no result.

    >>> run_layers(); wakeline.mark(stream); sample(); await wakeline.ready(stream)  # doctest: +SKIP
    """
    _objects.mark(stream)


def stats() -> Stats:
    """How the waits of this process have gone, on all devices together. It loads no driver.

    >>> wakeline.stats().parked_because  # doctest: +SKIP
    {'unknown': 1, 'overdue': 12}
    """
    totals = _native.stats()
    counts = ("waits", "immediate", "ended_sleeping", "ended_spinning", "ended_parked", "marked")
    fields: dict[str, Any] = {name: totals.pop(name) for name in counts}
    fields |= {name: totals.pop(name) / 1e9 for name in ("slept", "spun", "parked")}
    return Stats(**fields, parked_because={reason: waits for reason, waits in totals.items() if waits})


def devices() -> list[Device]:
    """Every device that is present, starting with ``cpu:0``. This loads the drivers, and may block.

    Import PyTorch or pyopencl first, if you use one. Each may bring a runtime of its own, which wakeline must share.

    >>> [str(device) for device in wakeline.devices()]  # doctest: +SKIP
    ['cpu:0', 'opencl:0', 'cuda:0']
    """
    if "pyopencl" in sys.modules:
        _objects.load_opencl()
    return [Device(*fields) for fields in _native.devices()]
