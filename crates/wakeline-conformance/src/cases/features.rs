//! What `DeviceInfo` says of optional types and operations is true.

use wakeline::{DeviceInfo, DeviceKind, VulkanFeatures};

use super::prelude::*;
use crate::vulkan::{handles, shim};

cases! {
    Backend("opencl") => [opencl_c_has_just_the_features_that_are_claimed],
    Backend("vulkan") => [
        wgsl_has_just_the_features_that_are_claimed,
        an_adopted_device_claims_only_what_was_enabled,
    ],
    Backend("metal") => [wgsl_has_just_the_features_that_are_claimed],
}

const THREADS: usize = 64;

/// A kernel `k` that needs one feature. One block of it turns a buffer's only word, [`INPUT`], into
/// `output`.
struct Trial {
    /// The field of `DeviceInfo`.
    name: &'static str,
    claimed: bool,
    opencl: &'static str,
    wgsl: &'static str,
    output: u64,
}

/// Its cube is too long for a `float`'s 24 bits.
const INPUT: u64 = 2049;

fn trials(info: &DeviceInfo) -> [Trial; 4] {
    [
        Trial {
            name: "float16",
            claimed: info.float16,
            opencl: "#pragma OPENCL EXTENSION cl_khr_fp16 : enable
                kernel void k(global ulong *y) {
                    if (get_local_id(0) == 0) { half h = (float)(*y - 1); *y = (ulong)(h / (half)2); }
                }",
            wgsl: "enable f16;
                @group(0) @binding(0) var<storage, read_write> y: u32;
                @compute @workgroup_size(64) fn k(@builtin(local_invocation_index) i: u32) {
                    if i == 0 { y = u32(f16(y - 1u) / 2h); }
                }",
            output: 1024,
        },
        Trial {
            name: "float64",
            claimed: info.float64,
            opencl: "kernel void k(global ulong *y) {
                    if (get_local_id(0) == 0) { double d = *y; *y = (ulong)(d * d * d - 8e9); }
                }",
            wgsl: "enable wgpu_f64;
                @group(0) @binding(0) var<storage, read_write> y: u32;
                @compute @workgroup_size(64) fn k(@builtin(local_invocation_index) i: u32) {
                    if i == 0 { let d = f64(y); y = u32(d * d * d - 8e9); }
                }",
            output: INPUT.pow(3) - 8_000_000_000,
        },
        Trial {
            name: "int64_atomics",
            claimed: info.int64_atomics,
            opencl: "#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
                #pragma OPENCL EXTENSION cl_khr_int64_extended_atomics : enable
                kernel void k(global ulong *y) { atom_add(y, 1ul << 32); atom_or(y, 2ul); }",
            wgsl: "@group(0) @binding(0) var<storage, read_write> y: atomic<u64>;
                @compute @workgroup_size(64) fn k() {
                    atomicAdd(&y, 1lu << 32u);
                    atomicOr(&y, 2lu);
                }",
            output: ((THREADS as u64) << 32) + INPUT + 2,
        },
        // The first thread of each subgroup adds the count of its threads.
        Trial {
            name: "subgroups",
            claimed: info.subgroups,
            opencl: "kernel void k(global uint *y) {
                    uint count = sub_group_reduce_add(1u);
                    if (get_sub_group_local_id() == 0) atomic_add(y, count);
                }",
            wgsl: "@group(0) @binding(0) var<storage, read_write> y: atomic<u32>;
                @compute @workgroup_size(64) fn k(@builtin(subgroup_invocation_id) i: u32) {
                    let count = subgroupAdd(1u);
                    if i == 0 { atomicAdd(&y, count); }
                }",
            output: INPUT + THREADS as u64,
        },
    ]
}

fn run(stream: &Stream, source: Source) -> wakeline::Result<u64> {
    let kernel = block_on(stream.device().build(source))?.kernel("k")?;
    let mut y = stream.upload(&[INPUT])?;
    // SAFETY: each kernel here uses only the one word, from one thread or atomically.
    unsafe { stream.launch(&kernel, Grid::new(1, THREADS), (&mut y,)) }?;
    Ok(read(stream, &y)?[0])
}

fn claims_hold(stream: &Stream) -> Outcome {
    let info = stream.device().info();
    for Trial { name, claimed, opencl, wgsl, output } in trials(info) {
        // Oclgrind's compiler takes `half`, which the simulator then aborts on.
        if !claimed && info.kind == DeviceKind::Other {
            continue;
        }
        let result = run(stream, Source::new().opencl(opencl).wgsl(wgsl));
        if claimed {
            assert_eq!(result?, output, "{name}");
        } else if result.as_ref().is_err_and(|why| why.to_string().contains("::SHADER_INT64`")) {
            // The device has no 64-bit integers at all, which the log says before it comes to their atomics.
            assert_eq!(name, "int64_atomics");
        } else {
            let (lacks, field) = (format!("{info} has no"), format!("DeviceInfo::{name}"));
            fails(result, Build, &[&lacks, &field, "did not compile:\n"]);
        }
    }
    if let Some(size) = info.subgroup_size {
        let text = "@group(0) @binding(0) var<storage, read_write> y: atomic<u32>;
            @compute @workgroup_size(64) fn k(@builtin(subgroup_size) size: u32) {
                atomicStore(&y, size);
            }";
        assert_eq!(run(stream, Source::new().wgsl(text))?, size as u64);
    }
    // An error that has nothing to do with a feature blames none.
    let broken = block_on(stream.device().build(crate::kernels::broken_source()));
    assert!(broken.is_err_and(|error| !error.to_string().contains("DeviceInfo")));
    Ok(())
}

fn opencl_c_has_just_the_features_that_are_claimed(cx: &Context) -> Outcome {
    claims_hold(&cx.open()?.1)
}

fn wgsl_has_just_the_features_that_are_claimed(cx: &Context) -> Outcome {
    claims_hold(&cx.open()?.1)
}

fn an_adopted_device_claims_only_what_was_enabled(cx: &Context) -> Outcome {
    let mut enabled = VulkanFeatures::default();
    enabled.int64 = handles(&cx.open()?.0).features.int64;
    if !enabled.int64 {
        return skip("the device lacks shaderInt64");
    }
    let (device, stream) = shim::open_with(cx, enabled)?;
    let info = device.info();
    assert!(!info.float16 && !info.float64 && !info.int64_atomics);
    assert_eq!(info.max_binding, shim::MOST_RANGE as usize);
    claims_hold(&stream)
}
