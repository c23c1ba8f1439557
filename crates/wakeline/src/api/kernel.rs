//! Programs and their kernels.

use std::fmt;
use std::sync::Arc;

use wakeline_hal::support::fork::Local;
use wakeline_hal::{Compiled, NativeProgram};

use super::source::is_same_name;
use crate::engine::{DeviceRef, includes, program};
use crate::{Buffer, Device, Element, Error, ErrorKind, Result, Source};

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
        // Spaces mean nothing in the name of a template's instance.
        let is_it = |known: &str| known == name || known.contains('<') && is_same_name(known, name);
        if let Some(compiled) = kernels.iter().find(|kernel| is_it(&kernel.info.name)) {
            // The clone is tied to the program's process, so that a forked child leaks it too.
            let compiled = self.built.with(compiled.clone());
            return Ok(Kernel { compiled, device: self.device.clone() });
        }
        if let Some((_, why)) = refused.iter().find(|(refused, _)| is_it(refused)) {
            return Err(why.clone());
        }
        let names = self.names();
        Err(Error::invalid(format_args!("no kernel {name:?}: the program has {names:?}")))
    }

    fn names(&self) -> Vec<&str> {
        let kernels = self.built.kernels.iter().map(|kernel| &*kernel.info.name);
        // A refused name that is no plain word is a template that was asked for, which the program lacks.
        let refused =
            self.built.refused.iter().map(|(name, _)| &**name).filter(|it| includes::is_name(it));
        kernels.chain(refused).collect()
    }

    /// A `__constant__` or `__device__` variable of a CUDA or HIP program, as a buffer. The name may have
    /// namespaces, or be one that was [instantiated](Source::instantiate).
    ///
    /// The buffer keeps the program loaded, and [`Device::memory`] does not count it. A kernel uses the
    /// variable without taking it as an argument, so its launch must [`track`](crate::ArgList::track) the buffer.
    ///
    /// ```no_run
    /// use wakeline::{ArgList, Device, Grid, Source, block_on};
    ///
    /// let text = "__constant__ float gain; __global__ void apply(float *x) { x[threadIdx.x] *= gain; }";
    /// let device = Device::open("cuda")?;
    /// let (program, stream) = (block_on(device.build(Source::new().cuda(text)))?, device.stream()?);
    /// // SAFETY: this is the variable's only buffer, and the launch tracks it.
    /// let mut gain = unsafe { program.global::<f32>("gain") }?;
    /// stream.fill(&mut gain, 0.5)?;
    /// let (mut x, mut args) = (stream.upload(&[2f32; 32])?, ArgList::new());
    /// args.push(&mut x).track(&gain);
    /// // SAFETY: each of the 32 threads has an element.
    /// unsafe { stream.launch(&program.kernel("apply")?, Grid::new(1, 32), args) }?;
    /// # Ok::<(), wakeline::Error>(())
    /// ```
    ///
    /// # Safety
    /// Work on the buffer does not race with a kernel that uses the variable, nor with work on another
    /// buffer of the same variable. Each call gives a buffer that is ordered apart from the others.
    ///
    /// # Errors
    /// The back end is neither CUDA nor HIP, there is no such variable, or it is not a whole number of `T`s.
    pub unsafe fn global<T: Element>(&self, name: &str) -> Result<Buffer<T>> {
        let native = self.native("access to a program's variables")?;
        let device = self.device.0.usable()?;
        let raw = native.global(name).inspect_err(|error| device.note(error))?;
        let (size, of) = (size_of::<T>(), std::any::type_name::<T>());
        if raw.bytes.checked_rem(size) != Some(0) {
            return Err(Error::invalid(format_args!(
                "the variable {name:?} has {} bytes, which is no whole number of {of}",
                raw.bytes
            )));
        }
        // SAFETY: the owner keeps the memory valid, and the caller answers for the order of its uses.
        unsafe { self.device.import(raw, raw.bytes / size, Arc::clone(&self.built)) }
    }

    /// The compiled program, which [`Source::cuda_binary`] or [`Source::hip_binary`] takes in a later run,
    /// with no compiler. Its kernels, templates and variables keep their names.
    ///
    /// It is for this device's architecture. Where the driver was given PTX, it is that PTX.
    /// `examples/saved_binary.rs` keeps one in a file.
    ///
    /// ```no_run
    /// use wakeline::{Device, Source, block_on};
    ///
    /// let device = Device::open("cuda")?;
    /// let bytes = block_on(device.build(Source::new().cuda("__global__ void k() {}")))?.binary()?;
    /// // SAFETY: the bytes are a whole binary.
    /// block_on(device.build(unsafe { Source::new().cuda_binary(bytes) }))?.kernel("k")?;
    /// # Ok::<(), wakeline::Error>(())
    /// ```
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
