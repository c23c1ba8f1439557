//! Kernel source, in each form that devices speak.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use wakeline_hal::support::try_to_vec;
use wakeline_hal::{Code, Language, NAMES};

use crate::{CpuArgs, CpuBlock, Define, Error, Result};

/// The most bytes in one form of a source.
const MAX_BYTES: usize = 256 << 20;

/// The same kernels in one or more forms. Each device builds the form that it speaks.
///
/// Giving a form again replaces it, as does giving a CPU kernel's name again.
///
/// ```
/// let source = wakeline::Source::new()
///     .opencl("kernel void one(global uint *x) { x[get_global_id(0)] = 1; }")
///     .cpu("one", |block, args| {
///         // SAFETY: blocks write disjoint ranges.
///         unsafe { args.write::<u32>(0, block.range()) }.fill(1);
///     });
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Source {
    code: Code,
    /// A form that is too large is not kept, and fails the build.
    refused: BTreeMap<Language, Error>,
    /// The first mistake in any other call, which fails the build too.
    mistake: Option<Error>,
}

impl Source {
    /// A source with no form yet.
    pub fn new() -> Self {
        Self::default()
    }

    fn with(mut self, language: Language, code: &[u8]) -> Self {
        _ = (self.code.forms.remove(&language), self.refused.remove(&language));
        match keep(language, code) {
            Ok(form) => drop(self.code.forms.insert(language, form)),
            Err(why) => drop(self.refused.insert(language, why)),
        }
        self
    }

    fn with_text(self, language: Language, text: &str) -> Self {
        // Some editors begin a file with a byte-order mark, which some compilers refuse.
        self.with(language, text.trim_start_matches('\u{feff}').as_bytes())
    }

    /// Adds a kernel for the CPU device. `body` is called once for each block, with blocks in
    /// parallel. Its locals are the block's shared memory, and the end of a loop is its barrier.
    /// A panic fails the stream.
    pub fn cpu(
        mut self,
        name: impl Into<String>,
        body: impl Fn(&CpuBlock, &CpuArgs) + Send + Sync + 'static,
    ) -> Self {
        self.code.closures.insert(name.into(), Arc::new(body));
        self
    }

    /// Sets the OpenCL C. Each `local` pointer among a kernel's parameters takes a
    /// [`Shared`](crate::Shared) argument. A single one may be left out of the arguments instead, and
    /// then gets the bytes of [`Grid::shared`](crate::Grid::shared).
    pub fn opencl(self, text: impl AsRef<str>) -> Self {
        self.with_text(Language::OpenCl, text.as_ref())
    }

    /// Sets the CUDA C, which needs NVRTC at run time. A kernel that is not `extern "C"` goes by its
    /// plain name too, unless it is overloaded or in a namespace.
    pub fn cuda(self, text: impl AsRef<str>) -> Self {
        self.with_text(Language::Cuda, text.as_ref())
    }

    /// Sets the HIP C++, which needs hiprtc at run time. Kernels are named as for [CUDA](Self::cuda).
    pub fn hip(self, text: impl AsRef<str>) -> Self {
        self.with_text(Language::Hip, text.as_ref())
    }

    /// Sets the WGSL, for Vulkan and Metal.
    ///
    /// Storage bindings take a launch's buffers, in the order of their groups and bindings. Uniforms take
    /// its other arguments in that order: each field by field, as one [`Value`](crate::Value), or as a
    /// [`Uniform`](crate::Uniform), which has an example. The arguments cover the bindings that the entry
    /// point uses or, if no two variables share a binding, all that the text declares.
    ///
    /// One more form of call is tried before those, where a kernel uses only group 0 and its one uniform
    /// comes last: a buffer for each of the bindings 0, 1, 2…, used or not, and the uniform's values.
    ///
    /// [`define`](Self::define) sets an `override`, by its name or its `@id`.
    pub fn wgsl(self, text: impl AsRef<str>) -> Self {
        self.with_text(Language::Wgsl, text.as_ref())
    }

    /// Sets the Metal Shading Language, which Metal prefers to WGSL. Argument `n` of a launch is
    /// `[[buffer(n)]]`: a pointer for a buffer, and a `constant` reference for a value. That count
    /// leaves out [`Shared`](crate::Shared) arguments, of which each `threadgroup` parameter takes one.
    /// A single one may get the bytes of [`Grid::shared`](crate::Grid::shared) instead.
    pub fn msl(self, text: impl AsRef<str>) -> Self {
        self.with_text(Language::Msl, text.as_ref())
    }

    /// Sets a cubin or a fat binary. A CUDA device takes the first that loads of this, the
    /// [PTX](Self::ptx) and the [source](Self::cuda).
    ///
    /// # Safety
    /// It is valid and whole: the driver is not told its length.
    pub unsafe fn cuda_binary(self, bytes: impl AsRef<[u8]>) -> Self {
        self.with(Language::CudaBinary, bytes.as_ref())
    }

    /// Sets an AMD code object, or an uncompressed bundle of them. A HIP device takes the
    /// [source](Self::hip) only if this does not load.
    ///
    /// # Safety
    /// It is valid and whole: the driver is not told its length.
    pub unsafe fn hip_binary(self, bytes: impl AsRef<[u8]>) -> Self {
        self.with(Language::HipBinary, bytes.as_ref())
    }

    /// Sets the PTX, which needs no compiler but the driver's.
    ///
    /// # Safety
    /// It is valid: drivers do not check it fully.
    pub unsafe fn ptx(self, text: impl AsRef<str>) -> Self {
        self.with_text(Language::Ptx, text.as_ref())
    }

    /// Sets the SPIR-V, which Vulkan takes before any WGSL. It binds as [WGSL](Self::wgsl) does, and its
    /// push constants take the values after those of the last uniform. [`define`](Self::define) sets a
    /// specialisation constant, by its name or its id.
    ///
    /// Unlike WGSL, it cannot run more blocks than the device's `maxComputeWorkGroupCount`, which is often 65,535.
    ///
    /// # Safety
    /// It is valid: drivers do not check it fully.
    pub unsafe fn spirv(self, words: impl AsRef<[u32]>) -> Self {
        self.with(Language::SpirV, bytemuck::cast_slice(words.as_ref()))
    }

    /// Sets a macro of OpenCL C, CUDA, HIP and MSL, an `override` of WGSL, or a specialisation constant
    /// of SPIR-V. A form that does not use `name` ignores it.
    pub fn define(mut self, name: impl AsRef<str>, value: impl Into<Define>) -> Self {
        self.code.defines.insert(name.as_ref().trim().into(), value.into());
        self
    }

    /// Gives the text that `#include "name"` finds.
    pub fn header(mut self, name: impl AsRef<str>, text: impl AsRef<str>) -> Self {
        let text = Arc::new(text.as_ref().as_bytes().to_vec());
        self.code.headers.insert(name.as_ref().into(), text);
        self
    }

    /// Adds a folder in which `#include` looks.
    pub fn include_dir(mut self, path: impl AsRef<Path>) -> Self {
        self.code.include_dirs.push(path.as_ref().into());
        self
    }

    /// Adds flags for the compiler of one back end.
    pub fn options(
        mut self,
        backend: impl AsRef<str>,
        options: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Self {
        let given = backend.as_ref();
        let Some(backend) = NAMES.iter().find(|name| name.eq_ignore_ascii_case(given.trim()))
        else {
            let why = format_args!("options for {given:?}: the back ends are {}", NAMES.join(", "));
            self.mistake.get_or_insert(Error::invalid(why));
            return self;
        };
        let options = options.into_iter().map(|option| option.as_ref().trim().into());
        self.code.options.entry(backend).or_default().extend(options);
        self
    }

    /// Has CUDA or HIP compile a template, such as `twice<float>`, which is then found by that name.
    pub fn instantiate(mut self, name: impl AsRef<str>) -> Self {
        self.code.instances.push(name.as_ref().trim().into());
        self
    }

    /// What a back end builds from, unless a call was refused. Not part of the stable API.
    #[doc(hidden)]
    pub fn into_code(self) -> Result<Code> {
        self.refused.into_values().next().or(self.mistake).map_or(Ok(self.code), Err)
    }
}

fn keep(language: Language, code: &[u8]) -> Result<Arc<Vec<u8>>> {
    let what = format!("the {language:?} source has {} bytes", code.len());
    if code.len() > MAX_BYTES {
        return Err(Error::invalid(format_args!("{what}, and the limit is {MAX_BYTES}")));
    }
    try_to_vec(code).map(Arc::new).map_err(|error| error.then(what))
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.code.fmt(f)
    }
}
