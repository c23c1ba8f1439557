//! Reads the interface of a SPIR-V module's compute entry points.
//!
//! It looks only at declarations, so it takes any module that the driver does. naga's reader would
//! have to understand every instruction.

use std::collections::{HashMap, HashSet};

use ash::vk;
use spirv::{BuiltIn, Capability, Decoration, ExecutionMode, ExecutionModel, Op, StorageClass};

use crate::common::wgsl::{Binding, Layout, Member, refuse};
use crate::{Error, ErrorKind, Number, Result, VulkanFeatures};

/// Types nest no deeper in a valid module.
const MOST_DEPTH: u32 = 255;

#[derive(Default)]
struct Module<'a> {
    /// Types, constants and global variables, each with the operands after its result.
    declared: HashMap<u32, (Op, &'a [u32])>,
    variables: Vec<u32>,
    /// By target, member and decoration: the first operand, or 0.
    decorations: HashMap<(u32, Option<u32>, u32), u32>,
    entries: Vec<&'a [u32]>,
    modes: Vec<&'a [u32]>,
    /// The pointers whose array's length is asked for.
    measured: HashSet<u32>,
}

fn invalid(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Build, format_args!("the SPIR-V {why}"))
}

/// Each kernel's layout, and whether its scalars are push constants.
pub(super) fn reflect(words: &[u32], api: u32, has: VulkanFeatures) -> Result<Vec<(Layout, bool)>> {
    let [spirv::MAGIC_NUMBER, version, _, _, _, body @ ..] = words else {
        return Err(invalid("does not begin with a header in this machine's byte order"));
    };
    let [_, major, minor, _] = version.to_be_bytes();
    let newest = if api >= vk::API_VERSION_1_3 { 6 } else { 5 };
    if major != 1 || minor > newest {
        return Err(invalid(format_args!(
            "has version {major}.{minor}, and the limit is 1.{newest}"
        )));
    }
    let module = Module::parse(body, has)?;
    let kernels =
        module.entries.iter().filter(|entry| entry[0] == ExecutionModel::GLCompute as u32);
    kernels.map(|entry| module.layout(entry[1], &entry[2..], minor >= 4)).collect()
}

fn check(capability: u32, has: VulkanFeatures) -> Result<()> {
    let (enabled, feature) = match Capability::from_u32(capability) {
        Some(Capability::Int8) => (has.int8, "shaderInt8"),
        Some(Capability::Int16) => (has.int16, "shaderInt16"),
        Some(Capability::Int64) => (has.int64, "shaderInt64"),
        Some(Capability::Int64Atomics) => (has.any_int64_atomics(), "shaderBufferInt64Atomics"),
        Some(Capability::Float16) => (has.float16, "shaderFloat16"),
        Some(Capability::Float64) => (has.float64, "shaderFloat64"),
        Some(
            Capability::DotProduct
            | Capability::DotProductInputAll
            | Capability::DotProductInput4x8Bit
            | Capability::DotProductInput4x8BitPacked,
        ) => (has.dot_product, "shaderIntegerDotProduct"),
        Some(Capability::Kernel) => return Err(invalid("is for OpenCL, not for Vulkan")),
        _ => return Ok(()),
    };
    need(enabled, feature)
}

fn need(enabled: bool, feature: &str) -> Result<()> {
    enabled
        .then_some(())
        .ok_or_else(|| invalid(format_args!("needs {feature}, which the device lacks")))
}

impl<'a> Module<'a> {
    fn parse(mut words: &'a [u32], has: VulkanFeatures) -> Result<Self> {
        let mut module = Self::default();
        while let Some(head) = words.first() {
            let Some(([_, operands @ ..], rest)) = words.split_at_checked((head >> 16) as usize)
            else {
                return Err(invalid("is cut short in an instruction"));
            };
            words = rest;
            let Some(op) = Op::from_u32(head & 0xffff) else { continue };
            let mut decorate =
                |key, rest: &[u32]| module.decorations.insert(key, *rest.first().unwrap_or(&0));
            match (op, operands) {
                (Op::Capability, [capability]) => check(*capability, has)?,
                (Op::EntryPoint, [_, _, _, ..]) => module.entries.push(operands),
                (Op::ExecutionMode | Op::ExecutionModeId, [_, mode, ..]) => {
                    if *mode == ExecutionMode::LocalSizeId as u32 {
                        need(has.maintenance4, "maintenance4 for LocalSizeId")?;
                    }
                    module.modes.push(operands);
                }
                (Op::ArrayLength, [_, _, pointer, _]) => _ = module.measured.insert(*pointer),
                (Op::Decorate, [id, what, rest @ ..]) => _ = decorate((*id, None, *what), rest),
                (Op::MemberDecorate, [id, member, what, rest @ ..]) => {
                    decorate((*id, Some(*member), *what), rest);
                }
                (Op::Variable, [_, _, class, ..]) if *class == StorageClass::Function as u32 => {}
                (Op::Variable, [pointer, id, ..]) => {
                    module.variables.push(*id);
                    module.declared.insert(*id, (op, std::slice::from_ref(pointer)));
                }
                (_, [id, rest @ ..]) if op.is_type() => _ = module.declared.insert(*id, (op, rest)),
                (_, [_, id, rest @ ..]) if op.is_constant() => {
                    _ = module.declared.insert(*id, (op, rest))
                }
                _ => {}
            }
        }
        Ok(module)
    }

    fn get(&self, id: u32) -> (Op, &'a [u32]) {
        self.declared.get(&id).copied().unwrap_or((Op::Nop, &[]))
    }

    fn decoration(&self, id: u32, member: Option<u32>, what: Decoration) -> Option<u32> {
        self.decorations.get(&(id, member, what as u32)).copied()
    }

    /// The value of an integer constant, or its default if it can be specialised.
    fn constant(&self, id: u32) -> Option<usize> {
        let (Op::Constant | Op::SpecConstant, [value, ..]) = self.get(id) else { return None };
        Some(*value as usize)
    }

    /// The size of a type, with no elements in an array of run-time length.
    fn size(&self, id: u32, depth: u32) -> Option<usize> {
        let inner = |id: &u32| self.size(*id, depth.checked_sub(1)?);
        match self.get(id) {
            (Op::TypeInt | Op::TypeFloat, [bits, ..]) => Some(*bits as usize / 8),
            (Op::TypeBool, _) => Some(4),
            (Op::TypePointer, _) => Some(8),
            (Op::TypeRuntimeArray, _) => Some(0),
            (Op::TypeVector | Op::TypeMatrix, [part, count]) => {
                inner(part)?.checked_mul(*count as usize)
            }
            (Op::TypeArray, [element, length]) => {
                let stride = self.decoration(id, None, Decoration::ArrayStride);
                let stride = stride.map(|stride| stride as usize).or_else(|| inner(element))?;
                stride.checked_mul(self.constant(*length)?)
            }
            (Op::TypeStruct, _) => {
                let members = self.members(id, depth.checked_sub(1)?)?;
                Some(members.iter().map(|member| member.offset + member.size).max().unwrap_or(0))
            }
            _ => None,
        }
    }

    fn members(&self, id: u32, depth: u32) -> Option<Vec<Member>> {
        let (Op::TypeStruct, types) = self.get(id) else { return None };
        let mut end = 0usize;
        let member = |(index, ty): (u32, &u32)| {
            let told = |what| self.decoration(id, Some(index), what).map(|value| value as usize);
            let size = match (self.get(*ty), told(Decoration::MatrixStride)) {
                ((Op::TypeMatrix, [column, columns]), Some(stride)) => match self.get(*column) {
                    (_, [_, rows]) if told(Decoration::RowMajor).is_some() => {
                        stride * *rows as usize
                    }
                    _ => stride * *columns as usize,
                },
                _ => self.size(*ty, depth)?,
            };
            // Workgroup memory has no stated layout.
            let offset = told(Decoration::Offset).unwrap_or(end);
            end = offset.checked_add(size)?;
            let number = match self.get(*ty).0 {
                Op::TypeInt => Some(Number::Integer),
                Op::TypeFloat => Some(Number::Float),
                _ => None,
            };
            Some(Member { offset, size, number })
        };
        (0..).zip(types).map(member).collect()
    }

    /// The size of one element of the array of run-time length that ends a struct, if one does.
    fn stride(&self, id: u32) -> Option<usize> {
        let last = self.get(id).1.last().filter(|ty| self.get(**ty).0 == Op::TypeRuntimeArray)?;
        self.decoration(*last, None, Decoration::ArrayStride).map(|stride| stride as usize)
    }

    fn block(&self, function: u32) -> Option<[usize; 3]> {
        let constants = |ids: &[u32]| match *ids {
            [x, y, z] => Some([self.constant(x)?, self.constant(y)?, self.constant(z)?]),
            _ => None,
        };
        // A constant with this decoration overrides the execution mode.
        let built_in = self.decorations.iter().find(|((_, _, what), which)| {
            (*what, **which) == (Decoration::BuiltIn as u32, BuiltIn::WorkgroupSize as u32)
        });
        built_in.and_then(|((id, ..), _)| constants(self.get(*id).1)).or_else(|| {
            self.modes.iter().find_map(|mode| match **mode {
                [of, what, ref sides @ ..] if of == function => {
                    match (ExecutionMode::from_u32(what)?, sides) {
                        (ExecutionMode::LocalSize, &[x, y, z]) => {
                            Some([x, y, z].map(|side| side as usize))
                        }
                        (ExecutionMode::LocalSizeId, ids) => constants(ids),
                        _ => None,
                    }
                }
                _ => None,
            })
        })
    }

    /// `rest` is the entry point's name, and then its variables. Before SPIR-V 1.4 it does not
    /// list buffers, and all those of the module count.
    fn layout(&self, function: u32, rest: &[u32], lists_all: bool) -> Result<(Layout, bool)> {
        let name = rest.iter().flat_map(|word| word.to_le_bytes()).take_while(|byte| *byte != 0);
        let name = Vec::from_iter(name);
        let listed = rest.get(name.len() / 4 + 1..).unwrap_or_default();
        let name = String::from_utf8(name).map_err(|_| invalid("has a name that is not UTF-8"))?;
        let block = self.block(function).filter(|block| !block.contains(&0));
        let block = block.ok_or_else(|| refuse(&name, "has no constant workgroup size"))?;
        let mut layout = Layout { name: name.clone(), block, ..Layout::default() };
        let (mut buffers, mut scalars_at, mut pushes) = (Vec::new(), None, false);
        for &id in if lists_all { listed } else { &self.variables } {
            let misused = |why: &str| refuse(&name, format_args!("uses %{id}, {why}"));
            let pointer = self.get(id).1.first().map(|pointer| self.get(*pointer));
            let Some((Op::TypePointer, &[class, ty])) = pointer else { continue };
            let told = |what| self.decoration(id, None, what);
            let class = match StorageClass::from_u32(class) {
                Some(StorageClass::Uniform)
                    if self.decoration(ty, None, Decoration::BufferBlock).is_some() =>
                {
                    StorageClass::StorageBuffer
                }
                Some(StorageClass::Workgroup) => {
                    layout.shared =
                        layout.shared.saturating_add(self.size(ty, MOST_DEPTH).unwrap_or(0));
                    continue;
                }
                Some(
                    class @ (StorageClass::StorageBuffer
                    | StorageClass::Uniform
                    | StorageClass::UniformConstant
                    | StorageClass::PushConstant),
                ) => class,
                _ => continue,
            };
            let Some((members, size)) = self.members(ty, MOST_DEPTH).zip(self.size(ty, MOST_DEPTH))
            else {
                return Err(misused(
                    "but an argument is a storage buffer or part of a block of scalars",
                ));
            };
            if told(Decoration::DescriptorSet).unwrap_or(0) != 0 {
                return Err(misused("which must be in descriptor set 0"));
            }
            let binding = told(Decoration::Binding).unwrap_or(0);
            if class == StorageClass::StorageBuffer {
                let open =
                    |member| self.decoration(ty, Some(member), Decoration::NonWritable).is_none();
                let written =
                    told(Decoration::NonWritable).is_none() && (0..members.len() as u32).any(open);
                // A measured pointer that is not a variable could point to any buffer, so it counts for
                // all.
                let measured =
                    self.measured.iter().any(|it| *it == id || !self.variables.contains(it));
                let with_one = size.saturating_add(self.stride(ty).unwrap_or(0));
                buffers.push((binding, Binding { written, least: size, with_one, measured }));
            } else if layout.scalars.is_empty() {
                pushes = class == StorageClass::PushConstant;
                (layout.scalars, layout.scalar_bytes) = (members, size);
                scalars_at = (!pushes).then_some(binding);
            } else {
                return Err(misused("a second block of scalars: put them all in one"));
            }
        }
        layout.bind(&buffers, scalars_at)?;
        Ok((layout, pushes))
    }
}
