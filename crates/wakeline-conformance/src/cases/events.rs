//! Events, timelines and counters tell the truth.

use super::prelude::*;

cases! {
    EachMode => [
        an_event_covers_the_work_before_it_and_no_more,
        counters_follow_the_operations,
        timed_events_measure_the_device,
        a_timed_event_tells_when_it_finished_on_the_hosts_clock,
        synchronizing_a_device_waits_for_every_stream,
        recycled_events_and_memory_never_resolve_early,
    ],
    Once => [
        a_time_is_read_while_later_work_holds_the_device,
        a_timeline_only_rises_and_fails_when_dropped,
    ],
}

fn an_event_covers_the_work_before_it_and_no_more(cx: &Context) -> Outcome {
    let (_, stream) = cx.open()?;
    stream.record().wait()?;
    let (_buffer, before) = (stream.zeros::<u8>(9)?, stream.record());
    let (latch, after) = (Latch::hold(&stream)?, stream.record());
    before.wait()?;
    assert!(!after.is_complete()? && !after.wait_timeout(Duration::from_millis(2))?);
    latch.open();
    assert!(after.wait_timeout(Duration::MAX)? && after.is_complete()?);
    let mut again = after.clone();
    assert!(
        poll(&mut again, Waker::noop()).is_ready() && poll(&mut again, Waker::noop()).is_ready()
    );
    Ok(())
}

fn counters_follow_the_operations(cx: &Context) -> Outcome {
    let (_, stream) = cx.open()?;
    let counters =
        || stream.is_complete().map(|all| (stream.total_ops(), stream.pending_ops(), all));
    assert_eq!(counters()?, (0, 0, true));
    let mut buffer = stream.zeros::<u8>(1)?;
    stream.record().wait()?;
    let gate = gate(&stream)?;
    stream.fill(&mut buffer, 1)?;
    stream.call(|| ())?;
    assert_eq!(counters()?, (4, 3, false));
    gate.signal(1);
    eventually("nothing is pending", || stream.pending_ops() == 0);
    assert_eq!(counters()?, (4, 0, true));
    Ok(())
}

fn timed_events_measure_the_device(cx: &Context) -> Outcome {
    let ((_, stream), (_, elsewhere)) = (cx.open()?, cx.open()?);
    crate::opencl::needs_timer(&stream)?;
    let (began, start) = (Instant::now(), stream.record_timed());
    start.wait()?;
    let (held, gate, end) = (Instant::now(), gate(&stream)?, stream.record_timed());
    fails(end.elapsed_since(&start), InvalidInput, &["not finished"]);
    assert!(!end.wait_timeout(Duration::from_millis(20))?);
    let least = held.elapsed();
    gate.signal(1);
    end.wait()?;
    // The device's clock is not the host's, so each bound has slack.
    let (elapsed, bounds) = (end.elapsed_since(&start)?, least / 2..began.elapsed() * 2);
    assert!(bounds.contains(&elapsed), "{elapsed:?} is not in {bounds:?}");
    fails(start.elapsed_since(&end), InvalidInput, &["after"]);
    fails(stream.record().elapsed_since(&start), InvalidInput, &["record_timed"]);
    let foreign = elsewhere.record_timed();
    foreign.wait()?;
    fails(foreign.elapsed_since(&start), InvalidInput, &["different devices"]);
    Ok(())
}

fn a_timed_event_tells_when_it_finished_on_the_hosts_clock(cx: &Context) -> Outcome {
    const PAUSE: Duration = Duration::from_millis(40);
    // A pause on each side tells the finish from the queueing and from the query. A loaded machine
    // may spoil an attempt, or the reading of the clock at `open`, so each attempt has a new device.
    for _ in 0..50 {
        let (_, stream) = cx.open()?;
        fails(stream.record().finished_at(), InvalidInput, &["record_timed"]);
        let (latch, end) = (Latch::hold(&stream)?, stream.record_timed());
        thread::sleep(PAUSE);
        fails(end.finished_at(), InvalidInput, &["not finished"]);
        let opened = Instant::now();
        latch.open();
        thread::sleep(PAUSE);
        end.wait()?;
        let finished = match end.finished_at() {
            Err(error) if error.kind() == Unsupported => return skip(&error.to_string()),
            finished => finished?,
        };
        assert!(finished < Instant::now() && finished == end.finished_at()?);
        if (opened - PAUSE / 40..opened + PAUSE / 4).contains(&finished) {
            return Ok(());
        }
    }
    panic!("the time was never that of the finish")
}

fn a_time_is_read_while_later_work_holds_the_device(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    crate::opencl::needs_timer(&stream)?;
    let (busy, start, end) = (device.stream()?, stream.record_timed(), stream.record_timed());
    let (latch, held) = (Latch::hold(&busy)?, busy.record());
    end.wait()?;
    end.elapsed_since(&start)?;
    assert!(!held.is_complete()?);
    latch.open();
    Ok(held.wait()?)
}

fn synchronizing_a_device_waits_for_every_stream(cx: &Context) -> Outcome {
    let (device, a) = cx.open()?;
    let (b, ran) = (device.stream()?, Count::default());
    let (first, second) = (Latch::hold(&a)?, gate(&b)?);
    b.call(ran.adder())?;
    drop(b);
    let (all, later) = (device.synchronize(), device.stream()?);
    let never = gate(&later)?;
    first.open();
    a.record().wait()?;
    assert!(!all.is_complete()?);
    second.signal(1);
    all.wait()?;
    assert_eq!(ran.get(), 1);
    never.fail("given up");
    fails(device.synchronize().wait(), ErrorKind::Timeline, &["given up"]);
    Ok(())
}

fn recycled_events_and_memory_never_resolve_early(cx: &Context) -> Outcome {
    let (device, _) = cx.open()?;
    on_threads(4, |id| {
        let (stream, timeline) = (device.stream()?, Timeline::new());
        for round in 1..=40 {
            let latch = (round % 2 == 0).then(|| Latch::hold(&stream)).transpose()?;
            if latch.is_none() {
                stream.wait_for(&timeline.at(round.into()))?;
            }
            let (first, value) = (stream.record(), id * 1000 + round);
            let data = stream.download(&stream.upload(&[value; 64])?);
            let last = stream.record();
            assert!(!first.is_complete()? && !last.is_complete()?);
            timeline.signal(round.into());
            latch.into_iter().for_each(Latch::open);
            block_on(last.clone())?;
            assert!(first.is_complete()? && last.is_complete()?);
            assert_eq!(block_on(data)?, [value; 64]);
        }
        Ok(())
    })
}

fn a_timeline_only_rises_and_fails_when_dropped(cx: &Context) -> Outcome {
    let ((_, stream), timeline) = (cx.open()?, Timeline::new());
    let [zero, five, six] = [0, 5, 6].map(|value| timeline.at(value));
    assert!(zero.is_complete()? && !five.is_complete()?);
    stream.wait_for(&five)?;
    let reached = stream.record();
    stream.wait_for(&six)?;
    timeline.signal(5);
    timeline.signal(2);
    drop(timeline.clone());
    assert!(five.is_complete()? && !six.is_complete()?);
    drop(timeline);
    fails(stream.record().wait(), ErrorKind::Timeline, &["dropped at 5"]);
    Ok(reached.wait()?)
}
