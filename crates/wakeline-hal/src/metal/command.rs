//! Turns one command into blits and dispatches.

use smallvec::{SmallVec, smallvec};

use super::error::refused;
use super::kernel::{Interface, MetalKernel};
use super::memory::locate;
use super::transfer::{self, Plan, Tile, TransferStep};
use super::translate::Table;
use super::{Context, native};
use crate::{Argument, Command, ErrorKind, Launch, Raw, RawStream, Region, Result};

/// Lengths of threadgroup memory are multiples of this.
pub(super) const SHARED_GRAIN: usize = 16;

/// What is at one index of a kernel's table of buffers.
#[derive(Clone, Copy)]
pub(super) enum Bind<'a> {
    /// From this offset on.
    Buffer(&'a native::Buffer, usize),
    /// Metal copies these: at least one, and at most [`MAX_BYTES`](super::MAX_BYTES).
    Bytes(&'a [u8]),
}

/// One launch, in Metal's terms.
pub(super) struct Dispatch<'a> {
    pub pipeline: &'a native::Pipeline,
    /// Each with its index.
    pub binds: &'a [(usize, Bind<'a>)],
    /// The index and the length of each piece of threadgroup memory.
    pub shared: &'a [(usize, usize)],
    pub blocks: [usize; 3],
    pub block: [usize; 3],
}

/// Encodes into the open command buffer of `queue`.
pub(super) struct Encoder<'a> {
    pub context: &'a Context,
    pub queue: &'a mut native::Queue,
    /// Stands in for empty buffers, and gives a timed record some work.
    pub scratch: &'a native::Buffer,
    /// The most command buffers that we hold of the queue.
    pub limit: usize,
}

impl Encoder<'_> {
    /// # Safety
    /// The terms of [`Queue::submit`](crate::Queue::submit), which are also why every
    /// range in this file is good.
    pub unsafe fn encode(&mut self, command: &mut Command) -> Result<()> {
        let encoded = match command {
            Command::Write { from, to }
            | Command::Read { from, to }
            | Command::Copy { from, to } => {
                self.copy(from, to, |source, target| transfer::copy(source, target, to.bytes))
            }
            &mut Command::Copy2d { ref from, from_pitch, ref to, to_pitch, width, rows } => self
                .copy(from, to, |from, to| {
                    transfer::copy_2d(Tile { from, to, from_pitch, to_pitch, width, rows })
                }),
            Command::Repeat { from, to } => self.copy(from, to, |source, target| {
                transfer::repeat(source, from.bytes, target, to.bytes)
            }),
            Command::Fill { to, pattern } => {
                let (target, offset) = locate(to);
                let plan = transfer::fill(pattern, offset, to.bytes);
                self.follow(plan, Bind::Bytes(&transfer::seed(pattern)), target)
            }
            // SAFETY: by this function's terms.
            Command::Launch(launch) => unsafe { self.launch(launch) },
            Command::Record => unreachable!("the queue makes the records"),
            Command::Stamp(_) => {
                // A command buffer with no pass may never reach the GPU, and so have no time.
                // SAFETY: the range is within the buffer, whose contents mean nothing.
                unsafe { self.queue.fill(self.scratch, 0, 4, 0) }.map(|()| self.queue.follow_all())
            }
            Command::Foreign { args, closure, .. } => {
                let (queue, command_buffer) = self.queue.raw();
                let stream = RawStream::Metal { queue, command_buffer, limit: self.limit };
                let raw = Raw::new(stream, args, super::memory::export);
                let run = |closure: crate::Foreign| native::pooled(|| closure(&raw));
                let result = closure.take().map_or(Ok(()), run);
                self.queue.follow_all();
                return result;
            }
        };
        encoded.map_err(|call| refused(ErrorKind::Driver, call))
    }

    /// `plan` takes the offsets of the two regions in their buffers.
    fn copy(
        &mut self,
        from: &Region,
        to: &Region,
        plan: impl FnOnce(usize, usize) -> Plan,
    ) -> native::Made<()> {
        let ((source, from), (target, to)) = (locate(from), locate(to));
        self.follow(plan(from, to), Bind::Buffer(source, 0), target)
    }

    fn follow(
        &mut self,
        plan: Plan,
        source: Bind<'_>,
        target: &native::Buffer,
    ) -> native::Made<()> {
        plan.into_iter().try_for_each(|step| match (step, source) {
            (TransferStep::Copy { from, to, bytes }, Bind::Buffer(source, _)) => {
                // SAFETY: a plan stays within its command's regions, and blits whole words.
                unsafe { self.queue.copy((source, from), (target, to), bytes) }
            }
            (TransferStep::Copy { .. }, Bind::Bytes(_)) => unreachable!("a fill plans no copy"),
            // SAFETY: as above.
            (TransferStep::Fill { to, bytes, value }, _) => unsafe {
                self.queue.fill(target, to, bytes, value)
            },
            (TransferStep::Tile(tile), _) => {
                let transfer::Tiling { by_words, fields, blocks, block } = tile.tiling();
                let tile = Bind::Bytes(bytemuck::bytes_of(&fields));
                let binds = &[(0, source), (1, Bind::Buffer(target, 0)), (2, tile)];
                let pipeline = &self.context.copiers[usize::from(by_words)];
                // SAFETY: the kernel takes these, and stays within the tile.
                unsafe {
                    self.queue.dispatch(&Dispatch { pipeline, binds, shared: &[], blocks, block })
                }
            }
        })
    }

    /// # Safety
    /// The terms of `Stream::launch`.
    unsafe fn launch(&mut self, launch: &Launch) -> native::Made<()> {
        let MetalKernel { pipeline, interface, .. } = launch.native();
        let (Launch { blocks, block, args, .. }, scratch) = (launch, self.scratch);
        let mut dispatch = |binds: &[(usize, Bind<'_>)], shared: &[(usize, usize)]| {
            let dispatch = Dispatch { pipeline, binds, shared, blocks: *blocks, block: *block };
            // SAFETY: by this function's terms.
            unsafe { self.queue.dispatch(&dispatch) }
        };
        match interface {
            Interface::Msl { declared, shared } => {
                let bind = |index: &usize| match &args[*index] {
                    Argument::Buffer { region, .. } => (*index, buffer(region.as_ref(), scratch)),
                    Argument::Scalar { bytes, .. } => (*index, Bind::Bytes(bytes)),
                };
                let binds: SmallVec<[_; 8]> = declared.iter().map(bind).collect();
                let sizes = launch.shared_sizes().map(|bytes| bytes.next_multiple_of(SHARED_GRAIN));
                let shared: SmallVec<[_; 4]> = shared.iter().copied().zip(sizes).collect();
                dispatch(&binds, &shared)
            }
            Interface::Wgsl(table) => {
                let Table { layout, sized, shared } = &**table;
                let regions = layout.regions(launch);
                let (buffers, uniforms) = regions.split_at(layout.buffers.len());
                let pack = |(index, region): (usize, &Option<&Region>)| {
                    // MSL may round the size of a struct further up than WGSL does.
                    let bytes = layout.uniforms()[index].bytes.next_multiple_of(16);
                    let mut value = smallvec![0; if region.is_none() { bytes } else { 0 }];
                    layout.pack(launch, index, &mut value);
                    value
                };
                let values: SmallVec<[SmallVec<[u8; 64]>; 4]> =
                    uniforms.iter().enumerate().map(pack).collect();
                let size = |slot: &Option<usize>| {
                    let region = slot.and_then(|at| regions[at]);
                    // A binding is whole words, and an allocation has room for the last.
                    region.map_or(0, |region| region.bytes.next_multiple_of(4) as u32)
                };
                let sizes: SmallVec<[u32; 8]> = sized.iter().map(size).collect();
                let sizes = (!sizes.is_empty()).then(|| Bind::Bytes(bytemuck::cast_slice(&sizes)));
                let buffers = buffers.iter().map(|region| buffer(*region, scratch));
                let uniforms = uniforms.iter().zip(&values).map(|(region, value)| match region {
                    Some(_) => buffer(*region, scratch),
                    None => Bind::Bytes(value),
                });
                let binds: SmallVec<[_; 8]> =
                    buffers.chain(uniforms).chain(sizes).enumerate().collect();
                dispatch(&binds, shared)
            }
        }
    }
}

/// Metal's validation aborts on nil for a buffer that the kernel names, even if it is never read.
fn buffer<'a>(region: Option<&'a Region>, scratch: &'a native::Buffer) -> Bind<'a> {
    let (buffer, offset) = region.map_or((scratch, 0), locate);
    Bind::Buffer(buffer, offset)
}
