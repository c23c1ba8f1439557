"""Finds the driver's handles in other libraries' streams, events and arrays.

No library is imported. An attribute with a common name, such as `ptr`, is believed only on a class that is known
to keep a stream or an event there, as the driver may crash on any other address.
"""

import functools
import glob
import operator
import os
import sys
from contextlib import nullcontext
from typing import Any, NamedTuple

from . import _exit, _native

# DLPack's types of device.
CPU, CUDA, CUDA_PINNED, ROCM, ROCM_PINNED, CUDA_MANAGED = 1, 2, 3, 10, 11, 13
LEGACY_STREAM = 1
CL_QUEUE_OUT_OF_ORDER = 1

ACCEPTED = (
    "a stream, an event or an array of PyTorch, CuPy, JAX, numba, cuda.core or pyopencl, or any object with "
    "__cuda_stream__, __dlpack__ or __cuda_array_interface__, on CUDA, ROCm or the host"
)


class Handle(NamedTuple):
    """A stream or an event of the driver's, with what its library says of where it is."""

    backend: str
    address: int
    device: int | None = None
    context: int | None = None


class Kind(NamedTuple):
    """What a class is, going by its own name and its bases'."""

    library: str | None = None
    role: str | None = None


ROLES = {
    "torch": {"Stream": "stream", "Event": "event", "Tensor": "array"},
    "cupy": {"_BaseStream": "stream", "BaseStream": "stream", "Stream": "stream", "Event": "event"},
    "numba": {"Stream": "stream", "Event": "event"},
    "cuda": {
        **dict.fromkeys(["Stream", "CUstream", "cudaStream_t"], "stream"),
        **dict.fromkeys(["Event", "CUevent", "cudaEvent_t"], "event"),
    },
    "pyopencl": {"CommandQueue": "stream", "Event": "event", "Array": "array"},
}


@functools.lru_cache(maxsize=256)
def kind_of(cls: type) -> Kind:
    found = Kind()
    for base in cls.__mro__:
        library = str(base.__module__).partition(".")[0].removesuffix("_cuda")
        if library in ROLES:
            found = Kind(library, ROLES[library].get(base.__name__))
            if found.role is not None:
                break
    return found


def refusal(x: object, why: str = "") -> TypeError:
    name = f"{type(x).__module__}.{type(x).__qualname__}".removeprefix("builtins.")
    return TypeError(f"cannot wait for this {name}{why}; wakeline takes {ACCEPTED}")


def backend_of(x: object, library: str | None) -> str:
    """Whether a stream or an event is CUDA's or HIP's. The ROCm builds of libraries use CUDA's names."""
    module: Any = sys.modules.get(library or "")
    if library == "torch" and module is not None:
        return "hip" if getattr(module.version, "hip", None) else "cuda"
    if library == "cupy" and module is not None:
        return "hip" if module.cuda.runtime.is_hip else "cuda"
    if library == "numba" and type(x).__module__.startswith("numba.hip"):
        return "hip"
    return "cuda" if library in ("numba", "cuda") else installed_backend()


@functools.cache
def installed_backend() -> str:
    return "hip" if not _native.has_devices("cuda") and _native.has_devices("hip") else "cuda"


@functools.cache
def load_opencl() -> None:
    """Loads the OpenCL library that pyopencl uses. Its wheel has its own, and the system may have none."""
    folder = os.path.dirname(getattr(sys.modules.get("pyopencl"), "__file__", None) or os.devnull)
    bundled = glob.glob(os.path.join(glob.escape(folder), ".libs", "libOpenCL*"))
    if bundled and "OPENCL_DYLIB_PATH" not in os.environ:
        # The bindings take a path in no other way.
        os.environ["OPENCL_DYLIB_PATH"] = bundled[0]
        try:
            _native.has_devices("opencl")
        finally:
            os.environ.pop("OPENCL_DYLIB_PATH", None)


def address_of(handle: Any) -> int:
    """The address in an integer, a ctypes pointer, or one of cuda-bindings' handles."""
    value = handle if hasattr(handle, "__int__") else handle.value or 0
    address = int(value)
    if not 0 <= address < 1 << 64:
        raise ValueError(f"{address} is not the address of a stream or an event")
    return address


def device_of(x: Any, library: str | None) -> int | None:
    """The number of the device, which the address of a default stream or of an event does not tell."""
    index = None
    if library == "cupy":
        index = getattr(x, "device_id", None)
    elif library == "torch":
        index = getattr(getattr(x, "device", None), "index", None)
    return index if index is not None and index >= 0 else None


def check_open(x: Any, kind: Kind) -> None:
    if kind.library == "cuda" and getattr(x, "is_closed", False):
        raise ValueError(f"the {kind.role or 'object'} has been closed")
    if kind.library == "torch" and kind.role != "array":
        device = getattr(x, "device", None)
        if getattr(device, "type", "cuda") != "cuda":
            raise refusal(x, f", which is on {device}")


def opencl_handle(x: Any) -> Handle:
    load_opencl()
    return Handle("opencl", x.int_ptr)


def stream_of(x: Any, kind: Kind) -> Handle | None:
    """The handle, if `x` is a stream of CUDA or HIP."""
    protocol = getattr(x, "__cuda_stream__", None)
    if protocol is not None:
        # In the protocol's first draft it was an attribute.
        answer = protocol() if callable(protocol) else protocol
        match answer:
            case (0, int(handle)):
                pass
            case _:
                raise refusal(x, f", whose __cuda_stream__ gave {answer!r} and not (0, address)")
    elif hasattr(x, "cuda_stream"):
        handle = x.cuda_stream
    elif kind.role != "stream":
        return None
    elif kind.library == "torch":
        # A `torch.Stream`, as from `torch.accelerator`.
        cuda = sys.modules["torch"].cuda
        handle = cuda.Stream(stream_id=x.stream_id, device_index=x.device_index, device_type=x.device_type).cuda_stream
    else:
        handle = x.ptr if kind.library == "cupy" else getattr(x, "handle", x)
    return Handle(backend_of(x, kind.library), address_of(handle), device_of(x, kind.library))


def event_of(x: Any, kind: Kind) -> Handle | None:
    """The handle, if `x` is an event of CUDA or HIP."""
    context = None
    if hasattr(x, "cuda_event"):
        handle = x.cuda_event
    elif kind.role != "event":
        return None
    elif kind.library == "torch":
        handle = x.event_id
    elif kind.library == "cupy":
        handle = x.ptr
    else:
        handle = getattr(x, "handle", x)
        if kind.library == "cuda" and getattr(x, "context", None) is not None:
            context = address_of(x.context.handle)
    return Handle(backend_of(x, kind.library), address_of(handle), device_of(x, kind.library), context)


def add(pending: _native.Pending, x: Any) -> list[Any]:
    """Adds the work that is queued on `x`. Returns the host arrays that are still being computed."""
    if isinstance(x, type):
        raise refusal(x, f", the class {x.__name__} itself")
    kind = kind_of(x.__class__)
    if kind.library == "pyopencl":
        add_opencl(pending, x, kind)
        return []
    check_open(x, kind)
    if stream := stream_of(x, kind):
        pending.add_stream(stream, x)
    elif event := event_of(x, kind):
        # PyTorch makes an event at its first record, and one that was never recorded counts as finished.
        if event.address:
            pending.add_event(event)
    elif hasattr(x, "is_ready") and hasattr(x, "addressable_shards"):
        # JAX's arrays may be spread over several devices, and DLPack takes one at a time.
        arrays = [x] if len(x.devices()) == 1 else [shard.data for shard in x.addressable_shards]
        return [array for array in arrays if not add_array(pending, array, kind)]
    elif not add_array(pending, x, kind):
        return [x]
    return []


def add_opencl(pending: _native.Pending, x: Any, kind: Kind) -> None:
    if kind.role == "event":
        pending.add_event(opencl_handle(x))
    elif kind.role == "stream" and x.properties & CL_QUEUE_OUT_OF_ORDER:
        # A marker waits for all earlier commands even there.
        marker = sys.modules["pyopencl"].enqueue_marker(x)
        pending.add_event(opencl_handle(marker))
    elif kind.role == "stream":
        pending.add_stream(opencl_handle(x), x)
    elif kind.role == "array":
        # The list lacks the user's own kernels, and the queue lacks the work of other queues.
        if x.queue is not None:
            add(pending, x.queue)
        for event in x.events:
            if x.queue is None or event.command_execution_status < 0 or event.command_queue != x.queue:
                add(pending, event)
    else:
        raise refusal(x)


def add_array(pending: _native.Pending, x: Any, kind: Kind) -> bool:
    """False if `x` is on the host, where its library may still be computing it."""
    place, device = x.__dlpack_device__() if hasattr(x, "__dlpack_device__") else (None, None)
    if place in (CUDA, CUDA_MANAGED, ROCM):
        # PyTorch exports no tensor that has a gradient.
        plain = x.detach() if getattr(x, "requires_grad", False) else x
        where = Handle("hip" if place == ROCM else "cuda", 0, operator.index(device or 0))
        # PyTorch goes by a current device of its own, which need not be the driver's.
        on_device = sys.modules["torch"].cuda.device(where.device) if kind.library == "torch" else nullcontext()
        with on_device, _exit.held_off():
            pending.add_ordered(where, lambda stream: plain.__dlpack__(stream=stream))
    elif place in (CPU, CUDA_PINNED, ROCM_PINNED) and hasattr(x, "is_ready"):
        return False
    elif (interface := getattr(x, "__cuda_array_interface__", None)) is not None:
        # numba names no stream for the default one, on which its kernels still run asynchronously.
        stream = interface.get("stream") or (LEGACY_STREAM if kind.library == "numba" else None)
        if stream is not None:
            pending.add_stream(Handle(backend_of(x, kind.library), address_of(stream)), x)
    elif place in (CUDA_PINNED, ROCM_PINNED):
        if kind.library != "torch":
            raise refusal(x, ", as pinned memory does not tell which stream is writing it: wait for that stream")
        # It may be the target of a copy with `non_blocking=True`, from any device that is in use.
        torch = sys.modules["torch"]
        for index in filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())):
            add(pending, torch.cuda.current_stream(index))
    elif place is not None and place != CPU:
        raise refusal(x, f", which is on a device of DLPack type {int(place)}")
    elif place is None and not hasattr(x, "__array_interface__"):
        raise refusal(x)
    return True


def is_computed(array: Any) -> bool:
    """Whether JAX has computed this host array. If that failed, it raises JAX's own error."""
    if not array.is_ready():
        return False
    array.block_until_ready()
    return True


def pause(waited: float) -> float:
    """How long to leave a host array before asking again. JAX offers no notification."""
    return min(max(waited / 16, 50e-6), 1e-3)


def mark(x: Any) -> None:
    kind = kind_of(x.__class__)
    if kind == ("pyopencl", "stream"):
        # No point of an out-of-order queue is near its end.
        if not x.properties & CL_QUEUE_OUT_OF_ORDER:
            _native.mark(opencl_handle(x), x)
        return
    check_open(x, kind)
    stream = None if isinstance(x, type) else stream_of(x, kind)
    if stream is None:
        raise TypeError(
            f"mark takes a stream of CUDA or ROCm, or a pyopencl.CommandQueue, and not this {type(x).__qualname__}"
        )
    _native.mark(stream, x)
