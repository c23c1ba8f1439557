//! Plans copies and fills.
//!
//! On macOS a blit takes only offsets and lengths that are multiples of four, and repeats only a
//! byte. The rest is done by the kernels of `transfer.metal`, which copy a [`Tile`].

use smallvec::{SmallVec, smallvec};

const WORD: usize = 4;
/// A ragged range that is shorter goes to a kernel whole, as a blit would need a pass of its own.
const WORTH_A_BLIT: usize = 16 << 10;
/// Keeps the length of a blit within 31 bits.
const MAX_BLIT: usize = 1 << 30;
/// The threads in a block of a tile, and the most blocks. Threads loop over the rest.
const BLOCK: usize = 256;
const MOST_BLOCKS: usize = 16 << 10;

/// One command. Offsets count bytes from the start of the source and of the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TransferStep {
    Copy { from: usize, to: usize, bytes: usize },
    Fill { to: usize, bytes: usize, value: u8 },
    Tile(Tile),
}

pub(super) type Plan = SmallVec<[TransferStep; 3]>;

/// `rows` runs of `width` bytes. With a `from_pitch` of 0 it repeats one run, and so fills.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tile {
    pub from: usize,
    pub to: usize,
    pub from_pitch: usize,
    pub to_pitch: usize,
    pub width: usize,
    pub rows: usize,
}

/// How a kernel is launched for a tile.
pub(super) struct Tiling {
    pub by_words: bool,
    /// The kernel's `Tile`.
    pub fields: [u64; 6],
    pub blocks: [usize; 3],
    pub block: [usize; 3],
}

impl Tile {
    pub fn tiling(self) -> Tiling {
        let fields = [self.from, self.to, self.from_pitch, self.to_pitch, self.width, self.rows];
        let by_words = fields[..5].iter().all(|field| field.is_multiple_of(WORD));
        let unit = if by_words { WORD } else { 1 };
        let fields = std::array::from_fn(|at| (fields[at] / if at < 5 { unit } else { 1 }) as u64);
        let width = self.width / unit;
        let side = width.min(BLOCK).next_power_of_two();
        let across = width.div_ceil(side).min(MOST_BLOCKS);
        let down = self.rows.div_ceil(BLOCK / side).min(MOST_BLOCKS / across);
        Tiling { by_words, fields, blocks: [across, down, 1], block: [side, BLOCK / side, 1] }
    }
}

/// Covers the target's range with `whole` for its whole words, and `ragged` for the rest. Both take
/// an offset and a length.
fn by_words(
    to: usize,
    bytes: usize,
    whole: impl Fn(usize, usize) -> TransferStep,
    ragged: impl Fn(usize, usize) -> TransferStep,
) -> Plan {
    let end = to + bytes;
    let (first, last) = (to.next_multiple_of(WORD), end - end % WORD);
    if (first, last) != (to, end) && bytes < WORTH_A_BLIT {
        return smallvec![ragged(to, bytes)];
    }
    let middle = (first..last).step_by(MAX_BLIT).map(|at| whole(at, MAX_BLIT.min(last - at)));
    let edges = [(to, first - to), (last, end - last)].into_iter().filter(|(_, bytes)| *bytes > 0);
    middle.chain(edges.map(|(at, bytes)| ragged(at, bytes))).collect()
}

fn run(from: usize, to: usize, width: usize) -> TransferStep {
    TransferStep::Tile(Tile { from, to, from_pitch: 0, to_pitch: 0, width, rows: 1 })
}

fn repeated(from: usize, width: usize, to: usize, bytes: usize) -> TransferStep {
    TransferStep::Tile(Tile {
        from,
        to,
        from_pitch: 0,
        to_pitch: width,
        width,
        rows: bytes / width,
    })
}

pub(super) fn copy(from: usize, to: usize, bytes: usize) -> Plan {
    if from % WORD != to % WORD {
        return smallvec![run(from, to, bytes)];
    }
    let whole = |at, bytes| TransferStep::Copy { from: from + (at - to), to: at, bytes };
    by_words(to, bytes, whole, |at, bytes| run(from + (at - to), at, bytes))
}

pub(super) fn copy_2d(tile: Tile) -> Plan {
    if tile.from_pitch == tile.width && tile.to_pitch == tile.width {
        return copy(tile.from, tile.to, tile.width * tile.rows);
    }
    smallvec![TransferStep::Tile(tile)]
}

/// The source of a [`fill`]: its pattern, repeated to at least a word.
pub(super) fn seed(pattern: &[u8]) -> SmallVec<[u8; 16]> {
    pattern.iter().copied().cycle().take(pattern.len().max(WORD)).collect()
}

/// The length of `pattern` divides `bytes`, and if it is 2, also `to`.
pub(super) fn fill(pattern: &[u8], to: usize, bytes: usize) -> Plan {
    let ragged = |at, bytes| repeated(0, pattern.len(), at, bytes);
    match *pattern {
        [value] => by_words(to, bytes, |to, bytes| TransferStep::Fill { to, bytes, value }, ragged),
        [_, _] => by_words(to, bytes, |at, bytes| repeated(0, WORD, at, bytes), ragged),
        _ => smallvec![ragged(to, bytes)],
    }
}

/// Repeats the `width` bytes at `from`, the last time perhaps only in part.
pub(super) fn repeat(from: usize, width: usize, to: usize, bytes: usize) -> Plan {
    let rest = bytes % width;
    let tail = (rest > 0).then(|| run(from, to + bytes - rest, rest));
    [repeated(from, width, to, bytes)].into_iter().chain(tail).collect()
}
