//! Batches, completions, faults and the queue's limit.

use std::sync::Arc;
use std::time::Duration;

use wakeline::ErrorKind::*;
use wakeline::{Buffer, Error, Event, Raw, RawStream, Result, Stream, block_on};
use wakeline_hal::metal_model::{BATCH, Line, MOST_BATCHES};

use super::{Rig, eventually, fails};

/// A buffer that no stream has work on. Call it before any other work, which it would forget.
fn word(rig: &Rig) -> Result<Buffer<u32>> {
    let held = std::mem::take(&mut rig.gpu().held);
    let buffer = block_on(rig.device.alloc(1));
    let mut gpu = rig.gpu();
    (gpu.held, gpu.commits) = (held, Vec::new());
    buffer
}

/// The events of `count` fills, each in a command buffer of its own.
fn recorded_fills(stream: &Stream, x: &mut Buffer<u32>, count: usize) -> Result<Vec<Event>> {
    (0..count).map(|_| stream.fill(&mut *x, 0).map(|()| stream.record())).collect()
}

fn complete(events: &[Event]) -> Vec<bool> {
    events.iter().map(|event| event.is_complete().expect("it has not failed")).collect()
}

#[test]
fn commands_share_a_buffer_while_the_gpu_is_busy() -> Result<()> {
    let rig = Rig::held()?;
    let mut x = word(&rig)?;
    (0..2 + BATCH + 5).try_for_each(|_| rig.stream.fill(&mut x, 0))?;
    assert_eq!(rig.commits(), [1, 1, BATCH]);
    let _event = rig.stream.record();
    assert_eq!(rig.commits(), [1, 1, BATCH, 5]);
    Ok(())
}

#[test]
fn open_work_starts_before_the_gpu_runs_dry_though_nobody_awaits_it() -> Result<()> {
    let rig = Rig::held()?;
    let mut x = word(&rig)?;
    (0..5).try_for_each(|_| rig.stream.fill(&mut x, 0))?;
    assert_eq!(rig.commits(), [1, 1]);
    rig.end(0, Ok(1.0));
    eventually(|| rig.commits() == [1, 1, 3]);
    Ok(())
}

#[test]
fn the_counter_passes_only_buffers_with_none_unfinished_before_them() -> Result<()> {
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let rig = Rig::held()?;
        let (mut x, mut ended) = (word(&rig)?, [false; 3]);
        let events = recorded_fills(&rig.stream, &mut x, 3)?;
        for number in order {
            rig.end(number, Ok(1.0));
            ended[number] = true;
            let expected = [1, 2, 3].map(|count| !ended[..count].contains(&false));
            assert_eq!(complete(&events), expected, "{order:?}");
        }
    }
    Ok(())
}

#[test]
fn a_failed_buffer_fails_its_stream_from_there_on_whichever_handler_is_first() -> Result<()> {
    for order in [[0, 1, 2], [2, 1, 0], [1, 2, 0]] {
        let rig = Rig::held()?;
        let mut x = word(&rig)?;
        let events = recorded_fills(&rig.stream, &mut x, 3)?;
        order.into_iter().for_each(|at| rig.end(at, if at == 1 { Err(3) } else { Ok(1.0) }));
        events[0].wait()?;
        fails(events[1].wait(), Driver, &["MTLCommandBufferErrorPageFault", "planted"]);
        assert_eq!(events[2].wait().expect_err("it follows a fault").code(), Some(3));
        drop(x);
        eventually(|| rig.device.memory().in_use == 0);
        rig.gpu().held = false;
        assert_eq!(
            block_on(rig.device.stream()?.download(&rig.device.stream()?.upload(&[7])?))?,
            [7]
        );
    }
    Ok(())
}

#[test]
fn only_fatal_codes_fail_the_device() -> Result<()> {
    let kinds = [(2, Driver), (4, DeviceLost), (7, DeviceLost), (8, OutOfMemory), (11, DeviceLost)];
    for (code, kind) in kinds.into_iter().chain([(99, Driver)]) {
        let rig = Rig::held()?;
        let events = recorded_fills(&rig.stream, &mut word(&rig)?, 1)?;
        rig.end(0, Err(code));
        fails(events[0].wait(), kind, &[&format!("({code})")]);
        eventually(|| rig.device.stream().is_err() == (kind == DeviceLost));
    }
    Ok(())
}

#[test]
fn work_past_the_queues_limit_waits_in_the_backlog() -> Result<()> {
    let rig = Rig::held()?;
    let count = 2 * MOST_BATCHES + 10;
    let events = recorded_fills(&rig.stream, &mut word(&rig)?, count)?;
    assert_eq!(rig.commits().len(), MOST_BATCHES);
    (0..count).for_each(|number| rig.end(number, Ok(1.0)));
    events[count - 1].wait()
}

#[test]
fn a_wait_for_another_stream_stays_off_the_gpu() -> Result<()> {
    let rig = Rig::held()?;
    let (x, other) = (rig.stream.upload(&[5u32])?, rig.device.stream()?);
    let data = other.download(&x);
    assert!(!other.record().wait_timeout(Duration::from_millis(5))?);
    assert_eq!(rig.commits(), [1]);
    (0..2).for_each(|number| rig.end(number, Ok(1.0)));
    assert_eq!(block_on(data)?, [5]);
    Ok(())
}

#[test]
fn a_stamp_is_when_all_before_it_had_ended() -> Result<()> {
    let rig = Rig::held()?;
    let (mut x, start) = (word(&rig)?, rig.stream.record_timed());
    rig.stream.fill(&mut x, 0)?;
    let (end, untimed) = (rig.stream.record_timed(), rig.stream.record_timed());
    assert_eq!(rig.commits(), [1; 4]);
    for (number, time) in [(2, 10.25), (0, 10.0), (1, 10.5), (3, 0.0)] {
        rig.end(number, Ok(time));
    }
    assert_eq!(end.elapsed_since(&start)?, Duration::from_millis(500));
    assert!(untimed.is_complete()? && untimed.elapsed_since(&start).is_err());
    Ok(())
}

#[test]
fn foreign_work_follows_all_of_ours_and_is_followed() -> Result<()> {
    let rig = Rig::held()?;
    let (mut x, model) = (word(&rig)?, rig.model.clone());
    (0..4).try_for_each(|_| rig.stream.fill(&mut x, 0))?;
    let before = move |raw: &Raw| {
        let RawStream::Metal { queue, command_buffer, .. } = raw.stream else { unreachable!() };
        assert!(!queue.is_null() && !command_buffer.is_null() && raw.buffers[0].bytes == 4);
        let committed: usize = model.0.lock().commits.iter().map(|commit| commit.commands).sum();
        Err(Error::new(Other, format_args!("after {committed}")))
    };
    // SAFETY: the closure queues nothing.
    unsafe { rig.stream.enqueue((&mut x,), before) }?;
    fails(rig.stream.record().wait(), Other, &["after 4"]);
    assert!(rig.gpu().commits[3].follows_all);
    drop(x);
    (0..3).for_each(|number| rig.end(number, Ok(1.0)));
    assert!(rig.device.memory().in_use > 0, "the closure may have queued work");
    rig.end(3, Ok(1.0));
    eventually(|| rig.device.memory().in_use == 0);
    Ok(())
}

#[test]
fn nil_from_metal_is_an_error_that_names_the_call() -> Result<()> {
    let rig = Rig::new()?;
    let (mut x, refuse) = (word(&rig)?, |call| rig.gpu().refuse = Some(call));
    refuse("newBufferWithLength");
    fails(word(&rig), OutOfMemory, &["newBufferWithLength"]);
    refuse("newCommandQueue");
    fails(rig.device.stream(), Driver, &["newCommandQueue"]);
    refuse("commandBuffer");
    fails(rig.stream.fill(&mut x, 0), Driver, &["commandBuffer"]);
    let before = recorded_fills(&rig.stream, &mut x, 1)?;
    refuse("blitCommandEncoder");
    fails(recorded_fills(&rig.stream, &mut x, 1)?[0].wait(), Driver, &["blitCommandEncoder"]);
    before[0].wait()
}

#[test]
fn an_adopted_queue_is_kept_within_its_limit_and_has_nothing_left_open() -> Result<()> {
    let rig = Rig::held()?;
    let line = Arc::new(Line { device: rig.model.clone(), capacity: 4, unfinished: 0.into() });
    let adopt = |rig: &Rig, queue: *const Line, limit| {
        // SAFETY: the queue is null or the model's, which its owner keeps.
        unsafe {
            rig.device.adopt_stream(RawStream::metal(queue.cast_mut().cast(), limit), line.clone())
        }
    };
    fails(adopt(&rig, std::ptr::null(), 4), InvalidInput, &["nil"]);
    fails(adopt(&rig, Arc::as_ptr(&line), 0), InvalidInput, &["limit of 0"]);
    fails(adopt(&Rig::new()?, Arc::as_ptr(&line), 4), InvalidInput, &["not a stream of"]);

    let (stream, mut x) = (adopt(&rig, Arc::as_ptr(&line), 4)?, word(&rig)?);
    (0..5).try_for_each(|_| stream.fill(&mut x, 0))?;
    assert_eq!(rig.commits(), [1; 4]);
    let event = stream.record();
    (0..6).for_each(|number| rig.end(number, Ok(1.0)));
    event.wait()?;
    assert!(rig.gpu().commits[5].follows_all, "a record covers the other library's work");
    drop((stream, x, event));
    eventually(|| Arc::strong_count(&line) == 1);
    Ok(())
}

#[test]
fn many_threads_get_their_own_results() -> Result<()> {
    let rig = Rig::new()?;
    let job = |id: u32| -> Result<()> {
        let streams = [rig.device.stream()?, rig.stream.clone()];
        for round in id * 1000..id * 1000 + 100 {
            let (x, mut y) = (streams[0].upload(&[round; 3])?, streams[0].zeros(3)?);
            (0..round % 5).try_for_each(|value| streams[0].fill(&mut y, value))?;
            streams[round as usize % 2].copy(&x, &mut y)?;
            assert_eq!(block_on(streams[0].download(&y))?, [round; 3]);
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads = [0, 1, 2, 3].map(|id| scope.spawn(move || job(id)));
        threads.into_iter().try_for_each(|thread| thread.join().expect("its checks hold"))
    })
}
