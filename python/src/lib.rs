//! `wakeline._native`: the part of the Python package that waits. The Python part, in `package/`, finds the
//! driver's handles in other libraries' objects, and passes them here as numbers.
//!
//! Two rules hold throughout. The GIL is released around every driver call, as another library's callback
//! may want the GIL while the driver holds a lock. And no thread but Python's own ever takes the GIL: a
//! wake only writes to a descriptor that the event loop reads.
//!
//! | File | Job |
//! |---|---|
//! | `contexts` | Finds the context of a handle, and keeps a device open in it. |
//! | `streams` | Adopts other libraries' streams, and keeps their Python objects alive while they have work. |
//! | `pending` | One call of `ready` or `wait`. |
//! | `inbox` | Brings wakes and exact timers to one event loop. |

#[cfg(not(target_os = "linux"))]
compile_error!("wakeline's Python package needs Linux, for its timerfd and eventfd");

mod contexts;
mod inbox;
mod pending;
mod streams;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use wakeline::{Error, ErrorKind};

pyo3::import_exception!(wakeline._types, DeviceError);

/// The exception for `error`.
fn raise(error: Error) -> PyErr {
    match error.kind() {
        ErrorKind::InvalidInput => PyValueError::new_err(error.to_string()),
        ErrorKind::Forked => PyRuntimeError::new_err(
            "this process is a fork of one that has used a GPU driver, and a driver does not survive \
             a fork; start processes with multiprocessing's \"spawn\" or \"forkserver\" method",
        ),
        _ => DeviceError::new_err((error.to_string(), error.call(), error.code())),
    }
}

/// Runs `work` with the GIL released.
fn detached<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> wakeline::Result<T> + Send,
) -> PyResult<T> {
    py.detach(work).map_err(raise)
}

#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    use crate::contexts::{self, Handle};
    use crate::detached;
    #[pymodule_export]
    use crate::{inbox::Inbox, pending::Pending};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pyfunction]
    fn mark(py: Python<'_>, stream: Handle, owner: Py<PyAny>) -> PyResult<()> {
        detached(py, || contexts::of_stream(stream)?.mark(stream.address, owner))
    }

    /// The sums of all devices' statistics, with times in nanoseconds.
    #[pyfunction]
    fn stats(py: Python<'_>) -> PyResult<contexts::Totals> {
        detached(py, contexts::totals)
    }

    /// A device's back end, index, name, driver, kind and memory.
    type Described = (&'static str, usize, String, String, String, usize);

    #[pyfunction]
    fn devices(py: Python<'_>) -> PyResult<Vec<Described>> {
        let describe = |it: wakeline::DeviceInfo| {
            let kind = format!("{:?}", it.kind).to_lowercase();
            (it.backend, it.index, it.name, it.driver, kind, it.memory)
        };
        detached(py, || {
            contexts::check_process()?;
            Ok(wakeline::devices().into_iter().map(describe).collect())
        })
    }

    /// Whether this back end has a device. It loads the driver.
    #[pyfunction]
    fn has_devices(py: Python<'_>, backend: &str) -> PyResult<bool> {
        detached(py, || contexts::check_process().map(|()| wakeline_hal::list(backend).is_ok()))
    }
}
