//! WGSL, as far as Vulkan and Metal share it: parsing, validation and reflection.
//!
//! A kernel's interface is the bindings that its entry point uses. Buffers bind to group 0 in
//! argument order, and the scalars are the members of one uniform struct at the next binding.
#![cfg_attr(
    not(all(
        feature = "vulkan",
        feature = "metal",
        any(target_os = "macos", feature = "metal-model")
    )),
    allow(dead_code, unused_imports, reason = "each back end uses a part")
)]

mod layout;
mod reflect;
#[cfg(test)]
mod tests;

use std::fmt::Display;

pub(crate) use layout::{Binding, Layout, Limit, Member, ShaderLimits};
use naga::back::PipelineConstants;
use naga::back::pipeline_constants::process_overrides;
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{Module, ShaderStage};

use crate::{Error, ErrorKind, KernelInfo, Result};

/// What diagnostics call the source.
const PATH: &str = "wgsl";

/// One compute entry point, ready for one of naga's writers.
pub(crate) struct Shader {
    /// Holds this entry point alone, and only what it uses. Overrides have their default values.
    pub module: Module,
    pub analysis: ModuleInfo,
    pub layout: Layout,
    pub info: KernelInfo,
}

/// An access outside a buffer reads zero and writes nothing. Any other index is clamped.
pub(crate) fn bounds_checks() -> BoundsCheckPolicies {
    BoundsCheckPolicies {
        index: BoundsCheckPolicy::Restrict,
        buffer: BoundsCheckPolicy::ReadZeroSkipWrite,
        ..BoundsCheckPolicies::default()
    }
}

pub(crate) fn validator(allowed: Capabilities) -> Validator {
    let mut validator = Validator::new(ValidationFlags::all(), allowed);
    validator
        .subgroup_stages(naga::valid::ShaderStages::COMPUTE)
        .subgroup_operations(naga::valid::SubgroupOperationSet::all());
    validator
}

/// Every compute entry point of `code`, for a device with these capabilities and limits.
pub(crate) fn compile(
    code: &[u8],
    allowed: Capabilities,
    limits: &ShaderLimits,
) -> Result<Vec<Shader>> {
    let text = String::from_utf8_lossy(code);
    let module = naga::front::wgsl::parse_str(&text)
        .map_err(|error| did_not_compile(error.emit_to_string_with_path(&text, PATH)))?;
    let analysis = validator(allowed)
        .validate(&module)
        .map_err(|error| did_not_compile(error.emit_to_string_with_path(&text, PATH)))?;
    let kernels = module.entry_points.iter().filter(|entry| entry.stage == ShaderStage::Compute);
    kernels.map(|entry| single_out(&module, &analysis, &entry.name, limits)).collect()
}

fn single_out(
    all: &Module,
    analysis: &ModuleInfo,
    name: &str,
    limits: &ShaderLimits,
) -> Result<Shader> {
    let entry = Some((ShaderStage::Compute, name));
    let (module, analysis) = process_overrides(all, analysis, entry, &PipelineConstants::default())
        .map_err(|error| {
            refuse(name, format_args!("needs a default for each override: {error}"))
        })?;
    let (module, analysis) = (module.into_owned(), analysis.into_owned());
    let layout = reflect::layout(&module, &analysis)?;
    Ok(Shader { info: layout.kernel_info(limits)?, module, analysis, layout })
}

/// The error for WGSL that naga refuses, in its reader or in a writer.
pub(crate) fn did_not_compile(log: impl Display) -> Error {
    let log = log.to_string();
    Error::new(ErrorKind::Build, format_args!("the WGSL source did not compile:\n{}", log.trim()))
}

/// The error for a valid kernel that cannot be run.
pub(crate) fn refuse(kernel: &str, why: impl Display) -> Error {
    Error::new(ErrorKind::Build, format_args!("kernel {kernel:?} {why}"))
}
