//! Builds a compute pipeline for each entry point of WGSL or SPIR-V.

use std::ffi::CString;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use ash::vk;
use naga::back::spv;
use naga::proc::BoundsCheckPolicy;
use naga::valid::Capabilities;

use super::gpu::Gpu;
use super::handle::{Call, Owned};
use super::undecorate::undecorate;
use super::{atomics, spirv};
use crate::common::exit::{self, Busy};
use crate::common::wgsl::{self, Layout, Limit, Shader, ShaderLimits};
use crate::{Built, Code, ErrorKind, Language, NativeKernel, Result};

/// Where a kernel reads its scalars.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scalars {
    Pushed,
    Uniform,
    /// A storage buffer, at the uniform's binding.
    Stored,
}

pub(super) struct VkKernel {
    pub pipeline: Owned<vk::Pipeline>,
    pub interface: Owned<vk::PipelineLayout>,
    pub bindings: Owned<vk::DescriptorSetLayout>,
    pub layout: Layout,
    pub scalars: Scalars,
    /// Whether it has been launched.
    pub ran: AtomicBool,
    /// Set if we turned its scalars into push constants: the SPIR-V that reads them from memory instead,
    /// and the kernel made from that once a graph has needed it.
    unpushed: Option<(Vec<u32>, Scalars, OnceLock<Box<Self>>)>,
}

impl NativeKernel for VkKernel {}

/// SPIR-V is taken where a source has both forms, as only Vulkan can use it.
pub(super) fn build(gpu: &Arc<Gpu>, source: &Code) -> Result<Built> {
    let built = |mut info, layout: Layout, scalars, words: &[u32], unpushed: Option<_>| {
        atomics::check(words, gpu.handles.features)?;
        if !gpu.handles.features.null_descriptor {
            // A driver may round the stand-in for an empty buffer up to a word.
            layout.need_an_element(&mut info, false, |binding| binding.measured);
        }
        let unpushed = unpushed.map(|(words, scalars)| (words, scalars, OnceLock::new()));
        let pipeline = VkKernel { unpushed, ..VkKernel::new(gpu, layout, scalars, words)? };
        Ok((info, Box::new(pipeline) as Box<dyn NativeKernel>))
    };
    if let Some(code) = source.form(Language::SpirV) {
        let words: Vec<u32> = bytemuck::pod_collect_to_vec(code);
        let entries = spirv::reflect(&words, gpu.adapter.version, gpu.handles.features)?;
        let build = |(layout, pushes): (Layout, bool)| {
            let scalars = if pushes { Scalars::Pushed } else { Scalars::Uniform };
            built(layout.kernel_info(&limits(gpu, pushes))?, layout, scalars, &words, None)
        };
        return entries.into_iter().map(build).collect();
    }
    let code = source.form(Language::Wgsl).ok_or_else(|| source.lacks("wgsl"))?;
    let build = |mut shader: Shader| {
        let Some(mut pushed) = push_scalars(gpu, &shader) else {
            let words = translate(gpu, &mut shader)?;
            return built(shader.info, shader.layout, Scalars::Uniform, &words, None);
        };
        let unpushed = match store_scalars(gpu, &shader) {
            Some(mut stored) => (translate(gpu, &mut stored)?, Scalars::Stored),
            None => (translate(gpu, &mut shader)?, Scalars::Uniform),
        };
        let words = translate(gpu, &mut pushed)?;
        built(pushed.info, pushed.layout, Scalars::Pushed, &words, Some(unpushed))
    };
    wgsl::compile(code, capabilities(gpu), &limits(gpu, false))?.into_iter().map(build).collect()
}

fn limits(gpu: &Gpu, pushes: bool) -> ShaderLimits {
    let of = &gpu.adapter.limits;
    let limit = |name, most: u32| Limit { name, most: most as usize };
    let sides = |sides: [u32; 3]| sides.map(|side| side as usize);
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
        scalar_bytes: match pushes {
            true => limit("maxPushConstantsSize", of.max_push_constants_size),
            false => limit("maxUniformBufferRange", of.max_uniform_buffer_range & !15),
        },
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

/// The SPIR-V of `shader`, with bounds checks of its own: buffers share blocks of memory, and the
/// driver's checks stop only at a block's end.
fn translate(gpu: &Gpu, shader: &mut Shader) -> Result<Vec<u32>> {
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
    let Shader { module, analysis, layout, info } = shader;
    let mut words = spv::write_vec(module, analysis, &options, None);
    if let Err(spv::Error::FeatureNotImplemented(_)) = words {
        // naga cannot skip an atomic operation. WGSL also allows an index to be clamped, to an
        // element that must then be there, unless a null descriptor swallows the access.
        options.bounds_check_policies.buffer = BoundsCheckPolicy::Restrict;
        layout.need_an_element(info, gpu.handles.features.null_descriptor, |_| true);
        words = spv::write_vec(module, analysis, &options, None);
    }
    words.map(|words| undecorate(&words)).map_err(wgsl::did_not_compile)
}

/// Turns a uniform of plain numbers into push constants, which need no memory and no descriptor.
fn push_scalars(gpu: &Gpu, shader: &Shader) -> Option<Shader> {
    let most = gpu.adapter.limits.max_push_constants_size as usize;
    let fits = (1..=most).contains(&shader.layout.scalar_bytes);
    fits.then(|| move_scalars(gpu, shader, naga::AddressSpace::Immediate))?
}

/// On a driver for the CPU, turns a uniform of plain numbers into a storage buffer. If a uniform
/// steers a loop, lavapipe 22.3 compiles the kernel anew for each launch, and leaks the result.
fn store_scalars(gpu: &Gpu, shader: &Shader) -> Option<Shader> {
    let most = gpu.adapter.limits.max_per_stage_descriptor_storage_buffers as usize;
    let space = naga::AddressSpace::Storage { access: naga::StorageAccess::LOAD };
    let applies = gpu.is_software() && shader.layout.buffers.len() < most;
    applies.then(|| move_scalars(gpu, shader, space))?
}

/// `shader` with its scalars in `space`, if they are plain numbers.
fn move_scalars(gpu: &Gpu, shader: &Shader, space: naga::AddressSpace) -> Option<Shader> {
    let (mut module, uses) = (shader.module.clone(), shader.analysis.get_entry_point(0));
    for (handle, global) in module.global_variables.iter_mut() {
        if global.space == naga::AddressSpace::Uniform && !uses[handle].is_empty() {
            if !is_plain(&shader.module, global.ty) {
                return None;
            }
            global.space = space;
            global.binding.take_if(|_| space == naga::AddressSpace::Immediate);
        }
    }
    let mut validator = wgsl::validator(capabilities(gpu) | Capabilities::IMMEDIATES);
    // It fails where the source passes a pointer to the uniform, whose type would have to change.
    let analysis = validator.validate(&module).ok()?;
    Some(Shader { module, analysis, layout: shader.layout.clone(), info: shader.info.clone() })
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

impl VkKernel {
    /// What is at `binding`.
    pub fn kind(layout: &Layout, scalars: Scalars, binding: u32) -> vk::DescriptorType {
        match (binding as usize) < layout.buffers.len() || scalars == Scalars::Stored {
            true => vk::DescriptorType::STORAGE_BUFFER,
            false => vk::DescriptorType::UNIFORM_BUFFER,
        }
    }

    /// The kernel with its scalars in memory, unless its author made them push constants. The first
    /// call may compile.
    pub fn unpushed(&self) -> Result<Option<&Self>> {
        let Some((words, scalars, made)) = &self.unpushed else {
            return Ok((self.scalars != Scalars::Pushed).then_some(self));
        };
        if made.get().is_none() {
            let new = Self::new(&self.pipeline.gpu, self.layout.clone(), *scalars, words);
            exit::watch();
            // Of two that race, one is dropped.
            _ = made.set(Box::new(new?));
        }
        Ok(made.get().map(|made| &**made))
    }

    /// `words` are valid SPIR-V, with an entry point of this layout.
    fn new(gpu: &Arc<Gpu>, layout: Layout, scalars: Scalars, words: &[u32]) -> Result<Self> {
        let pushes = scalars == Scalars::Pushed;
        let (_busy, device, compute) = (Busy::enter()?, &gpu.device, vk::ShaderStageFlags::COMPUTE);
        let count = layout.buffers.len() + usize::from(layout.scalar_bytes > 0 && !pushes);
        let binding = |binding| {
            vk::DescriptorSetLayoutBinding::default()
                .binding(binding)
                .descriptor_type(Self::kind(&layout, scalars, binding))
                .descriptor_count(1)
                .stage_flags(compute)
        };
        let all: Vec<_> = (0..count as u32).map(binding).collect();
        let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&all);
        // SAFETY: the bindings are within the device's limits.
        let raw = unsafe { device.create_descriptor_set_layout(&info, None) };
        let raw = raw.call("vkCreateDescriptorSetLayout")?;
        let bindings = Owned::new(gpu, raw, ash::Device::destroy_descriptor_set_layout);

        let size = layout.scalar_bytes.next_multiple_of(4) as u32;
        let constants =
            pushes.then(|| vk::PushConstantRange::default().stage_flags(compute).size(size));
        let sets = [bindings.raw()];
        let info = vk::PipelineLayoutCreateInfo::default()
            .set_layouts(&sets)
            .push_constant_ranges(constants.as_slice());
        // SAFETY: the push constants are within the device's limits.
        let raw =
            unsafe { device.create_pipeline_layout(&info, None) }.call("vkCreatePipelineLayout")?;
        let interface = Owned::new(gpu, raw, ash::Device::destroy_pipeline_layout);

        let refused = |error: crate::Error| match error.kind() {
            ErrorKind::Driver => error.then_as(
                ErrorKind::Build,
                format_args!("the driver refused kernel {:?}", layout.name),
            ),
            _ => error,
        };
        let info = vk::ShaderModuleCreateInfo::default().code(words);
        // SAFETY: the words are naga's, or valid by the terms of `Source::spirv`.
        let raw = unsafe { device.create_shader_module(&info, None) }.call("vkCreateShaderModule");
        let module = Owned::new(gpu, raw.map_err(refused)?, ash::Device::destroy_shader_module);
        let name = CString::new(&*layout.name).expect("a name ends at its first NUL");
        let stage =
            vk::PipelineShaderStageCreateInfo::default().stage(compute).module(module.raw());
        let info = vk::ComputePipelineCreateInfo::default()
            .stage(stage.name(&name))
            .layout(interface.raw());
        // SAFETY: the module has this entry point, which uses only what the layout has.
        let made =
            unsafe { device.create_compute_pipelines(vk::PipelineCache::null(), &[info], None) };
        let made =
            made.map_err(|(_, code)| code).call("vkCreateComputePipelines").map_err(refused)?;
        let pipeline = Owned::new(gpu, made[0], ash::Device::destroy_pipeline);
        Ok(Self {
            pipeline,
            interface,
            bindings,
            layout,
            scalars,
            ran: false.into(),
            unpushed: None,
        })
    }
}
