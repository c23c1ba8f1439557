"""What the tests share: work that is held until a test lets it go, on PoCL and on the simulated driver."""

import asyncio
import ctypes
import gc
import os
import subprocess
import sys
import textwrap
import time
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any

import pyopencl as cl
import pytest

from test_gpu import IS_SIMULATED, Driver

Run = Callable[[Coroutine[Any, Any, Any]], Any]


class Held:
    """A pyopencl queue whose work is held by a user event."""

    def __init__(self, context: Any, properties: Any = 0) -> None:
        self.queue = cl.CommandQueue(context, properties=properties)
        self.gate = cl.UserEvent(context)
        self.event = cl.enqueue_barrier(self.queue, wait_for=[self.gate])

    def open(self) -> None:
        if self.gate.command_execution_status > 0:
            self.gate.set_status(cl.command_execution_status.COMPLETE)


class Simulator(Driver):
    """The simulated CUDA or HIP. It ends the process if wakeline makes a call that may block on this thread."""

    def __init__(self, hip: bool) -> None:
        if not IS_SIMULATED:
            assert "CI" not in os.environ, "the tests must run under on-sim"
            pytest.skip("it needs the simulated driver: run pytest under on-sim, as .ci/python does")
        super().__init__(hip)
        self.call("cuInit", "hipInit", 0)
        self.enter(0)

    def call(self, cuda: str, hip: str, *arguments: Any) -> None:
        self.set("foreign=on")
        super().call(cuda, hip, *arguments)
        self.set("foreign=off")

    def set(self, settings: str) -> None:
        self.library.wakeline_sim_set(settings.encode())

    def calls(self, cuda: str, hip: str) -> int:
        return int(self.library.wakeline_sim_calls((hip if self.hip else cuda).encode()))

    def live(self) -> int:
        return int(self.library.wakeline_sim_live(None, ctypes.c_size_t(0)))

    def enter(self, device: int) -> None:
        self.call(
            "cuCtxSetCurrent", "hipSetDevice", device if self.hip else self.make("cuDevicePrimaryCtxRetain", "", device)
        )

    def stream(self) -> int:
        return self.make("cuStreamCreate", "hipStreamCreateWithFlags", 1)

    def record(self, stream: int, event: int = 0) -> int:
        event = event or self.make("cuEventCreate", "hipEventCreateWithFlags", 0)
        self.call("cuEventRecord", "hipEventRecord", event, stream)
        return event

    def order(self, later: int, earlier: int) -> None:
        self.call("cuStreamWaitEvent", "hipStreamWaitEvent", later, self.record(earlier), 0)


async def is_pending(awaitable: Awaitable[None]) -> bool:
    """Whether a task is still waiting a moment from now."""
    done, _ = await asyncio.wait([asyncio.ensure_future(awaitable)], timeout=0.03)
    return not done


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        gc.collect()
        time.sleep(0.01)


def count(what: str) -> int:
    """How many descriptors (`fd`) or threads (`task`) the process has."""
    return len(os.listdir(f"/proc/self/{what}"))


def script(*parts: str, **variables: str) -> subprocess.CompletedProcess[str]:
    """Runs a program in a process of its own, where it can import this module. It must succeed."""
    source = "\n".join(map(textwrap.dedent, parts))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path])} | variables
    result = subprocess.run(
        [sys.executable, "-c", source], env=environment, capture_output=True, text=True, timeout=90, check=False
    )
    assert result.returncode == 0, result.stderr
    return result
