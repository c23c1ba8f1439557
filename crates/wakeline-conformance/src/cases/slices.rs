//! Kernels and slots take a slice wherever the device allows one to start.

use wakeline::{DeviceInfo, SLICE_ALIGN};

use super::graphs::{Bench, in_each_form, replay};
use super::prelude::*;

cases! {
    Once => [
        a_kernel_takes_a_slice_wherever_the_device_allows,
        a_slot_takes_a_slice_wherever_the_device_allows,
        a_slot_that_is_cast_needs_the_wider_types_alignment,
    ],
}

/// The elements of the buffers here, which have room for a slice at each start that is tried.
const LEN: usize = 2 * SLICE_ALIGN;
const STARTS: [usize; 9] = [0, 1, 2, 4, 8, 16, 32, 64, 192];

/// Whether a slice of `u32` may start at this element.
fn is_allowed(info: &DeviceInfo, start: usize) -> bool {
    [info.slice_align, SLICE_ALIGN].iter().any(|align| (start * 4).is_multiple_of(*align))
}

#[track_caller]
fn is_refused(result: wakeline::Result<()>, info: &DeviceInfo, start: usize) {
    let place = format!("byte {}, and on {info}", start * 4);
    let rule = format!("multiple of {}", info.slice_align.min(SLICE_ALIGN));
    fails(result, InvalidInput, &["argument", &place, &rule]);
}

fn a_kernel_takes_a_slice_wherever_the_device_allows(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (info, kernels) = (device.info(), Kernels::build(&device)?);
    assert!(info.slice_align.is_power_of_two());
    assert!(info.slice_align == 1 || !["cpu", "cuda", "hip"].contains(&info.backend));
    let x = stream.upload(&Vec::from_iter(0..LEN as u32))?;
    for (from, to) in STARTS.into_iter().flat_map(|start| [(start, 0), (0, start), (start, start)])
    {
        let (mut y, mut expected) = (stream.zeros(LEN)?, vec![0; LEN]);
        let launched = kernels.add(&stream, 1, x.slice(from..)?, y.slice_mut(to..to + 9)?);
        if is_allowed(info, from.max(to)) {
            launched?;
            (0..9).for_each(|at| expected[to + at] = (from + at + 1) as u32);
        } else {
            is_refused(launched, info, from.max(to));
        }
        assert_eq!(read(&stream, &y)?, expected, "from {from} to {to}");
    }
    Ok(())
}

fn a_slot_takes_a_slice_wherever_the_device_allows(cx: &Context) -> Outcome {
    in_each_form(cx, |Bench { device, stream, kernels, .. }| {
        // The kernel's own slice is as far into the slot as the device demands, and no further.
        let (info, mut graph) = (device.info(), device.graph());
        let inner = (1..).find(|start| is_allowed(info, *start)).expect("some start is");
        let mut slot = graph.slot::<u32>(inner + 3);
        graph.fill(&mut slot, 0x0102_0304)?;
        kernels.bump_in(&mut graph, slot.slice_mut(inner..)?)?;
        if inner > 1 {
            is_refused(kernels.bump_in(&mut graph, slot.slice_mut(1..)?), info, 1);
        }
        let (graph, mut y) = (block_on(graph.build())?, stream.zeros::<u32>(LEN)?);
        // Each start comes twice, as a native form may keep what it has seen before.
        for start in STARTS.into_iter().flat_map(|start| [start; 2]) {
            let (end, mut expected) = (start + inner + 3, vec![0; LEN]);
            stream.fill(&mut y, 0)?;
            let replayed = replay(stream, &graph, (y.slice_mut(start..end)?,));
            if is_allowed(info, start) {
                replayed?;
                expected[start..end].fill(0x0102_0304);
                expected[start + inner..end].fill(0x0102_0305);
            } else {
                is_refused(replayed, info, start);
            }
            assert_eq!(read(stream, &y)?, expected, "at {start}");
        }
        Ok(())
    })
}

fn a_slot_that_is_cast_needs_the_wider_types_alignment(cx: &Context) -> Outcome {
    in_each_form(cx, |Bench { device, stream, kernels, .. }| {
        for fills in [false, true] {
            let mut graph = device.graph();
            let mut slot = graph.slot::<u8>(4);
            let word = slot.slice_mut(..)?.cast::<u32>()?;
            if fills { graph.fill(word, 1) } else { kernels.bump_in(&mut graph, word) }?;
            let (graph, mut y) = (block_on(graph.build())?, stream.zeros::<u8>(LEN)?);
            fails(replay(stream, &graph, (y.slice_mut(2..6)?,)), InvalidInput, &["at byte 2"]);
            replay(stream, &graph, (y.slice_mut(SLICE_ALIGN..SLICE_ALIGN + 4)?,))?;
            assert_eq!(read(stream, y.slice(SLICE_ALIGN..SLICE_ALIGN + 4)?)?, 1u32.to_ne_bytes());
        }
        Ok(())
    })
}
