//! Memory that is shared with another library, and memory that is given back to the driver.

use wakeline::{Raw, RawBuffer};

use super::parts::PAGE;
use super::prelude::*;

cases! {
    Once => [
        an_import_is_the_same_memory,
        the_owner_outlives_the_work_and_is_dropped_on_a_worker,
        a_bad_import_is_refused,
        raw_waits_for_the_allocation_and_names_what_a_closure_gets,
        trim_frees_what_the_pools_keep,
    ],
}

/// The other library is played by our own buffers: a whole one, and a part, which on OpenCL is a sub-buffer.
fn an_import_is_the_same_memory(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let kernels = Kernels::build(&device)?;
    let theirs = |len| block_on(device.alloc::<u32>(len));
    // Both are kept to the end, so that no release on a worker changes the bytes in use meanwhile.
    for theirs in &[theirs(4 * PAGE)?, theirs(5 * PAGE)?.split_at(PAGE)?.1].map(Arc::new) {
        let in_use = device.memory().in_use;
        let RawBuffer { handle, offset, bytes, .. } = theirs.raw()?;
        assert_eq!(bytes, 16 * PAGE);
        for skipped in [0, PAGE] {
            let raw = RawBuffer::new(handle, offset + 4 * skipped, bytes - 4 * skipped);
            // SAFETY: the buffer keeps its memory, and is used only when this one's work is done.
            let ours = unsafe { device.import::<u32>(raw, 3 * PAGE, theirs.clone()) }?;
            assert_eq!(device.memory().in_use, in_use);
            let (mut front, mut back) = ours.split_at(PAGE)?;
            stream.fill(&mut front, 5)?;
            kernels.bump(&stream, back.slice_mut(PAGE..)?)?;
            stream.record().wait()?;
        }
        assert_eq!(read(&stream, theirs)?, [[5; PAGE], [5; PAGE], [1; PAGE], [1; PAGE]].concat());
    }
    Ok(())
}

fn the_owner_outlives_the_work_and_is_dropped_on_a_worker(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (theirs, (sender, dropped)) =
        (block_on(device.alloc::<u32>(PAGE))?, std::sync::mpsc::channel());
    let owner = OnDrop(move || _ = sender.send(thread::current().name().map(String::from)));
    // SAFETY: the buffer is there to the end, and is used only when this one's work is done.
    let mut ours = unsafe { device.import::<u32>(theirs.raw()?, PAGE, owner) }?;
    let latch = Latch::hold(&stream)?;
    stream.fill(&mut ours, 7)?;
    drop(ours);
    let early = dropped.recv_timeout(Duration::from_millis(20));
    latch.open();
    assert!(early.is_err());
    assert_eq!(dropped.recv_timeout(PATIENCE)?.as_deref(), Some("wakeline-chore"));
    // It was neither freed nor kept for another buffer.
    assert_eq!(device.memory().pooled, 0);
    assert_eq!(read(&stream, &theirs)?, [7; PAGE]);
    Ok(())
}

fn a_bad_import_is_refused(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let theirs = block_on(device.alloc::<u32>(PAGE))?;
    let (RawBuffer { handle, bytes, .. }, null) = (theirs.raw()?, std::ptr::null_mut());
    // SAFETY: what is not refused has no elements.
    let import = |raw, len| unsafe { device.import::<u32>(raw, len, ()) };
    fails(import(RawBuffer::new(null, 0, 4), 1), InvalidInput, &["null"]);
    fails(import(RawBuffer::new(handle, 0, 7), 2), InvalidInput, &["bytes: 7", "take 8 bytes"]);
    fails(import(RawBuffer::new(handle, 2, 4), 1), InvalidInput, &["byte 2", "multiple of"]);
    fails(import(RawBuffer::new(handle, 0, 4), usize::MAX), OutOfMemory, &["overflows"]);
    if matches!(device.info().backend, "opencl" | "metal") {
        fails(import(RawBuffer::new(handle, 0, 2 * bytes), 1), InvalidInput, &["has only"]);
    }
    let empty = import(RawBuffer::new(null, 0, 0), 0)?;
    assert!(empty.raw()?.handle.is_null() && read(&stream, &empty)?.is_empty());
    fails(device.graph().slot::<u32>(1).raw(), InvalidInput, &["placeholder"]);
    Ok(())
}

fn raw_waits_for_the_allocation_and_names_what_a_closure_gets(cx: &Context) -> Outcome {
    let (_, stream, rig) = cx.rigged()?;
    rig.allocs_block.set();
    rig.allocs.shut();
    // SAFETY: nothing depends on the elements.
    let part = unsafe { stream.uninit::<u32>(2 * PAGE) }?.split_at(PAGE)?.1;
    let raw = thread::scope(|scope| {
        let raw = scope.spawn(|| part.raw());
        rig.allocs.await_waiters(1);
        rig.allocs.open();
        raw.join().expect("it does not panic")
    })?;
    let compare = move |lent: &Raw| {
        assert_eq!(lent.buffers, [raw]);
        Ok(())
    };
    // SAFETY: the closure queues nothing.
    unsafe { stream.enqueue((&part,), compare) }?;
    stream.record().wait()?;

    rig.refuse_next_alloc.set();
    // SAFETY: as above.
    fails(unsafe { stream.uninit::<u32>(PAGE) }?.raw(), Driver, &["planted"]);
    Ok(())
}

fn trim_frees_what_the_pools_keep(cx: &Context) -> Outcome {
    let (device, stream, rig) = cx.rigged()?;
    let (kept, idle) = (stream.zeros::<u32>(PAGE)?, stream.record().wait().map(|()| rig.live())?);
    works(&stream);
    let before = device.memory();
    assert!(before.pooled > 0 && before.staging_pooled > 0 && rig.live() > idle);
    rig.frees.shut();
    let (mut trimmed, after) = (device.trim(), device.memory());
    let is_pending = poll(&mut trimmed, Waker::noop()).is_pending();
    rig.frees.open();
    assert!(is_pending && (after.pooled, after.staging_pooled, after.in_use) == (0, 0, 4 * PAGE));
    block_on(trimmed)?;
    assert_eq!(rig.live(), idle);
    assert_eq!(read(&stream, &kept)?, [0; PAGE]);
    Ok(())
}
