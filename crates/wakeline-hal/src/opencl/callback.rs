//! Event callbacks, which ring a queue's bells.

use std::ffi::c_void;
use std::sync::Arc;

use cl3::event::{CL_COMPLETE, set_event_callback};
use wakeline_core::{Bell, Line};

use super::handle::Owned;
use crate::support::sync::Mutex;

/// What a callback is to do.
pub(super) struct Wanted {
    pub value: u64,
    pub bell: Bell,
    /// The call's number in its queue, and the word in which the callback stores that number.
    pub heard: (u64, Arc<Line>),
    /// Whether the driver may have only one thread for callbacks.
    pub shares_thread: bool,
}

/// A request for a notification, which the driver holds as a pointer.
type Request = Box<Option<Wanted>>;

/// Boxes for reuse, so that waiting allocates nothing. Never held across a driver call.
static SPARE_REQUESTS: Mutex<Vec<Request>> = Mutex::new(Vec::new());
const MOST_SPARE: usize = 256;

/// The callbacks that may be waiting for one thread. Intel's GPU driver has one for the whole
/// process, which blocks on one event, so a long kernel holds up the callbacks of all other work.
static PENDING: Mutex<Pending> = Mutex::new(Pending { count: 0, queue: 0, number: 0 });

struct Pending {
    count: usize,
    /// The one queue that all pending callbacks belong to, by the address of its `heard` word.
    queue: usize,
    /// The number of the last of their calls.
    number: u64,
}

impl Pending {
    /// Counts the callback of a call, unless one that is pending could make it late.
    fn admit(&mut self, (number, line): &(u64, Arc<Line>)) -> bool {
        let queue = Arc::as_ptr(line).addr();
        let is_prompt = self.count == 0 || (self.queue == queue && self.number <= *number);
        if is_prompt {
            *self = Self { count: self.count + 1, queue, number: *number };
        }
        is_prompt
    }
}

/// Has `wanted` done once `event` ends. False if that cannot be arranged, or might come late. The
/// runtime then queries on a timer, and asks again each time.
pub(super) fn request(event: &Owned, wanted: Wanted) -> bool {
    if wanted.shares_thread && !PENDING.lock().admit(&wanted.heard) {
        return false;
    }
    let mut request = SPARE_REQUESTS.lock().pop().unwrap_or_default();
    *request = Some(wanted);
    let request = Box::into_raw(request).cast();
    let armed = set_event_callback(event.raw(), CL_COMPLETE, on_completion, request).is_ok();
    if !armed {
        // SAFETY: the driver did not take the box.
        drop(unsafe { take_back(request) });
    }
    armed
}

/// # Safety
/// `request` is a box that [`request`] leaked, and is not used again.
unsafe fn take_back(request: *mut c_void) -> Option<Wanted> {
    // SAFETY: by this function's terms.
    let mut request: Request = unsafe { Box::from_raw(request.cast()) };
    let wanted = request.take();
    if wanted.as_ref().is_some_and(|wanted| wanted.shares_thread) {
        PENDING.lock().count -= 1;
    }
    let mut spare = SPARE_REQUESTS.lock();
    if spare.len() < MOST_SPARE {
        spare.push(request);
    }
    wanted
}

extern "C" fn on_completion(_: *mut c_void, _: i32, request: *mut c_void) {
    // SAFETY: the driver was given this box, and a callback runs at most once.
    if let Some(Wanted { value, bell, heard: (number, line), .. }) = unsafe { take_back(request) } {
        bell.ring(value);
        // The store comes last, with nothing slow left to do: the driver may hold the event's lock
        // until we return, and a spinner that sees the store asks for that lock at once.
        let last = line.clone();
        drop((bell, line));
        last.store(number);
    }
}
