//! NVRTC and hiprtc: their functions, and how they are found.

use std::ffi::{CStr, c_char, c_int};
use std::path::PathBuf;

use super::driver::sdk_folders;
use super::table::{Explain, MISSING, open};
use super::{Api, Driver, Program, Status, toolkit};
use crate::{Error, ErrorKind, Result};

functions! {
    Functions of Compiler {
        required {
            create(program: *mut Program, text: *const c_char, name: *const c_char, header_count: c_int, headers: *const *const c_char, header_names: *const *const c_char) = "nvrtcCreateProgram" | "hiprtcCreateProgram";
            destroy(program: *mut Program) = "nvrtcDestroyProgram" | "hiprtcDestroyProgram";
            compile(program: Program, count: c_int, options: *const *const c_char) = "nvrtcCompileProgram" | "hiprtcCompileProgram";
            add_name(program: Program, name: *const c_char) = "nvrtcAddNameExpression" | "hiprtcAddNameExpression";
            lowered_name(program: Program, name: *const c_char, symbol: *mut *const c_char) = "nvrtcGetLoweredName" | "hiprtcGetLoweredName";
            log_size(program: Program, size: *mut usize) = "nvrtcGetProgramLogSize" | "hiprtcGetProgramLogSize";
            log(program: Program, log: *mut c_char) = "nvrtcGetProgramLog" | "hiprtcGetProgramLog";
            binary_size(program: Program, size: *mut usize) = "nvrtcGetCUBINSize" | "hiprtcGetCodeSize";
            binary(program: Program, binary: *mut c_char) = "nvrtcGetCUBIN" | "hiprtcGetCode";
            ptx_size(program: Program, size: *mut usize) = "nvrtcGetPTXSize" | "";
            ptx(program: Program, ptx: *mut c_char) = "nvrtcGetPTX" | "";
            architecture_count(count: *mut c_int) = "nvrtcGetNumSupportedArchs" | "";
            architectures(architectures: *mut c_int) = "nvrtcGetSupportedArchs" | "";
        }
        optional {
            version(major: *mut c_int, minor: *mut c_int) = "nvrtcVersion" | "";
        }
    }
}

/// The one function that returns no code.
pub(super) const ERROR_NAME: (&str, &str) = ("nvrtcGetErrorString", "hiprtcGetErrorString");

pub(crate) struct Compiler {
    api: Api,
    /// Its library.
    pub path: PathBuf,
    functions: Functions,
    error_name: Option<unsafe extern "C" fn(c_int) -> *const c_char>,
}

/// Fails with the reason if a build would find no compiler for `api`'s source. May block.
pub fn find_compiler(api: Api) -> Result<()> {
    Compiler::load(Driver::get(api)?).map(drop)
}

impl Compiler {
    /// A compiler whose output `driver` can load. It is looked for at each build, so installing one
    /// needs no restart.
    pub fn load(driver: &Driver) -> Result<Self> {
        let (api, (major, minor)) = (driver.api, driver.version);
        let names: Vec<_> = match api {
            Api::Cuda if cfg!(windows) => {
                (12..=major).rev().map(|n| format!("nvrtc64_{n}0_0.dll")).collect()
            }
            Api::Cuda => (12..=major).rev().map(|n| format!("libnvrtc.so.{n}")).collect(),
            Api::Hip if cfg!(windows) => {
                // The runtime comes with the display driver, and may be ahead of the SDK or behind it.
                let minors = std::iter::once(minor).chain((0..8).rev().filter(|n| *n != minor));
                minors.map(|minor| format!("hiprtc{major:02}{minor:02}.dll")).collect()
            }
            Api::Hip => vec![format!("libhiprtc.so.{major}")],
        };
        let below: &[_] =
            if cfg!(windows) { &["bin", "bin/x64"] } else { &[api.pick("lib64", "lib")] };
        let folders: Vec<_> = below.iter().flat_map(|below| sdk_folders(api, below)).collect();
        let checked = |(library, file): (&'static libloading::Library, String)| {
            let functions = Functions::load(api, library);
            functions.check(api, &file)?;
            let path =
                toolkit::path_of(&file, functions.create.map_or(std::ptr::null(), |it| it as _));
            // SAFETY: the symbol has this type, and its library is never unloaded.
            let error_name = unsafe { library.get(api.pick(ERROR_NAME.0, ERROR_NAME.1)) };
            Ok(Self { api, path, functions, error_name: error_name.ok().map(|symbol| *symbol) })
        };
        let found = open(&names, &folders);
        if api == Api::Hip {
            // Before ROCm 7 the compiler is in the runtime's library too, and at first only there.
            let built_in =
                |error: Error| checked((driver.library, String::new())).map_err(|_| error);
            return found.and_then(checked).or_else(built_in);
        }
        let in_python = |_| open(&names, &[folders, toolkit::python_folders(&names)].concat());
        let (nvrtc, mut version) = (found.or_else(in_python).and_then(checked)?, (0, 0));
        // SAFETY: the call only writes the two numbers.
        if unsafe { nvrtc.version(&mut version.0, &mut version.1) }.code == 0 {
            toolkit::load_builtins(&nvrtc.path, version);
        }
        Ok(nvrtc)
    }

    /// The folders in which `#include` looks: the compiler's own, and then the SDK's.
    pub fn headers(&self) -> Vec<PathBuf> {
        let own = (self.api == Api::Cuda).then(|| toolkit::own_headers(&self.path));
        let sdk = sdk_folders(self.api, "include").into_iter().find(|folder| folder.is_dir());
        // CUDA 13 moved `cuda/std` and CUB, which other headers include too, into `cccl`.
        let with_cccl = |folder: PathBuf| [folder.clone(), folder.join("cccl")];
        own.into_iter().flatten().chain(sdk).flat_map(with_cccl).filter(|it| it.is_dir()).collect()
    }

    fn status(&self, call: &'static str, code: c_int) -> Status<'_> {
        Status { library: self, call, code }
    }
}

impl Explain for Compiler {
    fn explain(&self, code: c_int) -> (ErrorKind, String) {
        // SAFETY: it takes any code, and gives a static string or null.
        let name = unsafe {
            let name = self.error_name.map(|name| name(code)).filter(|name| !name.is_null());
            name.map(|name| CStr::from_ptr(name).to_string_lossy().into())
        };
        (ErrorKind::Build, name.unwrap_or_else(|| "an error".into()))
    }
}
