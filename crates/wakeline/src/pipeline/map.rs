//! The stream of a pipeline's results, which does the work as it is polled.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_core::FusedStream;
use slab::Slab;

use super::depth::{Depth, Ticket};
use super::item::{Item, ItemStage, Loan};
use super::lanes::Lanes;
use super::tasks::{ItemKey, Tasks};
use super::{Lane, Pipeline};
use crate::engine::Burst;
use crate::reactor::Haste;
use crate::{Error, Result};
use wakeline_hal::support::now;
use wakeline_hal::support::unwind::{catch, contain};

/// One poll starts at most this many items, and then lets other tasks run.
const MOST_STARTS: usize = 64;
/// An item that takes longer to start would hold up the rest of a burst by more than that saves.
const QUICK: Duration = Duration::from_micros(100);
const ITEM: &str = "an item of the pipeline";

pub(super) struct Map<S, I: futures_core::Stream, G, W, F, T, E> {
    /// First, so that what is dropped after it wakes nobody.
    tasks: Tasks,
    /// `None` once it has ended.
    inputs: Option<Pin<Box<I>>>,
    /// An input that waits for a lane, or for room for its weight.
    next: Option<(I::Item, Ticket)>,
    weigh: G,
    work: W,
    items: Slab<Item<F, T>>,
    /// Room for futures, so that an item allocates none.
    spare: Vec<Pin<Box<Option<F>>>>,
    lanes: Lanes<S>,
    depth: Depth<Result<T, E>>,
    /// Empty except while items are being started.
    burst: Burst,
    /// Whether the last items to start were quick about it.
    quick: bool,
    ended: bool,
}

// All that is pinned is boxed.
impl<S, I: futures_core::Stream, G, W, F, T, E> Unpin for Map<S, I, G, W, F, T, E> {}

impl<S, I, G, W, F, T, E> Map<S, I, G, W, F, T, E>
where
    I: futures_core::Stream,
    G: FnMut(&I::Item) -> Option<usize>,
    W: FnMut(Lane<S>, I::Item) -> F,
    F: Future<Output = Result<T, E>>,
    E: From<Error>,
{
    pub fn new(pipeline: &Pipeline<S>, inputs: I, weigh: G, work: W) -> Self {
        let tasks = Tasks::default();
        let lanes = Lanes::new(&pipeline.devices, pipeline.maker.clone(), tasks.alarm.clone());
        Self {
            tasks,
            inputs: Some(Box::pin(inputs)),
            next: None,
            weigh,
            work,
            items: Slab::new(),
            spare: Vec::new(),
            lanes,
            depth: Depth::new(pipeline.settings),
            burst: Burst::default(),
            quick: false,
            ended: false,
        }
    }

    /// Starts items while there is room. True if it stopped only to let others run.
    fn start_items(&mut self, cx: &mut Context<'_>) -> bool {
        let (taken, began) = (self.depth.taken(), now());
        let more = self.start_each(cx);
        if let Some(each) = (now() - began).checked_div((self.depth.taken() - taken) as u32) {
            self.quick = each < QUICK;
        }
        self.burst.end();
        more
    }

    fn starts_in_bursts(&self) -> bool {
        self.quick && self.depth.items_are_small()
    }

    fn start_each(&mut self, cx: &mut Context<'_>) -> bool {
        for _ in 0..MOST_STARTS {
            let (input, ticket) = match self.next.take() {
                Some(next) => next,
                None => {
                    match self.take_input(cx).map(|(input, ticket)| self.weigh(input, ticket)) {
                        Some(Some(weighed)) => weighed,
                        Some(None) => continue,
                        None => return false,
                    }
                }
            };
            let fits = self.depth.may_start(&ticket, || self.lanes.load().1);
            match if fits { self.lanes.poll_free(self.depth.share(), cx) } else { Poll::Pending } {
                Poll::Ready(Ok(lane)) => self.start(lane, input, ticket),
                Poll::Ready(Err(error)) => self.depth.finish(ticket, Err(error.into())),
                Poll::Pending => {
                    self.next = Some((input, ticket));
                    return false;
                }
            }
        }
        true
    }

    fn take_input(&mut self, cx: &mut Context<'_>) -> Option<(I::Item, Ticket)> {
        let (inputs, (running, devices)) = (self.inputs.as_mut()?, self.lanes.load());
        if !self.depth.has_room(running, devices) || !self.lanes.has_room(self.depth.share()) {
            return None;
        }
        match catch("the input of the pipeline", || inputs.as_mut().poll_next(cx)) {
            Ok(Poll::Pending) => return None,
            Ok(Poll::Ready(Some(input))) => return Some((input, self.depth.take())),
            Ok(Poll::Ready(None)) => {}
            Err(panic) => {
                let ticket = self.depth.take();
                self.depth.finish(ticket, Err(panic.into()));
            }
        }
        contain(|| self.inputs = None);
        None
    }

    /// Asks the user for the input's weight. A panic there is the item's result.
    fn weigh(&mut self, input: I::Item, mut ticket: Ticket) -> Option<(I::Item, Ticket)> {
        match catch(ITEM, || (self.weigh)(&input)) {
            Ok(None) => {}
            Ok(Some(bytes)) => self.depth.declare(&mut ticket, bytes),
            Err(panic) => {
                self.depth.finish(ticket, Err(panic.into()));
                return None;
            }
        }
        Some((input, ticket))
    }

    fn start(&mut self, id: usize, input: I::Item, ticket: Ticket) {
        let key = self.items.vacant_key();
        let (lane, earlier) = self.lanes.lend(id, key);
        earlier.inspect(|earlier| self.items[*earlier].close_loan(&mut self.depth));
        if self.starts_in_bursts() {
            lane.stream.join(&mut self.burst);
        }
        let loan = Loan::Open(lane.stream.clone(), lane.stream.traffic());
        match catch(ITEM, || (self.work)(lane, input)) {
            Ok(future) => {
                let mut place = self.spare.pop().unwrap_or_else(|| Box::pin(None));
                place.set(Some(future));
                let (ticket, stage) = (Some(ticket), ItemStage::Running(place));
                self.items.insert(Item { lane: id, ticket, stage, loan });
                self.advance(key, Haste::Fresh);
            }
            Err(panic) => {
                self.collect_lanes();
                self.lanes.release(id, key, true);
                self.depth.finish(ticket, Err(panic.into()));
            }
        }
    }

    fn collect_lanes(&mut self) {
        self.lanes.collect(|key| {
            if let Some(item) = self.items.get_mut(key) {
                item.weigh(&mut self.depth);
                item.loan = Loan::Nothing;
            }
        });
    }

    /// Polls the item's future, and once that has ended, the work that it left.
    fn advance(&mut self, key: ItemKey, haste: Haste) {
        let Some(item) = self.items.get_mut(key) else { return };
        if let ItemStage::Running(place) = &mut item.stage {
            let future = place.as_mut().as_pin_mut().expect("a running item has its future");
            let polled = self.tasks.poll(key, haste, |cx| catch(ITEM, || future.poll(cx)));
            let Poll::Ready(output) = polled.map_or_else(|p| Poll::Ready(Err(p)), |p| p.map(Ok))
            else {
                item.weigh(&mut self.depth);
                return self.collect_lanes();
            };
            if catch(ITEM, || place.set(None)).is_ok()
                && let ItemStage::Running(place) =
                    mem::replace(&mut item.stage, ItemStage::Draining(None))
            {
                self.spare.push(place);
            }
            self.collect_lanes();
            let item = &mut self.items[key];
            item.close_loan(&mut self.depth);
            item.stage = ItemStage::Draining(match output {
                Ok(Ok(value)) => Some(value),
                Ok(Err(error)) => {
                    item.give(&mut self.depth, Err(error));
                    None
                }
                Err(panic) => {
                    item.give(&mut self.depth, Err(panic.into()));
                    return self.end(key, true);
                }
            });
        }
        let item = &mut self.items[key];
        let mut left = Ok(());
        if let Loan::Closed(event) = &mut item.loan {
            let polled = self.tasks.poll(key, haste, |cx| Pin::new(event).poll(cx));
            let Poll::Ready(outcome) = polled else { return self.lanes.drain(item.lane, key) };
            left = outcome;
        }
        if let ItemStage::Draining(value) = &mut item.stage
            && let Some(value) = value.take()
        {
            item.give(&mut self.depth, left.map(|()| value).map_err(E::from));
        }
        self.end(key, false);
    }

    fn end(&mut self, key: ItemKey, panicked: bool) {
        self.tasks.forget(key);
        self.lanes.release(self.items.remove(key).lane, key, panicked);
    }

    /// Begins the waits that were put off, until there is something to give. While other items
    /// keep the device busy, a late wake costs it nothing, and a spin may take a core from it.
    fn begin_waits(&mut self) {
        let haste = if self.items.len() > 1 { Haste::Park } else { Haste::Plan };
        while let Some(key) = self.tasks.oldest_put_off().filter(|_| !self.depth.has_result()) {
            self.advance(key, haste);
        }
    }
}

impl<S, I, G, W, F, T, E> futures_core::Stream for Map<S, I, G, W, F, T, E>
where
    I: futures_core::Stream,
    G: FnMut(&I::Item) -> Option<usize>,
    W: FnMut(Lane<S>, I::Item) -> F,
    F: Future<Output = Result<T, E>>,
    E: From<Error>,
{
    type Item = Result<T, E>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        this.collect_lanes();
        this.lanes.advance_making(cx);
        this.tasks.fetch_woken();
        while let Some(key) = this.tasks.next_woken() {
            this.advance(key, Haste::PutOff);
        }
        for _ in 0..this.tasks.count_put_off() {
            let Some((key, haste)) = this.tasks.glance() else { break };
            this.advance(key, haste);
        }
        // The result's room is used before it is given: the devices work while the consumer does.
        let mut result = this.depth.give();
        let (running, devices) = this.lanes.load();
        let saving_up = this.starts_in_bursts() && this.depth.is_half_full(running, devices);
        let mut more = (result.is_none() || !saving_up) && this.start_items(cx);
        if result.is_none() {
            let before = (this.items.len(), this.lanes.count_returns());
            this.begin_waits();
            result = this.depth.give();
            more |= before != (this.items.len(), this.lanes.count_returns());
            if more && result.is_some() && !saving_up {
                this.start_items(cx);
            }
        }
        if result.is_some() {
            return Poll::Ready(result);
        }
        if this.inputs.is_none() && this.depth.ahead() == 0 {
            this.ended = true;
            this.items.clear();
            this.tasks = Tasks::default();
            this.lanes.close();
            return Poll::Ready(None);
        }
        more |= this.lanes.retry_if_all_are_held(this.depth.share());
        if more || !this.tasks.sleep(cx.waker()) || this.lanes.has_returns() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let (least, most) = self.inputs.as_ref().map_or((0, Some(0)), |inputs| inputs.size_hint());
        let ahead = self.depth.ahead();
        (least.saturating_add(ahead), most.and_then(|most| most.checked_add(ahead)))
    }
}

impl<S, I, G, W, F, T, E> FusedStream for Map<S, I, G, W, F, T, E>
where
    I: futures_core::Stream,
    Self: futures_core::Stream,
{
    fn is_terminated(&self) -> bool {
        self.ended
    }
}
