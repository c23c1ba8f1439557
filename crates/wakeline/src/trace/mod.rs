//! Takes a device's trace.
//!
//! The threads that do the work only push [`Note`]s into the device's [`Tracer`], and only while something
//! listens. Every 50 ms the tracer's own thread takes them, has the `resolver` turn them into records, and
//! gives those to each `listener`: the file of `WAKELINE_TRACE`, and any profiles.

mod listener;
mod resolver;

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

pub(crate) use listener::{Listener, Output};
pub(crate) use resolver::{Note, Progress, Submitted};
use wakeline_hal::support::fork::Process;
use wakeline_hal::support::now;
use wakeline_hal::support::role::Role;
use wakeline_trace::Record;

use resolver::Resolver;

/// How often records are written, and so how much a killed process loses.
const PERIOD: Duration = Duration::from_millis(50);
/// How long an exit waits for a write that is under way.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);
/// The most notes that wait for the tracer's thread. Later ones are dropped, and counted.
const MOST_NOTES: usize = 1 << 17;

/// Every tracer that has had a listener, with its process, so that an exit can write their last records.
static ALL: Mutex<Vec<(Process, Weak<Tracer>)>> = Mutex::new(Vec::new());

/// No protocol of the runtime rests on this module's locks, so loom need not see them.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Default)]
pub(crate) struct Tracer {
    is_on: AtomicBool,
    inbox: Mutex<Inbox>,
    dropped: AtomicU64,
    /// Held while notes become records, so that they stay in order.
    desk: Mutex<Desk>,
}

#[derive(Default)]
struct Inbox {
    notes: Vec<Note>,
    /// The streams whose last note of a hold was its start.
    held: BTreeSet<u64>,
    has_thread: bool,
}

#[derive(Default)]
struct Desk {
    resolver: Resolver,
    listeners: Vec<Listener>,
}

impl Tracer {
    /// Whether anything listens. While nothing does, this is all that a trace costs.
    #[inline]
    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    /// It makes no driver call and runs no user's code, so any thread may call it, under any lock.
    #[cold]
    pub fn note(self: &Arc<Self>, note: Note) {
        let mut inbox = lock(&self.inbox);
        let has_room = inbox.notes.len() < MOST_NOTES;
        // A hold whose start was kept needs its end, or it would seem to last for good.
        let is_needed = match note {
            Note::HoldBegan { stream, .. } => has_room && inbox.held.insert(stream),
            Note::HoldEnded { stream, .. } => inbox.held.remove(&stream),
            _ => false,
        };
        if !has_room && !is_needed {
            self.dropped.fetch_add(1, Relaxed);
            return;
        }
        inbox.notes.push(note);
        if !inbox.has_thread {
            let (this, thread) =
                (self.clone(), std::thread::Builder::new().name("wakeline-trace".into()));
            inbox.has_thread = thread.spawn(move || this.work()).is_ok();
        }
    }

    /// The tracer's thread, which ends once nothing has happened for a period.
    fn work(&self) {
        loop {
            std::thread::sleep(PERIOD);
            // A counter that nobody waits for is not queried otherwise. This wakes nobody here.
            let unfinished = lock(&self.desk).resolver.unfinished();
            Role::Runtime.during(|| unfinished.iter().for_each(|counter| counter.refresh()));
            let had_notes = self.write(&mut lock(&self.desk), false);
            let mut inbox = lock(&self.inbox);
            if !had_notes && unfinished.is_empty() && inbox.notes.is_empty() {
                return inbox.has_thread = false;
            }
        }
    }

    /// Gives the listeners all that is known by now, and says whether there were any new notes. If this
    /// `is_last`, work that is still unfinished counts as dropped.
    fn write(&self, Desk { resolver, listeners }: &mut Desk, is_last: bool) -> bool {
        let notes = std::mem::take(&mut lock(&self.inbox).notes);
        let (had_notes, mut records) = (!notes.is_empty(), Vec::new());
        let untimed = resolver.resolve(notes, &mut records);
        let unfinished = if is_last { resolver.give_up() } else { 0 };
        let dropped = self.dropped.swap(0, Relaxed) + unfinished;
        if dropped + untimed > 0 {
            records.push(Record::Losses { time: now(), dropped, untimed });
        }
        listeners.iter_mut().for_each(|listener| listener.take(&records));
        had_notes
    }

    /// Has `listener` told of all that is called for from now on.
    pub fn listen(self: &Arc<Self>, listener: Listener) {
        let mut all = lock(&ALL);
        all.retain(|(_, tracer)| tracer.strong_count() > 0 && tracer.as_ptr() != Arc::as_ptr(self));
        all.push((Process::current(), Arc::downgrade(self)));
        drop(all);
        wakeline_hal::before_exit(write_all);
        lock(&self.desk).listeners.push(listener);
        self.is_on.store(true, Relaxed);
    }

    /// Lends `change` the listener with this id.
    pub fn change(&self, id: u64, change: impl FnOnce(&mut Listener)) {
        lock(&self.desk).listeners.iter_mut().find(|listener| listener.id == id).map(change);
    }

    /// Takes out the listener with this id, once it has all that is known by now. May block.
    pub fn remove(&self, id: u64) -> Option<Listener> {
        let desk = &mut *lock(&self.desk);
        let place = desk.listeners.iter().position(|listener| listener.id == id)?;
        let is_last = desk.listeners.len() == 1;
        self.is_on.store(!is_last, Relaxed);
        self.write(desk, is_last);
        Some(desk.listeners.remove(place))
    }
}

extern "C" fn write_all() {
    let ours = |(process, tracer): &(Process, Weak<Tracer>)| {
        process.is_current().then(|| tracer.upgrade())?
    };
    // In a forked child, a thread of the parent's may hold the lock for good.
    let all = ALL.try_lock().map(|all| Vec::from_iter(all.iter().filter_map(ours)));
    // A tracer's thread may be stuck in a write, as to a pipe that nobody reads. This is called more than once.
    static DEADLINE: OnceLock<Instant> = OnceLock::new();
    let deadline = *DEADLINE.get_or_init(|| Instant::now() + EXIT_PATIENCE);
    for tracer in all.into_iter().flatten() {
        while Instant::now() < deadline {
            if let Ok(mut desk) = tracer.desk.try_lock() {
                tracer.write(&mut desk, true);
                break;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn notes_that_come_faster_than_they_are_written_are_dropped_and_counted() {
        let (tracer, listener) = (Arc::<Tracer>::default(), Listener::new(1, "any".into(), true));
        let id = listener.id;
        tracer.listen(listener);
        let slow_disk = lock(&tracer.desk);
        tracer.note(Note::HoldBegan { stream: 1, time: now(), cause: String::new() });
        for bytes in 0..MOST_NOTES + 2 {
            tracer.note(Note::Memory { time: now(), is_staging: false, bytes });
        }
        for stream in [1, 1, 2] {
            tracer.note(Note::HoldEnded { stream, value: 1, time: now() });
        }
        assert_eq!(lock(&tracer.inbox).notes.len(), MOST_NOTES + 1);
        drop(slow_disk);
        assert_eq!(tracer.remove(id).unwrap().into_summary().dropped, 5);
        assert!(!tracer.is_on());
    }
}
