#!/usr/bin/env python3
"""Async Ray actors, one for each OpenCL device, that overlap their requests by awaiting `wakeline.ready`.

pip install ray pyopencl ./python
python python/examples/ray_actors.py [--address CLUSTER]
"""

import argparse
import os
import site
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl

import wakeline

# Each element is multiplied by 3 and raised by 1, `rounds` times.
KERNEL = """kernel void churn(uint rounds, global uint *x) {
    uint value = x[get_global_id(0)];
    for (uint round = 0; round < rounds; round++) value = value * 3 + 1;
    x[get_global_id(0)] = value;
}"""
ROUNDS = 2000


def devices() -> list[Any]:
    return [device for platform in cl.get_platforms() for device in platform.get_devices()]


class Worker:
    """Serves one device. Ray runs an async actor's requests as tasks of one event loop."""

    def __init__(self, index: int) -> None:
        self.context = cl.Context([devices()[index]])
        self.kernel = cl.Kernel(cl.Program(self.context, KERNEL).build(), "churn")
        self.idle_queues: list[Any] = []
        self.in_flight = self.most_in_flight = 0

    async def churn(self, data: Any) -> Any:
        # With a queue for each request in flight, one's copies can overlap another's kernel.
        queue = self.idle_queues.pop() if self.idle_queues else cl.CommandQueue(self.context)
        buffer = cl.Buffer(self.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=data)
        self.kernel(queue, data.shape, None, np.uint32(ROUNDS), buffer)
        result = np.empty_like(data)
        copied = cl.enqueue_copy(queue, result, buffer, is_blocking=False)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            # `copied.wait()` would stop the loop, and so every other request of this actor.
            await wakeline.ready(copied)
        finally:
            self.in_flight -= 1
            self.idle_queues.append(queue)
        return result

    async def report(self) -> str:
        name = self.context.devices[0].name
        return f"{name}: {wakeline.stats().waits} requests, up to {self.most_in_flight} at once"


@contextmanager
def started(address: str | None) -> Iterator[Any]:
    """Ray, joined to a cluster, or else started on this machine so that it talks to no other."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        if address is None:
            # Despite its name, this is what keeps Ray on loopback on Linux too. It is read at the import.
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
            # Even with reports off, Ray asks the clouds' metadata servers where it is, unless this file says.
            Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
            os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=home)
        import ray

        if address is None:
            ray.init("local", include_dashboard=False, object_store_memory=100 << 20, _temp_dir=home)
        else:
            ray.init(address)
        try:
            yield ray
        finally:
            ray.shutdown()


def start_workers(ray: Any) -> list[Any]:
    workers = []
    for node in filter(lambda node: node["Alive"], ray.nodes()):
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        count = ray.get(ray.remote(lambda: len(devices())).options(scheduling_strategy=here).remote())
        actor = ray.remote(Worker).options(scheduling_strategy=here, max_concurrency=8)
        workers += [actor.remote(index) for index in range(count)]
    return workers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--address", help="a cluster to join, such as auto; by default, Ray starts on loopback")
    parser.add_argument("--requests", type=int, default=64)
    options = parser.parse_args()
    requests = [np.arange(n, n + 4096, dtype=np.uint32) for n in range(options.requests)]
    with started(options.address) as ray:
        workers = start_workers(ray)
        ray.get([worker.report.remote() for worker in workers])
        start = time.monotonic()
        results = ray.get([workers[n % len(workers)].churn.remote(data) for n, data in enumerate(requests)])
        seconds = time.monotonic() - start
        print(*ray.get([worker.report.remote() for worker in workers]), sep="\n")
    factor, term = np.uint32(3**ROUNDS % 2**32), np.uint32((3**ROUNDS - 1) // 2 % 2**32)
    if not all((result == data * factor + term).all() for data, result in zip(requests, results, strict=True)):
        raise SystemExit("a result is wrong")
    print(f"{len(results)} right results in {seconds:.2f} s, from {len(workers)} actors")


if __name__ == "__main__":
    main()
