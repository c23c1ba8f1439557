//! Profiles and `WAKELINE_TRACE`, on every back end. The command's tests look inside the files.

use wakeline::{ParkReason, Profile, Summary};

use super::graphs::{Bench, in_each_form, replay};
use super::prelude::*;

cases! {
    EachMode => [
        every_command_is_counted_under_its_name,
        a_replays_commands_are_shown_and_its_native_form_comes_back,
    ],
    Once => [
        work_that_the_driver_holds_is_not_charged_to_the_next_kernel,
        idle_time_goes_to_its_cause,
        a_parked_wait_has_its_reason,
        a_driver_without_times_shows_no_work_and_says_so,
        profiles_that_overlap_each_have_their_own_stretch,
        a_lost_device_still_has_its_profile,
        a_long_backlog_loses_no_command,
        the_variable_traces_a_program_to_its_exit,
    ],
}

const PAUSE: Duration = Duration::from_millis(60);

/// Ends the profile, and skips the case on a device that has no clock.
fn finish(profile: Profile) -> Outcome<Summary> {
    let summary = block_on(profile.finish())?;
    if summary.kernels.is_empty() && summary.untimed > 0 {
        return skip("the driver has no usable timestamps");
    }
    assert_eq!((summary.untimed, summary.dropped), (0, 0), "{summary}");
    Ok(summary)
}

/// How often each kernel ran, by name.
fn counts(summary: &Summary) -> Vec<(&str, u64)> {
    let mut counts = Vec::from_iter(summary.kernels.iter().map(|row| (&*row.name, row.count)));
    counts.sort();
    counts
}

fn every_command_is_counted_under_its_name(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (kernels, other) = (Kernels::build(&device)?, device.stream()?);
    let mut y = block_on(device.alloc::<u32>(64))?;
    let (began, profile) = (Instant::now(), device.profile());
    let mut x = stream.upload(&[1u32; 64])?;
    (0..3).try_for_each(|_| kernels.bump(&stream, &mut x))?;
    other.fill(&mut y, 7)?;
    other.copy(&x, &mut y)?;
    kernels.add(&other, 1, &x, &mut y)?;
    assert_eq!(read(&stream, &y)?, [5; 64]);
    let summary = finish(profile)?;
    let copies = [("(copy)", 1), ("(download)", 1), ("(fill)", 1), ("(upload)", 1)];
    assert_eq!(counts(&summary), [&copies[..], &[("add", 1), ("bump", 3)]].concat());
    let idle = summary.idle.expect("commands have times");
    assert_eq!(summary.busy + idle.queueing + idle.waking + idle.held + idle.user, summary.span);
    assert!(summary.span <= began.elapsed() * 2, "{summary}");
    Ok(())
}

fn a_replays_commands_are_shown_and_its_native_form_comes_back(cx: &Context) -> Outcome {
    in_each_form(cx, |bench @ Bench { device, stream, rig, .. }| {
        let (graph, x) = (bench.twice_plus_one(4)?, stream.upload(&[1u32; 4])?);
        let mut y = stream.zeros::<u32>(4)?;
        let mut step = |a: u32| -> Outcome<usize> {
            let before = rig.native_replays.get();
            replay(stream, &graph, (a, &x, &mut y))?;
            stream.record().wait()?;
            Ok(rig.native_replays.get() - before)
        };
        let (native, profile) = (step(1)?, device.profile());
        assert_eq!([step(2)?, step(3)?], [0, 0]);
        assert_eq!(counts(&finish(profile)?), [("add", 4), ("bump", 2)]);
        assert_eq!(step(4)?, native);
        assert_eq!(read(stream, &y)?, [10; 4]);
        Ok(())
    })
}

/// The kernel is queued long before it can start, so a time that counted from its queueing would show.
fn work_that_the_driver_holds_is_not_charged_to_the_next_kernel(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (kernels, mut x) = (Kernels::build(&device)?, stream.zeros::<u32>(1)?);
    // A loaded machine may spoil an attempt, as may a driver that compiles at the first launch.
    for _ in 0..50 {
        let (profile, latch) = (device.profile(), Latch::hold(&stream)?);
        kernels.bump(&stream, &mut x)?;
        assert!(!stream.record().wait_timeout(PAUSE)?);
        latch.open();
        let summary = block_on(profile.finish())?;
        let Some(bump) = summary.kernels.iter().find(|row| row.name == "bump") else {
            assert!(summary.untimed > 0, "{summary}");
            return skip("the driver has no usable timestamps");
        };
        if bump.total < PAUSE / 4 && summary.span > PAUSE / 2 {
            return Ok(());
        }
    }
    panic!("the kernel always seemed to take as long as the hold")
}

fn idle_time_goes_to_its_cause(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let mut x = block_on(device.alloc::<u32>(1))?;
    // Gives the time of each cause, when the program does `pause` between two fills.
    let mut idle = |pause: &dyn Fn() -> Outcome| -> Outcome<[Duration; 3]> {
        let profile = device.profile();
        stream.fill(&mut x, 1)?;
        pause()?;
        stream.fill(&mut x, 2)?;
        let idle = finish(profile)?.idle.expect("commands have times");
        Ok([idle.user, idle.held, idle.waking])
    };
    let in_own_code = || {
        stream.record().wait()?;
        thread::sleep(PAUSE);
        Ok(())
    };
    let in_a_host_call = || {
        stream.call(|| thread::sleep(PAUSE))?;
        Ok(stream.record().wait()?)
    };
    let on_a_busy_executor = || {
        let latch = Latch::hold(&stream)?;
        let task = Task::start(stream.record());
        latch.open();
        stream.record().wait()?;
        thread::sleep(PAUSE);
        Ok(task.finish()?)
    };
    let pauses: [&dyn Fn() -> Outcome; 3] = [&in_own_code, &in_a_host_call, &on_a_busy_executor];
    'causes: for (cause, pause) in pauses.into_iter().enumerate() {
        let mut times = Default::default();
        // A loaded machine may spoil an attempt.
        for _ in 0..50 {
            times = idle(pause)?;
            if (0..3).all(|it| (times[it] > PAUSE / 2) == (it == cause)) {
                continue 'causes;
            }
        }
        panic!("pause {cause} gave {times:?} of user code, holds and waking");
    }
    Ok(())
}

fn a_parked_wait_has_its_reason(cx: &Context) -> Outcome {
    let (device, stream) = cx.open_with(|builder| builder.wait(WaitPlan::block()))?;
    let (profile, latch) = (device.profile(), Latch::hold(&stream)?);
    let (event, task) = (stream.record(), Task::start(stream.record()));
    latch.open();
    task.finish()?;
    event.wait()?;
    let summary = block_on(profile.finish())?;
    let parked = Vec::from_iter(summary.parked.iter().map(|row| (row.reason, row.waits)));
    assert_eq!((summary.waits, parked), (2, vec![(ParkReason::Plan, 1)]), "{summary}");
    assert!(summary.to_string().contains(&ParkReason::Plan.to_string()), "{summary}");
    Ok(())
}

fn a_driver_without_times_shows_no_work_and_says_so(cx: &Context) -> Outcome {
    let (device, stream, rig) = cx.rigged()?;
    rig.has_no_clock.set();
    let profile = device.profile();
    works(&stream);
    let summary = block_on(profile.finish())?;
    assert_eq!((counts(&summary), summary.idle, summary.untimed), (vec![], None, 2));
    assert!(summary.to_string().contains("no usable timestamps for 2 commands"), "{summary}");
    Ok(())
}

fn profiles_that_overlap_each_have_their_own_stretch(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let mut x = block_on(device.alloc::<u32>(1))?;
    let mut fill = |times| (0..times).try_for_each(|_| stream.fill(&mut x, 1));
    fill(1)?;
    let first = device.profile();
    fill(2)?;
    let (second, dropped) = (device.profile(), device.profile());
    fill(4)?;
    drop(dropped);
    let first = finish(first)?;
    fill(8)?;
    assert_eq!([counts(&first), counts(&finish(second)?)], [[("(fill)", 6)], [("(fill)", 12)]]);
    fill(16)?;
    assert_eq!(counts(&finish(device.profile())?), []);
    Ok(())
}

fn a_lost_device_still_has_its_profile(cx: &Context) -> Outcome {
    let (device, stream, rig) = cx.rigged()?;
    let (mut x, other) = (block_on(device.alloc::<u32>(1))?, device.stream()?);
    let profile = device.profile();
    works(&stream);
    let _held = gate(&stream)?;
    stream.fill(&mut x, 1)?;
    stream.cancel();
    let latch = Latch::hold(&other)?;
    rig.lost.set();
    fails(other.record().wait(), DeviceLost, &[]);
    let summary = block_on(profile.finish())?;
    latch.open();
    assert!(summary.kernels.iter().all(|row| row.name != "(fill)"), "skipped work did not run");
    assert_eq!(summary.kernels.len() as u64 + summary.untimed + summary.dropped, 3, "{summary}");
    Ok(())
}

/// More commands than a Vulkan batch has timestamps for, or than CUDA's queue holds with theirs.
fn a_long_backlog_loses_no_command(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (kernels, mut x) = (Kernels::build(&device)?, block_on(device.alloc::<u32>(1))?);
    let (profile, held) = (device.profile(), gate(&stream)?);
    (0..1_500).try_for_each(|_| kernels.bump(&stream, &mut x))?;
    held.signal(1);
    assert_eq!(counts(&finish(profile)?), [("bump", 1_500)]);
    assert_eq!(read(&stream, &x)?, [1_500]);
    Ok(())
}

fn the_variable_traces_a_program_to_its_exit(cx: &Context) -> Outcome {
    match cx.step.as_deref() {
        Some("work") => {
            let (device, stream) = cx.open()?;
            Kernels::build(&device)?.bump(&stream, &mut stream.zeros(1)?)?;
            return Ok(stream.record().wait()?);
        }
        Some(_) => {
            fails(cx.open(), InvalidInput, &["WAKELINE_TRACE", "missing", "os error"]);
            return Ok(());
        }
        None => {}
    }
    let folder = tempfile::tempdir()?;
    let (path, missing) =
        (folder.path().join("a trace.json"), folder.path().join("missing/t.json"));
    cx.rerun("refuse", &[("WAKELINE_TRACE", missing.as_os_str())])?;
    std::fs::write(&path, "an earlier run's ".repeat(10_000))?;
    cx.rerun("work", &[("WAKELINE_TRACE", format!(" {}\r\n", path.display()).as_ref())])?;
    let text = std::fs::read_to_string(path)?;
    let has = |part| text.contains(part);
    assert!(text.ends_with("]\n") && has(&*cx.trial.device) && has(r#""name":"wait""#), "{text}");
    assert!(has(r#""name":"bump""#) || has("no usable timestamps"), "{text}");
    Ok(())
}
