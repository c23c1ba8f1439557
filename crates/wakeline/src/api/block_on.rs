//! Runs a future on the current thread.

use std::cell::Cell;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use wakeline_hal::support::sync::AtomicBool;
use wakeline_hal::support::sync::thread::{self, Thread};

/// Runs any future to its end, blocking the current thread.
///
/// ```
/// let timeline = wakeline::Timeline::new();
/// let event = timeline.at(1);
/// std::thread::spawn(move || timeline.signal(1));
/// wakeline::block_on(event)?;
/// # Ok::<(), wakeline::Error>(())
/// ```
///
/// # Panics
/// A panic of the future passes through this call.
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    block_until(pin!(future.into_future()), None).expect("there is no deadline to pass")
}

struct Parker {
    thread: Thread,
    /// Whether a wake has come. The thread's park token cannot tell, as anything that the future calls may
    /// use that up.
    woken: AtomicBool,
}

impl Wake for Parker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if !self.woken.swap(true, Ordering::Release) {
            self.thread.unpark();
        }
    }
}

thread_local! {
    /// The thread's parker, kept between calls. It is taken while in use, so that a nested call makes its
    /// own.
    static SPARE: Cell<Option<Arc<Parker>>> = const { Cell::new(None) };
}

/// Polls `future` until it is ready, or gives `None` once `deadline` has passed.
pub(crate) fn block_until<F: Future>(
    mut future: Pin<&mut F>,
    deadline: Option<Instant>,
) -> Option<F::Output> {
    let parker = SPARE.try_with(Cell::take).ok().flatten().unwrap_or_else(|| {
        Arc::new(Parker { thread: thread::current(), woken: AtomicBool::new(false) })
    });
    let waker = Waker::from(parker.clone());
    let output = loop {
        parker.woken.swap(false, Ordering::Acquire);
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            break Some(output);
        }
        let left = || deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if left().is_some_and(|left| left.is_zero()) {
            break None;
        }
        while !parker.woken.load(Ordering::Acquire) {
            match left() {
                None => thread::park(),
                Some(left) if left.is_zero() => break,
                Some(left) => thread::park_timeout(left),
            }
        }
    };
    _ = SPARE.try_with(|spare| spare.set(Some(parker)));
    output
}
