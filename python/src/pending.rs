//! The work that one call of `ready` or `wait` covers.

use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use wakeline::{Error, Event, Result};
use wakeline_hal::cuda::sys::Scope;
use wakeline_hal::support::fork::Local;

use crate::contexts::{self, Context, Handle};
use crate::inbox::{Inbox, Seat};
use crate::streams::{Adopted, raw_event};
use crate::{detached, raise};

/// How often a blocking wait lets Python run its signal handlers.
const SIGNALS: Duration = Duration::from_millis(50);

/// What `poll` tells its task to do. The Python part has the same numbers.
const FINISH: u8 = 0;
const YIELD: u8 = 1;
const SLEEP: u8 = 2;

/// One stream's or event's share of the work. An array may have several.
struct Part {
    event: Event,
    stream: Option<Arc<Adopted>>,
    context: Arc<Context>,
}

impl Part {
    fn end(self, outcome: Result<()>) -> Result<()> {
        self.stream.inspect(|stream| stream.release_if_idle());
        outcome.inspect_err(|error| self.context.note(error))
    }
}

#[derive(Default)]
struct State {
    /// They are waited for from the last.
    parts: Vec<Part>,
    seat: Option<Seat>,
}

#[pyclass(module = "wakeline._native")]
pub struct Pending {
    key: i64,
    state: Local<State>,
}

impl Pending {
    fn state(&mut self) -> PyResult<&mut State> {
        self.state.get().map_err(raise)?;
        Ok(&mut self.state)
    }

    /// Adds what `follow` makes in `context`, both with the GIL released.
    fn add(
        &mut self,
        py: Python<'_>,
        context: impl FnOnce() -> Result<Arc<Context>> + Send,
        follow: impl FnOnce(&Context) -> Result<(Event, Option<Arc<Adopted>>)> + Send,
    ) -> PyResult<()> {
        let key = (self.key, self.state.parts.len());
        let part = detached(py, || {
            let context = context()?;
            let (event, stream) = follow(&context).inspect_err(|error| context.note(error))?;
            Ok(Part { event: event.key(key), stream, context })
        })?;
        self.state()?.parts.push(part);
        Ok(())
    }
}

#[pymethods]
impl Pending {
    /// Durations are learnt for each `key`.
    #[new]
    fn new(key: i64) -> Self {
        Self { key, state: Local::new(State::default()) }
    }

    /// Whether there is any work to wait for.
    fn __bool__(&self) -> bool {
        !self.state.parts.is_empty()
    }

    /// Adds all that `stream` has been given. `owner` keeps it valid.
    fn add_stream(&mut self, py: Python<'_>, stream: Handle, owner: Py<PyAny>) -> PyResult<()> {
        self.add(
            py,
            || contexts::of_stream(stream),
            |context| context.record(stream.address, owner),
        )
    }

    /// Adds the work that `event` stands for now.
    fn add_event(&mut self, py: Python<'_>, event: Handle) -> PyResult<()> {
        let raw = raw_event(event.api, event.address);
        // SAFETY: the caller holds the event's object.
        self.add(py, || contexts::of_event(event), |it| Ok((unsafe { it.relay.follow(raw) }, None)))
    }

    /// Adds the work that `order` makes a stream of ours wait for, on the device of `place`. It is called
    /// with that stream's address.
    fn add_ordered(&mut self, py: Python<'_>, place: Handle, order: Py<PyAny>) -> PyResult<()> {
        let mut raised = None;
        let call = |raw| {
            let address = Scope::of_stream(raw).map(|(_, stream)| stream.0.expose_provenance());
            // This is the caller's own thread, which takes the GIL back for the call.
            raised = Python::attach(|py| order.call1(py, (address,)).err());
            raised.as_ref().map_or(Ok(()), |_| Err(Error::invalid("the array's library refused")))
        };
        // SAFETY: by the DLPack protocol, the producer only makes the stream wait.
        let follow = |context: &Context| Ok((unsafe { context.relay.follow_ordered(call) }, None));
        self.add(py, || contexts::of_event(place), follow)?;
        raised.map_or(Ok(()), Err)
    }

    /// Takes one step, which spins for one slice at the most, and says what the task is to do next. After
    /// `SLEEP`, `inbox` delivers `token` when another step is due.
    fn poll(&mut self, py: Python<'_>, inbox: &Inbox, token: u64) -> PyResult<u8> {
        let State { parts, seat } = self.state()?;
        let seat = seat.get_or_insert_with(|| Seat::new(inbox, token));
        detached(py, || {
            while let Some(part) = parts.last_mut() {
                match part.event.poll_with_timer(&seat.begin_poll()) {
                    (Poll::Ready(outcome), _) => parts.pop().expect("just seen").end(outcome)?,
                    (Poll::Pending, timer) => {
                        return Ok(if seat.fall_asleep(timer) { SLEEP } else { YIELD });
                    }
                }
            }
            Ok(FINISH)
        })
    }

    /// Blocks for at most `seconds`, which may be infinite, and says whether the work has finished.
    fn block(&mut self, py: Python<'_>, seconds: f64) -> PyResult<bool> {
        let timeout = Duration::try_from_secs_f64(seconds.max(0.0)).ok();
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let parts = &mut self.state()?.parts;
        while let Some(part) = parts.last() {
            let left = deadline.map_or(Duration::MAX, |deadline| deadline - Instant::now());
            match py.detach(|| part.event.wait_timeout(left.min(SIGNALS))) {
                Ok(false) if left <= SIGNALS => return Ok(false),
                Ok(false) => py.check_signals()?,
                outcome => detached(py, || parts.pop().expect("just seen").end(outcome.map(drop)))?,
            }
        }
        Ok(true)
    }

    /// Gives up the wait now, as a traceback may keep this object for long.
    fn close(&mut self, py: Python<'_>) {
        let Ok(state) = self.state() else { return };
        state.seat = None;
        if !state.parts.is_empty() {
            py.detach(|| state.parts.drain(..).for_each(|part| _ = part.end(Ok(()))));
        }
    }
}
