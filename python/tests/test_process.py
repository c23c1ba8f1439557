"""What needs a process of its own: imports, faults, signals, forks, the exit and wait plans."""

import json
import shutil
from pathlib import Path

import pytest

from support import Simulator, script

OPENCL = """
    import asyncio, os, signal, threading, time, pyopencl as cl, pytest, uvloop, wakeline
    from support import Held, is_pending
    context = cl.Context(cl.get_platforms()[0].get_devices()[:1])
    held = Held(context)
"""
LOOPS = pytest.mark.parametrize("loop", ["asyncio", "uvloop"])


def simulated(sim: Simulator) -> str:
    return f"""
        import asyncio, ctypes, sys, threading, pytest, wakeline
        from types import SimpleNamespace
        from support import Simulator, is_pending
        from test_stand_ins import torch_event, torch_stream
        sim = Simulator({sim.hip})
        sys.modules["torch"] = SimpleNamespace(version=SimpleNamespace(hip={sim.hip}))
        address = sim.stream()
        wakeline.wait(stream := torch_stream(address))
    """


def test_importing_loads_no_library_and_no_driver() -> None:
    script("""
        import os, sys
        before = set(sys.modules)
        import wakeline
        assert wakeline.stats().waits == 0
        assert {name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names == {"wakeline"}
        assert len(os.listdir("/proc/self/task")) == 1
        import numpy
        wakeline.wait(numpy.zeros(1))
        maps = open("/proc/self/maps").read()
        assert not any(name in maps for name in ("libcuda", "libamdhip", "libOpenCL", "libwakeline_sim"))
    """)


@pytest.mark.parametrize("what", ["stream", "torch_event(sim.record(address))"])
def test_a_fault_raises_with_the_drivers_words(sim: Simulator, what: str) -> None:
    script(
        simulated(sim),
        f"""
        async def main():
            with sim.hold(address):
                tasks = [asyncio.create_task(wakeline.ready({what})) for _ in range(3)]
                assert await is_pending(tasks[0])
                sim.set("fail={"hipEventQuery" if sim.hip else "cuEventQuery"}:1:700")
                for task in tasks:
                    with pytest.raises(wakeline.DeviceError, match="ILLEGAL_ADDRESS|IllegalAddress") as raised:
                        await task
                    assert raised.value.code == 700 and raised.value.call.endswith("EventQuery")
        asyncio.run(main())
        with pytest.raises(wakeline.DeviceError, match="700"):
            wakeline.wait(stream)
        """,
    )


def test_a_context_that_was_reset_is_opened_again() -> None:
    script(
        simulated(Simulator(hip=False)),
        """
        sim.call("cuDevicePrimaryCtxRelease_v2", "", 0)
        sim.enter(0)
        wakeline.wait(torch_stream(sim.stream()))
        """,
    )


def test_the_hip_runtime_that_a_library_brought_is_used(tmp_path: Path) -> None:
    Simulator(hip=True)
    loaded = next(
        line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "wakeline_sim" in line
    )
    script(
        f"""
        import ctypes
        ctypes.CDLL({str(shutil.copy(loaded, tmp_path / "libamdhip64.so"))!r})
        """,
        simulated(Simulator(hip=True)),
    )


def test_the_gil_is_free_while_the_driver_is_called(sim: Simulator) -> None:
    """A free waits, with the driver's lock, for a host function that needs the GIL."""
    script(
        simulated(sim),
        """
        import time
        memory, other = sim.make("cuMemAlloc_v2", "hipMalloc", 4), torch_stream(sim.stream())
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: time.sleep(0.3))
        sim.call("cuLaunchHostFunc", "hipLaunchHostFunc", address, function, 0)
        free = threading.Thread(target=lambda: (sim.enter(0), sim.call("cuMemFree_v2", "hipFree", memory)))
        free.start()
        while free.is_alive():
            asyncio.run(wakeline.ready(other))
        """,
    )


@LOOPS
def test_a_notification_needs_no_gil(loop: str) -> None:
    """The driver's thread goes on to later work while this one keeps the GIL."""
    script(
        OPENCL,
        f"""
        import ctypes, numpy as np, sys
        async def main():
            task = asyncio.create_task(wakeline.ready(held.event))
            assert await is_pending(task)
            host = np.zeros(1, np.int32)
            buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=host + 1)
            copied = cl.enqueue_copy(held.queue, host, buffer, is_blocking=False)
            sys.setswitchinterval(1000)
            # Calls through a PyDLL keep the GIL.
            assert ctypes.PyDLL("libOpenCL.so.1").clSetUserEventStatus(ctypes.c_void_p(held.gate.int_ptr), 0) == 0
            while not host[0]:
                pass
            await task
        {loop}.run(main())
        """,
        POCL_MAX_PTHREAD_COUNT="1",
    )


@pytest.mark.parametrize("plan", ["auto", "spin"])
@pytest.mark.parametrize("wait", ["wakeline.wait(held.event)", "asyncio.run(wakeline.ready(held.event))"])
def test_ctrl_c_interrupts_a_wait(wait: str, plan: str) -> None:
    script(
        OPENCL,
        f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            {wait}
        held.open()
        wakeline.wait(held.event)
        """,
        WAKELINE_WAIT=plan,
    )


@LOOPS
def test_a_spin_lets_other_tasks_and_threads_run(loop: str) -> None:
    script(
        OPENCL,
        f"""
        async def main():
            task = asyncio.create_task(wakeline.ready(held.event))
            assert await is_pending(task)
            await asyncio.to_thread(held.open)
            await task
        {loop}.run(main())
        assert wakeline.stats().ended_spinning == 1
        """,
        WAKELINE_WAIT="spin",
    )


@LOOPS
def test_a_sleep_ends_by_a_timer_that_is_not_the_loops(loop: str) -> None:
    """The second wait sleeps for as long as the first took, and then spins until its work is let go."""
    script(
        OPENCL,
        f"""
        class Loop(type({loop}.new_event_loop())):
            def call_at(self, *args, **more):
                raise AssertionError("a timer of the loop's was set")
            call_later = call_at
        async def main():
            for held, seconds in (Held(context), 0.05), (Held(context), 1):
                waiting = wakeline.ready(held.gate)
                threading.Timer(seconds, held.open).start()
                before = wakeline.stats()
                await waiting
            after = wakeline.stats()
            assert after.slept > before.slept and after.ended_spinning == before.ended_spinning + 1, after
        Loop().run_until_complete(main())
        """,
        WAKELINE_WAIT="spin+predict",
    )


def traced(path: Path, *parts: str) -> list[str]:
    """The names in a program's trace."""
    script(*parts, WAKELINE_TRACE=str(path))
    return [event["name"] for event in json.loads(path.read_text())]


def test_a_trace_has_the_waits_for_opencl(tmp_path: Path) -> None:
    waits = "threading.Timer(0.1, held.open).start(); wakeline.wait(held.event); wakeline.wait(held.queue)"
    assert traced(tmp_path / "trace.json", OPENCL, waits).count("wait") == 2


def test_a_trace_has_the_librarys_work_and_the_waits(sim: Simulator, tmp_path: Path) -> None:
    names = traced(tmp_path / "trace.json", simulated(sim), "asyncio.run(wakeline.ready(stream))")
    assert (names.count("wait"), names.count("(another library's work)")) == (2, 2), names


def test_a_trace_that_cannot_be_written_is_named(tmp_path: Path) -> None:
    check = 'with pytest.raises(ValueError, match="WAKELINE_TRACE.*missing"): wakeline.wait(held.event)'
    script(OPENCL, check, WAKELINE_TRACE=str(tmp_path / "missing/trace.json"))


def test_a_wrong_plan_is_named() -> None:
    check = 'with pytest.raises(ValueError, match="WAKELINE_WAIT"): wakeline.wait(held.event)'
    script(OPENCL, check, WAKELINE_WAIT="sometimes")


# The work ends, and the daemon threads ask for the GIL again, while the interpreter is being finalised.
EXIT = """
    def forever(wait):
        threading.Thread(target=wait, daemon=True).start()
    for x in objects:
        forever(lambda: wakeline.wait(x))
        forever(lambda: asyncio.run(wakeline.ready(x)))
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    for x in objects:
        loop.create_task(wakeline.ready(x))
    loop.run_until_complete(asyncio.sleep(0.2))
    class Late:
        def __del__(self, release=release, sleep=__import__("time").sleep):
            release()
            sleep(0.2)
    __import__("os").late = Late()
"""


@pytest.mark.parametrize("plan", ["auto", "spin"])
@pytest.mark.parametrize(
    "release", ["lambda: None", "lambda gate=held.gate: gate.set_status(0)"], ids=["held", "ending"]
)
def test_the_exit_is_clean_with_opencl_waits_pending(plan: str, release: str) -> None:
    setup = f"objects, release = [held.event, held.queue], {release}"
    assert script(OPENCL, setup, EXIT, WAKELINE_WAIT=plan).stderr == ""


def test_the_exit_is_clean_with_cuda_waits_pending(sim: Simulator) -> None:
    setup = """
        (hold := sim.hold(address)).__enter__()
        objects, release = [stream, torch_event(sim.record(address))], lambda: None
    """
    assert script(simulated(sim), setup, EXIT).stderr == ""


def test_the_exit_is_clean_while_a_daemon_thread_exports_an_array(sim: Simulator) -> None:
    setup = """
        import time
        def export(*, stream):
            time.sleep(0.05)
        array = SimpleNamespace(__dlpack_device__=lambda: (10 if sim.hip else 2, 0), __dlpack__=export)
        def again_and_again():
            while True:
                wakeline.wait(array)
        threading.Thread(target=again_and_again, daemon=True).start()
        objects, release = [], lambda: None
    """
    assert script(simulated(sim), setup, EXIT).stderr == ""


def test_a_forked_child_gets_an_error_and_the_parent_goes_on() -> None:
    script(
        OPENCL,
        """
        import numpy, traceback
        inherited = wakeline.ready(held.event)
        if (child := os.fork()) == 0:
            try:
                for call in (lambda: wakeline.wait(held.event), lambda: wakeline.mark(held.queue), wakeline.devices,
                             wakeline.stats, lambda: asyncio.run(inherited)):
                    with pytest.raises(RuntimeError, match="fork.*spawn"):
                        call()
                wakeline.wait(numpy.zeros(1))
                os._exit(0)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        held.open()
        asyncio.run(inherited)
        """,
    )


def test_a_child_that_was_forked_before_any_driver_was_used_works() -> None:
    fork = """
        import os, sys, wakeline
        wakeline.stats()
        if child := os.fork():
            sys.exit(os.waitpid(child, 0)[1] != 0)
    """
    script(fork, OPENCL, "held.open(); wakeline.wait(held.queue)")
