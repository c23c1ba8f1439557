//! The optional features of a physical device.

use ash::{ext, vk};

use super::instance;
use crate::{DeviceInfo, VulkanFeatures};

/// What a device offers. A device of our own enables all of `features`.
pub(super) struct Offered {
    pub features: VulkanFeatures,
    /// The driver's answers. Only their flags may be read, as their chain is gone.
    pub has11: vk::PhysicalDeviceVulkan11Features<'static>,
    pub has12: vk::PhysicalDeviceVulkan12Features<'static>,
    /// Whether storage and uniform buffers can hold 16-bit values.
    pub words: bool,
    /// Whether they can hold 8-bit values.
    pub bytes: bool,
}

pub(super) fn every(flags: &[vk::Bool32]) -> bool {
    !flags.contains(&vk::FALSE)
}

impl Offered {
    /// `physical` is one of the instance's, with this version of Vulkan, which is at least 1.2, and
    /// these extensions.
    pub fn query(
        instance: &ash::Instance,
        physical: vk::PhysicalDevice,
        version: u32,
        extensions: &[vk::ExtensionProperties],
    ) -> Self {
        let mut has11 = vk::PhysicalDeviceVulkan11Features::default();
        let mut has12 = vk::PhysicalDeviceVulkan12Features::default();
        let mut robust = vk::PhysicalDeviceRobustness2FeaturesEXT::default();
        let mut all =
            vk::PhysicalDeviceFeatures2::default().push_next(&mut has11).push_next(&mut has12);
        if instance::has(extensions, ext::robustness2::NAME) {
            all = all.push_next(&mut robust);
        }
        // SAFETY: the device is the instance's, and knows each structure in the chain.
        unsafe { instance.get_physical_device_features2(physical, &mut all) };
        let has10 = all.features;
        let (words, bytes) = (
            every(&[
                has11.storage_buffer16_bit_access,
                has11.uniform_and_storage_buffer16_bit_access,
            ]),
            every(&[
                has12.storage_buffer8_bit_access,
                has12.uniform_and_storage_buffer8_bit_access,
            ]),
        );
        let is13 = version >= vk::API_VERSION_1_3;
        let features = VulkanFeatures {
            int8: bytes && every(&[has12.shader_int8]),
            int16: words && every(&[has10.shader_int16]),
            int64: every(&[has10.shader_int64]),
            int64_atomics: every(&[
                has10.shader_int64,
                has12.shader_buffer_int64_atomics,
                has12.shader_shared_int64_atomics,
            ]),
            int64_buffer_atomics: every(&[has10.shader_int64, has12.shader_buffer_int64_atomics]),
            float16: words && every(&[has12.shader_float16]),
            float64: every(&[has10.shader_float64]),
            dot_product: is13,
            maintenance4: is13,
            null_descriptor: every(&[robust.null_descriptor]),
        };
        Self { features, has11, has12, words, bytes }
    }
}

/// Makes `info` tell of the optional types that kernels have with `features` enabled.
pub(super) fn claim(info: &mut DeviceInfo, features: VulkanFeatures) {
    (info.float16, info.float64) = (features.float16, features.float64);
    info.int64_atomics = features.any_int64_atomics();
}

/// Whether compute shaders have all the operations on subgroups that WGSL has, which come as one
/// extension there.
pub(super) fn has_subgroups(of: &vk::PhysicalDeviceVulkan11Properties<'_>) -> bool {
    use vk::SubgroupFeatureFlags as Can;
    let moves = Can::SHUFFLE | Can::SHUFFLE_RELATIVE | Can::QUAD;
    let all = Can::BASIC | Can::VOTE | Can::ARITHMETIC | Can::BALLOT | moves;
    of.subgroup_supported_stages.contains(vk::ShaderStageFlags::COMPUTE)
        && of.subgroup_supported_operations.contains(all)
}
