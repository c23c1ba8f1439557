//! The source of the benchmark's kernels, in each language.

use crate::clock::Clock;
use crate::workload::KERNELS;

pub fn opencl(clock: Clock) -> String {
    let kernels: String = (0..KERNELS).map(|n| format!("KERNEL(busy{n})\n")).collect();
    let shared = if clock.is_shared() { "#define SHARED_CLOCK\n" } else { "" };
    format!("{shared}{}{kernels}", include_str!("busy.cl"))
}

pub fn cuda() -> String {
    (0..KERNELS).map(|n| include_str!("busy.cu").replace("busy0", &format!("busy{n}"))).collect()
}

/// The CUDA kernels, for a driver to load with no compiler installed.
pub fn ptx() -> String {
    let text = include_str!("busy.ptx");
    let (head, kernel) = text.split_at(text.find(".visible .entry").expect("it has a kernel"));
    let kernels: String =
        (0..KERNELS).map(|n| kernel.replace("busy0", &format!("busy{n}"))).collect();
    format!("{head}{kernels}")
}

pub fn wgsl() -> String {
    let kernel = |n| {
        let id = "@builtin(workgroup_id) id: vec3<u32>";
        format!("@compute @workgroup_size(1) fn busy{n}({id}) {{ if id.x == 0u {{ busy(); }} }}\n")
    };
    include_str!("busy.wgsl").to_owned() + &(0..KERNELS).map(kernel).collect::<String>()
}

/// The same kernels, for those who pass the scalars as push constants themselves.
pub fn wgsl_with_immediates() -> String {
    wgsl().replace("@group(0) @binding(1) var<uniform>", "var<immediate>")
}

pub fn msl() -> String {
    let kernels: String = (0..KERNELS).map(|n| format!("KERNEL(busy{n})\n")).collect();
    format!("{}{kernels}", include_str!("busy.metal"))
}
