"""The exception and the results of the public calls."""

from dataclasses import dataclass


class DeviceError(RuntimeError):
    """The work failed, or the driver refused a call. The message has the driver's own words."""

    call: str | None
    """The driver's function that gave the error, such as ``cuEventQuery``."""
    code: int | None
    """The driver's code, such as 700 for ``CUDA_ERROR_ILLEGAL_ADDRESS``."""

    def __init__(self, message: str, call: str | None = None, code: int | None = None) -> None:
        super().__init__(message)
        self.call = call
        self.code = code


@dataclass(frozen=True)
class Device:
    """A device that is present. Its text is its back end and index, such as ``cuda:0``."""

    backend: str
    """``cuda``, ``hip``, ``opencl`` or ``cpu``."""
    index: int
    name: str
    driver: str
    kind: str
    """``gpu``, ``cpu`` or ``other``."""
    memory: int
    """In bytes."""

    def __str__(self) -> str:
        return f"{self.backend}:{self.index}"


@dataclass(frozen=True)
class Stats:
    """How this process's waits for devices have gone. Times are in seconds."""

    waits: int
    """Waits that have ended: the sum of the next four. Cancelled and timed-out ones do not count."""
    immediate: int
    """The work had finished before the wait began."""
    ended_sleeping: int
    """The work finished during the predicted sleep."""
    ended_spinning: int
    """A spin caught the finish, which is the aim."""
    ended_parked: int
    """The driver's notification ended the wait."""
    parked_because: dict[str, int]
    """How many of those had each reason, such as ``unpredictable``."""
    marked: int
    """Waits that a mark told that their work was nearly done."""
    slept: float
    spun: float
    parked: float
