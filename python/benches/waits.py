#!/usr/bin/env python3
"""Compares `await wakeline.ready(x)` with the usual ways to await a kernel, on pyopencl.

A round trip launches one kernel and awaits it. The ways take turns in blocks, in a shuffled order, and each ratio
is the median over the rounds. PoCL gets one thread, on a core that nothing else here uses. The CPU is that of all
the other threads, as a share of one core.
"""

import argparse
import asyncio
import os
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

os.environ.update(POCL_MAX_PTHREAD_COUNT="1", POCL_CPU_MAX_CU_COUNT="1", OPENBLAS_NUM_THREADS="1")

import numpy as np
import pyopencl as cl
import uvloop

import wakeline

KERNEL = """kernel void busy(uint rounds, global uint *out) {
    uint x = out[0] | 1;
    for (uint i = 0; i < rounds; i++) { x ^= x << 13; x ^= x >> 17; x ^= x << 5; }
    out[0] = x;
}"""
OURS = ["ready(event)", "ready(queue)"]
# The kernel's microseconds, the baseline, the least ratio of round trips, and the most ratio of CPU.
TARGETS = [
    (500, "sleep(0.001)", 1.9, None),
    (500, "to_thread", 1.15, None),
    (500, "sleep(0)", 0.95, 0.4),
    (2000, "sleep(0)", None, 0.15),
]


class Block(NamedTuple):
    trips_a_second: float
    cpu: float


def threads() -> set[int]:
    return set(map(int, os.listdir("/proc/self/task")))


def stolen_and_total() -> tuple[int, int]:
    ticks = [int(field) for field in Path("/proc/stat").read_text().split()[1:9]]
    return ticks[7], sum(ticks)


class Lab:
    def __init__(self) -> None:
        *host, device = sorted(os.sched_getaffinity(0))
        if not host:
            raise SystemExit("this needs two cores: one for the driver's thread, and one for the loop")
        # A thread starts with its parent's affinity.
        os.sched_setaffinity(0, {device})
        before = threads()
        context = cl.Context(cl.get_platforms()[0].get_devices()[:1])
        self.queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        self.kernel = cl.Kernel(cl.Program(context, KERNEL).build(), "busy")
        self.out = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.ones(1, np.uint32))
        self.drivers = threads() - before
        os.sched_setaffinity(0, host)

    def launch(self) -> Any:
        event = cl.enqueue_nd_range_kernel(self.queue, self.kernel, (1,), (1,))
        self.queue.flush()
        return event

    def kernel_micros(self) -> float:
        events = [self.launch() for _ in range(41)]
        self.queue.finish()
        return float(statistics.median(event.profile.end - event.profile.start for event in events) / 1e3)

    def calibrate(self, micros: int) -> float:
        rounds = 100_000
        for _ in range(4):
            self.kernel.set_args(np.uint32(rounds), self.out)
            rounds = round(rounds * micros / (took := self.kernel_micros()))
        return took

    def host_seconds(self) -> float:
        # This is how Linux numbers a thread's CPU clock.
        return time.process_time() - sum(time.clock_gettime(~thread << 3 | 6) for thread in self.drivers)

    async def measure(self, wait: Callable[[Any], Awaitable[object]], seconds: float) -> Block:
        # The first trips after another way's are not counted.
        for _ in range(20):
            await wait(self.launch())
        trips, cpu, start = 0, self.host_seconds(), time.perf_counter()
        while (took := time.perf_counter() - start) < seconds:
            await wait(self.launch())
            trips += 1
        return Block(trips / took, (self.host_seconds() - cpu) / took)


async def poll(event: Any, pause: float) -> None:
    status = cl.event_info.COMMAND_EXECUTION_STATUS
    while event.get_info(status) > 0:
        await asyncio.sleep(pause)


async def callback(event: Any) -> None:
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    event.set_callback(0, lambda _: loop.call_soon_threadsafe(future.set_result, None))
    await future


async def compare(lab: Lab, key: object, rounds: int, seconds: float) -> dict[str, list[Block]]:
    ways: dict[str, Callable[[Any], Awaitable[object]]] = {
        "ready(event)": lambda event: wakeline.ready(event, key=key),
        "ready(queue)": lambda _: wakeline.ready(lab.queue, key=key),
        "sleep(0)": lambda event: poll(event, 0),
        "sleep(0.001)": lambda event: poll(event, 0.001),
        "to_thread": lambda event: asyncio.to_thread(event.wait),
        "callback": callback,
    }
    blocks: dict[str, list[Block]] = {name: [] for name in ways}
    # The first round warms up.
    for _ in range(1 + rounds):
        for name in random.sample(list(ways), len(ways)):
            blocks[name].append(await lab.measure(ways[name], seconds))
    return {name: measured[1:] for name, measured in blocks.items()}


def show(blocks: dict[str, list[Block]], micros: int) -> None:
    print(f"{'':14}{'round trip':>12}{'CPU':>7}")
    for name, measured in blocks.items():
        trips, cpu = map(statistics.median, zip(*measured, strict=True))
        print(f"{name:14}{1e6 / trips:9.0f} us{cpu:7.2f}")
    for _, baseline, least, most in filter(lambda target: target[0] == micros, TARGETS):
        for name in OURS:
            pairs = list(zip(blocks[name], blocks[baseline], strict=True))
            trips = statistics.median(ours.trips_a_second / theirs.trips_a_second for ours, theirs in pairs)
            cpu = statistics.median(ours.cpu / theirs.cpu for ours, theirs in pairs)
            goal = " and ".join([f"trips >= {least}"] * bool(least) + [f"CPU <= {most}"] * bool(most))
            verdict = "met" if trips >= (least or 0) and (most is None or cpu <= most) else "MISSED"
            print(f"{name} against {baseline}: {trips:.3f} of the trips at {cpu:.3f} of the CPU; {goal}: {verdict}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--seconds", type=float, default=0.25, help="the length of a block")
    parser.add_argument("--micros", type=int, nargs="+", default=[500, 2000], help="the kernels' lengths")
    options = parser.parse_args()
    if options.rounds < 1 or options.seconds <= 0 or min(options.micros) < 1:
        parser.error("--rounds, --seconds and --micros must be above 0")
    lab = Lab()
    print(lab.queue.device.name, "on", lab.queue.device.platform.version)
    for micros in options.micros:
        for name, run in (("asyncio", asyncio.run), ("uvloop", uvloop.run)):
            took, (stolen, total), before = lab.calibrate(micros), stolen_and_total(), wakeline.stats()
            blocks = run(compare(lab, (name, micros), options.rounds, options.seconds))
            (now_stolen, now_total), after = stolen_and_total(), wakeline.stats()
            steal = (now_stolen - stolen) / max(now_total - total, 1)
            spun = (after.ended_spinning - before.ended_spinning) / (after.waits - before.waits)
            print(
                f"\n{name}, a kernel of {took:.0f} us: {steal:.1%} steal, and {spun:.0%} of our waits ended in a spin"
            )
            show(blocks, micros)


if __name__ == "__main__":
    main()
