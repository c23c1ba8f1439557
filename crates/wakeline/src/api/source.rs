//! Kernel source, in each form that devices speak.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use wakeline_hal::support::try_to_vec;
use wakeline_hal::{Code, Language, NAMES};

use crate::engine::includes::{self, MAX_BYTES};
use crate::{CpuArgs, CpuBlock, Define, Error, Result};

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
        match keep(format_args!("the {language:?} source"), code) {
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
    /// plain name too, unless it is overloaded, in a namespace or a template: see
    /// [`instantiate`](Self::instantiate).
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

    /// Sets a cubin, a fat binary or a [`Program::binary`](crate::Program::binary). A CUDA device takes the
    /// first that loads of this, the [PTX](Self::ptx) and the [source](Self::cuda).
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

    /// Keeps the first mistake for the build to report.
    fn refusing(mut self, why: impl fmt::Display) -> Self {
        self.mistake.get_or_insert_with(|| Error::invalid(why));
        self
    }

    /// Sets a macro of OpenCL C, CUDA, HIP and MSL, an `override` of WGSL, or a specialisation constant
    /// of SPIR-V. A form that does not use `name` ignores it, and giving a name again replaces its value.
    ///
    /// In a macro, a `bool` is 1 or 0 and an `f32` has its `f`. Text is the macro's whole body, spaces and
    /// quotes included.
    ///
    /// ```
    /// let source = wakeline::Source::new()
    ///     .opencl("kernel void fill(global T *x) { x[get_global_id(0)] = SQUARE(SIDE); }")
    ///     .define("T", "unsigned int")
    ///     .define("SIDE", 16)
    ///     .define("SQUARE(x)", "((x) * (x))");
    /// ```
    pub fn define(mut self, name: impl AsRef<str>, value: impl Into<Define>) -> Self {
        let (name, value) = (name.as_ref().trim(), value.into());
        if !includes::is_name(name) {
            return self.refusing(format_args!(
                "define({name:?}, …): a name has only letters, digits and _"
            ));
        } else if matches!(&value, Define::Text(text) if text.len() > MAX_BYTES) {
            return self
                .refusing(format_args!("define({name:?}, …): the limit is {MAX_BYTES} bytes"));
        }
        self.code.defines.insert(name.into(), value);
        self
    }

    /// Gives the text that `#include "name"` and `#include <name>` find, in OpenCL C, CUDA, HIP and MSL.
    /// The name may have folders. Giving it again replaces the text.
    ///
    /// ```
    /// let source = wakeline::Source::new()
    ///     .header("math/side.h", "#define SIDE 16")
    ///     .opencl("#include <math/side.h>\nkernel void fill(global int *x) { *x = SIDE; }");
    /// ```
    pub fn header(mut self, name: impl AsRef<str>, text: impl AsRef<str>) -> Self {
        let (given, name) = (name.as_ref(), includes::tidy(name.as_ref()));
        if name.is_empty() || name.contains(|c: char| c.is_control() || c == '"') {
            return self.refusing(format_args!("header({given:?}, …): no #include could name it"));
        }
        match keep(format_args!("the header {name:?}"), text.as_ref().as_bytes()) {
            Ok(text) => drop(self.code.headers.insert(name, text)),
            Err(why) => _ = self.mistake.get_or_insert(why),
        }
        self
    }

    /// Adds a folder in which `#include` looks, after the [headers](Self::header) and the earlier folders.
    /// It is read during the build, and must exist by then.
    ///
    /// ```
    /// let source = wakeline::Source::new().cuda("#include <attention.cuh>").include_dir("kernels");
    /// ```
    pub fn include_dir(mut self, path: impl AsRef<Path>) -> Self {
        // The parent of a bare file name is the empty path.
        let path = Some(path.as_ref()).filter(|path| !path.as_os_str().is_empty());
        self.code.include_dirs.push(path.unwrap_or(Path::new(".")).into());
        self
    }

    /// Adds flags for the compiler of `backend`, which is `cuda`, `hip`, `opencl` or `metal`. Each item is
    /// one flag, with no shell quoting. One that names an architecture or a version of the language takes
    /// the place of wakeline's choice.
    ///
    /// Metal's compiler has few flags at run time, and the error for any other lists them. `vulkan` and
    /// `cpu` have none, and refuse to build a source that gives them any.
    ///
    /// ```
    /// let source = wakeline::Source::new()
    ///     .options("cuda", ["--use_fast_math", "-std=c++20"])
    ///     .options("opencl", ["-cl-fast-relaxed-math", "-D TILE=16"])
    ///     .options("metal", ["-ffast-math"]);
    /// ```
    pub fn options(
        mut self,
        backend: impl AsRef<str>,
        options: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Self {
        let given = backend.as_ref();
        let Some(backend) = NAMES.iter().find(|name| name.eq_ignore_ascii_case(given.trim()))
        else {
            return self.refusing(format_args!(
                "options({given:?}, …): the back ends are {}",
                NAMES.join(", ")
            ));
        };
        for option in options {
            let option = option.as_ref().trim();
            if option.contains(|c: char| c.is_control() && c != '\t') {
                return self
                    .refusing(format_args!("the option {option:?} is not one line of text"));
            } else if !option.is_empty() {
                self.code.options.entry(backend).or_default().push(option.into());
            }
        }
        self
    }

    /// Has CUDA or HIP compile a template, which [`Program::kernel`](crate::Program::kernel) then finds by
    /// the same name. It serves a kernel in a namespace too. A variable template is written `&table<int>`.
    ///
    /// On another back end the source still builds, and asking for that kernel gives
    /// [`Unsupported`](crate::ErrorKind::Unsupported).
    ///
    /// ```
    /// let source = wakeline::Source::new()
    ///     .cuda("template <class T> __global__ void twice(T *x) { x[threadIdx.x] *= 2; }")
    ///     .instantiate("twice<float>");
    /// ```
    pub fn instantiate(mut self, name: impl AsRef<str>) -> Self {
        // The compilers paste it into the source, so it must be able to end no line, string or statement.
        let name = Vec::from_iter(name.as_ref().split_whitespace()).join(" ");
        let breaks_out = name.contains(|c: char| c.is_control() || "\"\\;#".contains(c));
        if name.is_empty() || breaks_out || name.contains("//") || name.contains("/*") {
            let why = "it takes one C++ name, such as twice<float>";
            return self.refusing(format_args!("instantiate({name:?}): {why}"));
        }
        // hiprtc fails on a name that it has twice.
        if !self.code.instances.iter().any(|known| is_same_name(known, &name)) {
            self.code.instances.push(name);
        }
        self
    }

    /// What a back end builds from, unless a call was refused. Not part of the stable API.
    #[doc(hidden)]
    pub fn into_code(self) -> Result<Code> {
        self.refused.into_values().next().or(self.mistake).map_or(Ok(self.code), Err)
    }
}

/// Whether two names differ in nothing but spaces, as `f<int,2>` and `f<int, 2>` do.
pub(super) fn is_same_name(one: &str, other: &str) -> bool {
    one.split_whitespace().flat_map(str::chars).eq(other.split_whitespace().flat_map(str::chars))
}

fn keep(what: fmt::Arguments, code: &[u8]) -> Result<Arc<Vec<u8>>> {
    let what = format!("{what} has {} bytes", code.len());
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
