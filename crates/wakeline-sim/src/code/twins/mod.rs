//! Native twins of the project's kernels, and what they are given to run with.

mod generate;
mod kernels;

use std::cell::Cell;

use bytemuck::Pod;

use crate::bytes::Region;
use crate::rules::DOING;

#[derive(Clone, Copy)]
pub enum Parameter {
    Pointer,
    Bytes(usize),
}

impl Parameter {
    pub fn size(self) -> usize {
        if let Self::Bytes(size) = self { size } else { 8 }
    }

    pub fn address(self, bytes: &[u8]) -> Option<usize> {
        matches!(self, Self::Pointer).then(|| bytemuck::pod_read_unaligned(bytes))
    }
}

pub struct Twin {
    name: &'static str,
    pub parameters: &'static [Parameter],
    run: fn(&Launch),
}

/// The twin of an entry. C++ mangling and a number at the end of the name make no difference.
pub fn find(entry: &str, sizes: &[usize]) -> &'static Twin {
    let plain = unmangled(entry).unwrap_or(entry);
    let names = [plain, plain.trim_end_matches(|c: char| c.is_ascii_digit())];
    let named =
        || kernels::ALL.iter().chain(generate::ALL).filter(|twin| names.contains(&twin.name));
    require!(named().count() > 0, "kernel {entry:?} has no native twin in code/twins");
    let fits = |twin: &&Twin| twin.parameters.iter().map(|it| it.size()).eq(sizes.iter().copied());
    named().find(fits).unwrap_or_else(|| {
        breach!("kernel {entry:?} has parameters of {sizes:?} bytes, which its twin does not")
    })
}

fn unmangled(entry: &str) -> Option<&str> {
    let rest = entry.strip_prefix("_Z")?;
    let (len, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit())?);
    rest.get(..len.parse().ok()?)
}

pub enum Argument {
    Bytes(Vec<u8>),
    Memory(Region),
}

pub struct Launch {
    pub twin: &'static Twin,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared: u32,
    pub arguments: Vec<Argument>,
}

impl Launch {
    pub fn run(self) {
        let before = DOING.replace(self.twin.name);
        (self.twin.run)(&self);
        DOING.set(before);
    }

    /// How many threads there are along one side.
    fn threads(&self, side: usize) -> usize {
        self.grid[side] as usize * self.block[side] as usize
    }

    /// How many threads along one side pass a test against the `u32` at `index`.
    fn threads_below(&self, side: usize, index: usize) -> usize {
        self.threads(side).min(self.scalar::<u32>(index) as usize)
    }

    fn scalar<T: Pod>(&self, index: usize) -> T {
        let Argument::Bytes(bytes) = &self.arguments[index] else { unreachable!("a pointer") };
        bytemuck::pod_read_unaligned(bytes)
    }

    /// The first `len` elements behind a pointer. Cells, as arguments may alias.
    fn memory<T: Pod>(&self, index: usize, len: usize) -> &[Cell<T>] {
        match &self.arguments[index] {
            _ if len == 0 => &[],
            Argument::Bytes(_) => breach!("argument {index} is a null pointer"),
            Argument::Memory(region) => {
                region.require_room(len.saturating_mul(size_of::<T>()), align_of::<T>());
                // SAFETY: the region has the room and the alignment, and lives as long as `self`.
                unsafe { std::slice::from_raw_parts(region.start().cast(), len) }
            }
        }
    }
}
