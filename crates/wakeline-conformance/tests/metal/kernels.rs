//! The way of arguments into a kernel's table of buffers.

use wakeline::ErrorKind::*;
use wakeline::{Grid, Kernel, Result, Shared, Source, Value, block_on};
use wakeline_hal::metal_model::{SCALE, Slot};

use super::{Rig, fails};

fn build(rig: &Rig, source: Source, slots: &[Slot], name: &str) -> Result<Kernel> {
    rig.gpu().slots = slots.to_vec();
    block_on(rig.device.build(source))?.kernel(name)
}

/// Values of `MTLDataType`.
const STRUCT: usize = 1;
const FLOAT: usize = 3;
const FLOAT2: usize = 4;
const HALF: usize = 16;
const UINT: usize = 33;

/// A parameter called `p0` for the index 0, and so on.
fn slot(index: usize, data_type: usize, bytes: usize, writable: bool) -> Slot {
    Slot::Buffer { index, name: format!("p{index}"), data_type, bytes, writable }
}

fn threadgroup(index: usize) -> Slot {
    Slot::Shared { index, name: format!("t{index}") }
}

#[test]
fn a_wgsl_launch_binds_buffers_scalars_and_sizes() -> Result<()> {
    let rig = Rig::new()?;
    let kernel = build(&rig, Source::new().wgsl(SCALE), &[], "kernel")?;
    let stream = &rig.stream;
    let x = stream.upload(&Vec::from_iter(0..70u32))?;
    let (none, mut y) = (stream.zeros::<u8>(0)?, stream.zeros::<u8>(7)?);
    // SAFETY: the model runs no kernel.
    let mut launch =
        |x| unsafe { stream.launch(&kernel, Grid::linear(5), (9u32, 0.5f32, x, &none, &mut y)) };
    fails(launch(x.slice(..1)?), InvalidInput, &["argument 2", "at least 8"]);
    launch(x.slice(64..)?)?;
    stream.record().wait()?;
    let (binds, shared) = rig.gpu().launches.remove(0);
    let words = |at: usize| bytemuck::pod_collect_to_vec::<u8, u32>(&binds[at].1);
    assert!(binds.iter().map(|(index, _)| *index).eq(0..4));
    assert_eq!(words(0)[..2], [64, 65]);
    assert_eq!((words(2), words(3)), (vec![9, 0.5f32.to_bits(), 0, 0], vec![8, 24]));
    assert_eq!(shared, [(0, 32), (1, 16)]);
    Ok(())
}

#[test]
fn wgsl_past_metals_limits_is_refused() -> Result<()> {
    let rig = Rig::new()?;
    let refused = |globals: &str, size: u32, body: &str, words: &[&str]| {
        let text = format!("{globals} @compute @workgroup_size({size}) fn k() {{ {body} }}");
        fails(build(&rig, Source::new().wgsl(text), &[], "k"), Build, words);
    };
    let each = |text: fn(u32) -> String| String::from_iter((0..31).map(text));
    let buffers = each(|at| format!("@group(0) @binding({at}) var<storage> a{at}: u32;"));
    refused(&buffers, 1, &each(|at| format!("_ = a{at};")), &["31 buffers", "is 30"]);
    refused(
        "var<workgroup> a: array<u32, 8193>;",
        1,
        "a[0] = 1u;",
        &["maxThreadgroupMemoryLength"],
    );
    refused("", 1025, "", &["maxThreadsPerThreadgroup"]);
    refused("", 513, "", &["maxTotalThreadsPerThreadgroup is 512"]);
    Ok(())
}

#[test]
fn an_msl_launch_is_checked_and_bound_by_reflection() -> Result<()> {
    let rig = Rig::new()?;
    let slots = [
        slot(3, UINT, 4, true),
        slot(0, STRUCT, 12, false),
        slot(2, UINT, 4, false),
        threadgroup(1),
    ];
    let kernel = build(&rig, Source::new().wgsl("unread").msl("kernel void k("), &slots, "k")?;
    let (stream, triple, grid) = (&rig.stream, Value([1u8; 12]), Grid::linear(1).shared(17));
    let (x, mut y) = (stream.upload(&[6u8])?, stream.zeros::<u8>(0)?);
    // SAFETY: the model runs no kernel.
    unsafe {
        fails(stream.launch(&kernel, grid, (triple, 0, &x)), InvalidInput, &["4 arguments"]);
        fails(
            stream.launch(&kernel, grid, (1u64, 0, &x, &mut y)),
            InvalidInput,
            &["argument 0", "12"],
        );
        fails(
            stream.launch(&kernel, grid, (triple, 0, &x, 0)),
            InvalidInput,
            &["argument 3", "buffer"],
        );
        fails(
            stream.launch(&kernel, grid.shared(0), (triple, 0, &x, &mut y)),
            InvalidInput,
            &["shared"],
        );
        stream.launch(&kernel, grid, (triple, 0, &x, &mut y))?;
    }
    stream.record().wait()?;
    let (binds, shared) = rig.gpu().launches.remove(0);
    let [(3, empty), (0, value), (2, buffer)] = &binds[..] else { panic!("{binds:?}") };
    assert!(!empty.is_empty() && value == &[1; 12] && buffer[0] == 6);
    assert_eq!(shared, [(1, 32)]);
    Ok(())
}

#[test]
fn a_source_that_metal_cannot_build_or_bind_says_why() -> Result<()> {
    let rig = Rig::new()?;
    let msl = |text, slots: &[Slot]| build(&rig, Source::new().msl(text), slots, "k");
    fails(build(&rig, Source::new(), &[], "k"), Build, &["no form", "metal", "MSL or WGSL"]);
    fails(msl("#error program_source:3:1: no", &[]), Build, &["program_source:3", "newLibrary"]);
    fails(msl("kernel void k(", &[Slot::Other("image".into())]), Build, &["\"k\"", "\"image\""]);
    // The kernel that takes a texture fails only when it is asked for.
    let program = block_on(rig.device.build(Source::new().msl("kernel void k(")))?;
    fails(program.kernel("k"), Build, &["\"image\""]);
    Ok(())
}

#[test]
fn each_threadgroup_pointer_gets_its_own_size() -> Result<()> {
    let rig = Rig::new()?;
    let slots = [threadgroup(3), slot(0, UINT, 4, false), threadgroup(1)];
    let kernel = build(&rig, Source::new().msl("kernel void k("), &slots, "k")?;
    let (stream, grid, most) = (&rig.stream, Grid::linear(1), 32 << 10);
    // SAFETY: the model runs no kernel.
    let launch = |a, b| unsafe { stream.launch(&kernel, grid, (Shared(a), 7u32, Shared(b))) };
    // Each size is rounded up to 16 bytes before it counts.
    fails(launch(1, most - 15), InvalidInput, &["at most 32768", "not 32784"]);
    // SAFETY: as above.
    let by_grid = unsafe { stream.launch(&kernel, grid.shared(64), (7u32,)) };
    fails(by_grid, InvalidInput, &["threadgroup t1, threadgroup t3", "Shared(bytes)"]);
    launch(1, most - 16)?;
    stream.record().wait()?;
    let (binds, shared) = rig.gpu().launches.remove(0);
    assert_eq!((binds, shared), (vec![(0, vec![7, 0, 0, 0])], vec![(1, 16), (3, most - 16)]));
    Ok(())
}

#[test]
fn a_scalar_is_checked_against_its_data_type() -> Result<()> {
    let rig = Rig::new()?;
    let types = [(UINT, 4), (FLOAT, 4), (FLOAT2, 8), (HALF, 2)];
    let slots =
        Vec::from_iter((0..).zip(types).map(|(at, (of, bytes))| slot(at, of, bytes, false)));
    let kernel = build(&rig, Source::new().msl("kernel void k("), &slots, "k")?;
    let (stream, grid, pair) = (&rig.stream, Grid::linear(1), Value([0f32; 2]));
    let refused = |result, words: &[&str]| fails::<()>(result, InvalidInput, words);
    // SAFETY: the model runs no kernel.
    unsafe {
        refused(stream.launch(&kernel, grid, (1f32, 1f32, pair, 1u16)), &["`uint p0`", "f32"]);
        refused(stream.launch(&kernel, grid, (1, 1, pair, 1u16)), &["`float p1`", "i32"]);
        refused(stream.launch(&kernel, grid, (1, 1f32, 1f64, 1u16)), &["`float2 p2`", "f64"]);
        stream.launch(&kernel, grid, (1, Value(1), pair, 1u16))
    }
}

#[test]
fn each_replay_of_a_graph_binds_its_own_values() -> Result<()> {
    let rig = Rig::new()?;
    let slots = [slot(0, UINT, 4, false), slot(1, UINT, 4, true)];
    let kernel = build(&rig, Source::new().msl("kernel void k("), &slots, "k")?;
    let mut graph = rig.device.graph();
    let (n, x, mut y) = (graph.param::<u32>(), graph.slot::<u32>(1), graph.slot::<u32>(1));
    graph.copy(&x, &mut y)?;
    // SAFETY: the model runs no kernel.
    unsafe { graph.launch(&kernel, Grid::linear(1), (n, &mut y)) }?;
    let (graph, stream) = (block_on(graph.build())?, &rig.stream);
    let mut y = stream.zeros::<u32>(1)?;
    for n in 1..4u32 {
        // SAFETY: as above.
        unsafe { stream.replay(&graph, (n, &stream.upload(&[10 * n])?, &mut y)) }?;
    }
    assert_eq!(block_on(stream.download(&y))?, [30]);
    let launches = std::mem::take(&mut rig.gpu().launches);
    let seen = launches.iter().map(|(binds, _)| [0, 1].map(|index| binds[index].1[0]));
    assert_eq!(Vec::from_iter(seen), [[1, 10], [2, 20], [3, 30]]);
    Ok(())
}

#[test]
fn flags_become_the_compilers_properties() -> Result<()> {
    use wakeline_hal::metal_model::{Flags, Math};
    let rig = Rig::new()?;
    let flags = |options: &[&str]| {
        let source = Source::new().msl("kernel void k(").options("Metal", options);
        build(&rig, source, &[], "k").map(|_| rig.gpu().flags)
    };
    let precise = Flags { version: None, math: Math::Safe, fast_functions: false, small: false };
    assert_eq!(flags(&[])?, precise);
    assert_eq!(
        flags(&["-ffast-math"])?,
        Flags { math: Math::Fast, fast_functions: true, ..precise }
    );
    assert_eq!(
        flags(&["-fmetal-math-mode=relaxed", "-std=metal3.1", "-Os"])?,
        Flags { version: Some((3, 1)), math: Math::Relaxed, small: true, ..precise }
    );
    fails(flags(&["-Wall"]), Build, &["metal", "-Wall", "-ffast-math"]);
    let wgsl = Source::new().wgsl(SCALE).options("metal", ["-Os"]);
    fails(build(&rig, wgsl, &[], "kernel"), Unsupported, &["metal", "only for MSL"]);
    Ok(())
}
