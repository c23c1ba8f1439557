import asyncio
import gc
from collections.abc import Callable, Iterator
from typing import Any

import pyopencl as cl
import pytest
import uvloop

from support import Held, Run, Simulator
from test_gpu import IS_SIMULATED


@pytest.fixture(params=["asyncio", "uvloop"])
def run(request: pytest.FixtureRequest) -> Run:
    return asyncio.run if request.param == "asyncio" else uvloop.run


@pytest.fixture(scope="session")
def context() -> Any:
    return cl.Context(cl.get_platforms()[0].get_devices()[:1])


@pytest.fixture
def hold(context: Any) -> Iterator[Callable[..., Held]]:
    """Makes held queues, and lets them all go after the test."""
    made: list[Held] = []

    def make(properties: Any = 0) -> Held:
        made.append(Held(context, properties))
        return made[-1]

    yield make
    for held in made:
        held.open()


@pytest.fixture(params=["cuda", "hip"])
def sim(request: pytest.FixtureRequest) -> Simulator:
    return Simulator(hip=request.param == "hip")


@pytest.fixture(autouse=True)
def real_libraries_may_block(request: pytest.FixtureRequest) -> Iterator[None]:
    """The simulator forbids blocking calls on this thread, which the real libraries make as they please."""
    if not IS_SIMULATED or request.path.name != "test_gpu.py":
        yield
        return
    simulator = Simulator(hip=False)
    # cuda.core would use the device's default memory pool, which is not simulated.
    simulator.set("blocking=on pools=off")
    yield
    # Their destructors block too.
    gc.collect()
    simulator.set("blocking=off pools=on")


def pytest_sessionfinish() -> None:
    """cuda.core releases its context as the interpreter exits, which blocks."""
    if IS_SIMULATED:
        Simulator(hip=False).set("blocking=on")
