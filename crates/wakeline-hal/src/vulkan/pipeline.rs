//! The driver's objects for one variant of a kernel.

use std::ffi::CString;
use std::sync::Arc;

use ash::vk;

use super::gpu::Gpu;
use super::handle::{Call, Owned};
use crate::common::exit::Busy;
use crate::common::wgsl::Layout;
use crate::{ErrorKind, Result};

/// Where a kernel reads one of its uniforms.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Home {
    /// In push constants. Its slot has no descriptor.
    Pushed,
    Uniform,
    /// In a storage buffer.
    Stored,
}

pub(super) struct Pipeline {
    pub raw: Owned<vk::Pipeline>,
    pub interface: Owned<vk::PipelineLayout>,
    pub set_layout: Owned<vk::DescriptorSetLayout>,
    /// The slots that have a descriptor, with its type.
    pub descriptors: Vec<(u32, vk::DescriptorType)>,
    /// The uniform that is in push constants, by its place among the uniforms.
    pub pushed: Option<usize>,
}

impl Pipeline {
    /// `words` are valid SPIR-V, with an entry point of this layout whose uniforms are in `homes`. If none
    /// of those is pushed, it may have `other_bytes` of other push constants.
    pub fn new(
        gpu: &Arc<Gpu>,
        layout: &Layout,
        (words, homes): (&[u32], &[Home]),
        other_bytes: usize,
    ) -> Result<Self> {
        use vk::DescriptorType as Type;
        let (_busy, device, compute) = (Busy::enter()?, &gpu.device, vk::ShaderStageFlags::COMPUTE);
        let all = layout.buffers.iter().map(|_| &Home::Stored).chain(homes);
        let descriptor = |(slot, home): (u32, &Home)| match home {
            Home::Pushed => None,
            Home::Uniform => Some((slot, Type::UNIFORM_BUFFER)),
            Home::Stored => Some((slot, Type::STORAGE_BUFFER)),
        };
        let descriptors = Vec::from_iter((0..).zip(all).filter_map(descriptor));
        let binding = |&(slot, ty): &(u32, Type)| {
            vk::DescriptorSetLayoutBinding::default()
                .binding(slot)
                .descriptor_type(ty)
                .descriptor_count(1)
                .stage_flags(compute)
        };
        let bindings = Vec::from_iter(descriptors.iter().map(binding));
        let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
        // SAFETY: the bindings are within the device's limits.
        let raw = unsafe { device.create_descriptor_set_layout(&info, None) };
        let raw = raw.call("vkCreateDescriptorSetLayout")?;
        let set_layout = Owned::new(gpu, raw, ash::Device::destroy_descriptor_set_layout);

        let pushed = homes.iter().position(|home| *home == Home::Pushed);
        let size = pushed.map_or(other_bytes, |at| layout.uniforms()[at].bytes).next_multiple_of(4);
        let constants = (size > 0)
            .then(|| vk::PushConstantRange::default().stage_flags(compute).size(size as u32));
        let sets = [set_layout.raw()];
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
        // SAFETY: the words are our own, or valid by the terms of `Source::spirv`.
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
        let raw = Owned::new(gpu, made[0], ash::Device::destroy_pipeline);
        Ok(Self { raw, interface, set_layout, descriptors, pushed })
    }
}
