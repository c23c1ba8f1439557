//! Builds kernels from MSL or WGSL, and reads from Metal's reflection what they take.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::command::SHARED_GRAIN;
use super::flags::{self, Flags};
use super::translate::{self, Table, Translation};
use super::{Context, Facts, MAX_BYTES, native};
use crate::common::c_types::builtin;
use crate::common::wgsl::refuse;
use crate::{
    Built, Code, KernelInfo, Language, NativeKernel, Parameter, Result, SharedMemory, SharedPointer,
};

/// What Metal says of a kernel that it has compiled.
#[derive(Clone, Default)]
pub(super) struct Reflection {
    pub name: String,
    pub max_threads: usize,
    /// Bytes of the threadgroup variables in its body.
    pub own_shared: usize,
    pub slots: Vec<Slot>,
}

/// A parameter that the host has to set. Each kind has indices of its own.
#[derive(Clone)]
#[allow(missing_docs, reason = "the variants say what their fields are")]
pub enum Slot {
    /// A pointer or a reference to `bytes` of an `MTLDataType`, in the `device` or the `constant` address
    /// space.
    Buffer { index: usize, name: String, data_type: usize, bytes: usize, writable: bool },
    /// A pointer in the `threadgroup` address space.
    Shared { index: usize, name: String },
    /// A texture, a sampler or the like, by its name.
    Other(String),
}

pub(super) struct MetalKernel {
    pub pipeline: native::Pipeline,
    pub interface: Interface,
    _context: Arc<Context>,
}

impl NativeKernel for MetalKernel {}

/// Where a launch's arguments go.
pub(super) enum Interface {
    /// Argument `n` is `[[buffer(n)]]`, if that is `declared`. The pieces of shared memory are at the
    /// threadgroup indices `shared`, which rise.
    Msl {
        declared: Vec<usize>,
        shared: Vec<usize>,
    },
    Wgsl(Box<Table>),
}

fn compile(
    device: &native::Device,
    text: &str,
    flags: Flags,
) -> Result<Vec<(Reflection, native::Pipeline)>> {
    device.compile(text, flags).map_err(|(call, failure)| failure.of_build(call))
}

/// Compiles `text` of our own, and gives the kernels called `names`.
fn compile_named<const N: usize>(
    device: &native::Device,
    text: &str,
    names: [&str; N],
) -> Result<[(Reflection, native::Pipeline); N]> {
    let mut all = compile(device, text, Flags::oldest())?;
    if let Some(name) = names.iter().find(|name| all.iter().all(|(found, _)| found.name != **name))
    {
        return Err(refuse(name, "is missing from the library that Metal compiled"));
    }
    Ok(names.map(|name| {
        all.swap_remove(all.iter().position(|(found, _)| found.name == name).expect("it is there"))
    }))
}

/// The kernels of `transfer.metal`.
pub(super) fn copiers(device: &native::Device) -> Result<[native::Pipeline; 2]> {
    let built = compile_named(device, include_str!("transfer.metal"), ["copy_bytes", "copy_words"]);
    Ok(built?.map(|(_, pipeline)| pipeline))
}

pub(super) fn build(context: &Arc<Context>, source: &Code) -> Result<Built> {
    let Context { device, facts, .. } = &**context;
    let kernel = |(info, interface), pipeline| {
        (info, Box::new(MetalKernel { pipeline, interface, _context: context.clone() }) as _)
    };
    if let Some(code) = source.form(Language::Msl) {
        let flags = Flags::read(source.options("metal"))?;
        let all = compile(device, &String::from_utf8_lossy(code), flags)?;
        let mut built = Built::default();
        for (found, pipeline) in all {
            let name = found.name.clone();
            built.add(&name, describe_msl(facts, found).map(|it| kernel(it, pipeline)))?;
        }
        return Ok(built);
    }
    flags::refuse_for_wgsl(source.options("metal"))?;
    let lacking = || source.lacks("wgsl").then("metal builds MSL or WGSL");
    let code = source.form(Language::Wgsl).ok_or_else(lacking)?;
    let mut built = Built::default();
    for (name, translation) in translate::to_msl(code, &source.defines, facts)? {
        let build = |Translation { text, function, table }| {
            let [(found, pipeline)] = compile_named(device, &text, [&function])
                .map_err(|why| refuse(&name, format_args!("failed as MSL: {why}")))?;
            Ok(kernel(describe_wgsl(table, &found)?, pipeline))
        };
        built.add(&name, translation.and_then(build))?;
    }
    Ok(built)
}

fn describe_msl(facts: &Facts, found: Reflection) -> Result<(KernelInfo, Interface)> {
    let Reflection { name, max_threads, own_shared, slots } = found;
    let (mut params, mut declarations) = (Vec::new(), Vec::new());
    let (mut declared, mut shared) = (Vec::new(), BTreeMap::new());
    for slot in slots {
        match slot {
            Slot::Buffer { index, name, data_type, bytes, writable } => {
                params.resize(params.len().max(index + 1), Parameter::Unknown);
                declarations.resize(params.len(), "unused".into());
                let type_name = type_name(data_type);
                let number = type_name.as_deref().and_then(builtin).map(|(_, number)| number);
                let by_value = !writable && (1..=MAX_BYTES).contains(&bytes);
                params[index] =
                    if by_value { Parameter::Constant(bytes, number) } else { Parameter::Buffer };
                declarations[index] = type_name.map_or(name.clone(), |of| format!("{of} {name}"));
                declared.push(index);
            }
            Slot::Shared { index, name } => {
                let declaration = format!("threadgroup {name}");
                shared.insert(index, SharedPointer { declaration, place: None });
            }
            Slot::Other(param) => {
                let why = format_args!(
                    "takes {param:?}, but an argument is a buffer, a value or shared memory"
                );
                return Err(refuse(&name, why));
            }
        }
    }
    let most = facts.max_shared.saturating_sub(own_shared) / SHARED_GRAIN * SHARED_GRAIN;
    let (shared, pointers) = shared.into_iter().unzip();
    let info = KernelInfo {
        name,
        params: Some(params),
        declarations,
        bindings: None,
        max_threads,
        max_block: facts.max_block,
        max_blocks: KernelInfo::MAX_BLOCKS,
        max_blocks_name: None,
        // A thread's position has 32 bits.
        max_grid_threads: u32::MAX as usize,
        linear_block: KernelInfo::LINEAR_BLOCK.min(max_threads).min(facts.max_block[0]).max(1),
        fixed_block: None,
        shared: SharedMemory { most, pointers: Some(pointers), grain: SHARED_GRAIN },
    };
    Ok((info, Interface::Msl { declared, shared }))
}

/// The name in MSL of an `MTLDataType`, if that is a number or a vector.
fn type_name(data_type: usize) -> Option<String> {
    // Each number is followed by its vectors of 2, 3 and 4.
    let numbers = [
        (3, "float"),
        (16, "half"),
        (29, "int"),
        (33, "uint"),
        (37, "short"),
        (41, "ushort"),
        (45, "char"),
        (49, "uchar"),
        (53, "bool"),
        (81, "long"),
        (85, "ulong"),
    ];
    numbers.into_iter().find_map(|(first, lane)| {
        let length = ["", "2", "3", "4"].get(data_type.checked_sub(first)?)?;
        Some(format!("{lane}{length}"))
    })
}

fn describe_wgsl(table: Table, found: &Reflection) -> Result<(KernelInfo, Interface)> {
    let info = table.layout.kernel_info();
    let (threads, most) = (info.max_threads, found.max_threads);
    if threads > most {
        let limit = "its pipeline's maxTotalThreadsPerThreadgroup";
        let why = format_args!("has {threads} threads in a workgroup, and {limit} is {most}");
        return Err(refuse(&info.name, why));
    }
    Ok((info, Interface::Wgsl(table.into())))
}
