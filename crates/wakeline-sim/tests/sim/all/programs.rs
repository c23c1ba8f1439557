//! Templates, variables, saved binaries and flags, with the simulated compilers and the real ones.

use wakeline::ErrorKind::*;
use wakeline::{Device, Program, Source, block_on};
use wakeline_hal::cuda::function;
use wakeline_sim::Setup;

use super::harness::{Tests, eventually};
use super::raw::{Api, calls, live};
use super::support::{BUMP, Bench, fails, hold, leaves};
use super::vendors::{self, folder};

const TEMPLATE: &str = "
    __constant__ unsigned table[4] = {1, 2, 3};
    __device__ float scale;
    template <class N, int STEP = 1> __global__ void bump(N n, unsigned *y) {
        if (threadIdx.x < n) y[threadIdx.x] += STEP * table[0] * scale;
    }
    __global__ void nothing() {}";

pub fn add(tests: &mut Tests) {
    for api in Api::BOTH {
        let simulated = ("programs", Ok(Setup::default()));
        for (name, setup) in vendors::compilers(api).into_iter().chain([simulated]) {
            let mut add = |test: &str, body: fn(Api)| {
                tests.add_for(api, &format!("{name}::{test}"), body).with(setup.clone());
            };
            add("a_template_is_found_by_its_name", a_template_is_found_by_its_name);
            add("a_variable_is_a_buffer", a_variable_is_a_buffer);
            add("a_saved_binary_needs_no_compiler", a_saved_binary_needs_no_compiler);
            add("a_flag_chooses_the_architecture", a_flag_chooses_the_architecture);
            if name != "programs" {
                add("flags_and_namespaces_reach_it", flags_and_namespaces_reach_it);
            }
        }
    }
    for ((name, setup), major) in vendors::compilers(Api::Cuda).into_iter().zip([12, 13]) {
        let name = format!("cuda::{name}::a_large_library_may_be_an_include_folder");
        tests.add(name, move || a_large_library_may_be_an_include_folder(major)).with(setup);
    }
}

fn both(text: &str) -> Source {
    Source::new().cuda(text).hip(text)
}

fn templates() -> Source {
    both(TEMPLATE).instantiate("bump<unsigned int, 1>").instantiate("bump<char>")
}

fn open(api: Api, index: i32) -> Device {
    Device::open(format!("{api}:{index}")).unwrap()
}

/// Checks that each name leads to its own instance.
fn has_the_templates(device: &Device, program: &Program) {
    let [wide, narrow] =
        ["bump<unsigned int,1>", "bump<char>"].map(|name| program.kernel(name).unwrap());
    assert!(function(wide.compiled()) != function(narrow.compiled()));
    // The twin runs only if the parameters have its sizes.
    Bench { device: device.clone(), stream: device.stream().unwrap(), kernel: wide }.works();
    program.kernel("nothing").unwrap();
    fails(program.kernel("bump<int>"), InvalidInput, &["bump<int>", "bump<char>"]);
}

fn a_template_is_found_by_its_name(api: Api) {
    let device = open(api, 0);
    let program = block_on(device.build(templates().instantiate(" bump< char >"))).unwrap();
    has_the_templates(&device, &program);
    fails(block_on(device.build(templates().instantiate("absent<int>"))), Build, &["absent"]);
    drop((program, device));
    leaves("");
}

fn a_variable_is_a_buffer(api: Api) {
    let bench = Bench::open(api, 0);
    let Bench { device, stream, .. } = &bench;
    let program = block_on(device.build(templates())).unwrap();
    // SAFETY: each variable has one buffer, and no kernel of the program is launched.
    let mut table = unsafe {
        fails(program.global::<u32>("absent"), InvalidInput, &["no __device__", "\"absent\""]);
        fails(program.global::<u32>("a\0b"), InvalidInput, &["no __device__"]);
        fails(program.global::<u64>("scale"), InvalidInput, &["\"scale\"", "4 bytes", "u64"]);
        program.global::<u32>("table").unwrap()
    };
    assert_eq!(device.memory().in_use, 0);

    // The buffer, and then the work on it, are all that keep the module. An early unload is a breach.
    drop(program);
    // A trim waits for the releases that are due.
    block_on(device.trim()).unwrap();
    let modules = || live().matches("module").count();
    assert_eq!(modules(), 2);
    bench.bump(stream, &mut table).unwrap();
    assert_eq!(block_on(stream.download(&table)).unwrap(), [2, 3, 4, 1]);
    let latch = hold(stream);
    stream.fill(&mut table, 9).unwrap();
    let filled = stream.download(&table);
    drop(table);
    drop(latch);
    assert_eq!(block_on(filled).unwrap(), [9; 4]);
    eventually("the module is unloaded", || modules() == 1);
    assert_eq!(device.memory().pooled, 0);
    drop(bench);
    leaves("");
}

fn a_saved_binary_needs_no_compiler(api: Api) {
    let device = open(api, 1);
    let build = |source| block_on(device.build(source)).unwrap();
    // SAFETY: the compiler made the bytes.
    let with =
        |source: Source, bytes: &[u8]| unsafe { source.cuda_binary(bytes).hip_binary(bytes) };
    let (binary, plain) =
        (build(templates()).binary().unwrap(), build(both(BUMP)).binary().unwrap());
    let compiles = || calls(api.name("nvrtcCompileProgram", "hiprtcCompileProgram"));
    let before = compiles();

    let loaded = build(with(Source::new(), &binary));
    has_the_templates(&device, &loaded);
    assert!(loaded.binary().unwrap() == binary);
    // SAFETY: nothing uses the variable.
    assert_eq!(unsafe { loaded.global::<u32>("table") }.unwrap().len(), 4);
    // A program may be shipped with its source, but without the headers.
    has_the_templates(&device, &build(with(templates().include_dir("absent"), &binary)));
    let lacking = build(with(templates(), &plain)).kernel("bump<char>");
    fails(lacking, InvalidInput, &["bump<char>", "Program::binary"]);
    assert_eq!(compiles(), before);

    // It does not fit the other device, which compiles the source.
    let other = open(api, 0);
    has_the_templates(&other, &block_on(other.build(with(templates(), &binary))).unwrap());
}

fn a_flag_chooses_the_architecture(api: Api) {
    let source =
        both(BUMP).options("cuda", ["-arch=sm_90"]).options("hip", ["--offload-arch=gfx1100"]);
    block_on(open(api, 1).build(source.clone())).unwrap().kernel("bump").unwrap();
    fails(block_on(open(api, 0).build(source)), Build, &["did not load"]);
}

fn flags_and_namespaces_reach_it(api: Api) {
    let text = "
        static_assert(__cplusplus > 201703L, \"too old\");
        namespace outer { __device__ int count[3]; __global__ void nothing() { count[1]++; } }
        template <class T> __device__ T spare[5];";
    let (device, source) =
        (open(api, 0), both(text).instantiate("outer::nothing").instantiate("&spare<short>"));
    fails(block_on(device.build(source.clone())), Build, &["too old"]);
    fails(
        block_on(device.build(source.clone().options(api.to_string(), ["--bogus"]))),
        Build,
        &["--bogus"],
    );
    let program = block_on(device.build(source.options(api.to_string(), ["-std=c++20"]))).unwrap();
    program.kernel("outer::nothing").unwrap();
    fails(program.kernel("&spare<short>"), InvalidInput, &["variable"]);
    // SAFETY: nothing uses the variables.
    let length = |name| unsafe { program.global::<u8>(name) }.unwrap().len();
    assert_eq!(["outer::count", "spare<short>", "&spare<short>"].map(length), [12, 10, 10]);
}

/// The toolkit's own headers stand for one: hundreds of files, which include each other under conditions.
fn a_large_library_may_be_an_include_folder(major: u32) {
    let include = folder(&format!("WAKELINE_CUDA{major}"), "targets/x86_64-linux/include").unwrap();
    let head = "#include <cuda_fp16.h>\n#include <cooperative_groups.h>\n#include <cuda/std/tuple>";
    let folders = [include.join("cccl"), include].into_iter().filter(|folder| folder.is_dir());
    let source = folders.fold(both(&format!("{head}\n{BUMP}")), Source::include_dir);
    block_on(open(Api::Cuda, 0).build(source)).unwrap().kernel("bump").unwrap();
}
