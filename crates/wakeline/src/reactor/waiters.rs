//! A counter's state, and the table of those who wait on it.
//!
//! The state is three values, written under the table's lock and read without it:
//! - `retired` only rises. The device has finished with all work up to it, well or badly.
//! - `succeeds_through` is the last value that has not failed. It only falls, and never below
//!   where `retired` stands at the time, so an `Ok` is for good.
//! - `known_through` is the last value whose retirement can still be known. It is never below
//!   `succeeds_through`.
//!
//! A waiter is *attended* if something is sure to look at it again. The rule is that the oldest
//! waiter always is: a notification is armed at or before its value, or the caller has been told
//! to arrange a visit. Methods hand wakers back, to be woken or dropped after the lock.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::task::Waker;

use smallvec::SmallVec;

use wakeline_hal::support::sync::{AtomicU64, Mutex};

/// Up to this many waiters get a notification each. In a larger crowd only the oldest does.
const FEW: usize = 8;

/// What a waiter waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Until {
    /// The work has succeeded or failed.
    Resolved,
    /// The device has finished with the work, whatever the outcome.
    Retired,
}

/// A waiter's value, and a number to tell it from others on that value.
pub(crate) type Key = (u64, u64);

pub(crate) type Wakers = SmallVec<[Waker; 4]>;

pub(crate) struct Waiters<E> {
    retired: AtomicU64,
    succeeds_through: AtomicU64,
    known_through: AtomicU64,
    /// How many waiters there were when the last one entered. It is 0 while nobody relies on a
    /// notification, so that a bell can return without touching the table.
    pub listening: Arc<AtomicU64>,
    table: Mutex<Table<E>>,
}

struct Table<E> {
    /// The waiters, newest first: a B-tree searches each node from its start, and most waiters enter as the
    /// newest.
    wakers: BTreeMap<Reverse<Key>, Waker>,
    entered: u64,
    /// Each failure with the first value that it fails, oldest first. A value's error is that of the
    /// earliest failure that covers it.
    faults: Vec<(u64, E)>,
    /// Why retirement was first given up on, which may be long after the work had failed.
    loss: Option<E>,
    /// The least few values whose notification is still to come, in rising order.
    armed: SmallVec<[u64; FEW + 1]>,
}

impl<E> Table<E> {
    fn oldest(&self) -> Option<u64> {
        self.wakers.last_key_value().map(|(Reverse(key), _)| key.0)
    }

    /// The oldest waiter's value, if no notification is armed for it.
    fn unattended(&self) -> Option<u64> {
        self.oldest().filter(|oldest| self.armed.first().is_none_or(|armed| armed > oldest))
    }

    /// Notes a notification at `value`. Says whether it is new, and so has to be requested.
    fn arm(&mut self, value: u64) -> bool {
        let Err(place) = self.armed.binary_search(&value) else { return false };
        self.armed.insert(place, value);
        self.armed.truncate(FEW);
        true
    }

    fn take_through(&mut self, value: u64, most: usize) -> Wakers {
        self.armed.retain(|armed| *armed > value);
        let mut wakers = Wakers::new();
        while wakers.len() < most && self.oldest().is_some_and(|oldest| oldest <= value) {
            wakers.extend(self.wakers.pop_last().map(|(_, waker)| waker));
        }
        wakers
    }
}

impl<E: Clone> Waiters<E> {
    pub fn new() -> Self {
        let table = Table {
            wakers: BTreeMap::new(),
            entered: 0,
            faults: Vec::new(),
            loss: None,
            armed: SmallVec::new(),
        };
        Self {
            retired: AtomicU64::new(0),
            succeeds_through: AtomicU64::new(u64::MAX),
            known_through: AtomicU64::new(u64::MAX),
            listening: Arc::new(AtomicU64::new(0)),
            table: Mutex::new(table),
        }
    }

    #[inline]
    pub fn retired(&self) -> u64 {
        self.retired.load(Acquire)
    }

    /// The last value for which a wait can still go well.
    #[inline]
    pub fn last_good(&self, until: Until) -> u64 {
        match until {
            Until::Resolved => self.succeeds_through.load(Acquire),
            Until::Retired => self.known_through.load(Acquire),
        }
    }

    /// Whether a wait for `value` is over, and if so whether it went well.
    #[inline]
    pub fn outcome(&self, value: u64, until: Until) -> Option<bool> {
        // In this order: a failure is published before the retirement that it covers.
        let reached = self.retired() >= value;
        let failed = value > self.last_good(until);
        (reached || failed).then_some(!failed)
    }

    #[inline]
    pub fn status(&self, value: u64, until: Until) -> Option<Result<(), E>> {
        if self.outcome(value, until)? {
            return Some(Ok(()));
        }
        let table = self.table.lock();
        if until == Until::Retired {
            return table.loss.clone().map(Err);
        }
        table.faults.iter().find(|fault| fault.0 <= value).map(|fault| Err(fault.1.clone()))
    }

    /// The first value that has failed, and the first cause.
    #[inline]
    pub fn failure(&self) -> Option<(u64, E)> {
        let from = self.last_good(Until::Resolved).checked_add(1)?;
        self.table.lock().faults.first().map(|fault| (from, fault.1.clone()))
    }

    /// Adds a waiter, and says whether the caller must arm a notification for it. Gives the waker
    /// back if the wait is already over.
    pub fn enter(&self, value: u64, until: Until, waker: Waker) -> Result<(Key, bool), Waker> {
        let mut table = self.table.lock();
        if self.outcome(value, until).is_some() {
            return Err(waker);
        }
        table.entered += 1;
        let key = (value, table.entered);
        table.wakers.insert(Reverse(key), waker);
        self.listening.store(table.wakers.len() as u64, Relaxed);
        let wanted = table.wakers.len() <= FEW || table.oldest() == Some(value);
        Ok((key, wanted && table.arm(value)))
    }

    /// Removes a waiter. Its notification stays armed, as later waiters may rely on it.
    pub fn leave(&self, key: Key) -> Option<Waker> {
        self.table.lock().wakers.remove(&Reverse(key))
    }

    /// If nobody waits, forgets the notifications that are armed. The next waiter arms its own.
    pub fn stand_down(&self) {
        let mut table = self.table.lock();
        if table.wakers.is_empty() {
            table.armed.clear();
            self.listening.store(0, Relaxed);
        }
    }

    /// Raises `retired`, and takes up to `most` of the waiters that it has passed.
    pub fn advance(&self, value: u64, most: usize) -> Wakers {
        let mut table = self.table.lock();
        let retired = self.retired.load(Relaxed).max(value);
        self.retired.store(retired, Release);
        table.take_through(retired, most)
    }

    /// Fails `from` and all later values, short of those already retired. With [`Until::Retired`]
    /// their retirement is given up on too. Takes the waiters on those values, of both kinds.
    pub fn fail(&self, from: u64, error: &E, until: Until) -> Vec<Waker> {
        let mut table = self.table.lock();
        let last_good = from.saturating_sub(1).max(self.retired.load(Relaxed));
        if last_good >= self.last_good(until) {
            return Vec::new();
        }
        if last_good < self.last_good(Until::Resolved) {
            table.faults.push((last_good + 1, error.clone()));
            self.succeeds_through.store(last_good, Release);
        }
        if until == Until::Retired {
            table.loss.get_or_insert_with(|| error.clone());
            self.known_through.store(last_good, Release);
        }
        let good = table.wakers.split_off(&Reverse((last_good, u64::MAX)));
        std::mem::replace(&mut table.wakers, good).into_values().rev().collect()
    }

    /// Takes up to `most` of the waiters that a notification at `value` is for, and says whether
    /// a visit must attend to the rest.
    pub fn ring(&self, value: u64, most: usize) -> (Wakers, bool) {
        let mut table = self.table.lock();
        (table.take_through(value, most), table.unattended().is_some())
    }

    /// Gives the value to arm a notification at, if the oldest waiter has none.
    pub fn attend(&self) -> Option<u64> {
        let mut table = self.table.lock();
        table.unattended().filter(|oldest| table.arm(*oldest))
    }

    /// Takes back a notification that could not be armed. The caller arranges a visit.
    pub fn disarm(&self, value: u64) {
        self.table.lock().armed.retain(|armed| *armed != value);
    }

    pub fn len(&self) -> usize {
        self.table.lock().wakers.len()
    }
}
