//! Makes, lends and replaces the lanes of one pipeline.

use std::sync::Arc;
use std::task::{Context, Poll};

use super::depth::Share;
use super::lane::{Home, Lane};
use super::making::{Maker, Making, Vacancies};
use super::tasks::{Alarm, ItemKey};
use crate::{Device, Error, ErrorKind, Result, Stream};
use wakeline_hal::support::unwind::contain;

/// Each device tries a lane that it has given up again, once in this many items.
const RETRY_EVERY: u64 = 256;

pub(super) struct Lanes<S> {
    /// By lane id.
    seats: Vec<Seat<S>>,
    sites: Vec<Site<S>>,
    /// Where the search for a device starts, so that equals take turns.
    turn: usize,
    home: Arc<Home<S>>,
    /// Swapped with the list in `home`, so that neither is allocated again.
    returned: Vec<(usize, Option<S>)>,
    returns: u64,
    loans: u64,
    maker: Maker<S>,
}

/// What stays of a lane when it is lent or replaced.
struct Seat<S> {
    site: usize,
    stream: Option<Stream>,
    /// `Some` while the lane is here.
    state: Option<S>,
    /// The item that had it last, until that item ends.
    holder: Option<ItemKey>,
    /// How many running items have used it.
    load: usize,
    /// The holder's future has ended, and left work whose failure must reach no other item.
    draining: bool,
    spoiled: bool,
}

/// One device's part.
struct Site<S> {
    device: Device,
    running: usize,
    /// How many lanes there are or are being made.
    lanes: usize,
    /// The lanes that are here, in the order of their return.
    free: Vec<usize>,
    vacancies: Vacancies,
    making: Option<(usize, Making<S>)>,
    /// Why the last lane that was given up could not be made.
    failure: Option<Error>,
}

impl<S> Lanes<S> {
    pub fn new(devices: &[Device], maker: Maker<S>, alarm: Arc<Alarm>) -> Self {
        let site = |device: &Device| Site {
            device: device.clone(),
            running: 0,
            lanes: 0,
            free: Vec::new(),
            vacancies: Vacancies::default(),
            making: None,
            failure: None,
        };
        let (sites, returned) = (devices.iter().map(site).collect(), Vec::new());
        let home = Arc::new(Home { returned: Default::default(), alarm });
        Self { seats: Vec::new(), sites, turn: 0, home, returned, returns: 0, loans: 0, maker }
    }

    /// How many items are running, and on how many devices that work.
    pub fn load(&self) -> (usize, usize) {
        let running = self.sites.iter().map(|site| site.running).sum();
        (running, self.sites.iter().filter(|site| site.works()).count())
    }

    pub fn has_returns(&self) -> bool {
        !self.home.returned.lock().is_empty()
    }

    /// How many lanes have come back so far.
    pub fn count_returns(&self) -> u64 {
        self.returns
    }

    /// Lets go of every lane and device. A lane that is still out is dropped by its holder.
    pub fn close(&mut self) {
        *self = Self::new(&[], self.maker.clone(), Arc::default());
    }

    /// Takes back the lanes that were dropped, and names each running item that discarded one.
    pub fn collect(&mut self, mut discarded: impl FnMut(ItemKey)) {
        let mut returned = std::mem::take(&mut self.returned);
        std::mem::swap(&mut returned, &mut *self.home.returned.lock());
        self.returns += returned.len() as u64;
        for (id, state) in returned.drain(..) {
            let seat = &mut self.seats[id];
            seat.state = state;
            if seat.state.is_some() {
                self.sites[seat.site].free.push(id);
            } else {
                seat.holder.inspect(|holder| discarded(*holder));
                self.vacate(id);
            }
        }
        self.returned = returned;
    }

    /// Whether an item could have a lane now, or have one made, or be told that there is none.
    pub fn has_room(&self, share: Share) -> bool {
        let usable = |id: &usize| !self.seats[*id].draining;
        let has_room = |site: &Site<S>| {
            site.running < share.items
                && (site.may_make(share) || site.free.iter().rev().any(usable))
        };
        self.sites.iter().filter(|site| site.works()).any(has_room) || self.are_none(share)
    }

    /// Whether no device that works has a lane, or one left to try.
    fn are_none(&self, share: Share) -> bool {
        !self.sites.iter().any(|site| (site.lanes > 0 || site.may_make(share)) && site.works())
    }

    /// Finds a lane on the least busy device that has one. If none has, `cx` or the alarm is woken.
    pub fn poll_free(&mut self, share: Share, cx: &mut Context<'_>) -> Poll<Result<usize>> {
        let count = self.sites.len();
        let mut order: smallvec::SmallVec<[usize; 8]> =
            (self.turn..count).chain(0..self.turn).filter(|at| self.sites[*at].works()).collect();
        order.sort_by_key(|at| self.sites[*at].running);
        for at in order {
            if self.sites[at].running < share.items
                && let Some(found) = self.find(at, share, cx)
            {
                self.turn = (at + 1) % count;
                return Poll::Ready(Ok(found));
            }
        }
        if !self.are_none(share) {
            return Poll::Pending;
        }
        self.retry();
        let given_up =
            self.sites.iter().filter(|site| site.works()).find_map(|site| site.failure.clone());
        let lost = || self.sites.iter().find_map(|site| site.device.0.usable().err());
        let none = || Error::new(ErrorKind::NoDevice, "the pipeline was given no device");
        Poll::Ready(Err(given_up.or_else(lost).unwrap_or_else(none)))
    }

    /// If the consumer holds all the lanes there are, it may be counting on one more. Has one that
    /// was given up tried again, and says whether there was any.
    pub fn retry_if_all_are_held(&mut self, share: Share) -> bool {
        let is_idle = |site: &Site<S>| site.running == 0 && site.making.is_none();
        if !self.sites.iter().all(is_idle) || self.has_room(share) {
            return false;
        }
        let hopeful = self.sites.iter_mut().filter(|site| site.vacancies.has_hope());
        hopeful.for_each(|site| site.vacancies.retry());
        self.has_room(share)
    }

    fn retry(&mut self) {
        self.sites.iter_mut().for_each(|site| site.vacancies.retry());
    }

    /// The idle lane that was used last, as its memory is the warmest; or else a new one; or else
    /// the one with the fewest items still running on its stream.
    fn find(&mut self, at: usize, share: Share, cx: &mut Context<'_>) -> Option<usize> {
        loop {
            self.poll_making(at, cx);
            let (site, seats) = (&mut self.sites[at], &self.seats);
            let idle = site.free.iter().rposition(|id| seats[*id].load == 0);
            if idle.is_none() && site.making.is_none() && site.may_make(share) {
                self.start_making(at);
                continue;
            }
            let shared = || {
                let usable = (0..site.free.len()).filter(|at| !seats[site.free[*at]].draining);
                usable.min_by_key(|at| seats[site.free[*at]].load)
            };
            let id = site.free.remove(idle.or_else(shared)?);
            if seats[id].is_sound() {
                return Some(id);
            }
            self.vacate(id);
        }
    }

    fn start_making(&mut self, at: usize) {
        let site = &mut self.sites[at];
        let id = site.vacancies.take().unwrap_or(self.seats.len());
        if id == self.seats.len() {
            self.seats.push(Seat::new(at));
        }
        site.lanes += 1;
        match self.maker.start(id, at, &site.device) {
            Ok(making) => site.making = Some((id, making)),
            Err(error) => self.made(id, Err(error)),
        }
    }

    /// Polls the states that are being made, whether or not an item waits for them.
    pub fn advance_making(&mut self, cx: &mut Context<'_>) {
        (0..self.sites.len()).for_each(|at| self.poll_making(at, cx));
    }

    fn poll_making(&mut self, at: usize, cx: &mut Context<'_>) {
        let Some((id, making)) = &mut self.sites[at].making else { return };
        if let (id, Poll::Ready(lane)) = (*id, making.poll(cx)) {
            contain(|| self.sites[at].making = None);
            self.made(id, lane);
        }
    }

    fn made(&mut self, id: usize, lane: Result<(Stream, S)>) {
        let seat = &mut self.seats[id];
        let site = &mut self.sites[seat.site];
        match lane {
            Ok((stream, state)) => {
                (seat.stream, seat.state) = (Some(stream), Some(state));
                site.free.push(id);
                site.vacancies.filled();
            }
            Err(error) => {
                site.failure = Some(self.maker.report(id, &site.device, &error));
                site.lanes -= 1;
                site.vacancies.give_up(id);
            }
        }
    }

    fn vacate(&mut self, id: usize) {
        let seat = &mut self.seats[id];
        (seat.stream, seat.draining, seat.spoiled) = (None, false, false);
        contain(|| drop(seat.state.take()));
        let site = &mut self.sites[seat.site];
        site.lanes -= 1;
        site.vacancies.replace(id);
    }

    /// Lends the lane that `poll_free` found to the item `key`, and gives its last holder, if that
    /// is still running.
    pub fn lend(&mut self, id: usize, key: ItemKey) -> (Lane<S>, Option<ItemKey>) {
        self.loans += 1;
        if self.loans.is_multiple_of(RETRY_EVERY) {
            self.retry();
        }
        let seat = &mut self.seats[id];
        seat.load += 1;
        self.sites[seat.site].running += 1;
        let stream = seat.stream.clone().expect("a free lane has a stream");
        let (state, home) = (seat.state.take(), Arc::downgrade(&self.home));
        (Lane { id, device_index: seat.site, stream, state, home }, seat.holder.replace(key))
    }

    /// Keeps the lane from others until `key` has ended, if that item had it last.
    pub fn drain(&mut self, id: usize, key: ItemKey) {
        let seat = &mut self.seats[id];
        seat.draining |= seat.holder == Some(key);
    }

    /// Notes the end of an item that was lent the lane.
    pub fn release(&mut self, id: usize, key: ItemKey, panicked: bool) {
        let seat = &mut self.seats[id];
        seat.load -= 1;
        self.sites[seat.site].running -= 1;
        if seat.holder.take_if(|holder| *holder == key).is_some() {
            seat.draining = false;
            seat.spoiled |= panicked && seat.stream.is_some();
        }
    }
}

impl<S> Seat<S> {
    fn new(site: usize) -> Self {
        let (draining, spoiled) = (false, false);
        Self { site, stream: None, state: None, holder: None, load: 0, draining, spoiled }
    }

    fn is_sound(&self) -> bool {
        !self.spoiled && self.stream.as_ref().is_some_and(|stream| stream.check().is_ok())
    }
}

impl<S> Site<S> {
    fn works(&self) -> bool {
        self.device.0.usable().is_ok()
    }

    fn may_make(&self, share: Share) -> bool {
        self.vacancies.has_one(share.lanes.saturating_sub(self.lanes))
    }
}
