//! Reads an entry point's interface from naga's module.

use naga::valid::{GlobalUse, ModuleInfo};
use naga::{AddressSpace, ArraySize, Handle, Module, ScalarKind, Type, TypeInner};

use super::{Binding, Layout, Member, refuse};
use crate::{Number, Result};

/// The layout of the module's only entry point.
pub(super) fn layout(module: &Module, analysis: &ModuleInfo) -> Result<Layout> {
    let (entry, uses) = (&module.entry_points[0], analysis.get_entry_point(0));
    let (name, block) = (&entry.name, entry.workgroup_size.map(|side| side as usize));
    let mut layout = Layout { name: name.clone(), block, ..Layout::default() };
    let (mut buffers, mut scalars_at) = (Vec::new(), None);
    for (handle, global) in module.global_variables.iter() {
        if uses[handle].is_empty() {
            continue;
        }
        let variable = global.name.as_deref().unwrap_or_default();
        let misused = |why: &str| Err(refuse(name, format_args!("uses {variable:?}, {why}")));
        let single = !matches!(module.types[global.ty].inner, TypeInner::BindingArray { .. });
        match (global.space, &global.binding) {
            (AddressSpace::Private, _) => {}
            // WebGPU rounds each workgroup variable up to 16 bytes when it counts them against the limit.
            (AddressSpace::WorkGroup, _) => {
                layout.shared += size(module, global.ty).next_multiple_of(16);
            }
            (_, Some(at)) if at.group != 0 => return misused("which must be in @group(0)"),
            (AddressSpace::Storage { .. }, Some(at)) if single => {
                let binding = Binding {
                    written: uses[handle].intersects(GlobalUse::WRITE | GlobalUse::ATOMIC),
                    least: least(module, global.ty),
                    with_one: with_one(module, global.ty),
                    measured: uses[handle].contains(GlobalUse::QUERY),
                };
                buffers.push((at.binding, binding));
            }
            (AddressSpace::Uniform, Some(at)) if single => {
                if scalars_at.replace(at.binding).is_some() {
                    return misused("a second uniform: put all its scalars in one struct");
                }
                layout.scalars = members(module, global.ty);
                layout.scalar_bytes = size(module, global.ty);
            }
            _ => return misused("but an argument is a storage buffer or part of a uniform"),
        }
    }
    layout.bind(&buffers, scalars_at)?;
    Ok(layout)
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

/// A uniform that is no struct is its own only member.
fn members(module: &Module, ty: Handle<Type>) -> Vec<Member> {
    let member = |offset: u32, ty: Handle<Type>| {
        let number = match module.types[ty].inner {
            TypeInner::Scalar(scalar) if scalar.kind == ScalarKind::Float => Some(Number::Float),
            TypeInner::Scalar(_) => Some(Number::Integer),
            _ => None,
        };
        Member { offset: offset as usize, size: size(module, ty), number }
    };
    match &module.types[ty].inner {
        TypeInner::Struct { members, .. } => {
            members.iter().map(|field| member(field.offset, field.ty)).collect()
        }
        _ => vec![member(0, ty)],
    }
}
