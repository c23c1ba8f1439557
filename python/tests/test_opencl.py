"""Real pyopencl, on whichever driver comes first. In CI that is PoCL."""

import asyncio
import gc
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as arrays
import pytest

import wakeline
from support import Held, Run, count, eventually, is_pending

Hold = Callable[..., Held]
OUT_OF_ORDER = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE


@pytest.mark.parametrize("what", ["event", "gate", "queue", "unordered queue", "array"])
def test_it_is_ready_when_the_work_is(run: Run, hold: Hold, what: str) -> None:
    held = hold(OUT_OF_ORDER if what == "unordered queue" else 0)
    x = arrays.empty(held.queue, 4, np.int32) if what == "array" else getattr(held, what.split()[-1])

    async def main() -> None:
        task = asyncio.create_task(wakeline.ready(x))
        assert await is_pending(task)
        held.open()
        await task
        assert held.gate.command_execution_status == 0

    run(main())


@pytest.mark.parametrize("has_queue", [True, False])
def test_an_array_covers_its_events_on_other_queues(context: Any, hold: Hold, has_queue: bool) -> None:
    array, held = arrays.zeros(cl.CommandQueue(context), 4, np.int32), hold()
    array.add_event(held.event)
    array.add_event(held.gate)
    array = array if has_queue else array.with_queue(None)
    with pytest.raises(TimeoutError):
        wakeline.wait(array, timeout=0.03)
    held.open()
    wakeline.wait(array)


def test_results_are_on_the_host_afterwards(run: Run, context: Any) -> None:
    queue, host = cl.CommandQueue(context), np.zeros(1 << 18, np.int32)
    array: Any = arrays.zeros(queue, host.shape, np.int32)

    async def main() -> None:
        for step in range(1, 50):
            array.fill(step)
            await wakeline.ready(cl.enqueue_copy(queue, host, array.data, is_blocking=False))
            assert host[-1] == step

    run(main())


def test_work_queued_after_the_call_is_not_covered(run: Run, context: Any, hold: Hold) -> None:
    first, second = hold(), hold()
    early = wakeline.ready(first.queue)
    cl.enqueue_barrier(first.queue, wait_for=[second.gate])
    first.open()
    run(asyncio.wait_for(early, 30))
    with pytest.raises(TimeoutError):
        wakeline.wait(first.queue, timeout=0)


def test_a_slow_wait_holds_up_no_other(run: Run, context: Any) -> None:
    gates = [cl.UserEvent(context) for _ in range(100)]

    async def main() -> None:
        tasks = [asyncio.create_task(wakeline.ready(gate)) for gate in gates]
        await asyncio.sleep(0)
        while tasks:
            assert not any(task.done() for task in tasks)
            gates.pop().set_status(0)
            await tasks.pop()

    run(main())


def test_a_failed_event_raises_and_spoils_nothing_else(run: Run, context: Any, hold: Hold) -> None:
    bad, good = cl.UserEvent(context), hold()

    async def main() -> None:
        tasks = [asyncio.create_task(wakeline.ready(x)) for x in (bad, good.event, good.queue)]
        assert await is_pending(tasks[0])
        bad.set_status(-5)
        with pytest.raises(wakeline.DeviceError, match="CL_") as raised:
            await tasks[0]
        assert raised.value.code == bad.command_execution_status
        good.open()
        await asyncio.gather(*tasks[1:])

    run(main())
    with pytest.raises(wakeline.DeviceError):
        wakeline.wait(bad)


def test_a_context_works_again_after_a_queue_has_failed(context: Any) -> None:
    held = Held(own := cl.Context(context.devices))
    waiting = wakeline.ready(held.queue)
    held.gate.set_status(-5)
    with pytest.raises(wakeline.DeviceError, match="CL_"):
        asyncio.run(waiting)
    wakeline.wait(cl.CommandQueue(own))


def test_loops_in_several_threads_share_queues_and_events(run: Run, hold: Hold) -> None:
    rounds, barrier = [hold() for _ in range(20)], threading.Barrier(4)

    async def main(index: int) -> None:
        for held in rounds:
            task = asyncio.create_task(wakeline.ready(held.queue if index % 2 else held.event))
            await asyncio.sleep(0)
            assert not task.done()
            if barrier.wait(30) == 0:
                held.open()
            await task

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: run(main(index)), range(4)))


def test_wait_lets_other_threads_run(hold: Hold) -> None:
    held = hold()
    threading.Timer(0.1, held.open).start()
    wakeline.wait(held.event, timeout=30)


@pytest.mark.parametrize("timeout", [0, -1, 0.12])
def test_a_timeout_is_never_early(hold: Hold, timeout: float) -> None:
    held, start = hold(), time.monotonic()
    with pytest.raises(TimeoutError, match=f"after {timeout} s"):
        wakeline.wait(held.event, timeout)
    assert time.monotonic() - start >= timeout
    held.open()
    wakeline.wait(held.event, float("inf"))
    wakeline.wait(held.event, timeout)


def test_abandoned_waits_leak_nothing(run: Run, hold: Hold) -> None:
    held = hold()

    async def abandon(times: int) -> tuple[Any, ...]:
        for _ in range(times):
            task = asyncio.create_task(wakeline.ready(held.event))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            wakeline.ready(held.event).close()
            with pytest.raises(TimeoutError):
                wakeline.wait(held.event, timeout=0)
        gc.collect()
        futures = sum(isinstance(it, asyncio.Future) for it in gc.get_objects())
        return futures, count("fd"), count("task"), held.event.get_info(cl.event_info.REFERENCE_COUNT)

    async def main() -> None:
        before = await abandon(3)
        assert all(now <= then for now, then in zip(await abandon(300), before, strict=True))
        held.open()
        await wakeline.ready(held.event)

    run(main())


def test_a_closed_loop_leaves_no_descriptor(run: Run, context: Any) -> None:
    queue, loops = cl.CommandQueue(context), []

    async def main() -> None:
        loops.append(weakref.ref(asyncio.get_running_loop()))
        await wakeline.ready(queue)

    run(main())
    before = count("fd")
    for _ in range(20):
        run(main())
    eventually(lambda: count("fd") <= before and not any(loop() for loop in loops))


def test_dropped_contexts_and_queues_are_let_go(context: Any) -> None:
    def use_contexts(times: int) -> None:
        for _ in range(times):
            wakeline.wait(cl.CommandQueue(cl.Context(context.devices)))

    use_contexts(10)
    threads, waits = count("task"), wakeline.stats().waits
    use_contexts(30)
    eventually(lambda: count("task") <= threads)
    assert wakeline.stats().waits == waits + 30

    first = cl.CommandQueue(context)
    wakeline.wait(first)
    assert first.reference_count > 1
    for queue in [cl.CommandQueue(context) for _ in range(200)]:
        wakeline.wait(queue)
    eventually(lambda: first.reference_count == 1)


def test_a_loop_of_finished_waits_lets_other_tasks_run(run: Run, hold: Hold) -> None:
    (held := hold()).open()
    held.event.wait()

    async def main() -> None:
        other = asyncio.create_task(asyncio.sleep(0))
        for _ in range(20):
            await wakeline.ready(held.event)
        assert other.done()

    run(main())


def test_a_mark_is_used(context: Any, hold: Hold) -> None:
    head, tail = hold(), hold()

    async def main() -> None:
        wakeline.mark(head.queue)
        cl.enqueue_barrier(head.queue, wait_for=[tail.gate])
        task = asyncio.create_task(wakeline.ready(head.queue))
        for held in (head, tail):
            assert await is_pending(task)
            held.open()
        await task

    before = wakeline.stats()
    asyncio.run(main())
    after = wakeline.stats()
    assert (after.waits, after.marked) == (before.waits + 1, before.marked + 1)
    assert after.ended_parked == sum(after.parked_because.values()) and after.parked > before.parked


def test_durations_are_learnt_for_each_line_or_key(hold: Hold) -> None:
    def unknown(wait: Callable[[Any], Any]) -> int:
        async def main() -> None:
            task = asyncio.create_task(wait((held := hold()).gate))
            assert await is_pending(task)
            held.open()
            await task

        before = wakeline.stats().parked_because.get("unknown", 0)
        asyncio.run(main())
        return wakeline.stats().parked_because.get("unknown", 0) - before

    waits = [
        lambda x: wakeline.ready(x),
        lambda x: wakeline.ready(x),
        lambda x: wakeline.ready(x, key=("decode", 8)),
        lambda x: wakeline.ready(x, key=("decode", 8)),
    ]
    assert [unknown(wait) for wait in waits[:1] + waits] == [1, 0, 1, 1, 0]


def test_devices_lists_the_driver(context: Any) -> None:
    devices = wakeline.devices()
    assert str(devices[0]) == "cpu:0"
    assert context.devices[0].name.strip() in [device.name for device in devices if device.backend == "opencl"]
