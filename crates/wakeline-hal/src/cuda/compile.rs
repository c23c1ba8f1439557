//! Compiles CUDA C with NVRTC, and HIP C++ with hiprtc.

use std::ffi::{CString, c_char, c_int};
use std::ptr;

use super::context::Context;
use super::image::{Image, text};
use super::sys::{self, Api, Compiler, Status, fetch};
use crate::{Error, ErrorKind, Result};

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

/// Compiles `code` for the context's device. The context must be current: told no architecture, hiprtc
/// takes the current device's.
pub(super) fn compile(context: &Context, code: &[u8]) -> Result<Image> {
    let api = context.api();
    let (language, tool, other) =
        api.pick(("CUDA", "NVRTC", "PTX or a binary"), ("HIP", "hiprtc", "a binary"));
    let compiler = &Compiler::load(context.driver).map_err(|why| {
        why.then_as(
            ErrorKind::Build,
            format_args!("{language} source needs {tool}; install it, or give {other}"),
        )
    })?;
    let target = match api {
        Api::Cuda => Some(cuda_target(compiler, context.hardware.capability)?),
        Api::Hip => context.hardware.info.architecture.clone(),
    };
    let includes = compiler.headers();
    tracing::info!(compiler = ?compiler.path, target, ?includes, "compiling {language} source");
    let options = target.map(|target| format!("--gpu-architecture={target}")).into_iter();
    let options = options.chain(includes.iter().map(|folder| format!("-I{}", folder.display())));
    let options: Vec<_> = options.flat_map(CString::new).collect();
    let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();

    let code = CString::new(code).map_err(|nul| {
        Error::new(
            ErrorKind::Build,
            format_args!("the {language} source has a NUL at byte {}", nul.nul_position()),
        )
    })?;
    let (name, none) = (api.pick(c"source.cu", c"source.hip").as_ptr(), ptr::null());
    // SAFETY: the strings are terminated, the program lives to the end, and `output` makes room.
    unsafe {
        let raw = fetch(|program| compiler.create(program, code.as_ptr(), name, 0, none, none))?;
        let _program = Program { compiler, raw };
        compiler.compile(raw, options.len() as c_int, options.as_ptr()).ok().map_err(|error| {
            let log = output(|size| compiler.log_size(raw, size), |log| compiler.log(raw, log));
            let log = text(&log.unwrap_or_default());
            error.then(format_args!("the {language} source did not compile:\n{log}\ncause"))
        })?;
        let binary = output(|size| compiler.binary_size(raw, size), |to| compiler.binary(raw, to))?;
        if api == Api::Hip {
            return Ok(Image::new(&binary));
        }
        let ptx = output(|size| compiler.ptx_size(raw, size), |to| compiler.ptx(raw, to))?;
        let mut image = Image::new(if binary.is_empty() { &ptx } else { &binary });
        image.ptx = Some(text(&ptx));
        Ok(image)
    }
}
