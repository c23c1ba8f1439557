"""What is accepted with no driver, and what is refused."""

import asyncio
import ctypes
import pickle
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyopencl as cl
import pytest

import wakeline
from support import Run, is_pending
from test_stand_ins import stand_in


@pytest.mark.parametrize("x", [np.zeros(3), np.float32(1), np.array(["text"]), np.zeros(0)], ids=repr)
def test_a_host_array_is_ready_at_once(x: object) -> None:
    wakeline.wait(x, timeout=0)
    with pytest.raises(StopIteration):
        wakeline.ready(x).send(None)


def test_a_host_array_that_is_being_computed_is_waited_for(run: Run) -> None:
    """With a stand-in for a JAX array on the CPU."""
    state = SimpleNamespace(ready=False, error=None)

    def block_until_ready() -> None:
        assert state.ready
        if state.error:
            raise state.error

    x = stand_in("jax.Array", __dlpack_device__=lambda: (1, 0), is_ready=lambda: state.ready)
    x.block_until_ready = block_until_ready

    async def main() -> None:
        task = asyncio.create_task(wakeline.ready(x))
        assert await is_pending(task)
        state.ready = True
        await task

    with pytest.raises(TimeoutError):
        wakeline.wait(x, timeout=0.01)
    run(main())
    state.error = ArithmeticError()
    with pytest.raises(ArithmeticError):
        wakeline.wait(x)


REFUSED = [
    None,
    12345,
    "cuda:0",
    [np.zeros(1)],
    ctypes.c_void_p(16),
    asyncio.Event(),
    np.ndarray,
    cl.Event,
    SimpleNamespace(ptr=16, handle=16, int_ptr=16),
    stand_in("cupy.cuda.memory.MemoryPointer", ptr=16),
    stand_in("pyopencl._cl.Buffer", int_ptr=16),
    stand_in("torch.Stream", device=SimpleNamespace(type="xpu"), stream_id=16),
    SimpleNamespace(__cuda_stream__=lambda: (1, 16)),
    SimpleNamespace(__cuda_stream__=lambda: 16),
    SimpleNamespace(__dlpack_device__=lambda: (8, 0)),
    SimpleNamespace(__dlpack_device__=lambda: (3, 0)),
]


@pytest.mark.parametrize("x", REFUSED, ids=lambda x: type(x).__name__)
def test_anything_else_is_refused_with_what_is_accepted(x: object) -> None:
    for call in (wakeline.ready, wakeline.wait):
        with pytest.raises(TypeError, match="a stream, an event or an array of PyTorch"):
            call(x)


def test_other_bad_arguments_are_named() -> None:
    unhashable: Any = []
    with pytest.raises(TypeError, match="key must be hashable"):
        wakeline.wait(np.zeros(1), key=unhashable)
    with pytest.raises(ValueError, match="timeout"):
        wakeline.wait(np.zeros(1), timeout=float("nan"))
    with pytest.raises(TypeError, match="mark takes a stream"):
        wakeline.mark(np.zeros(1))
    with pytest.raises(ValueError, match="-16 is not the address"):
        wakeline.wait(SimpleNamespace(__cuda_stream__=lambda: (0, -16)))


def test_an_error_crosses_to_another_process_whole() -> None:
    error = pickle.loads(pickle.dumps(wakeline.DeviceError("words", "cuEventQuery", 700)))
    assert (str(error), error.call, error.code) == ("words", "cuEventQuery", 700)
