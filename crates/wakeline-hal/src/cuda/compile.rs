//! Compiles CUDA C with NVRTC, and HIP C++ with hiprtc.

use std::ffi::{CStr, CString, c_char, c_int};
use std::path::PathBuf;
use std::ptr;

use super::context::Context;
use super::image::{Image, text};
use super::sys::{self, Api, Compiler, Status, fetch};
use crate::{Code, Error, ErrorKind, Result};

struct Program<'a> {
    compiler: &'a Compiler,
    raw: sys::Program,
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: the program is ours, and not used again.
        _ = unsafe { self.compiler.destroy(&mut self.raw) };
    }
}

/// One of a program's outputs, of which `size` gives the size and `copy` the bytes.
fn output<'a>(
    size: impl FnOnce(*mut usize) -> Status<'a>,
    copy: impl FnOnce(*mut c_char) -> Status<'a>,
) -> Result<Vec<u8>> {
    let size = fetch(size)?;
    // Some versions of hiprtc leave the log's terminator out of its size.
    let mut bytes = vec![0; size + 1];
    if size > 0 {
        copy(bytes.as_mut_ptr().cast()).ok()?;
    }
    bytes.truncate(size);
    Ok(bytes)
}

/// A binary for the device where NVRTC can make one, as a driver refuses the PTX of a newer NVRTC.
/// For a device that is newer than NVRTC, the latest PTX.
fn cuda_target(compiler: &Compiler, capability: c_int) -> Result<String> {
    // SAFETY: the calls write the count, and then that many numbers.
    let known = unsafe {
        let mut known = vec![0; fetch(|count| compiler.architecture_count(count))? as usize];
        compiler.architectures(known.as_mut_ptr()).ok().map(|()| known)?
    };
    match known.iter().filter(|known| **known <= capability).max() {
        // From Hopper on, instructions such as `wgmma` need the target of that GPU alone.
        Some(same) if *same == capability && capability >= 90 => Ok(format!("sm_{capability}a")),
        Some(same) if *same == capability => Ok(format!("sm_{capability}")),
        Some(earlier) => Ok(format!("compute_{earlier}")),
        None => Err(Error::new(
            ErrorKind::Build,
            format_args!(
                "this NVRTC compiles for {known:?}, and the GPU is sm_{capability}; use an older one"
            ),
        )),
    }
}

/// Texts as a compiler takes a list of them.
struct Texts {
    pointers: Vec<*const c_char>,
    _owned: Vec<CString>,
}

impl Texts {
    fn new(what: &str, texts: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Result<Self> {
        let owned: Vec<_> =
            texts.into_iter().map(CString::new).collect::<Result<_, _>>().map_err(|nul| {
                Error::new(
                    ErrorKind::Build,
                    format_args!("{what} has a NUL at byte {}", nul.nul_position()),
                )
            })?;
        Ok(Self { pointers: owned.iter().map(|text| text.as_ptr()).collect(), _owned: owned })
    }

    fn count(&self) -> c_int {
        self.pointers.len() as c_int
    }

    fn list(&self) -> *const *const c_char {
        if self.pointers.is_empty() { ptr::null() } else { self.pointers.as_ptr() }
    }
}

/// The user's flags and folders, with the target and the compiler's own folders.
fn options(context: &Context, compiler: &Compiler, source: &Code) -> Result<Vec<String>> {
    let given = source.options(context.api().name());
    let names_target = |option: &String| {
        ["-arch", "--gpu-architecture", "--offload-arch"]
            .iter()
            .any(|flag| option.starts_with(flag))
    };
    let target = match context.api() {
        _ if given.iter().any(names_target) => None,
        Api::Cuda => Some(cuda_target(compiler, context.hardware.capability)?),
        Api::Hip => context.hardware.info.architecture.clone(),
    };
    let include = |folder: &PathBuf| format!("-I{}", folder.display());
    let mut options = Vec::from_iter(target.map(|target| format!("--gpu-architecture={target}")));
    options.extend(source.include_dirs.iter().map(include));
    options.extend_from_slice(given);
    options.extend(compiler.headers().iter().map(include));
    Ok(options)
}

/// Compiles `code`, a form of `source`, for the context's device. The context must be current: told no
/// architecture, hiprtc takes the current device's.
pub(super) fn compile(context: &Context, source: &Code, code: &[u8]) -> Result<Image> {
    let api = context.api();
    let (language, tool, other) =
        api.pick(("CUDA", "NVRTC", "PTX or a binary"), ("HIP", "hiprtc", "a binary"));
    let compiler = &Compiler::load(context.driver).map_err(|why| {
        why.then_as(
            ErrorKind::Build,
            format_args!("{language} source needs {tool}; install it, or give {other}"),
        )
    })?;
    let options = options(context, compiler, source)?;
    tracing::info!(compiler = ?compiler.path, ?options, "compiling {language} source");
    let options = Texts::new("an option", options)?;
    let code = Texts::new(&format!("the {language} source"), [code])?;
    let headers = Texts::new("a header", source.headers.values().map(|text| &text[..]))?;
    let header_names = Texts::new("a header's name", source.headers.keys().cloned())?;
    let instances = Texts::new("a template's name", source.instances.clone())?;
    let name = api.pick(c"source.cu", c"source.hip").as_ptr();
    // SAFETY: the strings are terminated, each list has its count, the program lives to the end, and
    // `output` makes room. A lowered name lives as long as the program.
    unsafe {
        let raw = fetch(|program| {
            compiler.create(
                program,
                code.pointers[0],
                name,
                headers.count(),
                headers.list(),
                header_names.list(),
            )
        })?;
        let _program = Program { compiler, raw };
        instances.pointers.iter().try_for_each(|name| compiler.add_name(raw, *name).ok())?;
        compiler.compile(raw, options.count(), options.list()).ok().map_err(|error| {
            let log = output(|size| compiler.log_size(raw, size), |log| compiler.log(raw, log));
            let log = text(&log.unwrap_or_default());
            error.then(format_args!("the {language} source did not compile:\n{log}\ncause"))
        })?;
        let binary = output(|size| compiler.binary_size(raw, size), |to| compiler.binary(raw, to))?;
        let mut image = Image::new(&binary);
        if api == Api::Cuda {
            let ptx = output(|size| compiler.ptx_size(raw, size), |to| compiler.ptx(raw, to))?;
            if binary.is_empty() {
                image = Image::new(&ptx);
            }
            image.ptx = Some(text(&ptx));
        }
        for (name, pointer) in source.instances.iter().zip(&instances.pointers) {
            let symbol = fetch(|symbol| compiler.lowered_name(raw, *pointer, symbol));
            let symbol = symbol
                .map_err(|error| error.then(format_args!("{tool} did not instantiate {name:?}")))?;
            image.names.insert(name.clone(), CStr::from_ptr(symbol).to_string_lossy().into());
        }
        Ok(image)
    }
}
