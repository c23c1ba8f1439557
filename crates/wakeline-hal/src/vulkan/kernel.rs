//! Builds a kernel for each entry point of WGSL or SPIR-V.
//!
//! A kernel has one pipeline from its build. For WGSL, two [variants](Variant) are compiled if a launch
//! comes to need them.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use naga::AddressSpace;
use naga::back::spv;
use naga::proc::BoundsCheckPolicy;
use naga::valid::Capabilities;

use super::gpu::Gpu;
use super::pipeline::{Home, Pipeline};
use super::undecorate::undecorate;
use super::{atomics, spirv, split};
use crate::common::exit;
use crate::common::wgsl::{self, Layout, Shader, ShaderLimits};
use crate::{Built, Code, KernelInfo, Language, Launch, Limit, NativeKernel, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Variant {
    /// With every uniform in memory, for a launch that cannot push the one that we made push constants:
    /// it comes from a buffer, or varies in a graph.
    Unpushed,
    /// The same, for a grid that is [split] into several dispatches.
    Split,
}

const VARIANTS: [Variant; 2] = [Variant::Unpushed, Variant::Split];

/// SPIR-V, and where it reads each uniform.
type Module = (Vec<u32>, Vec<Home>);

pub(super) struct VkKernel {
    pub layout: Layout,
    /// Whether it has been launched.
    pub ran: AtomicBool,
    /// The most blocks along the first side of one dispatch.
    pub most_blocks: usize,
    usual: Pipeline,
    /// For WGSL, what the variants are made from.
    unpushed: Option<Module>,
    variants: [OnceLock<Pipeline>; 2],
}

impl VkKernel {
    /// The variant for a launch with `blocks` along its first side, if it needs one. `is_in_memory` says
    /// whether the uniform of a number has to be read from memory.
    #[inline]
    pub fn variant(
        &self,
        blocks: usize,
        is_in_memory: impl FnOnce(usize) -> bool,
    ) -> Option<Variant> {
        if blocks > self.most_blocks {
            return Some(Variant::Split);
        }
        self.usual.pushed.is_some_and(is_in_memory).then_some(Variant::Unpushed)
    }

    /// The pipeline of a variant, or else the usual one. The first call for a variant compiles it.
    #[inline]
    pub fn pipeline(&self, variant: Option<Variant>) -> Result<&Pipeline> {
        let Some(variant) = variant else { return Ok(&self.usual) };
        let made = &self.variants[variant as usize];
        if let Some(made) = made.get() {
            return Ok(made);
        }
        let (words, homes) = self.unpushed.as_ref().expect("no launch of SPIR-V needs a variant");
        let (gpu, layout) = (&self.usual.raw.gpu, &self.layout);
        let new = match variant {
            Variant::Unpushed => Pipeline::new(gpu, layout, (words, homes), 0),
            Variant::Split => {
                let bytes = size_of::<split::Corrections>();
                Pipeline::new(gpu, layout, (&split::corrected(words), homes), bytes)
            }
        };
        exit::watch();
        // Of two that race, one is dropped.
        new.map(|new| made.get_or_init(|| new))
    }
}

impl NativeKernel for VkKernel {
    fn missing_variant(&self, launch: &Launch, [blocks, ..]: [usize; 3]) -> Option<usize> {
        let is_buffer = |uniform| Layout::is_from_buffer(launch, uniform);
        let number = self.variant(blocks, is_buffer)? as usize;
        self.variants[number].get().is_none().then_some(number)
    }

    fn compile_variant(&self, number: usize) -> Result<()> {
        self.pipeline(Some(VARIANTS[number])).map(drop)
    }
}

/// SPIR-V is taken where a source has both forms, as only Vulkan can use it.
pub(super) fn build(gpu: &Arc<Gpu>, source: &Code) -> Result<Built> {
    let (mut built, mut limits) = (Built::default(), limits(gpu));
    if let Some(code) = source.form(Language::SpirV) {
        let words: Vec<u32> = bytemuck::pod_collect_to_vec(code);
        for (name, entry) in spirv::reflect(&words, &source.defines, gpu, &limits)? {
            let build = |(layout, words): (Layout, _)| {
                let home = |is_pushed| if is_pushed { Home::Pushed } else { Home::Uniform };
                let homes = layout.uniforms().iter().map(|it| home(it.is_pushed)).collect();
                kernel(gpu, layout, &(words, homes), None)
            };
            built.add(&name, entry.and_then(build))?;
        }
        return Ok(built);
    }
    let code = source.form(Language::Wgsl).ok_or_else(|| source.lacks("wgsl"))?;
    limits.blocks.name = "the limit, with maxComputeWorkGroupCount for y and z,";
    limits.blocks.most[0] = u32::MAX as usize;
    for (name, shader) in wgsl::compile(code, &source.defines, capabilities(gpu), &limits)? {
        let build = |mut shader: Shader| {
            let (in_memory, pushed) = homes(gpu, &shader);
            let unpushed = translate(gpu, &mut shader, in_memory)?;
            let pushed = pushed.map(|homes| translate(gpu, &mut shader, homes)).transpose()?;
            let usual = pushed.unwrap_or_else(|| unpushed.clone());
            kernel(gpu, shader.layout, &usual, Some(unpushed))
        };
        built.add(&name, shader.and_then(build))?;
    }
    Ok(built)
}

fn kernel(
    gpu: &Arc<Gpu>,
    mut layout: Layout,
    (words, homes): &Module,
    unpushed: Option<Module>,
) -> Result<(KernelInfo, Box<dyn NativeKernel>)> {
    atomics::check(words, gpu.handles.features)?;
    if !gpu.handles.features.null_descriptor {
        // A driver may round the stand-in for an empty buffer up to a word.
        layout.need_an_element(false, |buffer| buffer.measured);
    }
    let kernel = VkKernel {
        usual: Pipeline::new(gpu, &layout, (words, homes), 0)?,
        layout,
        ran: false.into(),
        most_blocks: gpu.adapter.limits.max_compute_work_group_count[0] as usize,
        unpushed,
        variants: Default::default(),
    };
    Ok((kernel.layout.kernel_info(), Box::new(kernel)))
}

fn limits(gpu: &Gpu) -> ShaderLimits {
    let of = &gpu.adapter.limits;
    let limit = |name, most: u32| Limit { name, most: most as usize };
    let sides = |sides: [u32; 3]| sides.map(|side| side as usize);
    let uniform_bytes = limit("maxUniformBufferRange", of.max_uniform_buffer_range & !15);
    ShaderLimits {
        threads: limit("maxComputeWorkGroupInvocations", of.max_compute_work_group_invocations),
        block: Limit {
            name: "maxComputeWorkGroupSize",
            most: sides(of.max_compute_work_group_size),
        },
        blocks: Limit {
            name: "maxComputeWorkGroupCount",
            most: sides(of.max_compute_work_group_count),
        },
        shared: limit("maxComputeSharedMemorySize", of.max_compute_shared_memory_size),
        buffers: limit(
            "maxPerStageDescriptorStorageBuffers",
            of.max_per_stage_descriptor_storage_buffers,
        ),
        buffer_bytes: limit("maxStorageBufferRange", of.max_storage_buffer_range & !3),
        uniforms: limit(
            "maxPerStageDescriptorUniformBuffers",
            of.max_per_stage_descriptor_uniform_buffers,
        ),
        bindings: limit("maxPerStageResources", of.max_per_stage_resources),
        uniform_bytes,
        value_bytes: uniform_bytes,
        pushed_bytes: limit("maxPushConstantsSize", of.max_push_constants_size),
        uniform_align: gpu.uniform_align(),
    }
}

fn capabilities(gpu: &Gpu) -> Capabilities {
    let has = gpu.handles.features;
    let atomics =
        Capabilities::SHADER_INT64_ATOMIC_ALL_OPS | Capabilities::SHADER_INT64_ATOMIC_MIN_MAX;
    let optional = [
        (has.int16, Capabilities::SHADER_INT16),
        (has.int64, Capabilities::SHADER_INT64),
        (has.any_int64_atomics(), atomics),
        (has.float16, Capabilities::SHADER_FLOAT16),
        (has.float64, Capabilities::FLOAT64),
        (gpu.adapter.info.subgroups, Capabilities::SUBGROUP | Capabilities::SUBGROUP_BARRIER),
    ];
    let present = optional.into_iter().filter_map(|(has, capability)| has.then_some(capability));
    present.fold(Capabilities::default(), Capabilities::union)
}

/// What naga may emit. It does without the packed integer instructions that are not listed.
fn writer_capabilities(gpu: &Gpu) -> naga::FastHashSet<spv::Capability> {
    use spv::Capability::*;
    let has = gpu.handles.features;
    let listed: [(bool, &[_]); _] = [
        (true, &[Shader]),
        (has.int8, &[Int8]),
        (has.int16, &[Int16]),
        (has.int64, &[Int64]),
        (has.any_int64_atomics(), &[Int64Atomics]),
        (has.float16, &[Float16]),
        (has.float64, &[Float64]),
        (has.int16 || has.float16, &[StorageBuffer16BitAccess, UniformAndStorageBuffer16BitAccess]),
        (has.dot_product, &[DotProduct, DotProductInput4x8BitPacked]),
        (
            capabilities(gpu).contains(Capabilities::SUBGROUP),
            &[
                GroupNonUniform,
                GroupNonUniformArithmetic,
                GroupNonUniformBallot,
                GroupNonUniformQuad,
                GroupNonUniformShuffle,
                GroupNonUniformShuffleRelative,
                GroupNonUniformVote,
            ],
        ),
    ];
    listed.into_iter().filter(|(has, _)| *has).flat_map(|(_, all)| all).copied().collect()
}

/// The SPIR-V of `shader` with its uniforms in `homes`, or else all in uniform buffers. It has bounds
/// checks of its own: buffers share blocks of memory, and the driver's checks stop only at a block's end.
fn translate(gpu: &Gpu, shader: &mut Shader, mut homes: Vec<Home>) -> Result<Module> {
    let mut options = spv::Options {
        lang_version: (1, 3),
        flags: spv::WriterFlags::empty(),
        capabilities: Some(writer_capabilities(gpu)),
        bounds_check_policies: wgsl::bounds_checks(),
        // That a kernel ends is among the terms of a launch.
        force_loop_bounding: false,
        use_storage_input_output_16: false,
        ..spv::Options::default()
    };
    let moved = move_uniforms(gpu, shader, &homes);
    let (module, analysis) = match &moved {
        Some((module, analysis)) => (module, analysis),
        None => {
            homes.fill(Home::Uniform);
            (&shader.module, &shader.analysis)
        }
    };
    let mut words = spv::write_vec(module, analysis, &options, None);
    if let Err(spv::Error::FeatureNotImplemented(_)) = words {
        // naga cannot skip an atomic operation. WGSL also allows an index to be clamped, to an
        // element that must then be there, unless a null descriptor swallows the access.
        options.bounds_check_policies.buffer = BoundsCheckPolicy::Restrict;
        shader.layout.need_an_element(gpu.handles.features.null_descriptor, |_| true);
        words = spv::write_vec(module, analysis, &options, None);
    }
    words.map(|words| (undecorate(&words), homes)).map_err(wgsl::did_not_compile)
}

/// The uniforms that `shader` uses, each with its place among them.
fn uniforms(shader: &Shader) -> impl Iterator<Item = (usize, naga::Handle<naga::GlobalVariable>)> {
    let uses = shader.analysis.get_entry_point(0);
    shader.module.global_variables.iter().filter_map(move |(handle, global)| {
        let is_used = global.space == AddressSpace::Uniform && !uses[handle].is_empty();
        let slot = global.binding.filter(|_| is_used)?.binding as usize;
        Some((slot - shader.layout.buffers.len(), handle))
    })
}

/// The best homes in memory for the uniforms of `shader`, and the best of all if those differ. Only
/// uniforms of plain numbers move:
/// - On a driver for the CPU, to storage buffers. If a uniform steers a loop, lavapipe 22.3 compiles the
///   kernel anew for each launch, and leaks the result.
/// - The first that fits, to push constants, which need no memory and no descriptor.
fn homes(gpu: &Gpu, shader: &Shader) -> (Vec<Home>, Option<Vec<Home>>) {
    let (Shader { module, layout, .. }, limits) = (shader, &gpu.adapter.limits);
    let plain =
        uniforms(shader).filter(|(_, it)| is_plain(module, module.global_variables[*it].ty));
    let mut plain = Vec::from_iter(plain.map(|(place, _)| place));
    plain.sort_unstable();
    let mut in_memory = vec![Home::Uniform; layout.uniforms().len()];
    if gpu.is_software() {
        let room = limits.max_per_stage_descriptor_storage_buffers as usize - layout.buffers.len();
        plain.iter().take(room).for_each(|place| in_memory[*place] = Home::Stored);
    }
    let fits = |at: &usize| layout.uniforms()[*at].bytes <= limits.max_push_constants_size as usize;
    let pushed = plain.into_iter().find(fits).map(|place| {
        let mut homes = in_memory.clone();
        homes[place] = Home::Pushed;
        homes
    });
    (in_memory, pushed)
}

/// The module of `shader` with its uniforms in `homes`, if any has to move and all can.
fn move_uniforms(
    gpu: &Gpu,
    shader: &Shader,
    homes: &[Home],
) -> Option<(naga::Module, naga::valid::ModuleInfo)> {
    let mut module = homes.iter().any(|it| *it != Home::Uniform).then(|| shader.module.clone())?;
    for (place, handle) in uniforms(shader) {
        let global = &mut module.global_variables[handle];
        match homes[place] {
            Home::Uniform => {}
            Home::Pushed => (global.space, global.binding) = (AddressSpace::Immediate, None),
            Home::Stored => {
                global.space = AddressSpace::Storage { access: naga::StorageAccess::LOAD };
            }
        }
    }
    let mut validator = wgsl::validator(capabilities(gpu) | Capabilities::IMMEDIATES);
    // It fails where the source passes a pointer to the uniform, whose type would have to change.
    let analysis = validator.validate(&module).ok()?;
    Some((module, analysis))
}

/// Push constants cannot be indexed freely, and narrow ones need another feature.
fn is_plain(module: &naga::Module, ty: naga::Handle<naga::Type>) -> bool {
    use naga::TypeInner::{Scalar, Struct, Vector};
    match &module.types[ty].inner {
        Scalar(scalar) | Vector { scalar, .. } => scalar.width >= 4,
        Struct { members, .. } => members.iter().all(|member| is_plain(module, member.ty)),
        _ => false,
    }
}
