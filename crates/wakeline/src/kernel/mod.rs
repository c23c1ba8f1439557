//! Programs and their kernels.

mod args;
mod bindings;
mod check;
mod grid;
mod nesting;
mod source;

use std::fmt;
use std::sync::Arc;

pub use args::{Arg, ArgList, Args, Value};
pub use grid::{Dims, Grid};
#[allow(unused_imports, reason = "a build may have no back end but the CPU")]
pub(crate) use source::Language;
pub use source::Source;

use crate::backend::{self, KernelInfo};
use crate::deferred::Deferred;
use crate::device::unique_id;
use crate::fork::Local;
use crate::{Device, Error, Result};

/// A [`Source`] that has been built for one device.
///
/// ```
/// use wakeline::{Device, Source, block_on};
///
/// let source = Source::new().cpu("first", |_, _| {}).cpu("second", |_, _| {});
/// let program = block_on(Device::open("cpu")?.build(source))?;
/// assert_eq!(program.kernel("second")?.name(), "second");
/// assert!(program.kernel("third").is_err());
/// # Ok::<(), wakeline::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Program {
    kernels: Arc<[Kernel]>,
}

/// An entry point of a [`Program`], which any stream of its device can launch.
///
/// It outlives its program. [`Stream::launch`](crate::Stream::launch) has an example.
#[derive(Clone)]
pub struct Kernel {
    pub(crate) entry: Local<Arc<Entry>>,
    device: Device,
}

pub(crate) struct Entry {
    pub id: u64,
    pub info: KernelInfo,
    pub native: Deferred<Box<dyn backend::Kernel>>,
}

impl Program {
    /// Compiles `source`. May block.
    pub(crate) fn build(device: &Device, source: &Source) -> Result<Self> {
        source.check_size()?;
        let core = device.core();
        let (source, depth, too_deep) = source.within_nesting(core.info.backend);
        let compile = || core.backend.build(&source);
        let built = if core.info.backend == "cpu" {
            compile()
        } else {
            nesting::with_stack(depth, compile)
        };
        let built = built.map_err(|error| {
            core.note(&error);
            too_deep.unwrap_or(error)
        })?;
        let kernels = built.into_iter().map(|(info, native)| {
            let entry =
                Entry { id: unique_id(), info, native: Deferred::new(native, &core.chores) };
            Kernel { entry: Local::new(Arc::new(entry)), device: device.clone() }
        });
        Ok(Self { kernels: kernels.collect() })
    }

    /// The kernel called `name`.
    ///
    /// # Errors
    /// There is none. The error lists those that there are.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        self.kernels.iter().find(|kernel| kernel.name() == name).cloned().ok_or_else(|| {
            let names: Vec<_> = self.kernels.iter().map(Kernel::name).collect();
            Error::invalid(format_args!("no kernel {name:?}: the program has {names:?}"))
        })
    }
}

impl Kernel {
    /// The name of the entry point.
    pub fn name(&self) -> &str {
        &self.entry.info.name
    }

    /// The most threads that a block of it may have.
    pub fn max_block_threads(&self) -> usize {
        self.entry.info.max_threads
    }

    /// The device that it was built for.
    pub fn device(&self) -> &Device {
        &self.device
    }
}

impl fmt::Debug for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Kernel({:?} on {})", self.name(), self.device.info())
    }
}
