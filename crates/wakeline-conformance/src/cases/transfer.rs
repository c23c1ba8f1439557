//! Data arrives intact, in every shape that a copy or fill can have.

use wakeline::{Element, Rect};

use super::prelude::*;

cases! {
    EachMode => [
        data_of_any_size_makes_the_round_trip,
        an_upload_keeps_the_bytes_that_it_was_given,
        slices_touch_only_their_part,
        host_buffers_are_handed_back_without_allocating,
        empty_work_succeeds_and_keeps_its_place,
    ],
    Once => [fills_take_any_element_at_any_offset, rectangles_are_copied_between_pitches],
}

fn data_of_any_size_makes_the_round_trip(cx: &Context) -> Outcome {
    let (_, stream) = cx.open()?;
    for len in [1, 3, 255, 256, 257, 4097, (1 << 20) + 1] {
        let data: Vec<_> = (0..len).map(|i| (i % 251) as u8).collect();
        let mut copy = stream.zeros(len)?;
        stream.copy(&stream.upload(&data)?, &mut copy)?;
        assert!(read(&stream, &copy)? == data, "{len} bytes were changed");
    }
    Ok(())
}

fn an_upload_keeps_the_bytes_that_it_was_given(cx: &Context) -> Outcome {
    let (_, stream) = cx.open()?;
    let gate = gate(&stream)?;
    let mut data = vec![7u32; 5000];
    let mut buffer = stream.upload(&data)?;
    let first = stream.download(&buffer);
    data.fill(8);
    stream.write(&mut buffer, &data)?;
    data.fill(9);
    drop(data);
    gate.signal(1);
    assert_eq!((block_on(first)?, read(&stream, &buffer)?), (vec![7; 5000], vec![8; 5000]));
    Ok(())
}

fn slices_touch_only_their_part(cx: &Context) -> Outcome {
    let (_, stream) = cx.open()?;
    let (from, mut to) = (stream.upload(&[1u16, 2, 3, 4, 5])?, stream.zeros(9)?);
    stream.copy(from.slice(1..)?.slice(1..=2)?, to.slice_mut(1..3)?)?;
    stream.write(to.slice_mut(3..)?.slice_mut(1..3)?, &[8, 9])?;
    stream.fill(to.slice_mut(7..8)?, 6)?;
    assert_eq!(read(&stream, &to)?, [0, 3, 4, 0, 8, 9, 0, 6, 0]);
    assert_eq!(read(&stream, to.slice(5..8)?)?, [9, 0, 6]);
    Ok(())
}

fn host_buffers_are_handed_back_without_allocating(cx: &Context) -> Outcome {
    let (device, stream, rig) = cx.rigged()?;
    let (mut host, mut buffer) =
        (block_on(device.pinned::<u32>(100))?, block_on(device.alloc(100))?);
    assert_eq!(*host, [0; 100]);
    // Where allocating blocks, the buffer gets its memory later, on a worker.
    stream.record().wait()?;
    let before = (host.as_ptr(), rig.allocations.get());
    for round in 1..4 {
        host.fill(round);
        host = block_on(stream.write_from(&mut buffer, host))?;
        host.fill(0);
        host = block_on(stream.download_into(&buffer, host))?;
        assert_eq!(*host, [round; 100]);
    }
    assert_eq!((host.as_ptr(), rig.allocations.get()), before);
    let refused = stream.download_into(buffer.slice(1..)?, host).accepted();
    let (error, host) = refused.expect_err("the lengths differ");
    fails::<()>(Err(error), InvalidInput, &["99", "100"]);
    assert_eq!(*host, [3; 100]);
    Ok(())
}

fn empty_work_succeeds_and_keeps_its_place(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (kernels, mut full) = (Kernels::build(&device)?, stream.upload(&[5u32])?);
    assert!(block_on(device.alloc::<u32>(0))?.is_empty());
    let (host, gate) = (block_on(device.pinned::<u32>(0))?, gate(&stream)?);
    let (x, mut y) = (stream.upload::<u32>(&[])?, stream.zeros::<u32>(0)?);
    stream.write(&mut y, &[])?;
    stream.fill(full.slice_mut(1..)?, 1)?;
    stream.copy(&x, &mut y)?;
    stream.copy_2d(&x, &mut full, Rect::new(0, 3))?;
    stream.copy_peer(&Device::open("cpu")?.stream()?.zeros(0)?, &mut y)?;
    let sees_no_bytes = |raw: &wakeline::Raw| {
        assert!(raw.buffers.iter().map(|buffer| buffer.bytes).eq([0, 0]));
        Ok(())
    };
    // SAFETY: the closure queues nothing.
    unsafe { stream.enqueue((&x, &mut y), sees_no_bytes) }?;
    for grid in [Grid::linear(0), Grid::new([1, 0], 1), Grid::new(1, [1, 1, 0])] {
        // SAFETY: the types match, and no thread runs.
        unsafe { stream.launch(&kernels.get("bump"), grid, (1u32, &mut full)) }?;
    }
    // SAFETY: the types match, and with `n` at 0 the kernel touches nothing.
    unsafe { stream.launch(&kernels.get("add"), Grid::linear(1), (0u32, 1u32, &x, &mut y)) }?;
    let (mut download, mut transfer) = (stream.download(&y), stream.write_from(&mut y, host));
    assert!(poll(&mut download, Waker::noop()).is_pending());
    assert!(poll(&mut transfer, Waker::noop()).is_pending());
    gate.signal(1);
    assert!(block_on(download)?.is_empty());
    assert!(block_on(stream.download_into(&y, block_on(transfer)?))?.is_empty());
    assert_eq!(read(&stream, &full)?, [5]);
    Ok(())
}

fn fills_take_any_element_at_any_offset(cx: &Context) -> Outcome {
    fn check<T: Element + PartialEq>(stream: &Stream, value: T) -> Outcome {
        for range in [0..301, 1..2, 3..300, 16..48, 299..301] {
            let (mut buffer, mut expected) = (stream.zeros::<T>(301)?, vec![T::zeroed(); 301]);
            stream.fill(buffer.slice_mut(range.clone())?, value)?;
            expected[range.clone()].fill(value);
            assert!(read(stream, &buffer)? == expected, "{} bytes at {range:?}", size_of::<T>());
        }
        Ok(())
    }
    fn rising<const N: usize>() -> [u8; N] {
        std::array::from_fn(|i| i as u8 + 1)
    }
    let (_, stream) = cx.open()?;
    check(&stream, 9u8)?;
    check(&stream, 0x0102_0304_0506_0708u64)?;
    check(&stream, [1u8, 2, 1])?;
    check(&stream, [1u8, 2, 1, 2, 1, 2])?;
    check(&stream, [7u8; 5])?;
    check(&stream, rising::<7>())?;
    check(&stream, rising::<12>())?;
    check(&stream, rising::<128>())?;
    check(&stream, rising::<131>())
}

fn rectangles_are_copied_between_pitches(cx: &Context) -> Outcome {
    let (_, stream) = cx.open()?;
    let image: Vec<u16> = (1..=128).collect();
    let from = stream.upload(&image)?;
    // With `skip`, the images are slices that start in the middle of a row of the buffer.
    for (width, height, skip) in [(1, 1, 0), (4, 1, 0), (1, 5, 0), (4, 5, 0), (4, 5, 3), (4, 5, 6)]
    {
        // The target ends with the rectangle's last element, short of a whole row.
        let mut expected = vec![0; skip + height * 7 + 2 + width];
        let mut to = stream.zeros(expected.len())?;
        let rect = Rect::new(width, height).source(3, 2, 11).target(2, 1, 7);
        stream.copy_2d(from.slice(skip..)?, to.slice_mut(skip..)?, rect)?;
        for (x, y) in (0..height).flat_map(|y| (0..width).map(move |x| (x, y))) {
            expected[skip + (y + 1) * 7 + 2 + x] = image[skip + (y + 2) * 11 + 3 + x];
        }
        assert_eq!(read(&stream, &to)?, expected, "{rect:?} after {skip} elements");
    }
    Ok(())
}
