#!/usr/bin/env python3
"""Tests wakeline with the real PyTorch, CuPy, JAX, numba, cuda.core and pyopencl.

On a machine with a GPU, it needs only this file, a wheel that was built beforehand, and no network:

    python3 test_gpu.py wakeline-*.whl

It installs nothing. A library that is absent or has no GPU is skipped, with the reason.
"""

import asyncio
import ctypes
import importlib
import os
import sys
import tempfile
import threading
import unittest
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

if __name__ == "__main__" and sys.argv[1:2] and sys.argv[1].endswith(".whl"):
    unpacked = tempfile.TemporaryDirectory()
    with zipfile.ZipFile(sys.argv.pop(1)) as wheel:
        wheel.extractall(unpacked.name)
    sys.path.insert(0, unpacked.name)

import wakeline

# JAX would take most of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
IS_SIMULATED = "WAKELINE_SIM" in os.environ


class Driver:
    """Calls CUDA or HIP directly, in the current context."""

    def __init__(self, hip: bool) -> None:
        self.hip = hip
        name = "libcuda.so.1"
        if hip:
            # A library may have brought its own runtime.
            with open("/proc/self/maps") as maps:
                name = next((line.split()[-1] for line in maps if "/libamdhip64" in line), "libamdhip64.so.7")
        self.library = ctypes.CDLL(name)

    def call(self, cuda: str, hip: str, *arguments: Any) -> None:
        name = hip if self.hip else cuda
        code = getattr(self.library, name)(*(ctypes.c_size_t(it) if isinstance(it, int) else it for it in arguments))
        assert code == 0, f"{name} gave {code}"

    def make(self, cuda: str, hip: str, *arguments: Any) -> int:
        made = ctypes.c_size_t()
        self.call(cuda, hip, ctypes.byref(made), *arguments)
        return made.value

    @contextmanager
    def hold(self, stream: int) -> Iterator[None]:
        """Holds the stream on the device, as a long kernel would. A test that blocks is let go after 30 s."""
        address = self.make("cuMemHostAlloc", "hipHostMalloc", 4, 0x4000_0003 if self.hip else 3)
        word = ctypes.c_uint32.from_address(address)
        word.value = 0
        mask = [0xFFFF_FFFF] if self.hip else []
        self.call("cuStreamWaitValue32_v2", "hipStreamWaitValue32", stream, address, 1, 0, *mask)
        rescue = threading.Timer(30, setattr, (word, "value", 1))
        rescue.daemon = True
        rescue.start()
        try:
            yield
        finally:
            rescue.cancel()
            word.value = 1


def need(name: str, runs_on_simulator: bool = False) -> Any:
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        raise unittest.SkipTest(f"{name} is not installed ({error})") from None
    if IS_SIMULATED and not runs_on_simulator:
        raise unittest.SkipTest(f"{name} needs a GPU, and cannot run on the simulator")
    return module


def need_cuda() -> None:
    if not any(device.backend == "cuda" for device in wakeline.devices()):
        raise unittest.SkipTest("there is no CUDA GPU")


class Library(unittest.TestCase):
    def check(self, stream: int, queue: Callable[[], object], hip: bool = False) -> None:
        """`queue` puts work on `stream`, and gives what is to be waited for."""
        # Loading a kernel or allocating may wait for the device, so both are done before it is held.
        for _ in range(3):
            wakeline.wait(queue())

        async def main() -> None:
            with Driver(hip).hold(stream):
                x = queue()
                with self.assertRaises(TimeoutError):
                    wakeline.wait(x, timeout=0.05)
                task = asyncio.create_task(wakeline.ready(x))
                self.assertFalse((await asyncio.wait([task], timeout=0.05))[0])
            await asyncio.wait_for(task, 30)

        asyncio.run(main())


class TestTorch(Library):
    def setUp(self) -> None:
        self.torch = need("torch")
        if not self.torch.cuda.is_available():
            self.skipTest("PyTorch finds no GPU")
        self.hip = self.torch.version.hip is not None

    def test_streams_on_every_device(self) -> None:
        for index in range(self.torch.cuda.device_count()):
            with self.torch.cuda.device(index):
                for stream in (self.torch.cuda.Stream(), self.torch.cuda.default_stream()):
                    self.check(stream.cuda_stream, lambda it=stream: it, self.hip)

    def test_events(self) -> None:
        stream = self.torch.cuda.Stream()
        wakeline.wait(self.torch.cuda.Event(), timeout=0)
        self.check(stream.cuda_stream, stream.record_event, self.hip)

    def test_tensors(self) -> None:
        with self.torch.cuda.stream(stream := self.torch.cuda.Stream()):
            x = self.torch.ones(1024, device="cuda", requires_grad=True)
            pinned = self.torch.zeros(1024, pin_memory=True)
            self.check(stream.cuda_stream, lambda: x + 1, self.hip)
            self.check(stream.cuda_stream, lambda: pinned.copy_(x.detach(), non_blocking=True), self.hip)
        self.assertEqual(pinned.sum().item(), 1024)

    def test_tensors_of_a_device_that_is_not_the_current_one(self) -> None:
        last = self.torch.cuda.device_count() - 1
        x, pinned = self.torch.ones(4096, 4096, device=f"cuda:{last}"), self.torch.zeros(4096, 4096, pin_memory=True)
        for queue in (lambda: x @ x @ x, lambda: pinned.copy_(x @ x @ x, non_blocking=True)):
            wakeline.wait(queue())
            self.assertTrue(self.torch.cuda.current_stream(last).query())


class TestCupy(Library):
    def setUp(self) -> None:
        self.cupy = need("cupy")
        if not self.cupy.is_available():
            self.skipTest("CuPy finds no GPU")
        self.hip = self.cupy.cuda.runtime.is_hip
        self.x = self.cupy.ones(1024)

    def test_streams(self) -> None:
        cuda = self.cupy.cuda
        for stream in [cuda.Stream(non_blocking=True), cuda.Stream.null] + ([] if self.hip else [cuda.Stream.ptds]):
            self.check(stream.ptr, lambda it=stream: it, self.hip)

    def test_events_and_arrays(self) -> None:
        with self.cupy.cuda.Stream(non_blocking=True) as stream:
            self.check(stream.ptr, stream.record, self.hip)
            self.check(stream.ptr, lambda: self.x + 1, self.hip)


class TestNumba(Library):
    def setUp(self) -> None:
        self.cuda = need("numba.cuda", runs_on_simulator=True)
        need_cuda()

    def test_streams_and_events(self) -> None:
        stream, event = self.cuda.stream(), self.cuda.event()
        self.check(int(stream), lambda: stream)
        self.check(int(stream), lambda: event.record(stream) or event)

    def test_arrays(self) -> None:
        for stream in (self.cuda.stream(), 0):
            array = self.cuda.device_array(4, stream=stream)
            self.check(int(stream), lambda it=array: it)


class TestCudaCore(Library):
    def setUp(self) -> None:
        self.core = need("cuda.core", runs_on_simulator=True)
        need_cuda()
        self.device = self.core.Device(0)
        self.device.set_current()

    def test_streams(self) -> None:
        for stream in (
            self.device.create_stream(),
            self.core.LEGACY_DEFAULT_STREAM,
            self.core.PER_THREAD_DEFAULT_STREAM,
        ):
            self.check(int(stream.handle), lambda it=stream: it)

    def test_events(self) -> None:
        stream = self.device.create_stream()
        self.check(int(stream.handle), stream.record)

    def test_the_handles_of_cuda_bindings(self) -> None:
        stream, event = self.device.create_stream(), self.device.create_event()
        self.check(int(stream.handle), lambda: stream.handle)
        self.check(int(stream.handle), lambda: stream.record(event).handle)

    def test_a_buffer_names_no_stream_and_is_ready(self) -> None:
        buffer = self.device.allocate(4, stream=self.device.default_stream)
        wakeline.wait(buffer, timeout=30)
        self.device.default_stream.sync()

    def test_closed_objects_are_refused(self) -> None:
        stream = self.device.create_stream()
        for x in (stream.record(), stream):
            wakeline.wait(x)
            x.close()
            with self.assertRaisesRegex(ValueError, "closed"):
                wakeline.wait(x)


class TestJax(unittest.TestCase):
    def check(self, platform: str) -> None:
        jax = need("jax", runs_on_simulator=platform == "cpu")
        try:
            devices = jax.devices(platform)
        except RuntimeError as error:
            self.skipTest(f"JAX finds no GPU ({error})")
        mesh = jax.sharding.Mesh(devices, ("rows",))

        def products(x: Any) -> Any:
            for _ in range(8 if platform == "cpu" else 100):
                x = jax.numpy.tanh(x @ x.T)
            return x

        step = jax.jit(products)
        size = (1024 if platform == "cpu" else 4096) // len(devices) * len(devices)
        for place in (devices[0], jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows"))):
            x = jax.device_put(need("numpy", True).ones((size, size), "float32"), place)
            wakeline.wait(step(x))
            with self.assertRaises(TimeoutError):
                wakeline.wait(y := step(x), timeout=0)
            asyncio.run(wakeline.ready(y))
            # JAX's own view of a GPU may lag behind the device's.
            self.assertTrue(platform != "cpu" or y.is_ready())
            wakeline.wait(y, timeout=1)

    def test_arrays_on_the_host(self) -> None:
        self.check("cpu")

    def test_arrays_on_the_gpu(self) -> None:
        self.check("gpu")


class TestPyopencl(unittest.TestCase):
    def test_queues_events_and_arrays_on_every_device(self) -> None:
        cl, arrays = need("pyopencl", True), need("pyopencl.array", True)
        try:
            devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
        except cl.Error as error:
            self.skipTest(f"OpenCL has no driver ({error})")
        for device in devices:
            queue = cl.CommandQueue(context := cl.Context([device]))
            array, gate = arrays.zeros(queue, 16, "float32"), cl.UserEvent(context)
            held = [cl.enqueue_barrier(queue, wait_for=[gate]), queue, array]
            try:
                for x in held:
                    with self.assertRaises(TimeoutError):
                        wakeline.wait(x, timeout=0.05)
            finally:
                gate.set_status(cl.command_execution_status.COMPLETE)
            for x in held:
                asyncio.run(wakeline.ready(x))


if __name__ == "__main__":
    # They may bring a runtime of their own, which has to be loaded before wakeline looks for one.
    for library in ("torch", "pyopencl"):
        with suppress(ImportError):
            importlib.import_module(library)
    print(
        f"wakeline {wakeline.__version__}:",
        *(f"{it} ({it.name}, {it.driver})" for it in wakeline.devices()),
        sep="\n  ",
    )
    unittest.main(verbosity=2)
