//! Drivers that are missing, incomplete or unable to start.

use std::ffi::{CString, c_char};
use std::{fs, ptr};

use libloading::Library;
use wakeline::ErrorKind::{Build, NoDevice};
use wakeline::{Device, Source, block_on};
use wakeline_sim::Setup;

use super::harness::{Tests, skip};
use super::raw::{Api, calls, foreign, out};
use super::support::{BUMP, Bench, fails, leaves};

pub fn add(tests: &mut Tests) {
    for api in Api::BOTH {
        let without = |names: &[&str]| {
            Ok(names.iter().fold(Setup::new(""), |setup, name| setup.without(name)))
        };
        let (file, init) =
            (api.name("libcuda.so.1", "libamdhip64.so.7"), api.name("cuInit", "hipInit"));
        let (launch, compile) = (
            api.name("cuLaunchKernel", "hipModuleLaunchKernel"),
            api.name("nvrtcCompileProgram", "hiprtcCompileProgram"),
        );
        let mut add = |name, setup, body: Box<dyn FnOnce(Api)>| {
            tests.add_for(api, &format!("loading::{name}"), body).with(setup);
        };
        add(
            "the_versioned_name_is_enough",
            without(&[]),
            Box::new(move |api| loads_on_demand(api, file)),
        );
        add(
            "a_missing_library_is_named",
            without(&[file]),
            Box::new(move |api| is_missing(api, file)),
        );
        add(
            "a_missing_symbol_is_named",
            without(&[launch]),
            Box::new(move |api| is_absent(api, &[file, launch])),
        );
        add(
            "a_broken_compiler_is_named",
            without(&[compile]),
            Box::new(move |api| cannot_compile(api, compile)),
        );
        add("a_binary_comes_before_the_source", without(&[]), Box::new(binaries_come_first));
        for optional in OPTIONAL.iter().map(|(cuda, hip)| api.name(cuda, hip)) {
            let name = format!("loading::works_without_{optional}");
            tests.add_for(api, &name, works).with(without(&[optional]));
        }
        let starts: &[_] = match api {
            Api::Cuda => &[
                (34, "stub"),
                (46, "another process"),
                (100, "no GPU"),
                (803, "does not match"),
                (999, "999"),
            ],
            Api::Hip => &[(100, "no GPU"), (999, "999")],
        };
        for &(code, reason) in starts {
            let name = format!("loading::start_error_{code}_is_explained");
            tests
                .add_for(api, &name, move |api| is_absent(api, &[file, reason]))
                .on(&format!("fail={init}:1:{code}"));
        }
    }
    tests
        .add_for(Api::Cuda, "loading::too_old_a_driver", |api| is_absent(api, &["11.8", "12"]))
        .on("cuda=11.8");
    for version in ["12.0", "12.9"] {
        let setup = Setup::new(&format!("cuda={version}")).without("nvrtcCompileProgram");
        let name = format!("loading::ptx_needs_no_compiler_on_{version}");
        tests.add_for(Api::Cuda, &name, ptx_needs_no_compiler).with(Ok(setup));
    }
    tests.add_for(Api::Cuda, "loading::bad_ptx_gives_the_log", bad_ptx_gives_the_log);
}

/// What the back end can do without.
const OPTIONAL: [(&str, &str); 6] = [
    ("cuStreamWriteValue64_v2", "hipStreamWriteValue64"),
    ("cuMemPoolCreate", "hipMemPoolCreate"),
    ("cuMemAllocFromPoolAsync", "hipMallocFromPoolAsync"),
    ("cuMemFreeAsync", "hipFreeAsync"),
    ("cuThreadExchangeStreamCaptureMode", "hipThreadExchangeStreamCaptureMode"),
    ("cuFuncGetParamInfo", "hipGetDevicePropertiesR0600"),
];

fn works(api: Api) {
    Bench::open(api, 1).works();
    leaves("");
}

#[track_caller]
pub fn is_absent(api: Api, words: &[&str]) {
    fails(Device::open(api.to_string()), NoDevice, &[words, &["cpu:0"]].concat());
    let backend = wakeline::backends().into_iter().find(|backend| backend.name == api.to_string());
    fails(backend.unwrap().devices, NoDevice, words);
    assert_eq!(wakeline::devices()[0].to_string(), "cpu:0");
}

fn loads_on_demand(api: Api, file: &str) {
    let is_loaded = || fs::read_to_string("/proc/self/maps").unwrap().contains("libwakeline_sim");
    let folder =
        std::env::split_paths(&std::env::var_os("LD_LIBRARY_PATH").unwrap()).next().unwrap();
    assert!(folder.join(file).exists() && !folder.join(file).with_extension("").exists());
    assert!(!is_loaded());
    works(api);
    assert!(is_loaded());
    let ours = wakeline::devices().into_iter().filter(|info| info.backend == api.to_string());
    let architectures: Vec<_> = ours.map(|info| info.architecture.unwrap()).collect();
    assert_eq!(architectures.join(" "), api.name("sm_80 sm_90", "gfx90a:sramecc+:xnack- gfx1100"));
}

fn is_missing(api: Api, file: &'static str) {
    // SAFETY: it is the vendor's library, if there is one.
    if unsafe { Library::new(file) }.is_ok() {
        skip("this machine has the real library");
    }
    // The other versions of HIP's are there, as empty files.
    is_absent(api, &[api.name(file, "libamdhip64.so.6")]);
}

fn cannot_compile(api: Api, symbol: &str) {
    let device = Device::open(api.to_string()).unwrap();
    fails(Bench::on(device.clone()), Build, &[api.name("NVRTC", "hiprtc"), symbol]);
    let stream = device.stream().unwrap();
    assert_eq!(block_on(stream.download(&stream.upload(&[1]).unwrap())).unwrap(), [1]);
}

fn ptx_needs_no_compiler(_: Api) {
    const PTX: &str =
        ".version 8.0\n.target sm_90\n.entry _Z4bumpjPj(.param .u32 n, .param .u64 y) { ret; }";
    let build = |selector| {
        let device = Device::open(selector)?;
        // SAFETY: the twin of `bump` is what runs.
        let kernel = block_on(device.build(unsafe { Source::new().ptx(PTX) }))?.kernel("bump")?;
        Ok(Bench { stream: device.stream()?, device, kernel })
    };
    fails(build("cuda:0"), Build, &["sm_80"]);
    build("cuda:1").unwrap().works();
}

/// What the simulated compiler makes of `BUMP` for the second device. For CUDA that is PTX, which
/// the driver takes wherever it takes a cubin.
fn compiled(api: Api) -> Vec<u8> {
    let (text, none) = (CString::new(BUMP).unwrap(), ptr::null::<*const c_char>());
    let target =
        [if api == Api::Cuda { c"-arch=sm_90" } else { c"--offload-arch=gfx1100" }.as_ptr()];
    let mut program = out(|it| {
        ok!(
            api,
            nvrtcCreateProgram | hiprtcCreateProgram(it, text.as_ptr(), ptr::null(), 0, none, none)
        )
    });
    ok!(api, nvrtcCompileProgram | hiprtcCompileProgram(program, 1, target.as_ptr()));
    let mut code = vec![0u8; out(|it| ok!(api, nvrtcGetPTXSize | hiprtcGetCodeSize(program, it)))];
    ok!(api, nvrtcGetPTX | hiprtcGetCode(program, code.as_mut_ptr().cast()));
    ok!(api, nvrtcDestroyProgram | hiprtcDestroyProgram(&raw mut program));
    code
}

fn binaries_come_first(api: Api) {
    let devices = [0, 1].map(|index| Bench::open(api, index).device);
    let binary = foreign(|| compiled(api));
    // SAFETY: the compiler made it.
    let alone = unsafe { Source::new().cuda_binary(&binary).hip_binary(&binary) };
    let compiles = || calls(api.name("nvrtcCompileProgram", "hiprtcCompileProgram"));
    // It does not fit the first device, which takes the source instead.
    for (device, compilations) in devices.iter().cloned().zip([1, 0]) {
        let (source, before) = (alone.clone().cuda(BUMP).hip(BUMP), compiles());
        let kernel = block_on(device.build(source)).unwrap().kernel("bump").unwrap();
        assert_eq!(compiles() - before, compilations);
        Bench { stream: device.stream().unwrap(), device, kernel }.works();
    }
    fails(block_on(devices[0].build(alone)), Build, &[api.name("sm_80", "gfx90a")]);
}

fn bad_ptx_gives_the_log(api: Api) {
    let bench = Bench::open(api, 0);
    for (text, word) in
        [("plainly not", "Missing .version"), (".version 99.0\n.target sm_80\n", "99.0")]
    {
        // SAFETY: the driver refuses it.
        fails(block_on(bench.device.build(unsafe { Source::new().ptx(text) })), Build, &[word]);
    }
    bench.works();
}
