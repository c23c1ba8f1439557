"""Our side of each library's interface, with STAND-INS for the libraries, on the simulated driver.

PyTorch, CuPy and JAX cannot run on the simulator. Each class here has only the attributes that wakeline reads,
written from that library's source. `test_gpu.py` has the tests with the libraries themselves.
"""

import asyncio
import ctypes
import sys
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import pytest

import wakeline
from support import Run, Simulator, eventually, is_pending


def stand_in(path: str, **attributes: Any) -> Any:
    """An object of a class that seems to be the one at `path`."""
    module, _, name = path.rpartition(".")
    x = type(name, (), {"__module__": module})()
    vars(x).update(attributes)
    return x


# PyTorch's current device is the last of these.
torch_devices = [0]


@contextmanager
def torch_device(index: int) -> Iterator[None]:
    torch_devices.append(index)
    try:
        yield
    finally:
        torch_devices.pop()


@pytest.fixture(autouse=True)
def libraries(sim: Simulator, monkeypatch: pytest.MonkeyPatch) -> None:
    torch = SimpleNamespace(version=SimpleNamespace(hip="6.3" if sim.hip else None), cuda=SimpleNamespace())
    torch.cuda.Stream = lambda stream_id, device_index, device_type: SimpleNamespace(cuda_stream=stream_id)
    torch.cuda.device = torch_device
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(
        sys.modules, "cupy", SimpleNamespace(cuda=SimpleNamespace(runtime=SimpleNamespace(is_hip=sim.hip)))
    )


def on(index: int) -> Any:
    return SimpleNamespace(type="cuda", index=index)


def torch_stream(address: int, index: int = 0) -> Any:
    return stand_in("torch.cuda.streams.Stream", __cuda_stream__=lambda: (0, address), device=on(index))


def torch_event(address: int, index: int = 0) -> Any:
    return stand_in("torch.cuda.streams.Event", cuda_event=address, device=on(index))


def dlpack(sim: Simulator, path: str, current: int, index: int = 0, **more: Any) -> Any:
    """An array whose library orders the consumer's stream after its `current` one."""

    def export(*, stream: int) -> object:
        assert type(stream) is int and stream > 2
        assert path != "torch.Tensor" or torch_devices[-1] == index
        sim.order(stream, current)
        return object()

    return stand_in(path, __dlpack_device__=lambda: (10 if sim.hip else 2, index), __dlpack__=export, **more)


def needs_gradient(sim: Simulator, stream: int) -> Any:
    tensor = dlpack(sim, "torch.Tensor", stream, requires_grad=True, detach=lambda: dlpack(sim, "torch.Tensor", stream))
    tensor.__dlpack__ = None
    return tensor


def pinned(sim: Simulator, stream: int) -> Any:
    """The copy is from the second of three devices, and the third is not in use."""
    torch: Any = sys.modules["torch"]
    torch.cuda.current_stream = [torch_stream(sim.stream()), torch_stream(stream)].__getitem__
    torch.cuda.device_count, torch._C = lambda: 3, SimpleNamespace(_cuda_hasPrimaryContext=lambda index: index < 2)
    return stand_in("torch.Tensor", __dlpack_device__=lambda: (3, 0))


def sharded(sim: Simulator, stream: int) -> Any:
    shards = [SimpleNamespace(data=dlpack(sim, "jax.Array", it)) for it in (sim.stream(), stream, sim.stream())]
    return stand_in("jax.Array", is_ready=None, addressable_shards=shards, devices=lambda: {0, 1, 2})


def numba(sim: Simulator) -> str:
    return "numba.hip.hipdrv" if sim.hip else "numba.cuda.cudadrv"


STAND_INS: dict[str, Callable[[Simulator, int], Any]] = {
    "torch stream": lambda sim, it: torch_stream(it),
    "old torch stream": lambda sim, it: stand_in("torch.cuda.streams.Stream", cuda_stream=it, device=on(0)),
    "torch.Stream": lambda sim, it: stand_in("torch.Stream", stream_id=it, device_index=0, device_type=1, device=on(0)),
    "torch event": lambda sim, it: torch_event(sim.record(it)),
    "torch.Event": lambda sim, it: stand_in("torch.Event", event_id=sim.record(it), device=on(0)),
    "torch tensor": lambda sim, it: dlpack(sim, "torch.Tensor", it),
    "torch tensor with a gradient": needs_gradient,
    "pinned torch tensor": pinned,
    "cupy stream": lambda sim, it: stand_in("cupy.cuda.stream.Stream", __cuda_stream__=lambda: (0, it), device_id=-1),
    "old cupy stream": lambda sim, it: stand_in("cupy.cuda.stream.Stream", ptr=it, device_id=0),
    "cupy event": lambda sim, it: stand_in("cupy.cuda.stream.Event", ptr=sim.record(it)),
    "cupy array": lambda sim, it: dlpack(sim, "cupy.ndarray", it),
    "jax array": lambda sim, it: dlpack(
        sim, "jax.Array", it, is_ready=None, addressable_shards=[], devices=lambda: {0}
    ),
    "sharded jax array": sharded,
    "old numba stream": lambda sim, it: stand_in(f"{numba(sim)}.Stream", handle=ctypes.c_void_p(it)),
    "old numba event": lambda sim, it: stand_in(f"{numba(sim)}.Event", handle=ctypes.c_void_p(sim.record(it))),
    "numba array": lambda sim, it: stand_in(f"{numba(sim)}.DeviceNDArray", __cuda_array_interface__={"stream": it}),
}


@pytest.mark.parametrize("name", STAND_INS)
def test_it_is_ready_when_the_work_is(sim: Simulator, run: Run, name: str) -> None:
    stream = sim.stream()
    wakeline.wait(STAND_INS[name](sim, stream))

    async def main() -> None:
        with sim.hold(stream):
            task = asyncio.create_task(wakeline.ready(STAND_INS[name](sim, stream)))
            assert await is_pending(task)
        await task

    run(main())


@pytest.mark.parametrize("default", [0, 2], ids=["legacy", "per-thread"])
def test_a_default_stream_is_that_of_its_device(sim: Simulator, default: int) -> None:
    sim.enter(1)
    wakeline.wait(torch_stream(default, 1))
    with sim.hold(default):
        sim.enter(0)
        wakeline.wait(torch_stream(default, 0))
        with pytest.raises(TimeoutError):
            wakeline.wait(torch_stream(default, 1), timeout=0.03)
    wakeline.wait(torch_stream(default, 1))


def test_a_thread_with_no_context_can_wait(sim: Simulator) -> None:
    sim.enter(1)
    stream = sim.stream()
    objects = [torch_stream(stream, 1), torch_event(sim.record(stream), 1), dlpack(sim, "torch.Tensor", stream, 1)]
    with ThreadPoolExecutor(1) as pool:
        before = wakeline.stats().waits
        list(pool.map(wakeline.wait, objects))
    assert wakeline.stats().waits == before + 3


def test_an_event_is_covered_as_it_was_at_the_call(sim: Simulator, run: Run) -> None:
    slow, idle = sim.stream(), sim.stream()
    wakeline.wait(event := torch_event(sim.record(idle)))

    async def main() -> None:
        before = wakeline.ready(event)
        with sim.hold(slow):
            sim.record(slow, event.cuda_event)
            held = wakeline.ready(event)
            await before
            sim.record(idle, event.cuda_event)
            await wakeline.ready(event)
            sim.call("cuEventDestroy_v2", "hipEventDestroy", event.cuda_event)
            task = asyncio.create_task(held)
            assert await is_pending(task)
        await task

    run(main())


def test_an_event_that_was_never_recorded_is_ready(sim: Simulator) -> None:
    for address in (0, sim.make("cuEventCreate", "hipEventCreateWithFlags", 0)):
        wakeline.wait(torch_event(address), timeout=0)


def test_a_stream_is_held_only_while_it_has_work(sim: Simulator) -> None:
    address = sim.stream()
    wakeline.wait(stream := torch_stream(address))
    alive = weakref.ref(stream)
    del stream
    assert alive() is None
    with sim.hold(address):
        alive = weakref.ref(stream := torch_stream(address))
        wakeline.ready(stream).close()
        del stream
        wakeline.stats()
        assert alive() is not None
    eventually(lambda: wakeline.wait(torch_stream(0)) or alive() is None)


def test_destroyed_streams_leave_a_bounded_number_of_objects(sim: Simulator) -> None:
    def use_streams() -> int:
        for _ in range(200):
            wakeline.wait(torch_stream(address := sim.stream()))
            sim.call("cuStreamDestroy_v2", "hipStreamDestroy", address)
        return sim.live()

    assert use_streams() >= use_streams()


def test_a_capturing_stream_is_refused_and_works_afterwards(sim: Simulator) -> None:
    wakeline.wait(stream := torch_stream(address := sim.stream()))
    sim.call("cuStreamBeginCapture_v2", "hipStreamBeginCapture", address, 1)
    for _ in range(2):
        with pytest.raises(ValueError, match="capturing"):
            wakeline.wait(stream)
    sim.call("cuStreamEndCapture", "hipStreamEndCapture", address, ctypes.byref(ctypes.c_size_t()))
    wakeline.wait(stream)


def test_a_mark_is_used(sim: Simulator) -> None:
    wakeline.wait(stream := torch_stream(address := sim.stream()))

    async def main() -> None:
        head = sim.hold(address)
        head.__enter__()
        wakeline.mark(stream)
        with sim.hold(address):
            task = asyncio.create_task(wakeline.ready(stream))
            assert await is_pending(task)
            head.__exit__(None, None, None)
            assert await is_pending(task)
        await task

    before = wakeline.stats().marked
    asyncio.run(main())
    assert wakeline.stats().marked == before + 1


def test_the_error_of_an_export_is_the_librarys_own(sim: Simulator) -> None:
    def refuse(stream: int) -> None:
        raise BufferError("sparse")

    array = dlpack(sim, "torch.Tensor", sim.stream())
    wakeline.wait(array)
    array.__dlpack__ = refuse
    with pytest.raises(BufferError, match="sparse"):
        wakeline.wait(array)
