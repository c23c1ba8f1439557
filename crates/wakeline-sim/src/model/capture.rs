//! Graph capture. Captured work goes into a graph, and a call that would spoil a capture is a breach.

use std::cell::Cell;

use super::stream::Kind;
use super::{Api, Call, Graph, Handle, ILLEGAL_STATE, Result, World, valid};

const GLOBAL: u32 = 0;
pub const RELAXED: u32 = 2;
const CAPTURE_UNSUPPORTED: i32 = 900;
const CAPTURE_INVALIDATED: i32 = 901;

thread_local! {
    static MODE: Cell<u32> = const { Cell::new(GLOBAL) };
}

pub struct Capture {
    mode: u32,
    thread: libc::pid_t,
    is_spoilt: bool,
    pub(super) graph: Graph,
}

fn this_thread() -> libc::pid_t {
    // SAFETY: no precondition.
    unsafe { libc::gettid() }
}

impl World {
    pub(super) fn require_not_capturing(&self, stream: Handle) {
        let is_capturing = self.captures.contains_key(&stream);
        require!(!is_capturing, "this spoils the graph capture on stream {stream:#x}");
    }

    /// Marks a "potentially unsafe" call. The vendors give no list, so ours is wide: every query,
    /// wait, allocation, free, load and unload.
    pub fn spoils_captures(&self) {
        let forbids = |capture: &Capture| match capture.thread == this_thread() {
            true => capture.mode != RELAXED,
            false => capture.mode == GLOBAL && MODE.get() == GLOBAL,
        };
        let allowed = MODE.get() == RELAXED || !self.captures.values().any(forbids);
        require!(allowed, "this spoils a graph capture, as the thread is not in relaxed mode");
    }
}

impl Call {
    /// As [`spoils_captures`](World::spoils_captures), for a query of an event or a wait for one.
    /// Early ROCm 7 refuses those beside a global capture even in relaxed mode, and spoils it.
    pub(super) fn event_spoils_captures(&mut self) -> Result {
        self.spoils_captures();
        let mut result = Ok(());
        if self.api == Api::Hip && self.settings.rocm == 7 {
            for capture in self.captures.values_mut().filter(|capture| capture.mode == GLOBAL) {
                (capture.is_spoilt, result) = (true, Err(CAPTURE_UNSUPPORTED));
            }
        }
        result
    }

    pub fn exchange_capture_mode(&self, mode: u32) -> Result<u32> {
        valid(mode <= RELAXED).map(|()| MODE.replace(mode))
    }

    pub fn is_capturing(&mut self, stream: Handle) -> Result<bool> {
        self.stream(stream).map(|stream| self.captures.contains_key(&stream))
    }

    pub fn begin_capture(&mut self, stream: Handle, mode: u32) -> Result {
        let stream = self.stream(stream)?;
        valid(mode <= RELAXED)?;
        if self.streams[&stream].kind == Kind::Legacy {
            return Err(CAPTURE_UNSUPPORTED);
        } else if self.captures.contains_key(&stream) {
            return Err(ILLEGAL_STATE);
        }
        self.captures.insert(
            stream,
            Capture { mode, thread: this_thread(), is_spoilt: false, graph: Graph::default() },
        );
        Ok(())
    }

    pub fn end_capture(&mut self, stream: Handle) -> Result<Handle> {
        let stream = self.stream(stream)?;
        let capture = self.captures.remove(&stream).ok_or(ILLEGAL_STATE)?;
        let may_end = capture.mode == RELAXED || capture.thread == this_thread();
        require!(may_end, "a graph capture must end on the thread that began it");
        if capture.is_spoilt {
            return Err(CAPTURE_INVALIDATED);
        }
        Ok(self.add_graph(capture.graph))
    }
}
