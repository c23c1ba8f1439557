//! Traces a stretch of code.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use wakeline_hal::support::role::Role;

use super::event::call_site;
use super::task::Task;
use crate::reactor::Owner;
use crate::trace::{Listener, Output};
use crate::{Device, Error, ErrorKind, Result, Summary};

/// A trace of one device that is being taken. [`Device::profile`] begins one, and has an example.
///
/// Dropping it ends the trace with what has finished by then. If it is being [saved](Self::save), that blocks
/// until the file is complete.
#[must_use = "a profile ends when it is dropped"]
pub struct Profile {
    device: Device,
    /// The id of its listener.
    id: u64,
    is_saved: bool,
}

impl Device {
    /// Traces all that any thread asks of this device, from now until the profile's
    /// [`finish`](Profile::finish). `WAKELINE_TRACE=FILE` does the same for a whole program.
    ///
    /// Meanwhile, each command is timed, and graphs are replayed in their reference form.
    ///
    /// ```
    /// # wakeline::block_on(async {
    /// let device = wakeline::Device::open("cpu")?;
    /// let profile = device.profile();
    /// let stream = device.stream()?;
    /// stream.download(&stream.zeros::<u8>(1 << 20)?).await?;
    ///
    /// let summary = profile.finish().await?;
    /// println!("{summary}");
    /// assert!(summary.kernels.iter().any(|row| row.name == "(fill)"));
    /// # Ok::<(), wakeline::Error>(()) }).unwrap();
    /// ```
    pub fn profile(&self) -> Profile {
        let listener = self.0.listener(true);
        let profile = Profile { device: self.clone(), id: listener.id, is_saved: false };
        // In a forked child, `finish` gives the error.
        if let Ok(state) = self.0.0.get() {
            state.listen(listener);
        }
        profile
    }
}

impl Profile {
    /// Also writes the trace to a file at `path`, which Perfetto opens. Call it at once: what has been
    /// recorded before is only in the summary. This may block.
    ///
    /// ```no_run
    /// let profile = wakeline::Device::open("cpu")?.profile().save("step.json")?;
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Errors
    /// The file cannot be written, or another trace is being written to it.
    pub fn save(mut self, path: impl AsRef<Path>) -> Result<Self> {
        let (state, output) = (self.device.0.0.get()?, Output::create(path.as_ref())?);
        state.tracer.change(self.id, |listener| listener.write_to(output));
        state.trace_memory();
        self.is_saved = true;
        Ok(self)
    }

    /// Waits until the work that is queued now has ended, well or badly, and gives the summary. The
    /// file is then complete.
    ///
    /// # Errors
    /// This thread is needed to finish that work, or the process is a fork of the one that began the profile.
    #[track_caller]
    pub fn finish(mut self) -> impl Future<Output = Result<Summary>> + Send + use<> {
        // A future must not block when it is dropped.
        self.is_saved = false;
        let site = call_site();
        let ends = self.device.0.0.get().map(|state| state.ends_of_work(site));
        async move {
            for end in ends? {
                // The trace of a device that has failed is worth having too.
                end.retired().await.or_else(|error| {
                    if error.kind() == ErrorKind::Deadlock { Err(error) } else { Ok(()) }
                })?;
            }
            let (tracer, id) = (Arc::clone(&self.device.0.tracer), self.id);
            let summarize = move || {
                let listener = tracer.remove(id);
                listener
                    .map(Listener::into_summary)
                    .ok_or_else(|| Error::invalid("the profile has ended"))
            };
            Task::spawn(Ok(&self.device.0.workers), Owner::Other, "the summary", summarize).await
        }
    }
}

impl Drop for Profile {
    fn drop(&mut self) {
        if let Ok(state) = self.device.0.0.get() {
            let (tracer, id) = (state.tracer.clone(), self.id);
            let end = move || drop(tracer.remove(id));
            // The next profile may be saved to the same file at once.
            if self.is_saved && Role::current() == Role::User {
                end()
            } else {
                state.workers.spawn(end)
            }
        }
    }
}

impl fmt::Debug for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Profile({})", self.device.info())
    }
}
