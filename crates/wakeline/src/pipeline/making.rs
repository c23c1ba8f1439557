//! Makes a lane's state, and keeps track of the lanes that could not be made.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use super::Lane;
use crate::{Device, Error, Event, Result, Stream};
use wakeline_hal::support::unwind::{catch, contain};

const MAKING: &str = "making a lane's state";
/// After this many failures in a row, a device is asked for no further lanes.
const MOST_IN_A_ROW: usize = 8;

type State<S> = Pin<Box<dyn Future<Output = Result<S>> + Send>>;
type Tell = Arc<dyn Fn(&Error) + Send + Sync>;

/// The user's closures for making lanes.
pub(super) struct Maker<S> {
    pub state: Arc<dyn Fn(Lane) -> State<S> + Send + Sync>,
    pub failed: Option<Tell>,
}

impl<S> Clone for Maker<S> {
    fn clone(&self) -> Self {
        Self { state: self.state.clone(), failed: self.failed.clone() }
    }
}

impl<S> Maker<S> {
    pub fn start(&self, id: usize, device_index: usize, device: &Device) -> Result<Making<S>> {
        let stream = device.stream()?;
        let bare =
            Lane { id, device_index, stream: stream.clone(), state: Some(()), home: Weak::new() };
        let future = catch(MAKING, || (self.state)(bare))?;
        Ok(Making { stream, future: Some(future), state: None, memory: None })
    }

    /// Tells the user why a lane was given up, and gives that reason.
    pub fn report(&self, id: usize, device: &Device, error: &Error) -> Error {
        let error = error.then(format_args!("lane {id} could not be made on {}", device.info()));
        tracing::warn!(%error, "a lane was given up");
        self.failed.iter().for_each(|tell| contain(|| tell(&error)));
        error
    }
}

/// A lane on its way.
pub(super) struct Making<S> {
    stream: Stream,
    future: Option<State<S>>,
    state: Option<S>,
    /// The allocations that the future has only asked for. Its work is not waited for, as that may be
    /// waiting for an item.
    memory: Option<Event>,
}

impl<S> Making<S> {
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(Stream, S)>> {
        if let Some(future) = &mut self.future {
            self.state = Some(ready!(catch(MAKING, || future.as_mut().poll(cx))?)?);
            contain(|| self.future = None);
            self.memory = Some(self.stream.allocated());
        }
        if let Some(memory) = &mut self.memory {
            ready!(Pin::new(memory).poll(cx))?;
        }
        // A stream that is born failed would otherwise be replaced for ever.
        self.stream.check()?;
        Poll::Ready(Ok((self.stream.clone(), self.state.take().expect("it is not polled again"))))
    }
}

/// Which ids one device's next lanes get.
#[derive(Default)]
pub(super) struct Vacancies {
    /// Those of lanes to be replaced or tried again.
    due: Vec<usize>,
    /// Oldest first. They count towards the device's share, so that the others are tried first.
    given_up: VecDeque<usize>,
    in_a_row: usize,
}

impl Vacancies {
    /// Whether to make a lane, when the device may have `room` more.
    pub fn has_one(&self, room: usize) -> bool {
        let untried = self.given_up.len() < room && self.in_a_row < MOST_IN_A_ROW;
        room > 0 && (!self.due.is_empty() || untried)
    }

    /// `None` stands for a new id.
    pub fn take(&mut self) -> Option<usize> {
        self.due.pop()
    }

    pub fn filled(&mut self) {
        self.in_a_row = 0;
    }

    pub fn replace(&mut self, id: usize) {
        self.due.push(id);
    }

    pub fn give_up(&mut self, id: usize) {
        self.given_up.push_back(id);
        self.in_a_row += 1;
    }

    /// Whether it has given up a lane that may only have had bad luck.
    pub fn has_hope(&self) -> bool {
        !self.given_up.is_empty() && self.in_a_row < MOST_IN_A_ROW
    }

    /// Has one of those given up tried again.
    pub fn retry(&mut self) {
        if self.due.is_empty() {
            self.due.extend(self.given_up.pop_front());
        }
    }
}
