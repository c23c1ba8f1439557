//! How far a pipeline may run ahead, and the results that wait for the consumer.

use std::collections::VecDeque;

const MOST_ITEMS: usize = 1024;
const MOST_BYTES: usize = 256 << 20;

/// A device is kept busy with about this many bytes, which its caches can hold.
const BUSY_BYTES: usize = 4 << 20;
/// But with enough items to overlap an upload, a kernel and a download, and with no more than it
/// takes to cover a wake.
const BUSY_ITEMS: (usize, usize) = (3, 32);
/// Up to this weight, starting an item costs about as much as its copies.
const SMALL_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct DepthSettings {
    pub lanes: Option<usize>,
    pub items: Option<usize>,
    pub bytes: Option<usize>,
    pub unordered: bool,
}

/// What each device may have.
#[derive(Clone, Copy)]
pub(super) struct Share {
    pub lanes: usize,
    pub items: usize,
}

/// An item that is ahead: taken from the input, and with no result yet.
pub(super) struct Ticket {
    number: u64,
    /// What it counts for, which is a guess while that is more than `measured`.
    weight: usize,
    measured: usize,
    /// What the user has said that it weighs.
    declared: Option<usize>,
}

pub(super) struct Depth<R> {
    settings: DepthSettings,
    /// Each with its weight. In input order, an item has its place from the start.
    results: VecDeque<Option<(R, usize)>>,
    /// How many at the front of `results` can be given.
    ready: usize,
    taken: u64,
    given: u64,
    /// Wide enough for any sum of weights.
    bytes: u128,
    /// The weight of recent items. It rises at once and falls slowly.
    typical: usize,
    /// Whether any item has finished, without which `typical` may be far too low.
    known: bool,
}

impl<R> Depth<R> {
    pub fn new(settings: DepthSettings) -> Self {
        let results = VecDeque::new();
        Self { settings, results, ready: 0, taken: 0, given: 0, bytes: 0, typical: 0, known: false }
    }

    pub fn ahead(&self) -> usize {
        (self.taken - self.given) as usize
    }

    pub fn taken(&self) -> u64 {
        self.taken
    }

    pub fn items_are_small(&self) -> bool {
        self.known && self.typical <= SMALL_BYTES
    }

    pub fn has_result(&self) -> bool {
        self.ready > 0
    }

    pub fn share(&self) -> Share {
        let fit = if self.known { BUSY_BYTES / self.typical.max(1) } else { 0 };
        let busy = fit.clamp(BUSY_ITEMS.0, BUSY_ITEMS.1);
        let lanes = self.settings.lanes.unwrap_or(busy);
        Share { lanes, items: self.settings.items.unwrap_or(busy.max(lanes)).max(1) }
    }

    /// Whether to take another item, when `running` are at work on so many `devices`.
    pub fn has_room(&self, running: usize, devices: usize) -> bool {
        let (ahead, devices) = (self.ahead(), devices.max(1));
        // Results that wait for the consumer count as running: more of them would gain nothing.
        // Those that wait for a slow item do not.
        let wanted = running + self.ready < self.share().items.saturating_mul(devices);
        let fits = self.fits(self.bytes + self.typical as u128, ahead + 1, devices);
        ahead == 0 || ahead < self.settings.items.unwrap_or(MOST_ITEMS) && fits && wanted
    }

    /// Whether the newest item may start. It may have been declared heavier than was guessed.
    pub fn may_start(&self, ticket: &Ticket, devices: impl FnOnce() -> usize) -> bool {
        ticket.declared.is_none() || self.fits(self.bytes, self.ahead(), devices().max(1))
    }

    fn fits(&self, bytes: u128, items: usize, devices: usize) -> bool {
        let overlap = self.settings.lanes.unwrap_or(BUSY_ITEMS.0).saturating_mul(devices);
        let always = if self.settings.bytes.is_some() { 1 } else { overlap };
        items <= always || bytes <= self.settings.bytes.unwrap_or(MOST_BYTES) as u128
    }

    /// Whether the devices have work for long enough to let room build up.
    pub fn is_half_full(&self, running: usize, devices: usize) -> bool {
        let Share { lanes, items } = self.share();
        running + self.ready > items.min(lanes.max(BUSY_ITEMS.1)).saturating_mul(devices) / 2
    }

    pub fn take(&mut self) -> Ticket {
        if !self.settings.unordered {
            self.results.push_back(None);
        }
        self.taken += 1;
        self.bytes += self.typical as u128;
        Ticket { number: self.taken - 1, weight: self.typical, measured: 0, declared: None }
    }

    /// Puts the user's word for the item's weight in place of the guess.
    pub fn declare(&mut self, ticket: &mut Ticket, bytes: usize) {
        self.bytes = self.bytes - ticket.weight as u128 + bytes as u128;
        (ticket.weight, ticket.declared) = (bytes, Some(bytes));
    }

    /// Notes that the item has turned out to hold `bytes` more.
    pub fn weigh(&mut self, ticket: &mut Ticket, bytes: usize) {
        ticket.measured = ticket.measured.saturating_add(bytes);
        self.bytes += ticket.measured.saturating_sub(ticket.weight) as u128;
        ticket.weight = ticket.weight.max(ticket.measured);
        self.typical = self.typical.max(ticket.measured);
    }

    pub fn finish(&mut self, ticket: Ticket, result: R) {
        let weight = ticket.measured.max(ticket.declared.unwrap_or(0));
        self.bytes -= (ticket.weight - weight) as u128;
        self.typical = weight.max(self.typical - self.typical.div_ceil(8));
        self.known = true;
        let entry = Some((result, weight));
        if self.settings.unordered {
            self.results.push_back(entry);
        } else {
            self.results[(ticket.number - self.given) as usize] = entry;
        }
        self.ready += self.results.range(self.ready..).take_while(|next| next.is_some()).count();
    }

    pub fn give(&mut self) -> Option<R> {
        self.ready = self.ready.checked_sub(1)?;
        let (result, weight) = self.results.pop_front()??;
        self.given += 1;
        self.bytes -= weight as u128;
        Some(result)
    }
}
