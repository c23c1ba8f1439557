//! Reads an entry point's interface from naga's module.

use std::collections::HashSet;

use naga::common::wgsl::TypeContext;
use naga::valid::{GlobalUse, ModuleInfo};
use naga::{AddressSpace, ArraySize, GlobalVariable, Handle, Module, ScalarKind, Type, TypeInner};

use super::{Contents, Layout, ShaderLimits, Storage, Variable, refuse};
use crate::{Field, Number, Result};

/// The layout of the only entry point of `module`, which was singled out of the file's module, `all`.
pub(super) fn layout(
    all: &Module,
    module: &Module,
    analysis: &ModuleInfo,
    limits: &ShaderLimits,
) -> Result<Layout> {
    let (entry, uses) = (&module.entry_points[0], analysis.get_entry_point(0));
    let (mut variables, mut shared, mut names) = (Vec::new(), 0, HashSet::new());
    for (handle, global) in module.global_variables.iter().filter(|(it, _)| !uses[*it].is_empty()) {
        names.insert(&global.name);
        match global.space {
            AddressSpace::Private => {}
            // WebGPU rounds each workgroup variable up to 16 bytes when it counts them against the limit.
            AddressSpace::WorkGroup => shared += size(module, global.ty).next_multiple_of(16),
            _ => variables.push(variable(module, global, uses[handle]).ok_or_else(|| {
                let why = "but an argument is a storage buffer or a uniform";
                refuse(&entry.name, format_args!("uses {}, {why}", label(global)))
            })?),
        }
    }
    let unused = all.global_variables.iter().filter(|(_, it)| !names.contains(&it.name));
    variables.extend(unused.filter_map(|(_, global)| variable(all, global, GlobalUse::empty())));
    let block = entry.workgroup_size.map(|side| side as usize);
    Layout::new(&entry.name, block, shared, variables, limits)
}

fn label(global: &GlobalVariable) -> String {
    let name = global.name.as_deref().unwrap_or_default();
    match global.binding {
        Some(at) => format!("{name:?} at @group({}) @binding({})", at.group, at.binding),
        None => format!("{name:?}"),
    }
}

/// `global`, which the entry point `uses` in these ways, if it is one storage buffer or one uniform.
fn variable(module: &Module, global: &GlobalVariable, uses: GlobalUse) -> Option<Variable> {
    let (at, ty, used) = (global.binding?, global.ty, !uses.is_empty());
    let contents = match global.space {
        _ if matches!(module.types[ty].inner, TypeInner::BindingArray { .. }) => return None,
        AddressSpace::Storage { .. } => Contents::Storage(Storage {
            written: uses.intersects(GlobalUse::WRITE | GlobalUse::ATOMIC),
            least: least(module, ty),
            with_one: with_one(module, ty),
            measured: uses.contains(GlobalUse::QUERY),
        }),
        AddressSpace::Uniform => {
            Contents::Uniform { bytes: size(module, ty), fields: fields(module, ty) }
        }
        _ => return None,
    };
    let at = Some((at.group, at.binding));
    Some(Variable { at, label: label(global), used, numbered: used, contents })
}

fn size(module: &Module, ty: Handle<Type>) -> usize {
    module.types[ty].inner.size(module.to_ctx()) as usize
}

/// The size of a type, with no elements in its array of run-time length.
fn least(module: &Module, ty: Handle<Type>) -> usize {
    let inner = &module.types[ty].inner;
    match inner {
        TypeInner::Array { size: ArraySize::Dynamic, .. } => 0,
        TypeInner::Struct { members, .. } if inner.is_dynamically_sized(&module.types) => {
            members.last().map_or(0, |array| array.offset as usize)
        }
        _ => size(module, ty),
    }
}

/// The size of a type, with one element in its array of run-time length.
fn with_one(module: &Module, ty: Handle<Type>) -> usize {
    let inner = &module.types[ty].inner;
    match inner {
        // Without the padding at the struct's end, which a buffer need not have.
        TypeInner::Struct { members, .. } if inner.is_dynamically_sized(&module.types) => {
            members.last().map_or(0, |array| array.offset as usize + size(module, array.ty))
        }
        _ => size(module, ty),
    }
}

/// A uniform that is no struct is its own only field.
fn fields(module: &Module, ty: Handle<Type>) -> Vec<Field> {
    let field = |name: Option<String>, offset: u32, ty: Handle<Type>| {
        let number = match module.types[ty].inner {
            TypeInner::Scalar(scalar) if scalar.kind == ScalarKind::Float => Some(Number::Float),
            TypeInner::Scalar(_) => Some(Number::Integer),
            _ => None,
        };
        let (name, type_name) = (name.unwrap_or_default(), module.to_ctx().type_to_string(ty));
        Field { name, type_name, offset: offset as usize, size: size(module, ty), number }
    };
    match &module.types[ty].inner {
        TypeInner::Struct { members, .. } => {
            members.iter().map(|it| field(it.name.clone(), it.offset, it.ty)).collect()
        }
        _ => vec![field(None, 0, ty)],
    }
}
