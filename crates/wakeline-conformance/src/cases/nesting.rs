//! Compilers recurse over generated source. It builds, or is refused, and never aborts the process.

use super::prelude::*;

cases! { Once => [deep_source_builds_or_is_refused] }

/// The most levels that the guide allows.
const LIMIT: usize = 16_384;

/// The kernel `deep`, which takes a buffer `x`.
pub fn with_body(body: &str) -> Source {
    let cuda = format!("__global__ void deep(unsigned *x) {{ {body} }}");
    Source::new()
        .cuda(&cuda)
        .hip(&cuda)
        .opencl(format!("kernel void deep(global uint *x) {{ {body} }}"))
        .wgsl(format!(
            "@group(0) @binding(0) var<storage, read_write> x: array<u32>;
             @compute @workgroup_size(1) fn deep() {{ {body} }}"
        ))
        .cpu("deep", |_, _| {})
}

fn sum(terms: usize) -> Source {
    with_body(&format!("x[0] = {};", vec!["x[1]"; terms].join(" + ")))
}

fn chain(branches: usize) -> Source {
    let branch = |n| format!("if (x[1] == {n}) {{ x[0] = {n}; }}");
    with_body(&Vec::from_iter((0..branches).map(branch)).join(" else "))
}

fn deep_source_builds_or_is_refused(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    if device.info().backend == "cpu" {
        // Its kernels are closures, and the other forms are none of its business.
        return Ok(block_on(device.build(sum(2 * LIMIT))).map(drop)?);
    }
    for source in [sum(LIMIT + 1), chain(LIMIT + 1), sum(100_000)] {
        fails(block_on(device.build(source)), InvalidInput, &["nests", "16384"]);
    }
    // Only one kind goes to the limit, as the others would take lavapipe many minutes there.
    let deepest = with_body(&format!("x[0] = {}x[1];", "~".repeat(LIMIT - 8)));
    for source in [deepest, sum(1000), chain(300)] {
        match block_on(device.build(source)) {
            // A compiler may have a lower limit of its own.
            Err(error) if error.kind() == Build => {}
            built => _ = built?.kernel("deep")?,
        }
    }
    works(&stream);
    Ok(())
}
