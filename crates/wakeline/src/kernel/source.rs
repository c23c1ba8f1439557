//! Kernel source, in each form that devices speak.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use super::nesting;
use crate::backend::cpu::Body;
use crate::memory::try_to_vec;
use crate::{CpuArgs, CpuBlock, Error, ErrorKind, Result};

/// The most bytes in one form of a source.
const MAX_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Language {
    Cuda,
    Hip,
    OpenCl,
    Wgsl,
    Msl,
    Ptx,
    SpirV,
    CudaBinary,
    HipBinary,
}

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
    /// A form that is too large is not kept, and fails the build.
    code: BTreeMap<Language, Result<Arc<Vec<u8>>>>,
    pub(crate) cpu: BTreeMap<String, Body>,
}

impl Source {
    /// A source with no form yet.
    pub fn new() -> Self {
        Self::default()
    }

    fn with(mut self, language: Language, code: &[u8]) -> Self {
        self.code.insert(language, keep(language, code));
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
        self.cpu.insert(name.into(), Arc::new(body));
        self
    }

    /// Sets the OpenCL C. A kernel may have one `local` pointer parameter, which is not among the
    /// arguments of a launch: it gets the bytes of [`Grid::shared`](crate::Grid::shared).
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

    /// Sets the WGSL, for Vulkan and Metal. Buffers bind to group 0 in argument order. The scalars,
    /// wherever they stand among the arguments, are the members of one uniform at the next binding.
    pub fn wgsl(self, text: impl AsRef<str>) -> Self {
        self.with_text(Language::Wgsl, text.as_ref())
    }

    /// Sets the Metal Shading Language, which Metal prefers to WGSL. Argument `n` of a launch is
    /// `[[buffer(n)]]`: a pointer for a buffer, and a `constant` reference for a value. A kernel may
    /// have one `threadgroup` parameter, which gets the bytes of [`Grid::shared`](crate::Grid::shared).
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

    /// Sets the SPIR-V, which Vulkan takes before any WGSL. It binds as [WGSL](Self::wgsl) does,
    /// and may also take its scalars as push constants.
    ///
    /// # Safety
    /// It is valid: drivers do not check it fully.
    pub unsafe fn spirv(self, words: impl AsRef<[u32]>) -> Self {
        self.with(Language::SpirV, bytemuck::cast_slice(words.as_ref()))
    }

    #[allow(dead_code, reason = "a build may have no back end but the CPU")]
    pub(crate) fn code(&self, language: Language) -> Option<&[u8]> {
        Some(self.code.get(&language)?.as_ref().ok()?)
    }

    /// The error for a device whose form, which `method` adds, is not here.
    pub(crate) fn lacks(&self, method: &str) -> Error {
        let message =
            format_args!("{self:?} has no form for this device; add one with .{method}(…)");
        Error::new(ErrorKind::Build, message)
    }

    pub(super) fn check_size(&self) -> Result<()> {
        self.code.values().try_for_each(|code| code.clone().map(drop))
    }

    /// This source without the texts that nest too deeply for `backend`, which may have another form to
    /// take. With it come the depth of the texts that are left, and the error if it has none.
    pub(super) fn within_nesting(&self, backend: &str) -> (Self, usize, Option<Error>) {
        let languages: &[_] = match backend {
            "cuda" => &[Language::Cuda],
            "hip" => &[Language::Hip],
            "opencl" => &[Language::OpenCl],
            "vulkan" => &[Language::Wgsl],
            "metal" => &[Language::Wgsl, Language::Msl],
            _ => &[],
        };
        let (mut left, mut deepest, mut refusal) = (self.clone(), 0, None);
        for language in languages {
            let depth = self.code(*language).map_or(0, nesting::depth);
            if depth <= nesting::MOST {
                deepest = deepest.max(depth);
                continue;
            }
            left.code.remove(language);
            refusal = Some(Error::invalid(format_args!(
                "the {language:?} source nests more than {} levels deep, counting each term of a sum and \
                 each branch of an `else if` chain; split it into several statements",
                nesting::MOST
            )));
        }
        (left, deepest, refusal)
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
        let cpu = (!self.cpu.is_empty()).then_some(format_args!("Cpu"));
        f.write_str("Source ")?;
        f.debug_list().entries(self.code.keys()).entries(cpu).finish()
    }
}
