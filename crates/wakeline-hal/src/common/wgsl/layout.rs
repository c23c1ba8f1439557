//! How a kernel with bindings takes its arguments.

use super::refuse;
use crate::{Argument, KernelInfo, Number, Parameter, Region, Result, SharedMemory};

/// A limit of the device, with the name that its driver's documentation gives it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limit<T = usize> {
    pub name: &'static str,
    pub most: T,
}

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
    /// Buffer arguments.
    pub buffers: Limit,
    /// Bytes in one buffer argument.
    pub buffer_bytes: Limit,
    /// Bytes in the struct of scalars.
    pub scalar_bytes: Limit,
}

/// The interface of one entry point.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Layout {
    pub name: String,
    /// The workgroup size.
    pub block: [usize; 3],
    /// Bytes of workgroup memory.
    pub shared: usize,
    /// Bindings 0, 1, 2… of group 0. One that the kernel skips still takes an argument.
    pub buffers: Vec<Binding>,
    /// The members of the uniform struct, which is at binding `buffers.len()`.
    pub scalars: Vec<Member>,
    /// The struct's size, or 0 if there is none.
    pub scalar_bytes: usize,
}

/// One buffer of a kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Binding {
    /// Whether the kernel has a statement that writes it.
    pub written: bool,
    /// The size of its type, without any array of run-time length.
    pub least: usize,
    /// The size of its type, with one element in such an array.
    pub with_one: usize,
    /// Whether the kernel asks for the length of that array.
    pub measured: bool,
}

/// One scalar of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    pub offset: usize,
    pub size: usize,
    pub number: Option<Number>,
}

impl Layout {
    /// What launches are checked against. Fails if the kernel is past one of the limits.
    pub fn kernel_info(&self, limits: &ShaderLimits) -> Result<KernelInfo> {
        let Self { name, block, .. } = self;
        let threads = block.iter().fold(1, |all: usize, side| all.saturating_mul(*side));
        for (has, what, Limit { name: limit, most }) in [
            (threads, "threads in a workgroup", limits.threads),
            (self.shared, "bytes of workgroup memory", limits.shared),
            (self.buffers.len(), "buffers", limits.buffers),
            (self.scalar_bytes, "bytes of scalars", limits.scalar_bytes),
        ] {
            if has > most {
                return Err(refuse(name, format_args!("has {has} {what}, and {limit} is {most}")));
            }
        }
        let Limit { name: limit, most } = limits.block;
        if block.iter().zip(most).any(|(side, most)| *side > most) {
            let why = format_args!("has a workgroup of {block:?}, and {limit} is {most:?}");
            return Err(refuse(name, why));
        }
        let Limit { name: limit, most } = limits.buffer_bytes;
        let buffer = |&Binding { written, least, .. }| Parameter::Binding {
            written,
            least,
            empty: least == 0,
            most,
            limit,
        };
        let scalar = |&Member { size, number, .. }| Parameter::Member {
            size,
            number,
            whole: self.scalar_bytes,
        };
        let params = self.buffers.iter().map(buffer).chain(self.scalars.iter().map(scalar));
        Ok(KernelInfo {
            name: name.clone(),
            params: Some(params.collect()),
            declarations: Vec::new(),
            max_threads: threads,
            max_block: *block,
            max_blocks: limits.blocks.most,
            max_blocks_name: Some(limits.blocks.name),
            // Thread indices have 32 bits.
            max_grid_threads: u32::MAX as usize,
            linear_block: block[0],
            fixed_block: Some(*block),
            // The source sizes its own workgroup memory. A launch may still ask for what another
            // form of the kernel needs.
            shared: SharedMemory::up_to(limits.shared.most),
        })
    }

    /// Makes `info` refuse a `chosen` buffer that has no room for one element of its array. With
    /// `or_empty`, a buffer that could be empty still can.
    pub fn need_an_element(
        &self,
        info: &mut KernelInfo,
        or_empty: bool,
        chosen: impl Fn(&Binding) -> bool,
    ) {
        let params = info.params.iter_mut().flatten();
        for (binding, param) in self.buffers.iter().zip(params).filter(|(it, _)| chosen(it)) {
            if let Parameter::Binding { least, empty, .. } = param {
                (*least, *empty) = (binding.with_one, *empty && or_empty);
            }
        }
    }

    /// The buffers among checked arguments, in the order of their bindings. `None` is empty.
    pub fn regions(args: &[Argument]) -> impl Iterator<Item = Option<&Region>> {
        args.iter().filter(|arg| matches!(arg, Argument::Buffer { .. })).map(Argument::region)
    }

    /// Writes the scalars among checked arguments into `to`, which has
    /// [`scalar_bytes`](Self::scalar_bytes). Padding is left as it is.
    pub fn pack(&self, args: &[Argument], to: &mut [u8]) {
        let scalars = args.iter().filter_map(|arg| match arg {
            Argument::Scalar { bytes, .. } => Some(bytes),
            Argument::Buffer { .. } => None,
        });
        for (member, bytes) in self.scalars.iter().zip(scalars) {
            // A value that stands for the whole struct has any padding before its first member too.
            let offset = if bytes.len() == self.scalar_bytes { 0 } else { member.offset };
            to[offset..][..bytes.len()].copy_from_slice(bytes);
        }
    }

    /// Places buffers, given with their binding numbers, and the binding of the scalars.
    pub fn bind(&mut self, buffers: &[(u32, Binding)], scalars_at: Option<u32>) -> Result<()> {
        let after = buffers.iter().map(|(at, _)| *at as usize + 1).max().unwrap_or(0);
        let count = scalars_at.map_or(after, |at| at as usize);
        if count < after {
            let last = after - 1;
            let why = format_args!(
                "has its uniform at binding {count}, which must come after its last buffer, at {last}"
            );
            return Err(refuse(&self.name, why));
        }
        if count > MAX_BINDINGS {
            let why = format_args!("has {count} buffers, and the limit is {MAX_BINDINGS}");
            return Err(refuse(&self.name, why));
        }
        self.buffers = vec![Binding::default(); count];
        for (at, new) in buffers {
            let old = &mut self.buffers[*at as usize];
            *old = Binding {
                written: old.written || new.written,
                least: old.least.max(new.least),
                with_one: old.with_one.max(new.with_one),
                measured: old.measured || new.measured,
            };
        }
        Ok(())
    }
}

/// Keeps a mistyped binding number from asking for gigabytes of layout.
const MAX_BINDINGS: usize = 1024;
