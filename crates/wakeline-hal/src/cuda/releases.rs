//! Frees and unloads that are put off until the device is idle. See [`activity`](super::activity).

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::context::Context;
use super::sys::Bound;
use crate::Result;
use crate::support::sync::Mutex;

/// Releases become urgent at this many bytes or items, or once the oldest has waited this long.
const MOST_BYTES: usize = 256 << 20;
const MOST_ITEMS: usize = 1024;
const LONGEST: Duration = Duration::from_secs(10);
/// Allocations wait while releases hold this many bytes, or a long kernel could let them take all.
const TOO_MANY_BYTES: usize = 1 << 30;

#[derive(Default)]
pub(super) struct Releases {
    list: Mutex<List>,
    /// Held while releases from the list run, so that a thread can wait for another's.
    running: Mutex<()>,
}

#[derive(Default)]
struct List {
    releases: VecDeque<Release>,
    bytes: usize,
    has_thread: bool,
}

type Call = Box<dyn FnOnce(&Bound) -> Result<()> + Send>;

struct Release {
    call: Call,
    bytes: usize,
    since: Instant,
}

impl List {
    fn pop(&mut self) -> Option<Release> {
        self.releases.pop_front().inspect(|release| self.bytes -= release.bytes)
    }

    /// Whether the releases should stop waiting for an idle device. An empty list counts as urgent, so that
    /// a thread that has nothing left to do stops waiting.
    fn is_urgent(&self) -> bool {
        self.bytes >= MOST_BYTES
            || self.releases.len() >= MOST_ITEMS
            || self.releases.front().is_none_or(|oldest| oldest.since.elapsed() >= LONGEST)
    }
}

impl Context {
    /// As [`release`](Self::release), for a call that waits for the device and gives back `bytes`.
    pub fn release_in_lull(
        self: &Arc<Self>,
        bytes: usize,
        call: impl FnOnce(&Bound) -> Result<()> + Send + 'static,
    ) {
        if let Some(_lull) = self.activity.try_lull() {
            return self.release(call);
        }
        let mut list = self.releases.list.lock();
        list.bytes += bytes;
        list.releases.push_back(Release { call: Box::new(call), bytes, since: Instant::now() });
        if !std::mem::replace(&mut list.has_thread, true) {
            drop(list);
            let (this, thread) = (self.clone(), std::thread::Builder::new());
            if thread.name("wakeline-free".into()).spawn(move || this.drain()).is_err() {
                self.drain();
            }
        }
    }

    fn drain(&self) {
        let list = &self.releases.list;
        while let Ok(lull) = self.activity.lull(|| list.lock().is_urgent()) {
            // An idle device may get work at any time, so it is looked at again after each.
            self.run_releases(if lull.is_idle { 1 } else { usize::MAX });
            let mut list = list.lock();
            if list.releases.is_empty() {
                list.has_thread = false;
                return;
            }
        }
    }

    /// Runs up to `most` of the releases that are listed now.
    fn run_releases(&self, most: usize) {
        let (_running, list) = (self.releases.running.lock(), &self.releases.list);
        let count = list.lock().releases.len().min(most);
        for release in (0..count).filter_map(|_| list.lock().pop()) {
            self.release(release.call);
        }
    }

    /// Comes before an allocation whose release may be put off. Blocks if releases are far behind.
    pub fn keep_up_with_releases(&self) -> Result<()> {
        let is_behind = self.releases.list.lock().bytes >= TOO_MANY_BYTES;
        if is_behind { self.finish_releases() } else { Ok(()) }
    }

    /// Blocks until every release that has been put off is done.
    pub fn finish_releases(&self) -> Result<()> {
        let is_empty = self.releases.list.lock().releases.is_empty();
        let lull = (!is_empty).then(|| self.activity.lull(|| true)).transpose()?;
        self.run_releases(if lull.is_some() { usize::MAX } else { 0 });
        Ok(())
    }
}
