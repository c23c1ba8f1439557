//! Reads the interface of a SPIR-V module's compute entry points.
//!
//! It looks only at declarations and at which of them the code names, so it takes any module that the
//! driver does. naga's reader would have to understand every instruction.

use std::collections::{HashMap, HashSet};

use ash::vk;
use spirv::{BuiltIn, Capability, Decoration, ExecutionMode, ExecutionModel, Op, StorageClass};

use super::gpu::Gpu;
use super::specialise::{rebind, specialise};
use super::undecorate::{HEADER, instructions};
use crate::common::wgsl::constants::Defines;
use crate::common::wgsl::{Contents, Layout, ShaderLimits, Storage, Variable, refuse};
use crate::{Error, ErrorKind, Field, Number, Result, VulkanFeatures};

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
    /// By target and member.
    names: HashMap<(u32, Option<u32>), &'a [u32]>,
    /// The values of the integer constants.
    integers: HashMap<u32, u32>,
    /// For each function, the ids that its code may name.
    named_by: HashMap<u32, HashSet<u32>>,
}

fn invalid(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Build, format_args!("the SPIR-V {why}"))
}

/// The string that `words` begin with.
pub(super) fn text(words: &[u32]) -> String {
    let bytes = words.iter().flat_map(|word| word.to_le_bytes()).take_while(|byte| *byte != 0);
    String::from_utf8_lossy(&Vec::from_iter(bytes)).into()
}

/// A kernel's layout, and the module to make its pipeline from.
type Entry = (Layout, Vec<u32>);

/// Each kernel by its name, or why it cannot be run.
pub(super) fn reflect(
    words: &[u32],
    defines: &Defines,
    gpu: &Gpu,
    limits: &ShaderLimits,
) -> Result<Vec<(String, Result<Entry>)>> {
    let [spirv::MAGIC_NUMBER, version, _, _, _, ..] = words else {
        return Err(invalid("does not begin with a header in this machine's byte order"));
    };
    let [_, major, minor, _] = version.to_be_bytes();
    let newest = if gpu.adapter.version >= vk::API_VERSION_1_3 { 6 } else { 5 };
    if major != 1 || minor > newest {
        return Err(invalid(format_args!(
            "has version {major}.{minor}, and the limit is 1.{newest}"
        )));
    }
    let whole = instructions(words).take_while(|(_, whole)| !whole.is_empty());
    if HEADER + whole.map(|(_, whole)| whole.len()).sum::<usize>() != words.len() {
        return Err(invalid("is cut short in an instruction"));
    }
    let words = specialise(words, defines)?;
    let module = Module::parse(&words, gpu.handles.features)?;
    let kernel = |entry: &&[u32]| {
        let name = text(&entry[2..]);
        if name.contains(char::REPLACEMENT_CHARACTER) {
            return Err(invalid("has a name that is not UTF-8"));
        }
        // Before SPIR-V 1.4, an entry point does not list its buffers.
        let listed = entry.get(name.len() / 4 + 3..).unwrap_or_default();
        let listed = if minor >= 4 { listed } else { &module.variables };
        let found = module.layout(&name, entry[1], listed, limits);
        Ok((name, found.map(|(layout, slots)| (layout, rebind(&words, &slots)))))
    };
    let kernels = module.entries.iter().filter(|it| it[0] == ExecutionModel::GLCompute as u32);
    kernels.map(kernel).collect()
}

/// Those `operands` of an instruction in a function that may be the id of a variable or a function. The
/// literals of common instructions are left out, as one could equal such an id.
fn ids(op: Option<Op>, operands: &[u32]) -> &[u32] {
    let range = match op {
        Some(Op::Load | Op::ArrayLength) => 2..3,
        Some(Op::Store | Op::CopyMemory) => 0..2,
        Some(Op::Variable) => 3..4,
        Some(Op::ExtInst) => 4..operands.len(),
        Some(
            Op::Line
            | Op::Function
            | Op::CompositeExtract
            | Op::CompositeInsert
            | Op::VectorShuffle
            | Op::Switch
            | Op::BranchConditional
            | Op::LoopMerge
            | Op::SelectionMerge,
        ) => 0..0,
        _ => 0..operands.len(),
    };
    operands.get(range).unwrap_or_default()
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
    fn parse(words: &'a [u32], has: VulkanFeatures) -> Result<Self> {
        let (mut module, mut function) = (Self::default(), None);
        for (op, whole) in instructions(words) {
            let operands = &whole[1..];
            if let (Some(Op::Function), [_, id, ..]) = (op, operands) {
                function = Some(*id);
            }
            function
                .inspect(|it| module.named_by.entry(*it).or_default().extend(ids(op, operands)));
            let Some(op) = op else { continue };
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
                (Op::Name, [id, name @ ..]) => _ = module.names.insert((*id, None), name),
                (Op::MemberName, [id, member, name @ ..]) => {
                    module.names.insert((*id, Some(*member)), name);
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
                    module.declared.insert(*id, (op, rest));
                    module.evaluate(op, rest).inspect(|it| _ = module.integers.insert(*id, *it));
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

    fn name(&self, id: u32, member: Option<u32>) -> String {
        self.names.get(&(id, member)).map(|name| text(name)).unwrap_or_default()
    }

    fn constant(&self, id: u32) -> Option<usize> {
        self.integers.get(&id).map(|value| *value as usize)
    }

    /// The value of a constant, with the operations by which sizes are usually made from others.
    fn evaluate(&self, op: Op, operands: &[u32]) -> Option<u32> {
        let of = |id: &u32| self.integers.get(id).copied();
        match (op, operands) {
            (Op::Constant | Op::SpecConstant, [value, ..]) => Some(*value),
            (Op::SpecConstantOp, [op, whole, part]) if *op == Op::CompositeExtract as u32 => {
                of(self.get(*whole).1.get(*part as usize)?)
            }
            (Op::SpecConstantOp, [op, a, b]) => {
                let (a, b) = (of(a)?, of(b)?);
                match Op::from_u32(*op)? {
                    Op::IAdd => Some(a.wrapping_add(b)),
                    Op::ISub => Some(a.wrapping_sub(b)),
                    Op::IMul => Some(a.wrapping_mul(b)),
                    Op::UDiv => a.checked_div(b),
                    Op::SDiv => {
                        a.cast_signed().checked_div(b.cast_signed()).map(i32::cast_unsigned)
                    }
                    Op::ShiftLeftLogical => a.checked_shl(b),
                    Op::ShiftRightLogical => a.checked_shr(b),
                    _ => None,
                }
            }
            _ => None,
        }
    }

    /// The ids that `function` may name, by itself or through those that it calls.
    fn reached_from(&self, function: u32) -> HashSet<u32> {
        let (mut reached, mut next) = (HashSet::new(), vec![function]);
        while let Some(id) = next.pop() {
            if reached.insert(id) {
                next.extend(self.named_by.get(&id).into_iter().flatten());
            }
        }
        reached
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

    fn members(&self, id: u32, depth: u32) -> Option<Vec<Field>> {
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
            let (number, type_name) = match self.get(*ty) {
                (Op::TypeInt, [bits, 0]) => (Some(Number::Integer), format!("u{bits}")),
                (Op::TypeInt, [bits, ..]) => (Some(Number::Integer), format!("i{bits}")),
                (Op::TypeFloat, [bits, ..]) => (Some(Number::Float), format!("f{bits}")),
                _ => (None, String::new()),
            };
            Some(Field { name: self.name(id, Some(index)), type_name, offset, size, number })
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

    /// The layout of the entry point `function`, and the slot of each variable that it uses. `listed` are
    /// the variables that count towards its [numbered](crate::Bindings::numbered) list.
    fn layout(
        &self,
        name: &str,
        function: u32,
        listed: &[u32],
        limits: &ShaderLimits,
    ) -> Result<(Layout, HashMap<u32, u32>)> {
        let block = self.block(function).filter(|block| !block.contains(&0));
        let block = block.ok_or_else(|| refuse(name, "has no constant workgroup size above 0"))?;
        let (reached, mut shared) = (self.reached_from(function), 0usize);
        let (mut variables, mut addresses) = (Vec::new(), Vec::new());
        for &id in &self.variables {
            let pointer = self.get(id).1.first().map(|pointer| self.get(*pointer));
            let Some((Op::TypePointer, &[class, ty])) = pointer else { continue };
            let (told, used) = (|what| self.decoration(id, None, what), reached.contains(&id));
            let class = match StorageClass::from_u32(class) {
                Some(StorageClass::Uniform)
                    if self.decoration(ty, None, Decoration::BufferBlock).is_some() =>
                {
                    StorageClass::StorageBuffer
                }
                Some(StorageClass::Workgroup) if used => {
                    shared = shared.saturating_add(self.size(ty, MOST_DEPTH).unwrap_or(0));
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
            let [set, binding] =
                [Decoration::DescriptorSet, Decoration::Binding].map(|it| told(it).unwrap_or(0));
            let at = (class != StorageClass::PushConstant).then_some((set, binding));
            // GLSL leaves the variable of a block without a name, but not its type.
            let known_as =
                [id, ty].map(|it| self.name(it, None)).into_iter().find(|it| !it.is_empty());
            let label = match (known_as, at) {
                (_, None) => "the push constants".into(),
                (None, _) => format!("set {set}, binding {binding}"),
                (Some(name), _) => format!("{name:?} at set {set}, binding {binding}"),
            };
            match self.contents(id, ty, class) {
                Some(contents) => {
                    let numbered = used || listed.contains(&id);
                    variables.push(Variable { at, label, used, numbered, contents });
                    addresses.extend(used.then_some((id, at)));
                }
                None if used => {
                    let why = "but an argument is a storage buffer or a block of scalars";
                    return Err(refuse(name, format_args!("uses {label}, {why}")));
                }
                None => {}
            }
        }
        let layout = Layout::new(name, block, shared, variables, limits)?;
        let slots = addresses.into_iter().filter_map(|(id, at)| Some((id, layout.slot(at)?)));
        let slots = slots.collect();
        Ok((layout, slots))
    }

    /// What the variable `id` holds, if its type `ty` is one block.
    fn contents(&self, id: u32, ty: u32, class: StorageClass) -> Option<Contents> {
        let fields = self.members(ty, MOST_DEPTH).filter(|fields| !fields.is_empty())?;
        let bytes = self.size(ty, MOST_DEPTH)?;
        if class != StorageClass::StorageBuffer {
            return Some(Contents::Uniform { bytes, fields });
        }
        let is_open = |id, member| self.decoration(id, member, Decoration::NonWritable).is_none();
        let written = is_open(id, None) && (0..fields.len() as u32).any(|it| is_open(ty, Some(it)));
        // A measured pointer that is not a variable could point to any buffer, so it counts for all.
        let measured = self.measured.iter().any(|it| *it == id || !self.variables.contains(it));
        let with_one = bytes.saturating_add(self.stride(ty).unwrap_or(0));
        Some(Contents::Storage(Storage { written, least: bytes, with_one, measured }))
    }
}
