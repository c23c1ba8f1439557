//! Finds an NVRTC that Python's tools have installed, and the files that belong with any NVRTC.

use std::env;
use std::ffi::c_void;
use std::path::{Path, PathBuf};

/// Where NVRTC is below `site-packages`: NVIDIA's wheels for CUDA 13 and 12, and PyTorch's own copy.
const IN_WHEELS: [&str; 3] = if cfg!(windows) {
    ["nvidia/cu13/bin/x86_64", "nvidia/cuda_nvrtc/bin", "torch/lib"]
} else {
    ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib", "torch/lib"]
};

fn children(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

fn listed(variable: &str) -> Vec<PathBuf> {
    env::var_os(variable).iter().flat_map(env::split_paths).collect()
}

/// The roots of the Python installations that the user would run, with the active one first.
fn prefixes() -> Vec<PathBuf> {
    let beside = |bin: PathBuf| match bin.parent() {
        // pyenv's commands are scripts that choose one of its versions.
        Some(root) if bin.ends_with("shims") => children(&root.join("versions")),
        Some(root) if bin.ends_with("bin") || bin.ends_with("Scripts") => vec![root.into()],
        _ => Vec::from_iter(cfg!(windows).then_some(bin)),
    };
    let active = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().flat_map(listed);
    let user = env::home_dir().map(|home| home.join(".local"));
    active.chain(listed("PATH").into_iter().flat_map(beside)).chain(user).collect()
}

fn site_packages(prefix: &Path) -> Vec<PathBuf> {
    if cfg!(windows) {
        return vec![prefix.join("Lib/site-packages")];
    }
    let is_python = |folder: &PathBuf| {
        folder.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python3"))
    };
    let versions = ["lib", "lib64"].into_iter().flat_map(|lib| children(&prefix.join(lib)));
    let sites = |version: PathBuf| ["site-packages", "dist-packages"].map(|it| version.join(it));
    versions.filter(is_python).flat_map(sites).collect()
}

/// The folders in which pip or conda has put a file of one of these names. No Python is run.
pub(super) fn python_folders(names: &[String]) -> Vec<PathBuf> {
    let prefixes = prefixes();
    let sites =
        listed("PYTHONPATH").into_iter().chain(prefixes.iter().flat_map(|it| site_packages(it)));
    let wheels = sites.flat_map(|site| IN_WHEELS.map(|below| site.join(below)));
    let below = if cfg!(windows) { "Library/bin" } else { "lib" };
    let conda =
        prefixes.iter().filter(|it| it.join("conda-meta").is_dir()).map(|it| it.join(below));
    // A relative one would load code from wherever the program was started.
    let has_one = |folder: &PathBuf| {
        folder.is_absolute() && names.iter().any(|name| folder.join(name).exists())
    };
    wheels.chain(conda).filter(has_one).collect()
}

/// The path of the library that was opened as `name`, and holds the function at `address`.
pub(super) fn path_of(name: &str, address: *const c_void) -> PathBuf {
    #[cfg(unix)]
    // SAFETY: zeros are a valid `Dl_info`, and the name in it lives as long as the library.
    unsafe {
        use std::os::unix::ffi::OsStrExt;
        let mut info = std::mem::zeroed::<libc::Dl_info>();
        if libc::dladdr(address, &mut info) != 0 && !info.dli_fname.is_null() {
            let path = std::ffi::CStr::from_ptr(info.dli_fname).to_bytes();
            return std::ffi::OsStr::from_bytes(path).into();
        }
    }
    _ = address;
    name.into()
}

/// Loads the built-ins from beside NVRTC. It opens them by their bare name, which the loader may not
/// find unless they are loaded already. If this fails, so does a build, and NVRTC says why.
pub(super) fn load_builtins(nvrtc: &Path, (major, minor): (i32, i32)) {
    let name = match cfg!(windows) {
        true => format!("nvrtc-builtins64_{major}{minor}.dll"),
        false => format!("libnvrtc-builtins.so.{major}.{minor}"),
    };
    // SAFETY: it is the vendor's library, whose initialisers have no terms.
    std::mem::forget(unsafe { libloading::Library::new(nvrtc.with_file_name(name)) });
}

/// The headers that were installed with this NVRTC, and so are of its version.
pub(super) fn own_headers(nvrtc: &Path) -> Vec<PathBuf> {
    // conda links to its libraries from a folder that is far from their headers.
    let places = [Some(nvrtc.into()), nvrtc.canonicalize().ok().filter(|_| cfg!(unix))];
    let roots = places.iter().flatten().flat_map(|path: &PathBuf| path.ancestors().skip(2).take(2));
    // For CUDA 12, each of these is a wheel of its own.
    let wheels = ["cuda_runtime", "cuda_cccl", "cuda_nvcc"];
    let layouts = roots.filter(|root| root.is_absolute()).flat_map(|root| {
        [vec![root.join("include")], wheels.map(|wheel| root.join(wheel).join("include")).into()]
    });
    { layouts }.find(|folders| folders[0].join("cuda_fp16.h").exists()).unwrap_or_default()
}
