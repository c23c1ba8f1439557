//! Programs and their kernels.

use std::fmt;
use std::sync::Arc;

use wakeline_hal::support::fork::Local;
use wakeline_hal::{Compiled, NativeProgram};

use crate::engine::{DeviceRef, program};
use crate::{Device, Error, ErrorKind, Result, Source};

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
#[derive(Clone)]
pub struct Program {
    built: Local<Arc<program::Outcome>>,
    device: Device,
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
        let built = program::build(device.state(), source.into_code()?)?;
        Ok(Self { built: Local::new(Arc::new(built)), device: device.clone() })
    }

    /// The kernel called `name`.
    ///
    /// # Errors
    /// There is none, and the error lists those that there are. Or it compiled but cannot be launched, as
    /// when it takes a texture.
    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let program::Outcome { kernels, refused, .. } = &**self.built;
        if let Some(compiled) = kernels.iter().find(|kernel| kernel.info.name == name) {
            // The clone is tied to the program's process, so that a forked child leaks it too.
            let compiled = self.built.with(compiled.clone());
            return Ok(Kernel { compiled, device: self.device.clone() });
        }
        if let Some((_, why)) = refused.iter().find(|(refused, _)| refused == name) {
            return Err(why.clone());
        }
        let names = self.names();
        Err(Error::invalid(format_args!("no kernel {name:?}: the program has {names:?}")))
    }

    fn names(&self) -> Vec<&str> {
        let kernels = self.built.kernels.iter().map(|kernel| &*kernel.info.name);
        kernels.chain(self.built.refused.iter().map(|(name, _)| &**name)).collect()
    }

    /// The compiled program, which [`Source::cuda_binary`] or [`Source::hip_binary`] takes.
    ///
    /// # Errors
    /// The back end is neither CUDA nor HIP.
    pub fn binary(&self) -> Result<Vec<u8>> {
        self.native("binary of a program")?.binary()
    }

    /// The back end's object, without which it has no `what`.
    fn native(&self, what: &str) -> Result<&dyn NativeProgram> {
        self.built.get()?.native.as_ref().map(|native| &***native).ok_or_else(|| {
            let backend = self.device.info().backend;
            let message = format_args!("the {backend} back end gives no {what}; cuda and hip do");
            Error::new(ErrorKind::Unsupported, message)
        })
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Program({:?} on {})", self.names(), self.device.info())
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
