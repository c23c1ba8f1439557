//! What the driver cannot take at once waits in the backlog, within its limits.

use super::prelude::*;

cases! {
    EachMode => [
        a_full_backlog_refuses_calls_until_there_is_room,
        staged_bytes_count_against_the_backlog,
        a_full_driver_blocks_no_call,
        waiting_for_room_ends_when_the_stream_fails,
    ],
}

fn a_full_backlog_refuses_calls_until_there_is_room(cx: &Context) -> Outcome {
    let (device, stream) = cx.open_with(|builder| builder.backlog_limits(4, 1 << 20))?;
    let (mut x, gate) = (block_on(device.alloc::<u8>(1))?, gate(&stream)?);
    (1..=3).try_for_each(|value| stream.fill(&mut x, value))?;
    fails(stream.fill(&mut x, 9), BacklogFull, &["4 of 4", "reserve"]);
    assert_eq!(stream.total_ops(), 4);
    let (exempt, mut room) = (stream.record_timed(), Box::pin(stream.reserve(4, 0)));
    assert!(poll(&mut room, Waker::noop()).is_pending());
    fails(block_on(stream.reserve(5, 0)), InvalidInput, &["5 operations"]);
    gate.signal(1);
    block_on(room)?;
    assert_eq!(read(&stream, &x)?, [3]);
    Ok(exempt.wait()?)
}

fn staged_bytes_count_against_the_backlog(cx: &Context) -> Outcome {
    let (_, stream) = cx.open_with(|builder| builder.backlog_limits(100, 1000))?;
    let gate = gate(&stream)?;
    let first = stream.upload(&[1u8; 600])?;
    fails(stream.upload(&[2u8; 600]), BacklogFull, &["600 of 1000"]);
    fails(read(&stream, &first), BacklogFull, &["600 of 1000"]);
    stream.zeros::<u8>(5000)?;
    gate.signal(1);
    // An empty backlog admits a call of any size.
    block_on(stream.reserve(1, 5000))?;
    let large = stream.upload(&[3u8; 5000])?;
    block_on(stream.reserve(1, 5000))?;
    assert_eq!(read(&stream, &large)?, [3; 5000]);
    Ok(())
}

fn a_full_driver_blocks_no_call(cx: &Context) -> Outcome {
    for depth in [1, 8] {
        let (device, stream, rig) = cx.rigged()?;
        rig.depth.get_or_init(|| depth);
        let (mut x, latch) = (block_on(device.alloc::<u8>(100))?, Latch::hold(&stream)?);
        for i in 0..100 {
            stream.fill(x.slice_mut(i..)?, i as u8)?;
        }
        eventually("the driver is full", || rig.deepest.load(SeqCst) >= depth);
        latch.open();
        assert_eq!(read(&stream, &x)?, Vec::from_iter(0..100));
        assert_eq!(rig.deepest.load(SeqCst), depth);
    }
    Ok(())
}

fn waiting_for_room_ends_when_the_stream_fails(cx: &Context) -> Outcome {
    let (_, stream, rig) = cx.rigged_with(|builder| builder.backlog_limits(1, 0))?;
    let gate = gate(&stream)?;
    let (mut room, woken) = (Box::pin(stream.reserve(1, 0)), Count::default());
    assert!(poll(&mut room, &waker(woken.adder())).is_pending());
    gate.fail("no more input");
    eventually("the producer is woken", || woken.get() > 0);
    fails(block_on(room), ErrorKind::Timeline, &["no more input"]);
    assert_eq!(rig.submissions.get(), 0);
    Ok(())
}
