"""Runs a wait as a coroutine of asyncio or uvloop."""

import asyncio
import contextvars
import itertools
import time
import weakref
from collections.abc import Callable
from typing import Any

from . import _native, _objects

# What `Pending.poll` tells its task to do.
FINISH, YIELD, SLEEP = 0, 1, 2

# Brief work finishes within a wait's first slice. After this many such waits in a row, the next one yields first,
# so that a loop of them cannot starve the other tasks.
MOST_UNYIELDING = 4

_tokens = itertools.count()


class Sleepers:
    """The waits that are asleep on one loop.

    Only the loop's readers and those waits refer to this, so closing the loop closes the descriptors.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.inbox = _native.Inbox()
        self.futures: dict[int, asyncio.Future[None]] = {}
        self.unyielding = 0
        # A reader keeps the context variables that it was added with, which here would be some request's.
        empty = contextvars.Context()
        empty.run(loop.add_reader, self.inbox.bell, self.wake, self.inbox.take_woken)
        empty.run(loop.add_reader, self.inbox.alarm, self.wake, self.inbox.take_due)

    def wake(self, take: Callable[[], list[int]]) -> None:
        for token in take():
            future = self.futures.pop(token, None)
            if future is not None and not future.done():
                future.set_result(None)

    def sleep(self, token: int) -> "asyncio.Future[None]":
        future = self.futures[token] = self.loop.create_future()
        return future


# By the `id` of the loop, which cannot be reused while the value keeps that loop alive.
_sleepers: "weakref.WeakValueDictionary[int, Sleepers]" = weakref.WeakValueDictionary()


async def ready(pending: _native.Pending, computing: list[Any]) -> None:
    """Waits for the device's work, and for the host arrays that are `computing`."""
    if not pending and not computing:
        return
    loop, token = asyncio.get_running_loop(), next(_tokens)
    sleepers = _sleepers.get(id(loop))
    if sleepers is None:
        sleepers = _sleepers[id(loop)] = Sleepers(loop)
    inbox = sleepers.inbox
    try:
        for array in computing:
            start = time.monotonic()
            while not _objects.is_computed(array):
                inbox.wake_after(token, _objects.pause(time.monotonic() - start))
                await sleepers.sleep(token)
        sleepers.unyielding += 1
        step = YIELD if sleepers.unyielding > MOST_UNYIELDING else pending.poll(inbox, token)
        while step != FINISH:
            sleepers.unyielding = 0
            # A sleep of 0 only yields, and sets no timer.
            await (asyncio.sleep(0) if step == YIELD else sleepers.sleep(token))
            step = pending.poll(inbox, token)
    except BaseException:
        sleepers.futures.pop(token, None)
        pending.close()
        raise
