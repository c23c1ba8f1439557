//! What PTX tells of a parameter's type, and what the devices say of themselves.

use wakeline::ErrorKind::InvalidInput;
use wakeline::{Args, Device, Grid, Kernel, Result, Source, Value, block_on};
use wakeline_sim::Setup;

use super::harness::Tests;
use super::raw::Api;
use super::support::fails;
use super::vendors;

const SCALE: &str = r#"
extern "C" __global__ void scale(unsigned n, float a, const float *x, float *y) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = a * x[i];
}"#;

pub fn add(tests: &mut Tests) {
    // The older driver lists no kernels, and tells no sizes.
    for cuda in ["12.0", "13.0"] {
        let name = format!("cuda::params::ptx_tells_floats_from_integers_on_{cuda}");
        tests
            .add(name, ptx_tells_floats_from_integers)
            .with(Ok(Setup::new(&format!("cuda={cuda}"))));
    }
    for ((name, setup), major) in vendors::compilers(Api::Cuda).into_iter().zip([12, 13]) {
        let name = format!("cuda::{name}::params::the_right_types_are_never_refused");
        tests.add(name, move || the_right_types_are_never_refused(major)).with(setup);
    }
    for api in Api::BOTH {
        tests.add_for(api, "params::a_subgroup_is_a_warp", a_subgroup_is_a_warp);
    }
}

fn build(source: Source) -> Kernel {
    block_on(Device::open("cuda").unwrap().build(source)).unwrap().kernel("scale").unwrap()
}

fn launch<'a>(scale: &Kernel, args: impl Args<'a>) -> Result<()> {
    let stream = scale.device().stream()?;
    // SAFETY: each launch that is not refused has `n` of 1, and two buffers of one float.
    unsafe { stream.launch(scale, Grid::linear(1), args) }?;
    stream.record().wait()
}

/// `is_typed` says whether the kernel's parameters are declared as more than bits.
fn check(scale: &Kernel, is_typed: bool) {
    let stream = scale.device().stream().unwrap();
    let (x, mut y) = (stream.upload(&[2f32]).unwrap(), stream.zeros::<f32>(1).unwrap());
    launch(scale, (1i32, 3f32, &x, &mut y)).unwrap();
    assert_eq!(block_on(stream.download(&y)).unwrap(), [6.0]);
    launch(scale, (1u32, Value(4f32.to_bits()), &x, &mut y)).unwrap();
    assert_eq!(block_on(stream.download(&y)).unwrap(), [8.0]);
    let bare_bits = launch(scale, (1u32, 5f32.to_bits(), &x, &mut y));
    if !is_typed {
        return bare_bits.unwrap();
    }
    fails(bare_bits, InvalidInput, &["argument 1", "a float, not u32"]);
    fails(launch(scale, (1f32, 3f32, &x, &mut y)), InvalidInput, &["argument 0", "not f32"]);
    fails(launch(scale, (1u32, 3f32, 0f64, &mut y)), InvalidInput, &["argument 2", "not f64"]);
}

fn ptx_tells_floats_from_integers() {
    for (types, is_typed) in [(["u32", "f32", "u64"], true), (["b32", "b32", "b64"], false)] {
        let [n, a, pointer] = types;
        let ptx = format!(
            ".version 7.0\n.target sm_70\n.address_size 64\n.visible .entry scale(.param .{n} n, \
             .param .{a} a, .param .{pointer} x, .param .{pointer} y) {{ ret; }}"
        );
        // SAFETY: the simulator runs its own twin of the kernel.
        check(&build(unsafe { Source::new().ptx(ptx) }), is_typed);
    }
}

/// NVRTC 12 declares parameters with their types. Later ones may declare them as bits.
fn the_right_types_are_never_refused(major: u32) {
    let scale = build(Source::new().cuda(SCALE));
    let stream = scale.device().stream().unwrap();
    let (x, mut y) = (stream.zeros::<f32>(1).unwrap(), stream.zeros::<f32>(1).unwrap());
    let is_typed = launch(&scale, (1u32, 0u32, &x, &mut y)).is_err();
    assert!(is_typed || major > 12);
    check(&scale, is_typed);
}

fn a_subgroup_is_a_warp(api: Api) {
    let sizes = [0, 1].map(|at| Device::open(format!("{api}:{at}")).unwrap().info().subgroup_size);
    assert_eq!(sizes, [Some(if api == Api::Hip { 64 } else { 32 }), Some(32)]);
}
