//! WGSL, as far as Vulkan and Metal share it: parsing, validation and reflection.
//!
//! Vulkan's reader of SPIR-V shares `layout` and `constants`.
#![cfg_attr(
    not(all(
        feature = "vulkan",
        feature = "metal",
        any(target_os = "macos", feature = "metal-model")
    )),
    allow(dead_code, unused_imports, reason = "each back end uses a part")
)]

pub(crate) mod constants;
mod layout;
mod reflect;
#[cfg(test)]
mod tests;

use std::fmt::Display;

use constants::{Constant, Defines, Kind};
pub(crate) use layout::{Contents, Layout, ShaderLimits, Storage, Variable};
use naga::back::PipelineConstants;
use naga::back::pipeline_constants::{PipelineConstantError, process_overrides};
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{Module, ResourceBinding, ScalarKind, ShaderStage, TypeInner};

use crate::{Error, ErrorKind, Result};

/// What diagnostics call the source.
const PATH: &str = "wgsl";

/// One compute entry point, ready for one of naga's writers.
pub(crate) struct Shader {
    /// Holds this entry point alone. Overrides have their values, and each variable that the entry point
    /// uses is in group 0, with its slot for a binding.
    pub module: Module,
    pub analysis: ModuleInfo,
    pub layout: Layout,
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

/// Every compute entry point of `code` by its name, for a device with these capabilities and limits. One
/// that the device cannot run has the reason in its place.
pub(crate) fn compile(
    code: &[u8],
    defines: &Defines,
    allowed: Capabilities,
    limits: &ShaderLimits,
) -> Result<Vec<(String, Result<Shader>)>> {
    let text = String::from_utf8_lossy(code);
    let all = naga::front::wgsl::parse_str(&text)
        .map_err(|error| did_not_compile(error.emit_to_string_with_path(&text, PATH)))?;
    let validate = |module: &Module, allowed| {
        let checked = validator(allowed).validate(module);
        checked.map_err(|error| did_not_compile(error.emit_to_string_with_path(&text, PATH)))
    };
    // If only some entry points need what the device lacks, the others can still run.
    let (analysis, is_all_allowed) = match validate(&all, allowed) {
        Ok(analysis) => (analysis, true),
        Err(_) => (validate(&all, Capabilities::all())?, false),
    };
    let values = overrides(&all, defines)?;
    let single_out = |name: &str| {
        let entry = Some((ShaderStage::Compute, name));
        let (module, analysis) = process_overrides(&all, &analysis, entry, &values)
            .map_err(|error| override_failed(&all, name, &error))?;
        let (mut module, analysis) = (module.into_owned(), analysis.into_owned());
        if !is_all_allowed {
            validate(&module, allowed)?;
        }
        let layout = reflect::layout(&all, &module, &analysis, limits)?;
        for (handle, global) in module.global_variables.iter_mut() {
            let at = global.binding.filter(|_| !analysis.get_entry_point(0)[handle].is_empty());
            if let Some(binding) = at.and_then(|at| layout.slot(Some((at.group, at.binding)))) {
                global.binding = Some(ResourceBinding { group: 0, binding });
            }
        }
        Ok(Shader { module, analysis, layout })
    };
    let kernels = all.entry_points.iter().filter(|entry| entry.stage == ShaderStage::Compute);
    Ok(kernels.map(|entry| (entry.name.clone(), single_out(&entry.name))).collect())
}

/// The values that `defines` give the overrides of `module`.
fn overrides(module: &Module, defines: &Defines) -> Result<PipelineConstants> {
    let mut values = PipelineConstants::default();
    for (_, it) in module.overrides.iter() {
        let (Some(name), TypeInner::Scalar(scalar)) = (&it.name, &module.types[it.ty].inner) else {
            continue;
        };
        let bits = u32::from(scalar.width) * 8;
        let kind = match scalar.kind {
            ScalarKind::Bool => Kind::Bool,
            ScalarKind::Sint => Kind::Signed(bits),
            ScalarKind::Uint => Kind::Unsigned(bits),
            _ => Kind::Float(bits),
        };
        let keys = (&[name.as_str()][..], it.id.map(u32::from));
        let value = match constants::find(defines, "override", keys, kind)? {
            // An integer override has at most 32 bits, so this is exact.
            Some(Constant::Integer(whole)) => whole as f64,
            Some(Constant::Float(real)) => real,
            None => continue,
        };
        // naga knows an override that has an id by that alone.
        values.insert(it.id.map_or_else(|| name.clone(), |id| id.to_string()), value);
    }
    Ok(values)
}

fn override_failed(module: &Module, kernel: &str, error: &PipelineConstantError) -> Error {
    let PipelineConstantError::MissingValue(key) = error else {
        let causes = std::iter::successors(Some(error as &dyn std::error::Error), |it| it.source());
        let why = Vec::from_iter(causes.map(ToString::to_string)).join(": ");
        return refuse(kernel, format_args!("cannot be built with its overrides' values: {why}"));
    };
    let by_id =
        module.overrides.iter().find(|(_, it)| it.id.is_some() && it.id == key.parse().ok());
    let name = by_id.and_then(|(_, it)| it.name.as_ref()).unwrap_or(key);
    let why =
        format_args!("has no value or default for override {name:?}: add .define({name:?}, …)");
    refuse(kernel, why)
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
