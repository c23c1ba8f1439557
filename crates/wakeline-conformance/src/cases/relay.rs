//! Awaiting another library's events.

use std::ffi::c_void;
use std::ptr::{null, null_mut, with_exposed_provenance_mut};
use std::sync::mpsc;

use cl3::command_queue::enqueue_marker_with_wait_list;
use cl3::event::{CL_COMPLETE, create_user_event, release_event, set_user_event_status};
use wakeline::{Raw, RawDevice, RawEvent, RawStream, Relay};
use wakeline_hal::cuda::sys::{self, Driver, Scope, fetch};

use super::prelude::*;

cases! {
    EachMode => [
        an_event_is_followed_as_it_was_at_the_call,
        a_slow_event_holds_up_no_other,
        more_events_than_streams_are_all_followed,
    ],
    Once => [an_event_that_the_device_cannot_follow_is_refused, a_stream_waits_for_a_followed_event],
    Backend("opencl") => [
        a_failed_event_fails_only_its_own_waits,
        no_number_of_slow_events_holds_up_another,
        waits_for_one_event_share_one_reference,
    ],
}

/// An event of the driver's, as another library would hold it.
struct Theirs {
    device: Device,
    address: usize,
}

impl Theirs {
    /// An event of all that `stream` has been given.
    fn record(stream: &Stream) -> Outcome<Self> {
        if !matches!(stream.device().info().backend, "cuda" | "hip" | "opencl") {
            return skip("only CUDA, HIP and OpenCL have events to follow");
        }
        Self::record_into(0, stream)
            .map(|address| Self { device: stream.device().clone(), address })
    }

    /// Records the event again. An OpenCL event cannot be, and is replaced.
    fn record_again(&mut self, stream: &Stream) -> Outcome {
        let address = Self::record_into(self.address, stream)?;
        if address != self.address {
            *self = Self { device: self.device.clone(), address };
        }
        Ok(())
    }

    fn record_into(address: usize, stream: &Stream) -> Outcome<usize> {
        let (sender, recorded) = mpsc::channel();
        // SAFETY: the stream is valid in the closure, and so is an event that is given.
        let record = move |raw: &Raw| unsafe {
            let event = if let RawStream::OpenCl { queue, .. } = raw.stream {
                enqueue_marker_with_wait_list(queue, 0, null()).expect("a marker")
            } else {
                let (driver, stream) = crate::cuda::bind(raw.stream)?;
                let event = match address {
                    0 => fetch(|event| driver.event_create(event, 0))?,
                    _ => sys::Event(with_exposed_provenance_mut(address)),
                };
                driver.event_record(event, stream).ok().map(|()| event.0)?
            };
            _ = sender.send(event.expose_provenance());
            Ok(())
        };
        // SAFETY: the closure only records on the given stream.
        unsafe { stream.enqueue((), record) }?;
        Ok(recorded.recv()?)
    }

    fn user_event(device: &Device) -> Self {
        let RawDevice::OpenCl { context, .. } = device.raw() else { unreachable!() };
        let address = create_user_event(context).expect("a user event").expose_provenance();
        Self { device: device.clone(), address }
    }

    fn end_with(&self, status: i32) {
        set_user_event_status(self.handle(), status).expect("a status");
    }

    fn handle(&self) -> *mut c_void {
        with_exposed_provenance_mut(self.address)
    }

    fn follow(&self, relay: &Relay) -> Event {
        let raw = match self.device.raw() {
            RawDevice::Cuda { .. } => RawEvent::cuda(self.handle()),
            RawDevice::Hip { .. } => RawEvent::hip(self.handle()),
            _ => RawEvent::opencl(self.handle()),
        };
        // SAFETY: the event is alive, and every case's relay is of its device.
        unsafe { relay.follow(raw) }
    }
}

impl Drop for Theirs {
    fn drop(&mut self) {
        let (scope, address) = (Scope::of(self.device.raw()), self.address);
        // SAFETY: the event is ours, and the device keeps its context alive.
        let release = move || unsafe {
            let event = with_exposed_provenance_mut(address);
            match scope {
                Some(scope) => {
                    Driver::get(scope.api())?.bind(scope)?.event_destroy(sys::Event(event)).ok()
                }
                None => release_event(event).map_err(|code| wakeline::Error::new(Other, code)),
            }
        };
        // Destroying an event may block, which the simulator allows only on a worker.
        let worker = thread::Builder::new().name("wakeline-work".into());
        _ = worker.spawn(release).expect("a thread").join();
    }
}

/// Skips the case where holding one stream in the driver may hold the others.
fn needs_queues(device: &Device) -> Outcome {
    let info = device.info();
    if info.backend == "opencl" && info.kind != wakeline::DeviceKind::Cpu {
        return skip("the device's queues may share one queue of the hardware");
    }
    Ok(())
}

fn an_event_is_followed_as_it_was_at_the_call(cx: &Context) -> Outcome {
    let (device, slow) = cx.open()?;
    let (idle, relay, mut theirs) = (device.stream()?, device.relay(), Theirs::record(&slow)?);
    needs_queues(&device)?;
    slow.record().wait()?;
    let before = theirs.follow(&relay);
    let latch = Latch::hold(&slow)?;
    theirs.record_again(&slow)?;
    let held = theirs.follow(&relay);
    before.wait()?;
    theirs.record_again(&idle)?;
    theirs.follow(&relay).wait()?;
    drop(theirs);
    assert!(!held.is_complete()?);
    let waits = device.stats().waits;
    latch.open();
    block_on(held)?;
    assert_eq!(device.stats().waits, waits + 1);
    Ok(())
}

fn a_slow_event_holds_up_no_other(cx: &Context) -> Outcome {
    let (device, slow) = cx.open()?;
    let (other, relay) = (device.stream()?, device.relay());
    drop(Theirs::record(&slow)?);
    needs_queues(&device)?;
    // Words, as CUDA may run the host functions of all streams on one thread.
    let (latch, ready) = (Latch::hold_many(&slow)?, Theirs::record(&slow)?);
    let held = ready.follow(&relay);
    // More rounds than the hardware has queues, none of which may land behind the slow wait.
    for _ in 0..20 {
        let brief = Latch::hold(&other)?;
        let event = Theirs::record(&other)?.follow(&relay);
        assert!(!event.is_complete()?);
        brief.open();
        event.wait()?;
    }
    assert!(!held.is_complete()?);
    latch.open();
    Ok(block_on(held)?)
}

/// The relay and the other library's events are gone before the work ends.
fn more_events_than_streams_are_all_followed(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (relay, mut events) = (device.relay(), Vec::new());
    drop(Theirs::record(&stream)?);
    let latch = Latch::hold_many(&stream)?;
    for _ in 0..40 {
        let theirs = Theirs::record(&stream)?;
        events.extend([theirs.follow(&relay), theirs.follow(&relay)]);
    }
    drop(relay);
    events.iter().for_each(|event| assert!(!event.is_complete().unwrap()));
    latch.open();
    Ok(events.into_iter().try_for_each(block_on)?)
}

fn an_event_that_the_device_cannot_follow_is_refused(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (relay, mut byte) = (device.relay(), 0u8);
    let kinds = [
        ("cuda", RawEvent::cuda as fn(_) -> _),
        ("hip", RawEvent::hip),
        ("opencl", RawEvent::opencl),
    ];
    for (backend, raw) in kinds {
        // SAFETY: neither handle reaches a driver.
        let follow = |handle| block_on(unsafe { relay.follow(raw(handle)) });
        fails(follow(null_mut()), InvalidInput, &["null"]);
        if backend != device.info().backend {
            fails(follow((&raw mut byte).cast()), Unsupported, &["CUDA, HIP and OpenCL"]);
        }
    }
    works(&stream);
    Ok(())
}

fn a_stream_waits_for_a_followed_event(cx: &Context) -> Outcome {
    let (device, theirs) = cx.open()?;
    drop(Theirs::record(&theirs)?);
    let (ours, latch) = (device.stream()?, Latch::hold(&theirs)?);
    ours.wait_for(&Theirs::record(&theirs)?.follow(&device.relay()))?;
    let zeros = ours.zeros::<u8>(4)?;
    assert!(!ours.record().wait_timeout(Duration::from_millis(20))?);
    latch.open();
    assert_eq!(read(&ours, &zeros)?, [0; 4]);
    Ok(())
}

fn a_failed_event_fails_only_its_own_waits(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (relay, [bad, good]) = (device.relay(), [(); 2].map(|()| Theirs::user_event(&device)));
    let (failing, other) = (bad.follow(&relay), good.follow(&relay));
    bad.end_with(-5);
    // PoCL puts a code of its own in place of the user's.
    fails(block_on(failing), ErrorKind::Driver, &["a queued command failed with CL_"]);
    fails(block_on(bad.follow(&relay)), ErrorKind::Driver, &["a queued command failed with CL_"]);
    assert!(!other.is_complete()?);
    good.end_with(CL_COMPLETE);
    block_on(other).and_then(|()| block_on(good.follow(&relay)))?;
    works(&stream);
    Ok(block_on(device.close())?)
}

fn no_number_of_slow_events_holds_up_another(cx: &Context) -> Outcome {
    let (device, _) = cx.open()?;
    let (relay, theirs) = (device.relay(), [(); 100].map(|()| Theirs::user_event(&device)));
    let events = theirs.each_ref().map(|event| event.follow(&relay));
    for (theirs, ours) in theirs.iter().zip(events).rev() {
        assert!(!ours.is_complete()?);
        theirs.end_with(CL_COMPLETE);
        block_on(ours)?;
    }
    Ok(())
}

/// A caller that times out and tries again must not pile up waits.
fn waits_for_one_event_share_one_reference(cx: &Context) -> Outcome {
    let (device, _) = cx.open()?;
    let (relay, theirs) = (device.relay(), Theirs::user_event(&device));
    let references = || {
        let count =
            cl3::event::get_event_info(theirs.handle(), cl3::event::CL_EVENT_REFERENCE_COUNT);
        u32::from(count.expect("a count"))
    };
    let (first, after_one) = (theirs.follow(&relay), references());
    (0..100).for_each(|_| drop(theirs.follow(&relay)));
    assert_eq!(references(), after_one);
    theirs.end_with(CL_COMPLETE);
    Ok(block_on(first)?)
}
