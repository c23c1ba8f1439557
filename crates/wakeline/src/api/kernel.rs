//! Programs and their kernels.

use std::fmt;
use std::sync::Arc;

use wakeline_hal::Compiled;
use wakeline_hal::support::fork::Local;

use crate::engine::{DeviceRef, program};
use crate::{Device, Error, Result, Source};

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
    compiled: Local<Arc<Compiled>>,
    device: Device,
}

impl Program {
    /// Compiles `source`. May block.
    pub(super) fn build(device: &Device, source: Source) -> Result<Self> {
        let built = program::build(device.state(), source.into_code()?)?.into_iter();
        let kernels =
            built.map(|compiled| Kernel { compiled: Local::new(compiled), device: device.clone() });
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
    #[inline]
    pub(super) fn parts(&self) -> (&Arc<Compiled>, &DeviceRef) {
        (&self.compiled, &self.device.0)
    }

    /// What the back end knows it as, for the benchmark's baselines. Not part of the stable API.
    #[doc(hidden)]
    pub fn compiled(&self) -> &Compiled {
        &self.compiled
    }

    /// The name of the entry point.
    pub fn name(&self) -> &str {
        &self.compiled.info.name
    }

    /// The most threads that a block of it may have.
    pub fn max_block_threads(&self) -> usize {
        self.compiled.info.max_threads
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
