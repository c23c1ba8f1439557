//! How a kernel with bindings takes its arguments.
//!
//! Whatever groups and numbers its source has, a back end binds what the kernel uses at *slots* 0, 1, 2…:
//! first the storage buffers and then the uniforms, each in the order of their groups and bindings.

use smallvec::{SmallVec, smallvec};

use super::refuse;
use crate::{
    Argument, BindingList, Bindings, BufferBinding, Destination, Field, KernelInfo, Launch, Limit,
    Region, Result, SharedMemory, UniformBinding,
};

/// The most bindings in a list. It also keeps a mistyped binding number from asking for gigabytes.
const MOST_BINDINGS: usize = 1024;

/// What a device allows a kernel.
#[derive(Clone, Debug)]
pub(crate) struct ShaderLimits {
    /// Threads in a block.
    pub threads: Limit,
    /// Threads along each side of a block.
    pub block: Limit<[usize; 3]>,
    /// Blocks along each side of a grid.
    pub blocks: Limit<[usize; 3]>,
    /// Bytes of workgroup memory.
    pub shared: Limit,
    /// Storage buffers, uniforms, and both together.
    pub buffers: Limit,
    pub uniforms: Limit,
    pub bindings: Limit,
    /// Bytes in one storage buffer.
    pub buffer_bytes: Limit,
    /// Bytes in one uniform, in one that is given by value, and in push constants.
    pub uniform_bytes: Limit,
    pub value_bytes: Limit,
    pub pushed_bytes: Limit,
    /// See [`Bindings::uniform_align`].
    pub uniform_align: usize,
}

/// A group and a binding. Push constants have none.
pub(crate) type Address = Option<(u32, u32)>;

/// A storage buffer or a uniform, as a source declares it.
pub(crate) struct Variable {
    pub at: Address,
    /// What errors call it.
    pub label: String,
    /// Whether the entry point uses it.
    pub used: bool,
    /// Whether it counts towards the [numbered](Bindings::numbered) list. One that is used always does.
    pub numbered: bool,
    pub contents: Contents,
}

pub(crate) enum Contents {
    Storage(Storage),
    Uniform { bytes: usize, fields: Vec<Field> },
}

/// What a kernel does with one storage buffer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Storage {
    /// Whether the kernel has a statement that writes it.
    pub written: bool,
    /// The size of its type, without any array of run-time length.
    pub least: usize,
    /// The size of its type, with one element in such an array.
    pub with_one: usize,
    /// Whether the kernel asks for the length of that array.
    pub measured: bool,
}

/// The interface of one entry point.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub name: String,
    /// The workgroup size.
    pub block: [usize; 3],
    /// The storage buffers that the kernel uses.
    pub buffers: Vec<Storage>,
    /// What the source calls each slot.
    addresses: Vec<Address>,
    bindings: Bindings,
    blocks: Limit<[usize; 3]>,
    most_shared: usize,
}

impl Layout {
    /// The layout of an entry point with `shared` bytes of workgroup memory, whose file declares
    /// `variables`. Fails if it is past one of the limits.
    pub fn new(
        name: &str,
        block: [usize; 3],
        shared: usize,
        mut variables: Vec<Variable>,
        limits: &ShaderLimits,
    ) -> Result<Self> {
        variables.sort_by_key(|it| (it.at.is_none(), it.at));
        let (buffers, uniforms) = in_use(name, &variables)?;
        let within = |has: usize, what: &str, Limit { name: limit, most }| match has > most {
            true => Err(refuse(name, format_args!("has {has} {what}, and {limit} is {most}"))),
            false => Ok(()),
        };
        let ours = |most| Limit { name: "the limit", most };
        let threads = block.iter().fold(1, |all: usize, side| all.saturating_mul(*side));
        let in_memory = uniforms.iter().filter(|it| it.at.is_some()).count();
        within(threads, "threads in a workgroup", limits.threads)?;
        within(shared, "bytes of workgroup memory", limits.shared)?;
        within(buffers.len(), "buffers", limits.buffers)?;
        within(in_memory, "uniforms", limits.uniforms)?;
        within(buffers.len() + in_memory, "bindings", limits.bindings)?;
        within(buffers.len() + in_memory, "bindings", ours(MOST_BINDINGS))?;
        let Limit { name: limit, most } = limits.block;
        if block.iter().zip(most).any(|(side, most)| *side > most) {
            let why = format_args!("has a workgroup of {block:?}, and {limit} is {most:?}");
            return Err(refuse(name, why));
        }

        let buffer = |(index, (variable, storage)): (u16, &(&Variable, Storage))| {
            let (label, Storage { written, least, .. }) = (variable.label.clone(), *storage);
            BufferBinding { label, index: Some(index), written, least, empty: least == 0 }
        };
        let used = BindingList {
            buffers: (0..).zip(&buffers).map(buffer).collect(),
            uniforms: (0..).zip(&uniforms).filter_map(|(at, it)| it.uniform(Some(at))).collect(),
        };
        for UniformBinding { label, bytes, fields, is_pushed, .. } in &used.uniforms {
            let limit = if *is_pushed { limits.pushed_bytes } else { limits.uniform_bytes };
            within(*bytes, &format!("bytes in {label}"), limit)?;
            within(fields.len(), &format!("fields in {label}"), ours(u16::MAX.into()))?;
        }
        let (storages, buffers): (Vec<_>, Vec<_>) = buffers.into_iter().unzip();
        let addresses = Vec::from_iter(storages.into_iter().chain(uniforms).map(|it| it.at));
        let bindings = Bindings {
            numbered: numbered(&variables, &used, &addresses),
            declared: declared(&variables, &used),
            used,
            buffer_bytes: limits.buffer_bytes,
            value_bytes: limits.value_bytes,
            uniform_align: limits.uniform_align,
        };
        let (blocks, most_shared) = (limits.blocks, limits.shared.most);
        Ok(Self { name: name.into(), block, buffers, addresses, bindings, blocks, most_shared })
    }

    /// What launches are checked against.
    pub fn kernel_info(&self) -> KernelInfo {
        KernelInfo {
            name: self.name.clone(),
            params: None,
            declarations: Vec::new(),
            bindings: Some(Box::new(self.bindings.clone())),
            max_threads: self.block.iter().product(),
            max_block: self.block,
            max_blocks: self.blocks.most,
            max_blocks_name: Some(self.blocks.name),
            // Thread indices have 32 bits.
            max_grid_threads: u32::MAX as usize,
            linear_block: self.block[0],
            fixed_block: Some(self.block),
            // The source sizes its own workgroup memory. A launch may still ask for what another
            // form of the kernel needs.
            shared: SharedMemory::up_to(self.most_shared),
        }
    }

    /// The uniforms that the kernel uses. Their slots follow those of the buffers.
    #[inline]
    pub fn uniforms(&self) -> &[UniformBinding] {
        &self.bindings.used.uniforms
    }

    /// The slot of the variable `at` this address, if the kernel uses one there.
    pub fn slot(&self, at: Address) -> Option<u32> {
        self.addresses.iter().position(|it| *it == at).map(|slot| slot as u32)
    }

    /// Has a launch refuse a `chosen` buffer that has no room for one element of its array. With
    /// `or_empty`, a buffer that could be empty still can.
    pub fn need_an_element(&mut self, or_empty: bool, chosen: impl Fn(&Storage) -> bool) {
        let all = self.buffers.iter().zip(&mut self.bindings.used.buffers);
        for (storage, BufferBinding { least, empty, .. }) in all.filter(|(it, _)| chosen(it)) {
            (*least, *empty) = (storage.with_one, *empty && or_empty);
        }
    }

    /// The memory that `launch` gives each slot. `None` is an empty buffer, or a uniform given by value.
    #[inline]
    pub fn regions<'a>(&self, launch: &'a Launch) -> SmallVec<[Option<&'a Region>; 8]> {
        let mut regions = smallvec![None; self.addresses.len()];
        for (arg, to) in launch.args.iter().zip(&launch.destinations) {
            match *to {
                Destination::Storage(at) => regions[usize::from(at)] = arg.region(),
                Destination::Uniform(at) => {
                    regions[self.buffers.len() + usize::from(at)] = arg.region();
                }
                Destination::Field(..) | Destination::Nowhere => {}
            }
        }
        regions
    }

    /// Whether `launch` gives the `uniform` of this number from a buffer.
    #[inline]
    pub fn is_from_buffer(launch: &Launch, uniform: usize) -> bool {
        let place =
            launch.destinations.iter().position(|to| *to == Destination::Uniform(uniform as u16));
        place.is_some_and(|place| launch.args[place].region().is_some())
    }

    /// Writes the values that `launch` gives the `uniform` of this number to the start of `to`. Padding is
    /// left as it is.
    #[inline]
    pub fn pack(&self, launch: &Launch, uniform: usize, to: &mut [u8]) {
        let fields = &self.uniforms()[uniform].fields;
        for (arg, destination) in launch.args.iter().zip(&launch.destinations) {
            let Argument::Scalar { bytes, .. } = arg else { continue };
            let offset = match *destination {
                Destination::Uniform(at) if usize::from(at) == uniform => 0,
                Destination::Field(at, field) if usize::from(at) == uniform => {
                    fields[usize::from(field)].offset
                }
                _ => continue,
            };
            to[offset..][..bytes.len()].copy_from_slice(bytes);
        }
    }
}

impl Variable {
    /// Its entry in a list, if it is a uniform.
    fn uniform(&self, index: Option<u16>) -> Option<UniformBinding> {
        let Contents::Uniform { bytes, fields } = &self.contents else { return None };
        let (label, is_pushed) = (self.label.clone(), self.at.is_none());
        Some(UniformBinding { label, index, bytes: *bytes, fields: fields.clone(), is_pushed })
    }

    fn is_storage(&self) -> bool {
        matches!(self.contents, Contents::Storage(_))
    }
}

/// The entry for a buffer that the kernel does not use, which may therefore be any.
fn unused_buffer(label: String) -> BufferBinding {
    BufferBinding { label, index: None, written: false, least: 0, empty: true }
}

/// The storage buffers and the uniforms that a kernel uses.
type InUse<'a> = (Vec<(&'a Variable, Storage)>, Vec<&'a Variable>);

/// Picks them from sorted `variables`. SPIR-V may view one buffer as several types, which count as one.
fn in_use<'a>(kernel: &str, variables: &'a [Variable]) -> Result<InUse<'a>> {
    let (mut buffers, mut uniforms) = (Vec::new(), Vec::new());
    let used = Vec::from_iter(variables.iter().filter(|it| it.used));
    for views in used.chunk_by(|a, b| a.at == b.at) {
        let merge = |all: Storage, view: &&Variable| match view.contents {
            Contents::Storage(new) => Some(Storage {
                written: all.written || new.written,
                least: all.least.max(new.least),
                with_one: all.with_one.max(new.with_one),
                measured: all.measured || new.measured,
            }),
            Contents::Uniform { .. } => None,
        };
        match (views.iter().try_fold(Storage::default(), merge), views) {
            (Some(storage), _) => buffers.push((views[0], storage)),
            (None, [uniform]) => uniforms.push(*uniform),
            (None, _) => {
                let (a, b) = (&views[0].label, &views[1].label);
                let why = format_args!("uses {a} and {b}, but only buffers may share a binding");
                return Err(refuse(kernel, why));
            }
        }
    }
    Ok((buffers, uniforms))
}

/// See [`Bindings::numbered`]. `addresses` are those of the slots.
fn numbered(
    variables: &[Variable],
    used: &BindingList,
    addresses: &[Address],
) -> Option<BindingList> {
    let (mut count, mut uniform) = (0, None);
    for variable in variables.iter().filter(|it| it.numbered) {
        // They are sorted, so nothing may follow the uniform.
        count = match (variable.at, uniform) {
            (Some((0, at)), None) if variable.is_storage() => (at as usize).saturating_add(1),
            (Some((0, at)), None) if at as usize >= count => at as usize,
            (None, None) => count,
            _ => return None,
        };
        uniform = (!variable.is_storage()).then_some(variable);
    }
    let uniforms = Vec::from_iter(uniform.and_then(|it| it.uniform(it.used.then_some(0))));
    let is_same = count == used.buffers.len() && uniforms.len() == used.uniforms.len();
    let buffer = |binding| {
        let slot = addresses.iter().position(|at| *at == Some((0, binding)));
        let found = slot.and_then(|slot| used.buffers.get(slot)).cloned();
        found.unwrap_or_else(|| unused_buffer(format!("the unused binding {binding}")))
    };
    (count <= MOST_BINDINGS && !is_same)
        .then(|| BindingList { buffers: (0..count as u32).map(buffer).collect(), uniforms })
}

/// See [`Bindings::declared`].
fn declared(variables: &[Variable], used: &BindingList) -> Option<BindingList> {
    let is_shared = variables.windows(2).any(|pair| pair[0].at == pair[1].at);
    if is_shared || variables.len() > MOST_BINDINGS || variables.iter().all(|it| it.used) {
        return None;
    }
    let (mut buffers, mut uniforms) = (used.buffers.iter().cloned(), used.uniforms.iter().cloned());
    let mut all = BindingList::default();
    for variable in variables {
        match (variable.is_storage(), variable.used) {
            (true, true) => all.buffers.extend(buffers.next()),
            (true, false) => all.buffers.push(unused_buffer(variable.label.clone())),
            (false, true) => all.uniforms.extend(uniforms.next()),
            (false, false) => all.uniforms.extend(variable.uniform(None)),
        }
    }
    Some(all)
}
