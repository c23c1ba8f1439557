//! WGSL to MSL.
//!
//! The binding in slot `n` becomes `[[buffer(n)]]`. After the last comes a table of sizes, as a pointer in
//! MSL has no length.

use naga::back::msl::{self, BindTarget, EntryPointResources, Options, PipelineOptions};
use naga::valid::Capabilities;
use naga::{AddressSpace, ResourceBinding};

use super::command::SHARED_GRAIN;
use super::{Facts, MAX_BYTES};
use crate::common::wgsl::constants::Defines;
use crate::common::wgsl::{self, Layout, Shader, ShaderLimits, did_not_compile};
use crate::{KernelInfo, Limit, Result, SLICE_ALIGN};

/// The entries of a kernel's table of buffers.
const SLOTS: usize = 31;

/// The most bytes in a binding: whole words, whose count of bytes has 32 bits.
pub(super) const MAX_BINDING: usize = u32::MAX as usize - 3;

/// What every GPU has that macOS 13 runs on.
const ALLOWED: Capabilities = Capabilities::SHADER_FLOAT16
    .union(Capabilities::SHADER_INT16)
    .union(Capabilities::SHADER_INT64)
    .union(Capabilities::SUBGROUP)
    .union(Capabilities::SUBGROUP_BARRIER);

/// One entry point as MSL.
pub(super) struct Translation {
    pub text: String,
    /// Its name there, which differs if MSL reserves the original.
    pub function: String,
    pub table: Table,
}

/// What goes into a kernel's table of buffers, and its threadgroup memory.
pub(super) struct Table {
    pub layout: Layout,
    /// For each entry of the table of sizes, the slot whose size it is, if the kernel uses it.
    pub sized: Vec<Option<usize>>,
    /// The index and the length of each workgroup variable, which is a `threadgroup` parameter.
    pub shared: Vec<(usize, usize)>,
}

/// Each entry point by its name, or why it cannot be run.
pub(super) fn to_msl(
    code: &[u8],
    defines: &Defines,
    facts: &Facts,
) -> Result<Vec<(String, Result<Translation>)>> {
    let slots = Limit { name: "what Metal's table of buffers leaves", most: SLOTS - 1 };
    let bytes = Limit { name: "the most that WGSL addresses", most: MAX_BINDING };
    let values = Limit { name: "the limit of setBytes", most: MAX_BYTES };
    let limits = ShaderLimits {
        threads: Limit { name: "maxThreadsPerThreadgroup", most: facts.max_block[0] },
        block: Limit { name: "maxThreadsPerThreadgroup", most: facts.max_block },
        blocks: Limit { name: "the limit", most: KernelInfo::MAX_BLOCKS },
        shared: Limit { name: "maxThreadgroupMemoryLength", most: facts.max_shared },
        buffers: slots,
        uniforms: slots,
        bindings: slots,
        buffer_bytes: bytes,
        uniform_bytes: bytes,
        value_bytes: values,
        pushed_bytes: values,
        // What a Mac with an Intel or AMD GPU may want of a buffer in the `constant` address space.
        uniform_align: SLICE_ALIGN,
    };
    let all = wgsl::compile(code, defines, ALLOWED, &limits)?.into_iter();
    Ok(all.map(|(name, shader)| (name, shader.and_then(translate))).collect())
}

fn translate(shader: Shader) -> Result<Translation> {
    let Shader { module, analysis, mut layout } = shader;
    let (uses, mut sized, mut shared) = (analysis.get_entry_point(0), Vec::new(), Vec::new());
    let sizes_buffer = Some((layout.buffers.len() + layout.uniforms().len()) as msl::Slot);
    let mut resources = EntryPointResources { sizes_buffer, ..Default::default() };
    for (handle, global) in module.global_variables.iter() {
        let at = global.binding.filter(|_| !uses[handle].is_empty());
        if let Some(at @ ResourceBinding { binding, .. }) = at {
            let (buffer, mutable) =
                (Some(binding as msl::Slot), global.space != AddressSpace::Uniform);
            resources.resources.insert(at, BindTarget { buffer, mutable, ..Default::default() });
        }
        let ty = &module.types[global.ty].inner;
        if global.space == AddressSpace::WorkGroup && !uses[handle].is_empty() {
            // naga gives these no index, so Metal numbers them in order.
            let bytes = ty.size(module.to_ctx()) as usize;
            shared.push((shared.len(), bytes.next_multiple_of(SHARED_GRAIN)));
        }
        if ty.needs_host_buffer_byte_size(&module.types) {
            sized.push(at.map(|at| at.binding as usize));
        }
    }
    // naga's `arrayLength` cannot give 0: it wraps round, and the kernel would run wild.
    layout.need_an_element(false, |buffer| buffer.measured);
    let options = Options {
        lang_version: (3, 0),
        per_entry_point_map: [(layout.name.clone(), resources)].into(),
        fake_missing_bindings: false,
        bounds_check_policies: wgsl::bounds_checks(),
        // That a kernel ends is among the terms of a launch.
        force_loop_bounding: false,
        ..Options::default()
    };
    let (text, mut written) =
        msl::write_string(&module, &analysis, &options, &PipelineOptions::default())
            .map_err(did_not_compile)?;
    let function = written.entry_point_names.remove(0).map_err(did_not_compile)?;
    Ok(Translation { text, function, table: Table { layout, sized, shared } })
}
