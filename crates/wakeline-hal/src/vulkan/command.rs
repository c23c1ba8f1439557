//! Records one command into a command buffer.

use ash::vk;
use smallvec::SmallVec;

use super::gpu::Gpu;
use super::hazards::Touch;
use super::kernel::{Variant, VkKernel};
use super::memory::{Range, VkBuffer};
use super::pipeline::Pipeline;
use super::recorder::Recorder;
use super::split;
use crate::{Command, Launch, Result};

/// The most rows in one call.
const ROWS: usize = 256;

/// Small buffers that all streams use. They also keep the small heap's first block.
pub(super) struct Constants {
    /// Each byte at its own value: the source for the ends of a fill that are not whole words.
    bytes: VkBuffer,
    /// Without null descriptors, these stand for an empty argument that is read and one that is
    /// written, as a binding cannot be empty. A stray write thus reaches no reader.
    nothing: Option<[VkBuffer; 2]>,
}

impl Constants {
    pub fn new(gpu: &std::sync::Arc<Gpu>) -> Result<Self> {
        let bytes = VkBuffer::holding(gpu, &Vec::from_iter(0..=u8::MAX))?;
        let zeros = || VkBuffer::holding(gpu, &[0; 16]);
        let has_null = gpu.handles.features.null_descriptor;
        Ok(Self { bytes, nothing: if has_null { None } else { Some([zeros()?, zeros()?]) } })
    }

    /// What is bound for an empty argument.
    fn nothing(&self, written: bool) -> Range {
        match &self.nothing {
            // The range is one byte, so that the kernel sees an array with no elements.
            Some(buffers) => buffers[usize::from(written)].whole(1),
            None => Range { buffer: vk::Buffer::null(), offset: 0, bytes: vk::WHOLE_SIZE },
        }
    }
}

/// A GPU's watchdog times a whole submission, and amdgpu's allows two seconds. So a batch is ended
/// at 16 launches, 4 Mi threads or 256 MiB of transfers, or a mix that weighs as much.
pub(super) const FULL_LOAD: u64 = 256 << 20;

/// How much of [`FULL_LOAD`] a command takes.
pub(super) fn load(command: &Command) -> u64 {
    match command {
        Command::Write { to, .. }
        | Command::Read { to, .. }
        | Command::Copy { to, .. }
        | Command::Copy2d { to, .. }
        | Command::Fill { to, .. }
        | Command::Repeat { to, .. } => to.bytes as u64,
        Command::Launch(launch) => {
            let sides = launch.blocks.iter().chain(&launch.block);
            let load = sides.fold(FULL_LOAD >> 22, |all, side| all.saturating_mul(*side as u64));
            load.clamp(FULL_LOAD / 16, FULL_LOAD)
        }
        Command::Stamp(_) | Command::Foreign { .. } | Command::Record => 0,
    }
}

/// The buffers from which a recorded launch reads the values that may change between replays. Whatever is
/// not here is fixed when the launch is recorded.
#[derive(Clone, Copy, Default)]
pub(super) struct Indirect<'a> {
    /// Some of its uniforms, each with its place among them.
    pub uniforms: &'a [(usize, Range)],
    /// Its blocks along each side, as three words. They are within the limits of one dispatch.
    pub blocks: Option<Range>,
}

impl Recorder {
    /// `Err` has recorded no work. Stamps, foreign work and records are the queue's to handle.
    ///
    /// # Safety
    /// As for [`Queue::submit`](crate::Queue::submit), and the recorder has begun.
    pub unsafe fn encode(&mut self, command: &Command, constants: &Constants) -> Result<()> {
        match command {
            Command::Write { from, to }
            | Command::Read { from, to }
            | Command::Copy { from, to } => {
                self.copy(Range::of(from), Range::of(to));
            }
            Command::Copy2d { from, from_pitch, to, to_pitch, width, rows } => {
                let pitches = [*from_pitch as u64, *to_pitch as u64];
                self.copy_rows(
                    Range::of(from),
                    Range::of(to),
                    pitches,
                    *width as u64,
                    *rows as u64,
                );
            }
            Command::Fill { to, pattern } => self.fill(Range::of(to), pattern, constants),
            Command::Repeat { from, to } => {
                let target = Range::of(to);
                self.copy(Range::of(from), target.part(0, from.bytes as u64));
                for (offset, bytes) in to.doublings(from.bytes) {
                    let (offset, bytes) = ((offset - to.offset) as u64, bytes as u64);
                    self.copy(target.part(0, bytes), target.part(offset, bytes));
                }
            }
            Command::Launch(launch) => {
                // SAFETY: by this function's terms.
                return unsafe { self.launch(launch, Indirect::default(), constants) };
            }
            Command::Stamp(_) | Command::Foreign { .. } | Command::Record => {}
        }
        Ok(())
    }

    fn copy_regions(&self, from: Range, to: Range, regions: &[vk::BufferCopy]) {
        // SAFETY: by the terms of `encode`, the regions are within live buffers and do not overlap.
        unsafe { self.gpu().device.cmd_copy_buffer(self.commands, from.buffer, to.buffer, regions) }
    }

    fn copy(&mut self, from: Range, to: Range) {
        self.order(&[(from, false), (to, true)]);
        self.copy_regions(from, to, &[region(from.offset, to.offset, to.bytes)]);
    }

    fn copy_rows(&mut self, from: Range, to: Range, pitches: [u64; 2], width: u64, rows: u64) {
        if pitches == [width; 2] {
            return self.copy(from, to);
        }
        self.order(&[(from, false), (to, true)]);
        let row = |row| region(from.offset + row * pitches[0], to.offset + row * pitches[1], width);
        for first in (0..rows).step_by(ROWS) {
            let regions: SmallVec<[_; ROWS]> = (first..rows).take(ROWS).map(row).collect();
            self.copy_regions(from, to, &regions);
        }
    }

    /// The driver fills whole words. Up to three bytes at either end are copied one by one.
    fn fill(&mut self, to: Range, pattern: &[u8], constants: &Constants) {
        self.order(&[(to, true)]);
        let byte_at = |offset: u64| pattern[offset as usize % pattern.len()];
        let end = to.offset + to.bytes;
        let first_word = to.offset.next_multiple_of(4).min(end);
        let words = (end - first_word) & !3;
        if words > 0 {
            let (device, word) =
                (&self.gpu().device, u32::from_ne_bytes([0, 1, 2, 3].map(byte_at)));
            // SAFETY: by the terms of `encode`, and the range is of whole words.
            unsafe { device.cmd_fill_buffer(self.commands, to.buffer, first_word, words, word) };
        }
        let ends = (to.offset..first_word).chain(first_word + words..end);
        let ends: SmallVec<[_; 6]> = ends.map(|at| region(byte_at(at).into(), at, 1)).collect();
        if !ends.is_empty() {
            self.copy_regions(constants.bytes.whole(256), to, &ends);
        }
    }

    /// # Safety
    /// As for [`encode`](Self::encode). The ranges of `indirect` are aligned for their use, and hold
    /// valid values whenever the launch runs.
    pub unsafe fn launch(
        &mut self,
        launch: &Launch,
        indirect: Indirect<'_>,
        constants: &Constants,
    ) -> Result<()> {
        let kernel = launch.native::<VkKernel>();
        let (layout, regions) = (&kernel.layout, kernel.layout.regions(launch));
        let (buffers, uniforms) = regions.split_at(layout.buffers.len());
        let words = |range: Range| range.part(0, range.bytes.next_multiple_of(4));
        let mut uses = SmallVec::<[Touch; 8]>::new();
        for (region, storage) in buffers.iter().zip(&layout.buffers) {
            let range = region.map(|region| words(Range::of(region)));
            uses.push((
                range.unwrap_or_else(|| constants.nothing(storage.written)),
                storage.written,
            ));
        }
        let from_buffer = |uniform: usize| {
            // The buffer may be longer than a uniform's range can be.
            let most = layout.uniforms()[uniform].bytes.next_multiple_of(16) as u64;
            uniforms[uniform]
                .map(|it| words(Range::of(it)))
                .map(|it| it.part(0, it.bytes.min(most)))
        };
        let in_memory = |uniform: usize| {
            let varying = indirect.uniforms.iter().find(|(it, _)| *it == uniform);
            varying.map(|(_, range)| *range).or_else(|| from_buffer(uniform))
        };
        let blocks = if indirect.blocks.is_some() { 0 } else { launch.blocks[0] };
        let variant = kernel.variant(blocks, |uniform| in_memory(uniform).is_some());
        let pipeline = kernel.pipeline(variant)?;

        let mut infos = SmallVec::<[vk::DescriptorBufferInfo; 8]>::new();
        for (slot, _) in &pipeline.descriptors {
            let Range { buffer, offset, bytes } = match (*slot as usize).checked_sub(buffers.len())
            {
                None => uses[*slot as usize].0,
                Some(at) => match in_memory(at) {
                    Some(range) => range,
                    None => {
                        self.uniform(layout.uniforms()[at].bytes, |to| layout.pack(launch, at, to))?
                    }
                },
            };
            infos.push(vk::DescriptorBufferInfo { buffer, offset, range: bytes });
        }
        let set = (!infos.is_empty()).then(|| self.describe(pipeline, &infos)).transpose()?;
        uses.extend((0..uniforms.len()).filter_map(from_buffer).map(|range| (range, false)));

        self.order(&uses);
        let bound = std::mem::replace(&mut self.pipeline, pipeline.raw.raw());
        let (device, commands, interface) =
            (&pipeline.raw.gpu.device, self.commands, pipeline.interface.raw());
        let ([x, y, z], compute) =
            (launch.blocks.map(|side| side as u32), vk::PipelineBindPoint::COMPUTE);
        // SAFETY: by this function's terms. The set and the constants are of the pipeline's layout.
        unsafe {
            let stage = vk::ShaderStageFlags::COMPUTE;
            let push =
                |bytes: &[u8]| device.cmd_push_constants(commands, interface, stage, 0, bytes);
            if bound != self.pipeline {
                device.cmd_bind_pipeline(commands, compute, self.pipeline);
            }
            if let Some(set) = set {
                device.cmd_bind_descriptor_sets(commands, compute, interface, 0, &[set], &[]);
            }
            if let Some(uniform) = pipeline.pushed {
                let bytes = layout.uniforms()[uniform].bytes.next_multiple_of(4);
                let mut scalars = SmallVec::<[u8; 256]>::from_elem(0, bytes);
                layout.pack(launch, uniform, &mut scalars);
                push(&scalars);
            }
            match (indirect.blocks, variant) {
                (Some(at), _) => device.cmd_dispatch_indirect(commands, at.buffer, at.offset),
                (None, Some(Variant::Split)) => {
                    let (width, most) = (launch.block[0] as u32, kernel.most_blocks as u32);
                    for (nth, (x, corrections)) in split::stretches(x, width, most).enumerate() {
                        // Blocks need no order, but the validation layer cannot know that these are
                        // one grid's. Next to so many blocks, a barrier costs little.
                        (nth > 0).then(|| self.order(&uses));
                        push(bytemuck::bytes_of(&corrections));
                        device.cmd_dispatch(commands, x, y, z);
                    }
                }
                (None, _) => device.cmd_dispatch(commands, x, y, z),
            }
        }
        Ok(())
    }

    /// A set for `pipeline`, with one of `infos` for each of its descriptors.
    fn describe(
        &mut self,
        pipeline: &Pipeline,
        infos: &[vk::DescriptorBufferInfo],
    ) -> Result<vk::DescriptorSet> {
        let set = self.set(pipeline.set_layout.raw(), infos.len() as u32)?;
        let write = |(&(slot, ty), info)| {
            vk::WriteDescriptorSet::default()
                .dst_set(set)
                .dst_binding(slot)
                .descriptor_type(ty)
                .buffer_info(info)
        };
        let writes: SmallVec<[_; 8]> =
            pipeline.descriptors.iter().zip(infos.chunks(1)).map(write).collect();
        // SAFETY: the set is new, and the ranges are aligned and within the device's limits.
        unsafe { self.gpu().device.update_descriptor_sets(&writes, &[]) };
        Ok(set)
    }
}

fn region(src_offset: u64, dst_offset: u64, size: u64) -> vk::BufferCopy {
    vk::BufferCopy { src_offset, dst_offset, size }
}
