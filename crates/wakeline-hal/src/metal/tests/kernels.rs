//! WGSL as MSL, and the way of arguments into a kernel's table of buffers.

use std::path::Path;

use super::super::kernel::Slot;
use super::super::native;
use super::super::translate::{Translation, to_msl};
use super::{Rig, fails};
use crate::ErrorKind::*;
use crate::{Grid, Kernel, Result, Source, Value, block_on};

const SCALE: &str = "
    struct Scalars { n: u32, a: f32 }
    struct Counted { count: u32, items: array<u32> }
    @group(0) @binding(2) var<storage, read_write> y: array<f32>;
    @group(0) @binding(3) var<uniform> s: Scalars;
    @group(0) @binding(0) var<storage> x: Counted;
    var<workgroup> tile: array<f32, 5>;
    var<workgroup> unused: u32;
    var<workgroup> last: u32;
    @compute @workgroup_size(5) fn kernel(@builtin(local_invocation_index) i: u32) {
        tile[i] = s.a * f32(arrayLength(&x.items));
        last = 4u;
        workgroupBarrier();
        y[s.n] = tile[last - i];
    }";

fn translate(text: &str) -> Result<Vec<Translation>> {
    to_msl(text.as_bytes(), &native::Device::default().facts())
}

fn build(rig: &Rig, source: Source, slots: &[Slot], name: &str) -> Result<Kernel> {
    rig.gpu().slots = slots.to_vec();
    block_on(rig.device.build(source))?.kernel(name)
}

/// The index that the MSL gives the parameter called `name`.
fn index_of(msl: &str, name: &str) -> Option<usize> {
    msl.split_once(&format!(" {name} [[buffer("))?.1.split(')').next()?.parse().ok()
}

/// The members of the MSL's table of sizes.
fn table_len(msl: &str) -> usize {
    let body =
        msl.split_once("struct _mslBufferSizes {").and_then(|(_, rest)| rest.split_once('}'));
    body.map_or(0, |(members, _)| members.matches("uint ").count())
}

#[test]
fn bindings_keep_their_numbers_and_the_sizes_follow_them() -> Result<()> {
    let Translation { text, function, info, bindings } = translate(SCALE)?.remove(0);
    let indices = ["x", "y", "s", "_buffer_sizes"].map(|name| index_of(&text, name));
    assert_eq!(indices, [0, 2, 3, 4].map(Some), "{text}");
    // The table is in the order of the declarations, so `x` is second.
    assert_eq!((&*bindings.sized, table_len(&text)), (&[Some(2), Some(0)][..], 2));
    assert!(text.contains("_buffer_sizes.size2 - 4 - 4"), "{text}");
    let place = |name| text.find(&format!("& {name}\n")).expect("it is a parameter");
    assert!(place("tile") < place("last") && !text.contains("[[threadgroup("), "{text}");
    assert!(info.name == "kernel" && function != "kernel", "MSL reserves the name");
    assert!(text.contains(&format!("kernel void {function}(")));
    Ok(())
}

#[test]
fn an_atomic_is_guarded_by_its_buffers_size() -> Result<()> {
    let source = "@group(0) @binding(0) var<storage, read_write> y: array<atomic<u32>>;
        @compute @workgroup_size(1) fn k(@builtin(local_invocation_index) i: u32) {
            atomicAdd(&y[i], 1u);
        }";
    let text = translate(source)?.remove(0).text;
    let line = text.lines().find(|line| line.contains("atomic_fetch_add")).expect("it adds");
    assert!(line.contains("< 1 + (_buffer_sizes.size0"), "{line}");
    Ok(())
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
fn every_wgsl_file_of_the_project_becomes_msl_with_its_bindings() -> Result<()> {
    let mut folders = vec![Path::new(env!("CARGO_MANIFEST_DIR")).join("..")];
    let mut texts = vec![("the test's own".into(), SCALE.to_owned())];
    while let Some(folder) = folders.pop() {
        for path in
            folder.read_dir().expect("a folder").map(|entry| entry.expect("an entry").path())
        {
            if path.extension().is_some_and(|extension| extension == "wgsl") {
                texts.push((
                    path.display().to_string(),
                    std::fs::read_to_string(path).expect("text"),
                ));
            } else if path.is_dir() && !path.ends_with("target") {
                folders.push(path);
            }
        }
    }
    for (path, text) in texts {
        for Translation { text, bindings, .. } in translate(&text).map_err(|why| why.then(&path))? {
            let scalars_at = bindings.layout.buffers.len();
            let indices = text.split("[[buffer(").skip(1).map(|rest| rest.split(')').next());
            let indices: Vec<usize> = indices.flatten().flat_map(str::parse).collect();
            assert!(indices.iter().all(|index| *index <= scalars_at + 1), "{path}");
            assert_eq!(indices.contains(&scalars_at), bindings.layout.scalar_bytes > 0, "{path}");
            assert_eq!(table_len(&text), bindings.sized.len(), "{path}");
            let params =
                text.rsplit("kernel void ").next().and_then(|rest| rest.split(") {").next());
            let shared = params.map(|params| params.matches("threadgroup ").count());
            assert_eq!(shared, Some(bindings.shared.len()), "{path}");
            assert!(
                index_of(&text, "_buffer_sizes").is_none_or(|at| at == scalars_at + 1),
                "{path}"
            );
        }
    }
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
