//! Finding, choosing and adopting a Vulkan device.

use std::ffi::OsStr;

use ash::vk::{self, Handle};
use wakeline::{DeviceKind, RawStream, SLICE_ALIGN};

use super::prelude::*;
use crate::vulkan::{handles, instance, shim};

cases! {
    Backend("vulkan") => [
        an_adopted_queue_is_followed,
        the_largest_buffer_leaves_room_to_stage_it,
        auto_takes_no_software_driver,
        a_missing_driver_is_named,
        a_time_is_right_across_a_wrap_of_the_clock,
    ],
}

fn an_adopted_queue_is_followed(cx: &Context) -> Outcome {
    let ((theirs, their_stream), (other, _)) = (cx.open()?, cx.open()?);
    let raw = RawStream::vulkan(handles(&theirs));
    // SAFETY: the device keeps its handles valid.
    let ours = unsafe { Stream::adopt(raw, theirs.clone()) }?;
    works(&ours);
    let (latch, after) = (Latch::hold(&their_stream)?, ours.record());
    assert!(!after.wait_timeout(Duration::from_millis(10))?);
    latch.open();
    after.wait()?;
    let mut wrong = handles(&theirs);
    wrong.queue_family = 99;
    // SAFETY: as above, and the family is checked before it is used.
    unsafe {
        fails(other.adopt_stream(raw, theirs.clone()), InvalidInput, &["not a stream of"]);
        fails(Stream::adopt(RawStream::vulkan(wrong), theirs), InvalidInput, &["family 99"]);
    }
    Ok(())
}

fn the_largest_buffer_leaves_room_to_stage_it(cx: &Context) -> Outcome {
    let (device, _) = cx.open()?;
    let (handles, mut limits) = (handles(&device), vk::PhysicalDeviceVulkan11Properties::default());
    let physical = vk::PhysicalDevice::from_raw(handles.physical_device.addr() as u64);
    let mut all = vk::PhysicalDeviceProperties2::default().push_next(&mut limits);
    // SAFETY: the device keeps its handles valid.
    unsafe { instance(&handles).1.get_physical_device_properties2(physical, &mut all) };
    let (padded, most) =
        (device.info().max_buffer + SLICE_ALIGN, limits.max_memory_allocation_size);
    assert!(padded as u64 <= most, "staging takes {padded} bytes, and the driver allows {most}");
    Ok(())
}

fn auto_takes_no_software_driver(cx: &Context) -> Outcome {
    let (ours, chosen) = (cx.open()?.0, Device::open("auto")?);
    if ours.info().name.contains("llvmpipe") {
        assert_eq!(ours.info().kind, DeviceKind::Cpu);
    }
    assert!(chosen.info().kind == DeviceKind::Gpu || chosen.info().backend == "cpu", "{chosen:?}");
    Ok(())
}

fn a_missing_driver_is_named(cx: &Context) -> Outcome {
    if cx.step.is_some() {
        fails(cx.open(), NoDevice, &["vulkan", "cpu:0", "no driver"]);
        works(&Device::open("auto")?.stream()?);
        return Ok(());
    }
    cx.needs_driver_variables()?;
    let (empty, names) = (tempfile::tempdir()?, ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"]);
    let nowhere: &OsStr = &empty.path().join("none.json").into_os_string();
    cx.rerun("hidden", &names.map(|name| (name, nowhere))).map(drop)
}

/// The shim's clock wraps just after its first timestamp.
fn a_time_is_right_across_a_wrap_of_the_clock(cx: &Context) -> Outcome {
    const PAUSE: Duration = Duration::from_millis(2);
    let (_, stream) = shim::open(cx)?;
    let (began, start) = (Instant::now(), stream.record_timed());
    start.wait()?;
    thread::sleep(PAUSE);
    let end = stream.record_timed();
    end.wait()?;
    let (elapsed, bounds) = (end.elapsed_since(&start)?, PAUSE..began.elapsed());
    assert!(bounds.contains(&elapsed), "{elapsed:?} is not in {bounds:?}");
    fails(start.elapsed_since(&end), InvalidInput, &["after"]);
    Ok(())
}
