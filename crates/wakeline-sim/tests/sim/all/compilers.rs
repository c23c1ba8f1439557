//! Where the real NVRTC and its headers are found, and the PTX that stands in for it.

use std::ffi::{CString, c_char, c_int};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs, ptr};

use libloading::Library;
use wakeline::{Device, Source, block_on};
use wakeline_hal::cuda::sys::{self, find_compiler};
use wakeline_sim::Setup;

use super::harness::Tests;
use super::raw::{Api, calls};
use super::support::BUMP;
use super::vendors::{self, CUDA_LIBRARIES, folder};

const GROUPS: &str = "#include <cooperative_groups.h>\n#include <cuda/std/cstdint>\n";
const HOPPER: &str =
    r#"extern "C" __global__ void nothing() { asm volatile("wgmma.fence.sync.aligned;"); }"#;
/// The kernels that also come as PTX.
const BUILT: [&str; 2] = ["wakeline-bench/src/busy", "wakeline-conformance/src/kernels/suite"];

pub fn add(tests: &mut Tests) {
    for ((name, setup), major) in vendors::compilers(Api::Cuda).into_iter().zip([12, 13]) {
        let mut add = |test: &str, body: fn(u32), setup| {
            tests.add(format!("cuda::{name}::{test}"), move || body(major)).with(setup);
        };
        add("finds_its_headers", |_| build("cuda:0", &format!("{GROUPS}{BUMP}")), setup.clone());
        add("has_hoppers_own_instructions", |_| build("cuda:1", HOPPER), setup.clone());
        let hidden = Setup::new(&format!("cuda={major}.0")).without("libnvrtc");
        add("is_found_in_a_wheel", is_found_in_a_wheel, setup.clone().map(|_| hidden));
        if major == 12 {
            add("makes_the_ptx_that_is_shipped", |_| makes_the_ptx(), setup);
        }
    }
}

fn build(selector: &str, text: &str) {
    let built = block_on(Device::open(selector).unwrap().build(Source::new().cuda(text)));
    built.unwrap_or_else(|error| panic!("{error}"));
    assert_eq!(calls("nvrtcCompileProgram"), 0);
}

fn libraries(major: u32) -> PathBuf {
    folder(&format!("WAKELINE_CUDA{major}"), CUDA_LIBRARIES).unwrap()
}

/// Lays the real libraries out as pip does, in an environment that only `PATH` names.
fn is_found_in_a_wheel(major: u32) {
    let environment = tempfile::tempdir().unwrap();
    let nvidia = environment.path().join("lib/python3.12/site-packages/nvidia");
    let places = match major {
        12 => ["cuda_nvrtc/lib", "cuda_runtime/include", "cuda_cccl/include"],
        _ => ["cu13/lib", "cu13/include", "cu13/include/cccl"],
    };
    let ([lib, runtime, cccl], bin) =
        (places.map(|it| nvidia.join(it)), environment.path().join("bin"));
    [&lib, &runtime, &cccl, &bin]
        .into_iter()
        .for_each(|folder| fs::create_dir_all(folder).unwrap());
    for file in fs::read_dir(libraries(major)).unwrap().flatten() {
        symlink(file.path(), lib.join(file.file_name())).unwrap();
    }
    fs::write(runtime.join("cuda_fp16.h"), "#include <of_the_wheel>\n").unwrap();
    fs::write(cccl.join("of_the_wheel"), "#define IN_THE_WHEEL 1\n").unwrap();
    // SAFETY: the process has no other thread yet.
    unsafe {
        ["CUDA_PATH", "CUDA_HOME", "VIRTUAL_ENV", "CONDA_PREFIX"]
            .iter()
            .for_each(|name| env::remove_var(name));
        env::set_var("PATH", bin);
    }
    if Path::new("/usr/local/cuda").exists() {
        super::harness::skip("this machine's toolkit comes before any wheel");
    }
    find_compiler(sys::Api::Cuda).unwrap();
    // NVRTC would load it only to compile, and the one in CUDA 13.0's wheel could not find it.
    assert!(fs::read_to_string("/proc/self/maps").unwrap().contains("libnvrtc-builtins"));
    build("cuda:0", &format!("#include <cuda_fp16.h>\nstatic_assert(IN_THE_WHEEL, \"\");{BUMP}"));
}

/// With `WAKELINE_WRITE_PTX` set, it writes the files instead.
fn makes_the_ptx() {
    for stem in BUILT.map(|stem| Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(stem)) {
        let (path, made) =
            (stem.with_extension("ptx"), ptx(&fs::read(stem.with_extension("cu")).unwrap()));
        let lines = made.lines().skip_while(|line| !line.starts_with(".target"));
        let code = lines.filter(|line| !line.trim().is_empty() && !line.trim().starts_with("//"));
        // A driver refuses PTX that is newer than itself, and these kernels use nothing new.
        let head = "// Made from the .cu file of this name by NVRTC. The simulator's tests keep it so.\n.version 7.0";
        let made: String = [head].into_iter().chain(code).flat_map(|line| [line, "\n"]).collect();
        if env::var_os("WAKELINE_WRITE_PTX").is_some() {
            fs::write(&path, &made).unwrap();
        }
        let is_current = fs::read_to_string(&path).unwrap() == made;
        assert!(is_current, "{} is stale: run this test with WAKELINE_WRITE_PTX=1", path.display());
    }
}

/// For the oldest GPUs that CUDA 12 compiles for by default. Every later one runs it too.
fn ptx(source: &[u8]) -> String {
    type Text = *const c_char;
    type Create =
        unsafe extern "C" fn(*mut usize, Text, Text, c_int, *const Text, *const Text) -> c_int;
    type Compile = unsafe extern "C" fn(usize, c_int, *const Text) -> c_int;
    type Get<T> = unsafe extern "C" fn(usize, *mut T) -> c_int;
    let (source, options) =
        (CString::new(source).unwrap(), [c"--gpu-architecture=compute_52".as_ptr()]);
    let (mut program, mut size, none) = (0, 0, ptr::null());
    // SAFETY: these are NVRTC's signatures, the strings are terminated, and the output has room.
    unsafe {
        let nvrtc = Library::new(libraries(12).join("libnvrtc.so.12")).unwrap();
        let create = nvrtc.get::<Create>("nvrtcCreateProgram").unwrap();
        assert_eq!(create(&mut program, source.as_ptr(), c"source.cu".as_ptr(), 0, none, none), 0);
        assert_eq!(
            nvrtc.get::<Compile>("nvrtcCompileProgram").unwrap()(program, 1, options.as_ptr()),
            0
        );
        assert_eq!(nvrtc.get::<Get<usize>>("nvrtcGetPTXSize").unwrap()(program, &mut size), 0);
        let mut text = vec![0; size];
        assert_eq!(nvrtc.get::<Get<u8>>("nvrtcGetPTX").unwrap()(program, text.as_mut_ptr()), 0);
        std::mem::forget(nvrtc);
        CString::from_vec_with_nul(text).unwrap().into_string().unwrap()
    }
}
