//! Folds a chunk of words into one on a device, in a few passes of one kernel.

use wakeline::{Buffer, CpuArgs, CpuBlock, Device, Grid, Kernel, Result, Source, Stream};

use crate::crc;

/// The most words in a chunk.
pub const CHUNK: usize = 1 << 19;
/// How many words a thread folds, and how many threads a block has, as in the kernels.
const RUN: usize = 128;
const BLOCK: u32 = 64;
const PASSES: u32 = CHUNK.ilog(RUN) + 1;

pub struct Folder {
    kernel: Kernel,
    /// For each pass, four tables that multiply a word by its factor, a byte at a time.
    tables: Buffer<u32>,
}

/// What one chunk needs on the device. The passes go back and forth between the two.
pub struct Scratch {
    pub words: Buffer<u32>,
    other: Buffer<u32>,
}

impl Scratch {
    pub fn new(stream: &Stream) -> Result<Self> {
        Ok(Self { words: stream.zeros(CHUNK)?, other: stream.zeros(CHUNK / RUN)? })
    }
}

impl Folder {
    pub async fn build(device: &Device) -> Result<Self> {
        let source = Source::new()
            .cpu("fold", fold)
            .opencl(include_str!("fold.cl"))
            .cuda(include_str!("fold.cu"))
            .hip(include_str!("fold.cu"))
            .wgsl(include_str!("fold.wgsl"));
        let tables = (0..PASSES).flat_map(|pass| {
            let factor = crc::shift(4 * RUN.pow(pass));
            (0..1024u32).map(move |at| crc::multiply((at % 256) << (at / 256 * 8), factor))
        });
        let tables = device.stream()?.upload(&tables.collect::<Vec<_>>())?;
        Ok(Self { kernel: device.build(source).await?.kernel("fold")?, tables })
    }

    /// Folds the first `count` words of `scratch`, of which there is at least one.
    pub async fn fold(&self, stream: &Stream, scratch: &mut Scratch, count: usize) -> Result<u32> {
        assert!((1..=CHUNK).contains(&count));
        let (mut from, mut to) = (&mut scratch.words, &mut scratch.other);
        let (mut count, mut pass) = (count as u32, 0u32);
        while count > 1 {
            let runs = count.div_ceil(RUN as u32);
            let args = (count, pass, &self.tables, &*from, &mut *to);
            // SAFETY: the types match. Each thread reads within `count` and writes its own word.
            unsafe { stream.launch(&self.kernel, Grid::new(runs.div_ceil(BLOCK), BLOCK), args) }?;
            (from, to, count, pass) = (to, from, runs, pass + 1);
        }
        Ok(stream.download(from.slice(..1)?).await?[0])
    }
}

fn fold(block: &CpuBlock, args: &CpuArgs) {
    let [count, pass] = [0, 1].map(|index| args.scalar::<u32>(index) as usize);
    let table = args.read::<u32>(2, pass * 1024..(pass + 1) * 1024);
    let runs = count.div_ceil(RUN);
    let ids = block.range_within(runs);
    // SAFETY: blocks write disjoint ranges.
    for (id, folded) in ids.clone().zip(unsafe { args.write::<u32>(4, ids) }) {
        let end = count - (runs - 1 - id) * RUN;
        *folded = args.read::<u32>(3, end.saturating_sub(RUN)..end).iter().fold(0, |sum, word| {
            let [a, b, c, d] = sum.to_le_bytes().map(usize::from);
            word ^ table[a] ^ table[256 + b] ^ table[512 + c] ^ table[768 + d]
        });
    }
}
