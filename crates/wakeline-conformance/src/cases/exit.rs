//! `main` returns while the runtime and the driver are busy.

use std::cell::RefCell;
use std::sync::{Mutex, OnceLock};

use wakeline::{Buffer, GraphForm};

use super::graphs::{Bench, replay};
use super::prelude::*;
use crate::kernels;

cases! {
    EachMode => [main_returns_with_held_work_and_handles_in_statics, a_handle_outlives_tokio],
    Once => [
        main_returns_during_a_build,
        main_returns_during_a_first_launch,
        main_returns_during_a_first_replay,
        main_returns_during_the_release,
        the_driver_is_left_before_its_newest_static_is_destroyed,
    ],
}

/// Makes the process outlive the statics of the libraries that it loads from here on, so that a
/// thread which still uses them crashes every time and not once in a while.
fn slow_the_exit() {
    #[cfg(unix)]
    {
        extern "C" fn linger() {
            thread::sleep(Duration::from_millis(200));
        }
        // SAFETY: the handler only sleeps.
        unsafe { libc::atexit(linger) };
    }
}

/// Runs `work` as all of a program that has no cached kernels, once for each of `delays`, in
/// milliseconds, between its end and the exit. The exit must be clean.
fn exits_cleanly(cx: &Context, delays: &[u64], work: impl FnOnce() -> Outcome) -> Outcome {
    if let Some(delay) = &cx.step {
        slow_the_exit();
        work()?;
        thread::sleep(Duration::from_millis(delay.parse()?));
        return Ok(());
    }
    for delay in delays {
        let cache = tempfile::tempdir()?;
        let caches =
            ["POCL_CACHE_DIR", "MESA_SHADER_CACHE_DIR"].map(|it| (it, cache.path().as_ref()));
        let stderr = cx.rerun(&delay.to_string(), &caches)?;
        assert_eq!(stderr, "");
    }
    Ok(())
}

fn main_returns_with_held_work_and_handles_in_statics(cx: &Context) -> Outcome {
    static GLOBAL: OnceLock<(Device, Stream, Timeline, Latch)> = OnceLock::new();
    thread_local! {
        static LOCAL: RefCell<Option<(Stream, Buffer<u8>, Event)>> = const { RefCell::new(None) };
    }
    exits_cleanly(cx, &[0], || {
        // First, so that it is destroyed after any thread-local of the runtime's.
        LOCAL.set(None);
        let (device, stream) = cx.open()?;
        let (latch, x, gate) =
            (Latch::hold_alone(&stream)?, stream.upload(&[1; 99])?, gate(&stream)?);
        let (busy, mut event) = (device.stream()?, stream.record());
        assert!(poll(&mut event, Waker::noop()).is_pending());
        (0..20).try_for_each(|_| busy.zeros::<u8>(1 << 20).map(drop))?;
        LOCAL.set(Some((busy, x, event)));
        GLOBAL.get_or_init(|| (device, stream, gate, latch));
        Ok(())
    })
}

fn a_handle_outlives_tokio(cx: &Context) -> Outcome {
    exits_cleanly(cx, &[0], || {
        let runtime = tokio::runtime::Builder::new_current_thread().build()?;
        let (_, stream) = runtime.block_on(async { cx.open() })?;
        let latch = Latch::hold(&stream)?;
        runtime.spawn(stream.record());
        runtime.block_on(tokio::task::yield_now());
        drop(runtime);
        latch.open();
        works(&stream);
        Ok(())
    })
}

fn main_returns_during_a_build(cx: &Context) -> Outcome {
    exits_cleanly(cx, &[5, 150], || {
        drop(cx.open()?.0.build(kernels::source()));
        Ok(())
    })
}

/// Some drivers compile a kernel on a thread of their own, when it is first launched.
fn main_returns_during_a_first_launch(cx: &Context) -> Outcome {
    exits_cleanly(cx, &[0, 10, 40], || {
        let (device, stream) = cx.open()?;
        let (kernels, mut x) = (Kernels::build(&device)?, stream.zeros(64)?);
        kernels.bump(&stream, &mut x)?;
        Ok(kernels.add(&stream, 1, &x, &mut stream.zeros(64)?)?)
    })
}

/// A native form may have kernels of its own, which have never run.
fn main_returns_during_a_first_replay(cx: &Context) -> Outcome {
    exits_cleanly(cx, &[0, 10, 40], || {
        let bench = Bench::open(cx, GraphForm::Auto)?;
        let (graph, stream) = (bench.twice_plus_one(64)?, &bench.stream);
        let (x, mut y) = (stream.zeros::<u32>(64)?, stream.zeros::<u32>(64)?);
        stream.record().wait()?;
        let given = || bench.rig.native_replays.get() + bench.rig.submissions.get();
        let before = given();
        replay(stream, &graph, (1u32, &x, &mut y))?;
        eventually("the driver has it", || given() > before);
        // Their release would wait for the replay, and the exit for that wait.
        std::mem::forget((graph, x, y, bench));
        Ok(())
    })
}

fn main_returns_during_the_release(cx: &Context) -> Outcome {
    exits_cleanly(cx, &[0], || {
        let (device, stream) = cx.open()?;
        Kernels::build(&device)?.nothing(&stream)?;
        works(&stream);
        Ok(())
    })
}

/// A library constructs some statics on first use, which can be on any thread and as late as the
/// exit's start. Their destructors then run before every exit handler that is older. Here the main
/// thread's last thread-local registers such a destructor, which must find the device out of use.
fn the_driver_is_left_before_its_newest_static_is_destroyed(cx: &Context) -> Outcome {
    static STREAM: Mutex<Option<Stream>> = Mutex::new(None);
    static ADOPTED: Mutex<Option<Device>> = Mutex::new(None);
    /// Stands for another library's device, whose drop would call the driver.
    struct Owner;
    impl Drop for Owner {
        fn drop(&mut self) {
            eprint!("an owner was dropped, ");
        }
    }
    /// On another thread, as this one's thread-locals are gone. A panic there aborts the process.
    fn with_stream(check: fn(&Stream)) {
        let check = move || check(STREAM.lock().unwrap().as_ref().expect("it was opened"));
        thread::spawn(check).join().expect("the check holds");
    }
    #[cfg_attr(not(unix), expect(dead_code, reason = "it is registered only on Unix"))]
    extern "C" fn destroy_static() {
        with_stream(|stream| {
            let job = stream.upload(&[1u8]).and_then(|buffer| read(stream, &buffer));
            fails(job, DeviceLost, &["exiting"]);
            drop(ADOPTED.lock().unwrap().take());
            // The runtime's threads release it.
            thread::sleep(Duration::from_millis(200));
        });
        eprint!("refused");
    }
    struct Last;
    impl Drop for Last {
        fn drop(&mut self) {
            // The program's own thread-locals may still finish their work.
            with_stream(works);
            #[cfg(unix)]
            // SAFETY: the handler does not unwind or exit.
            unsafe {
                libc::atexit(destroy_static)
            };
        }
    }
    thread_local!(static LAST: Last = const { Last });

    if !cfg!(all(target_os = "linux", target_env = "gnu")) {
        return skip("only glibc tells the runtime of an exit before it runs the handlers");
    }
    if cx.trial.device.starts_with("cpu") {
        return skip("the device has no driver");
    }
    let Some(opener) = &cx.step else {
        for opener in ["main", "another"] {
            assert_eq!(cx.rerun(opener, &[])?, "refused");
        }
        return Ok(());
    };
    let open = || {
        let (device, stream) = cx.open()?;
        *STREAM.lock().unwrap() = Some(stream);
        // SAFETY: the stream keeps the device's handles valid for good.
        let adopted = unsafe { Device::adopt(device.raw(), Owner) };
        adopted.map(|adopted| *ADOPTED.lock().unwrap() = Some(adopted))
    };
    // Before the runtime is first used, so that it is destroyed late.
    LAST.with(|_| ());
    match &**opener {
        "main" => open()?,
        _ => thread::scope(|scope| scope.spawn(open).join().expect("it does not panic"))?,
    }
    Ok(())
}
