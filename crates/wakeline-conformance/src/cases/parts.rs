//! Owned parts of a buffer, casts, and two ranges of one buffer in one call.

use wakeline::{Buffer, Rect, Result};

use super::graphs::{Bench, in_each_form, replay};
use super::prelude::*;

cases! {
    EachMode => [
        two_requests_on_one_pool_are_ordered_and_poisoned_apart,
        parts_come_after_the_work_on_the_whole,
    ],
    Once => [
        every_command_keeps_to_its_part,
        a_rectangle_is_copied_between_parts_that_touch,
        a_slot_takes_one_part_after_another,
        the_memory_goes_back_with_the_last_part,
        a_refused_split_or_cast_hands_the_buffer_back,
        a_buffer_that_a_graph_names_is_not_consumed,
        a_cast_shows_the_same_bytes_to_every_command,
        a_graph_sees_one_slot_as_two_types,
        a_replay_checks_the_alignment_of_a_cast_slot,
        one_call_takes_two_ranges_of_a_buffer,
        parts_of_parts_form_no_chain,
    ],
}

/// The elements of a page, which suit every device's alignment.
pub(super) const PAGE: usize = 256;

fn counting(stream: &Stream, len: usize) -> Result<Buffer<u32>> {
    stream.upload(&Vec::from_iter(0..len as u32))
}

fn two_requests_on_one_pool_are_ordered_and_poisoned_apart(cx: &Context) -> Outcome {
    let (device, a) = cx.open()?;
    let (b, pool) = (device.stream()?, block_on(device.alloc::<f32>(2 * PAGE))?);
    let ((mut first, mut second), held) = (pool.split_at(PAGE)?, gate(&a)?);
    a.fill(&mut first, 1.0)?;
    b.fill(&mut second, 2.0)?;
    b.record().wait()?;

    held.fail("the client hung up");
    fails(a.record().wait(), ErrorKind::Timeline, &["hung up"]);
    fails(read(&b, &first), Poisoned, &["hung up"]);
    assert_eq!(read(&b, &second)?, [2.0; PAGE]);
    b.fill(&mut first, 3.0)?;
    assert_eq!(read(&b, &first)?, [3.0; PAGE]);
    Ok(())
}

fn parts_come_after_the_work_on_the_whole(cx: &Context) -> Outcome {
    let (device, writer) = cx.open()?;
    let (reader, user) = (device.stream()?, device.stream()?);
    let mut pool = block_on(device.alloc::<u32>(2 * PAGE))?;
    let write = gate(&writer)?;
    writer.fill(&mut pool, 1)?;
    let reading = gate(&reader)?;
    let seen = reader.download(&pool);

    let (first, mut second) = pool.split_at(PAGE)?;
    let written = user.download(&first);
    write.signal(1);
    assert_eq!(block_on(written)?, [1; PAGE]);
    user.fill(&mut second, 2)?;
    assert!(!user.record().wait_timeout(Duration::from_millis(20))?, "it passed the read");
    reading.signal(1);
    assert_eq!(block_on(seen)?, [1; 2 * PAGE]);
    assert_eq!(read(&user, &second)?, [2; PAGE]);
    Ok(())
}

fn every_command_keeps_to_its_part(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (kernels, len) = (Kernels::build(&device)?, 7 * PAGE + 5);
    let mut pages = counting(&stream, len)?.into_chunks(PAGE)?;
    let mut want = Vec::from_iter(0..len as u32);
    let [a, b, c, d, e, f, _, last] = &mut pages[..] else { panic!("{} pages", pages.len()) };
    assert_eq!(last.len(), 5);

    kernels.bump(&stream, &mut *a)?;
    want[..PAGE].iter_mut().for_each(|it| *it += 1);
    kernels.add(&stream, 9, last.slice(..)?, b.slice_mut(128..133)?)?;
    want.copy_within(7 * PAGE.., PAGE + 128);
    want[PAGE + 128..][..5].iter_mut().for_each(|it| *it += 9);
    stream.fill(c.slice_mut(1..)?, 0x0102_0304)?;
    want[2 * PAGE + 1..3 * PAGE].fill(0x0102_0304);
    // No driver fills with three words, so this is a write and copies.
    stream.fill(d.slice_mut(1..)?.cast()?, [7u32, 8, 9])?;
    want[3 * PAGE + 1..4 * PAGE].copy_from_slice(&[7, 8, 9].repeat(85));
    stream.copy_2d(&*a, &mut *e, Rect::new(2, 2).source(1, 0, 16).target(3, 1, 8))?;
    want.copy_within(1..3, 4 * PAGE + 11);
    want.copy_within(17..19, 4 * PAGE + 19);
    stream.write(f.slice_mut(3..5)?, &[1, 1])?;
    want[5 * PAGE + 3..][..2].fill(1);

    let got: Result<Vec<_>> = pages.iter().map(|page| read(&stream, page)).collect();
    assert_eq!(got?.concat(), want);
    Ok(())
}

/// The pitches do not divide a page, so seen from the start of the allocation, some rows cross a pitch's end.
fn a_rectangle_is_copied_between_parts_that_touch(cx: &Context) -> Outcome {
    let (_, stream) = cx.open()?;
    for (width, pitch) in [(2, 3), (3, 3), (4, 5), (5, 6), (6, 7), (9, 11)] {
        for (from, to) in [(0, 1), (1, 0), (1, 2), (2, 1)] {
            let mut pages = counting(&stream, 3 * PAGE)?.into_chunks(PAGE)?;
            let [source, target] = pages.get_disjoint_mut([from, to]).expect("they differ");
            let (before, mut expected) = (read(&stream, &*source)?, read(&stream, &*target)?);
            let rows = (PAGE - width) / pitch + 1;
            let rect = Rect::new(width, rows).source(0, 0, pitch).target(0, 0, pitch);
            stream.copy_2d(&*source, &mut *target, rect)?;
            for at in (0..rows).map(|row| row * pitch) {
                expected[at..][..width].copy_from_slice(&before[at..][..width]);
            }
            assert_eq!(read(&stream, &*target)?, expected, "{rect:?}, from page {from} to {to}");
        }
    }
    Ok(())
}

/// Equal lengths in one block, so that nothing but the offset tells the arguments apart.
fn a_slot_takes_one_part_after_another(cx: &Context) -> Outcome {
    in_each_form(cx, |Bench { device, stream, kernels, .. }| {
        let mut graph = device.graph();
        let mut page = graph.slot::<u32>(PAGE);
        kernels.bump_in(&mut graph, &mut page)?;
        let graph = block_on(graph.build())?;
        let mut pages = stream.zeros::<u32>(3 * PAGE)?.into_chunks(PAGE)?;
        for at in [0, 1, 1, 2, 1, 2] {
            replay(stream, &graph, (&mut pages[at],))?;
        }
        for (page, count) in pages.iter().zip([1, 3, 2]) {
            assert_eq!(read(stream, page)?, [count; PAGE]);
        }
        Ok(())
    })
}

fn the_memory_goes_back_with_the_last_part(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let mut pages = block_on(device.alloc::<u32>(4 * PAGE))?.into_chunks(PAGE)?;
    let (mut last, held) = (pages.remove(2), gate(&stream)?);
    drop(pages);
    stream.fill(&mut last, 1)?;
    drop(last);
    assert_eq!(device.memory().in_use, 16 * PAGE);
    held.signal(1);
    stream.record().wait()?;
    assert_eq!(device.memory().in_use, 0);
    Ok(())
}

fn a_refused_split_or_cast_hands_the_buffer_back(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (align, data) = (device.info().slice_align, Vec::from_iter((0..1027).map(|at| at as u8)));
    let mut buffer = stream.upload(&data)?;
    macro_rules! refused {
        ($call:expr, $($word:expr),*) => {{
            let refusal = $call.expect_err("it is refused");
            let named = [$($word),*].iter().all(|word| refusal.to_string().contains(word));
            assert!(named && refusal.kind() == InvalidInput, "{refusal:?}");
            buffer = refusal.into_buffer();
        }};
    }
    refused!(buffer.split_at(1028), "1027", "1028");
    refused!(buffer.into_chunks(0), "at least one");
    refused!(buffer.cast::<u16>(), "1027 bytes", "u16");
    refused!(buffer.cast::<()>(), "must have a size");
    if align > 1 {
        refused!(buffer.split_at(align + 1), "multiple of", &*align.to_string());
        refused!(buffer.into_chunks(align / 2), "multiple of", &*align.to_string());
    }
    assert_eq!(read(&stream, &buffer)?, data);
    fails(buffer.slice(2..6)?.cast::<u32>(), InvalidInput, &["byte 2", "multiple of 4"]);
    fails(buffer.slice(8..24)?.cast::<[f32; 4]>(), InvalidInput, &["byte 8", "multiple of 16"]);
    fails(buffer.slice_mut(..)?.split_at_mut(1028), InvalidInput, &["1028"]);

    // An end needs no alignment, and what counts for a cast is the place in the memory.
    let (all, none) = buffer.split_at(1027)?;
    assert!(none.into_chunks(1)?.is_empty());
    let (back, _) = all.split_at(align)?.1.split_at(1027 - align)?;
    if align < 256 {
        fails(back.slice(..256)?.cast::<[u32; 64]>(), InvalidInput, &["multiple of 256"]);
    }
    if align == 1 {
        // SAFETY: nothing reads it.
        let huge = unsafe { stream.uninit::<u8>((1 << 24) + 1) }?;
        fails(huge.into_chunks(1).map_err(Into::into), InvalidInput, &["limit is 16777216"]);
    }
    Ok(())
}

fn a_buffer_that_a_graph_names_is_not_consumed(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (mut buffer, mut graph) = (stream.zeros::<u32>(2 * PAGE)?, device.graph());
    graph.fill(&mut buffer, 1)?;
    fails(
        graph.scratch::<u32>(2 * PAGE).split_at(PAGE).map_err(Into::into),
        InvalidInput,
        &["placeholder"],
    );
    let buffer = buffer.cast::<u8>().expect_err("the builder names it").into_buffer();
    let graph = block_on(graph.build())?;
    let refusal = buffer.into_chunks(PAGE).expect_err("the graph names it");
    assert!(refusal.to_string().contains("graph"), "{refusal}");

    let held = gate(&stream)?;
    stream.wait_for(&held.at(1))?;
    replay(&stream, &graph, ())?;
    drop(graph);
    let (_, back) = refusal.into_buffer().split_at(PAGE)?;
    let seen = device.stream()?.download(&back);
    held.signal(1);
    assert_eq!(block_on(seen)?, [1; PAGE]);
    Ok(())
}

fn a_cast_shows_the_same_bytes_to_every_command(cx: &Context) -> Outcome {
    in_each_form(cx, |Bench { device, stream, kernels, .. }| {
        let mut arena = stream.zeros::<u8>(8 * PAGE)?;
        kernels.bump(stream, arena.slice_mut(4 * PAGE..)?.cast()?)?;
        stream.fill(arena.slice_mut(8..24)?.cast()?, [5u32, 6])?;

        let mut graph = device.graph();
        let mut words = graph.slot::<u8>(8 * PAGE).cast::<u32>()?;
        kernels.bump_in(&mut graph, &mut words)?;
        replay(stream, &block_on(graph.build())?, (&mut arena,))?;

        let mut want = [[1; PAGE], [2; PAGE]].concat();
        want[2..6].copy_from_slice(&[6, 7, 6, 7]);
        assert_eq!(read(stream, &arena.cast::<u32>()?)?, want);
        Ok(())
    })
}

fn a_graph_sees_one_slot_as_two_types(cx: &Context) -> Outcome {
    in_each_form(cx, |Bench { device, stream, kernels, .. }| {
        let mut graph = device.graph();
        let mut slot = graph.slot::<i32>(PAGE);
        // Only the CPU's kernels check an element's type, and only they take arguments that they ignore.
        let idle = kernels.get(if device.info().backend == "cpu" { "nothing" } else { "bump" });
        // SAFETY: with a length of 0, the kernel touches nothing.
        unsafe { graph.launch(&idle, Grid::linear(1), (0u32, &mut slot)) }?;
        kernels.bump_in(&mut graph, slot.slice_mut(..)?.cast()?)?;
        let mut x = stream.zeros::<i32>(PAGE)?;
        replay(stream, &block_on(graph.build())?, (&mut x,))?;
        assert_eq!(read(stream, &x.cast::<u32>()?)?, [1; PAGE]);
        Ok(())
    })
}

/// A device aligns four words to 16 bytes, where Rust aligns them to 4.
fn a_replay_checks_the_alignment_of_a_cast_slot(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (mut graph, x) = (device.graph(), stream.zeros::<u32>(PAGE + 4)?);
    let quads = graph.slot::<u32>(4).cast::<[u32; 4]>()?;
    // SAFETY: the closure queues nothing.
    unsafe { graph.enqueue((&quads,), |_| Ok(())) }?;
    let graph = block_on(graph.build())?;
    fails(x.slice(1..5)?.cast::<[u32; 4]>(), InvalidInput, &["byte 4", "16"]);
    fails(replay(&stream, &graph, (x.slice(1..5)?,)), InvalidInput, &["byte 4"]);
    replay(&stream, &graph, (x.slice(PAGE..)?,))?;
    Ok(stream.record().wait()?)
}

fn one_call_takes_two_ranges_of_a_buffer(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (kernels, mut x) = (Kernels::build(&device)?, counting(&stream, 2 * PAGE)?);
    let mut want = Vec::from_iter(0..2 * PAGE as u32);
    let (front, back) = x.slice_mut(..)?.split_at_mut(PAGE)?;
    kernels.add(&stream, 1, &front, back)?;
    want[PAGE..].iter_mut().for_each(|it| *it -= PAGE as u32 - 1);
    stream.copy_within(&mut x, 10..13, 7)?;
    want.copy_within(10..13, 7);
    let (front, back) = x.slice_mut(..)?.split_at_mut(101)?;
    stream.copy_2d(&front, back, Rect::new(2, 2).source(0, 0, 5).target(1, 0, 3))?;
    want.copy_within(0..2, 102);
    want.copy_within(5..7, 105);

    fails(stream.copy_within(&mut x, 0..4, 3), InvalidInput, &["0..4", "3..7", "overlap"]);
    fails(stream.copy_within(&mut x, 0..4, 2 * PAGE - 3), InvalidInput, &["513"]);
    fails(stream.copy_within(&mut x, 0..4, usize::MAX), InvalidInput, &[]);
    assert_eq!(read(&stream, &x)?, want);
    Ok(())
}

/// A chain would overflow the stack when it is used or dropped.
fn parts_of_parts_form_no_chain(cx: &Context) -> Outcome {
    let (_, stream) = cx.open()?;
    let mut part = counting(&stream, 2 * PAGE)?.split_at(PAGE)?.1;
    for _ in 0..200_000 {
        part = part.split_at(0)?.1;
    }
    assert_eq!(read(&stream, part.slice(..1)?)?, [PAGE as u32]);
    Ok(())
}
