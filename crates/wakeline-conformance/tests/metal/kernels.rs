//! The way of arguments into a kernel's table of buffers.

use wakeline::ErrorKind::*;
use wakeline::{Grid, Kernel, Result, Source, Value, block_on};
use wakeline_hal::metal_model::{SCALE, Slot};

use super::{Rig, fails};

fn build(rig: &Rig, source: Source, slots: &[Slot], name: &str) -> Result<Kernel> {
    rig.gpu().slots = slots.to_vec();
    block_on(rig.device.build(source))?.kernel(name)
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
    assert!(binds.iter().map(|(index, _)| *index).eq(0..5));
    assert_eq!(words(0)[..2], [64, 65]);
    assert_eq!((words(3), words(4)), (vec![9, 0.5f32.to_bits(), 0, 0], vec![8, 24]));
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
    refused("@group(0) @binding(29) var<storage> a: u32;", 1, "_ = &a;", &["30 buffers", "is 29"]);
    refused(
        "@group(0) @binding(0) var<uniform> a: array<vec4u, 256>;",
        1,
        "_ = &a;",
        &["setBytes"],
    );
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
    let slot = |index, bytes, writable| Slot::Buffer { index, bytes, writable };
    let slots =
        [slot(3, 4, true), slot(0, 12, false), slot(2, 4, false), Slot::Shared { index: 1 }];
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
    let shared = [0, 1].map(|index| Slot::Shared { index });
    fails(msl("kernel void k(", &shared), Build, &["two threadgroup"]);
    Ok(())
}

#[test]
fn each_replay_of_a_graph_binds_its_own_values() -> Result<()> {
    let rig = Rig::new()?;
    let slot = |index, writable| Slot::Buffer { index, bytes: 4, writable };
    let slots = [slot(0, false), slot(1, true)];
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
