//! The vendors' own libraries: their compilers, and their drivers on a machine with no GPU.

use std::path::{Path, PathBuf};
use std::{env, fs};

use wakeline::{Device, Source, block_on};
use wakeline_sim::Setup;

use super::harness::{Tests, skip};
use super::loading::is_absent;
use super::raw::{Api, calls};

pub const CUDA_LIBRARIES: &str = "targets/x86_64-linux/lib";
const DEBIAN_HIP: &str = "/usr/lib/x86_64-linux-gnu/libamdhip64.so.5";

pub fn folder(variable: &str, below: &str) -> Result<PathBuf, String> {
    let prefix =
        env::var_os(variable).ok_or(format!("{variable} is not set; .ci/run shows how"))?;
    let folder = Path::new(&prefix).join(below);
    folder.is_dir().then_some(folder).ok_or(format!("{variable} has no {below}"))
}

/// Each real compiler, in front of the simulated driver.
pub fn compilers(api: Api) -> Vec<(&'static str, Result<Setup, String>)> {
    let real = |settings, file, variable, below| {
        folder(variable, below).map(|folder| Setup::new(settings).without(file).then_search(folder))
    };
    match api {
        Api::Cuda => vec![
            // The drivers are older than the compilers, and so refuse their PTX.
            ("real_nvrtc_12", real("cuda=12.0", "libnvrtc", "WAKELINE_CUDA12", CUDA_LIBRARIES)),
            ("real_nvrtc_13", real("cuda=13.0", "libnvrtc", "WAKELINE_CUDA13", CUDA_LIBRARIES)),
        ],
        Api::Hip => vec![("real_hiprtc", real("rocm=6", "libhiprtc", "WAKELINE_HIP6", "lib"))],
    }
}

pub fn add(tests: &mut Tests) {
    for api in Api::BOTH {
        for (name, setup) in compilers(api) {
            tests
                .add_for(api, &format!("{name}::compiles_every_kernel"), compiles_every_kernel)
                .with(setup);
        }
    }
    for variable in ["WAKELINE_CUDA12", "WAKELINE_CUDA13"] {
        let stubs = folder(variable, &format!("{CUDA_LIBRARIES}/stubs"));
        let setup = stubs.map(|stubs| Setup::new("").without("libcuda").then_search(stubs));
        let name = format!("vendor::the_stub_is_named::{}", &variable[9..].to_lowercase());
        tests
            .add_for(Api::Cuda, &name, |api| has_no_gpu(api, "/dev/nvidiactl", "stub"))
            .with(setup);
    }
    let debian =
        Path::new(DEBIAN_HIP).exists().then(|| Setup::new("rocm=5").without("libamdhip64"));
    let conda = folder("WAKELINE_HIP6", "lib")
        .map(|lib| Setup::new("rocm=6").without("libamdhip64").then_search(lib));
    for (name, setup) in
        [("5", debian.ok_or(format!("{DEBIAN_HIP} is not installed"))), ("6", conda)]
    {
        let name = format!("vendor::rocm_{name}_finds_no_gpu");
        tests
            .add_for(Api::Hip, &name, |api| has_no_gpu(api, "/dev/kfd", "found no GPU"))
            .with(setup);
    }
}

fn has_no_gpu(api: Api, node: &str, reason: &str) {
    if Path::new(node).exists() {
        skip("this machine has such a GPU");
    }
    is_absent(api, &[api.name("libcuda.so", "libamdhip64.so"), reason]);
}

fn kernel_files(folder: &Path) -> Vec<PathBuf> {
    let within = |path: PathBuf| match path.is_dir() {
        true if !path.ends_with("target") => kernel_files(&path),
        _ => Vec::from_iter((path.extension() == Some("cu".as_ref())).then_some(path)),
    };
    fs::read_dir(folder).unwrap().flat_map(|entry| within(entry.unwrap().path())).collect()
}

fn compiles_every_kernel(api: Api) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let files = ["crates", "benches", "examples"].map(|top| kernel_files(&root.join(top))).concat();
    assert!(files.iter().any(|file| file.ends_with("suite.cu")), "{files:?}");
    let declaration = regex_lite::Regex::new(r"__global__\s+void\s+(\w+)").unwrap();
    for (index, file) in files.iter().enumerate() {
        let (device, text) = (
            Device::open(format!("{api}:{}", index % 2)).unwrap(),
            fs::read_to_string(file).unwrap(),
        );
        let program = block_on(device.build(Source::new().cuda(text.clone()).hip(text.clone())));
        let program = program.unwrap_or_else(|error| panic!("{}: {error}", file.display()));
        declaration.captures_iter(&text).for_each(|found| _ = program.kernel(&found[1]).unwrap());
    }
    assert_eq!(calls("nvrtcCompileProgram") + calls("hiprtcCompileProgram"), 0);
}
