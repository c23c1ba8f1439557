//! The native form of graphs: command buffers that are recorded once, and run by many batches.
//!
//! A kept list is cut into *sections*, each of which fits one batch. A *recording* is a section's
//! commands in a secondary command buffer. What varies gets into it in two ways:
//! - Scalars and grids are read from a buffer of *values*, as a binding and by indirect dispatch. A
//!   batch writes them there just before it runs the recording, so pending replays keep their own.
//! - Memory cannot be changed in a command buffer, so a section has a recording for each of a few
//!   *keys*, which say what memory is in its holes.
//!
//! A section goes into the batch command by command if it has no recording to run, or if a grid that varies
//! has grown too large for one dispatch.

use std::collections::{BTreeSet, VecDeque};
use std::ops;
use std::sync::atomic::AtomicBool;

use super::Context;
use super::command::{FULL_LOAD, Indirect, load};
use super::handle::in_driver;
use super::kernel::VkKernel;
use super::memory::{Range, VkBuffer};
use super::recorder::Recorder;
use super::timeline::VkTimeline;
use crate::support::sync::{Mutex, MutexGuard};
use crate::{Argument, Command, Destination, Hole, Kept, Launch, Part, Result};

/// A section has recordings for this many keys, and remembers as many others.
const MOST_KEYS: usize = 8;

pub(super) struct KeptList {
    pub sections: Vec<Section>,
    _values: Option<VkBuffer>,
}

impl Kept for KeptList {}

pub(super) struct Section {
    /// Its place in the list.
    pub commands: ops::Range<usize>,
    /// Whether a recording of it has been queued.
    pub ran: AtomicBool,
    /// Unset if its kernels take scalars that vary as push constants, which a recording would freeze.
    recordings: Option<Mutex<Recordings>>,
}

/// The allocation and the offset of the memory in each input. A recording whose memory has been freed
/// is invalid, but no later key is equal to its own, so it never runs again.
type Key = Vec<(u64, usize)>;

/// What a section needs in order to be run again. Commands are counted from the section's first.
#[derive(Default)]
pub(super) struct Recordings {
    /// One hole for each input that is memory, and what is in those now.
    holes: Vec<Hole>,
    key: Key,
    /// The launches that read values, and those values as they are now.
    readers: Vec<Reader>,
    bytes: Vec<u8>,
    /// Where the bytes go on the device, if there are any.
    values: Option<Range>,
    /// The recordings, with the one that ran last first.
    made: VecDeque<Recording>,
    /// The latest keys that had no recording, oldest first.
    missed: VecDeque<Key>,
}

/// A launch, with the offsets among the section's values of what varies in it.
struct Reader {
    command: usize,
    /// Each offset comes after the place of its uniform among the kernel's.
    uniforms: Vec<(usize, usize)>,
    blocks: Option<usize>,
}

struct Recording {
    key: Key,
    recorder: Recorder,
    /// The number of the last batch that runs it.
    last_batch: u64,
}

/// The size of a grid among the values: three words, padded as uniforms are.
const BLOCKS_BYTES: usize = 16;

impl KeptList {
    /// Records `commands` with what their holes have now. `None` if no part of them can be reused.
    pub fn new(context: &Context, commands: &[Command], holes: &[Hole]) -> Result<Option<Self>> {
        let (_busy, gpu, mut commands) = (in_driver()?, &context.gpu, commands.to_vec());
        let align = gpu.uniform_align();
        let mut sections = cut(context, &mut commands, holes, align);
        let room = |it: &Recordings| it.bytes.len().next_multiple_of(align);
        let all = sections.iter().filter_map(|(_, recordings)| recordings.as_ref());
        let Some(bytes) = all.map(room).reduce(|a, b| a + b) else { return Ok(None) };
        let values = (bytes > 0).then(|| VkBuffer::small_on_device(gpu, bytes)).transpose()?;
        let mut offset = 0;
        for (place, recordings) in &mut sections {
            let Some(it) = recordings else { continue };
            let own = values.as_ref().filter(|_| !it.bytes.is_empty());
            it.values = own.map(|all| all.whole(0).part(offset, it.bytes.len() as u64));
            offset += room(it) as u64;
            let commands = &mut commands[place.clone()];
            it.read_key(commands);
            it.record(context, Recorder::secondary(gpu)?, commands)?;
        }
        let section = |(commands, recordings): (_, Option<_>)| Section {
            commands,
            ran: false.into(),
            recordings: recordings.map(Mutex::new),
        };
        Ok(Some(Self { sections: sections.into_iter().map(section).collect(), _values: values }))
    }
}

/// Gives the place of each section, with its holes and readers if it can be recorded. One ends where
/// a GPU's batch would, and between commands that can be recorded and those that cannot.
fn cut(
    context: &Context,
    commands: &mut [Command],
    mut holes: &[Hole],
    align: usize,
) -> Vec<(ops::Range<usize>, Option<Recordings>)> {
    let (mut sections, mut so_far) = (Vec::<(ops::Range<usize>, Option<Recordings>)>::new(), 0);
    for (place, command) in commands.iter_mut().enumerate() {
        let own;
        (own, holes) = holes.split_at(holes.partition_point(|hole| hole.command == place));
        let varying = match command {
            Command::Launch(launch) => varying_uniforms(launch, own),
            _ => Some(Vec::new()),
        };
        let is_reusable = varying.is_some();
        let is_full = so_far >= FULL_LOAD && !context.gpu.is_software();
        if is_full || sections.last().is_none_or(|(_, last)| last.is_some() != is_reusable) {
            sections.push((place..place, is_reusable.then(Recordings::default)));
            so_far = 0;
        }
        let (section, recordings) = sections.last_mut().expect("there is one by now");
        (section.end, so_far) = (place + 1, so_far + load(command));
        let Some(Recordings { holes, readers, bytes, .. }) = recordings else { continue };
        let (index, has_grid) = (place - section.start, own.iter().any(|it| it.part == Part::Grid));
        for hole in own.iter().filter(|hole| command.region_mut(hole.part).is_some()) {
            if holes.iter().all(|known| known.input != hole.input) {
                holes.push(Hole { command: index, ..*hole });
            }
        }
        let mut reserve = |size: usize, align| {
            let offset = bytes.len().next_multiple_of(align);
            bytes.resize(offset + size.next_multiple_of(16), 0);
            offset
        };
        let varying = varying.into_iter().flatten();
        let uniforms = Vec::from_iter(varying.map(|(at, size)| (at, reserve(size, align))));
        let blocks = has_grid.then(|| reserve(BLOCKS_BYTES, 4));
        if !uniforms.is_empty() || blocks.is_some() {
            readers.push(Reader { command: index, uniforms, blocks });
        }
    }
    sections
}

/// The place and the size of each uniform that has a value in one of the launch's `holes`. `None` if the
/// kernel's author made one of them push constants.
fn varying_uniforms(launch: &Launch, holes: &[Hole]) -> Option<Vec<(usize, usize)>> {
    let uniform_of = |hole: &Hole| {
        let Part::Argument(index) = hole.part else { return None };
        match (&launch.args[index], launch.destinations[index]) {
            (Argument::Scalar { .. }, Destination::Uniform(at) | Destination::Field(at, _)) => {
                Some(usize::from(at))
            }
            _ => None,
        }
    };
    let uniforms = launch.native::<VkKernel>().layout.uniforms();
    let varying = BTreeSet::from_iter(holes.iter().filter_map(uniform_of)).into_iter();
    varying.map(|at| (!uniforms[at].is_pushed).then_some((at, uniforms[at].bytes))).collect()
}

impl Section {
    /// Gets ready to [run](Recordings::run) `commands`, which are this section's, on the stream that
    /// has `timeline`. `None` if they have to be encoded one by one.
    pub fn prepare(
        &self,
        context: &Context,
        timeline: &VkTimeline,
        commands: &mut [Command],
    ) -> Option<MutexGuard<'_, Recordings>> {
        let mut this = self.recordings.as_ref()?.lock();
        this.read_values(commands)?;
        this.read_key(commands);
        match this.made.iter().position(|made| made.key == this.key) {
            Some(place) => this.made.make_contiguous()[..=place].rotate_right(1),
            None => this.record_if_repeated(context, timeline, commands)?,
        }
        Some(this)
    }
}

impl Recordings {
    fn read_key(&mut self, commands: &mut [Command]) {
        self.key.clear();
        self.key.extend(self.holes.iter().map(|hole| {
            let region = commands[hole.command].region_mut(hole.part).expect("it keeps its length");
            (region.native::<VkBuffer>().id, region.offset)
        }));
    }

    /// `None` if a grid has too many blocks for an indirect dispatch.
    fn read_values(&mut self, commands: &[Command]) -> Option<()> {
        for Reader { command, uniforms, blocks } in &self.readers {
            let Command::Launch(launch) = &commands[*command] else { unreachable!("it stays one") };
            let kernel = launch.native::<VkKernel>();
            for (uniform, at) in uniforms {
                kernel.layout.pack(launch, *uniform, &mut self.bytes[*at..]);
            }
            if let Some(at) = blocks {
                (launch.blocks[0] <= kernel.most_blocks).then_some(())?;
                let sides = launch.blocks.map(|side| side as u32);
                self.bytes[*at..][..size_of_val(&sides)]
                    .copy_from_slice(bytemuck::bytes_of(&sides));
            }
        }
        Some(())
    }

    /// Records for the present key if it came lately too: memory that is given only once is not worth
    /// a recording. If the driver refuses, the commands can still be encoded one by one.
    fn record_if_repeated(
        &mut self,
        context: &Context,
        timeline: &VkTimeline,
        commands: &[Command],
    ) -> Option<()> {
        let Some(place) = self.missed.iter().position(|key| *key == self.key) else {
            self.missed.push_back(self.key.clone());
            self.missed.drain(..self.missed.len().saturating_sub(MOST_KEYS));
            return None;
        };
        let recorder = match self.made.len() {
            ..MOST_KEYS => Recorder::secondary(&context.gpu),
            // The one that has waited longest makes way, but not while the device may run it.
            _ => Ok(self.made.pop_back_if(|oldest| timeline.has_seen(oldest.last_batch))?.recorder),
        };
        self.missed.remove(place);
        context.gpu.note(recorder.and_then(|it| self.record(context, it, commands))).ok()
    }

    /// Makes the recording for the present key, in a `recorder` that no unfinished batch runs.
    fn record(
        &mut self,
        context: &Context,
        mut recorder: Recorder,
        commands: &[Command],
    ) -> Result<()> {
        let (mut readers, constants) = (self.readers.iter().peekable(), &context.constants);
        let range = |at: usize, bytes: usize| {
            let values = self.values.expect("a section with readers has values");
            values.part(at as u64, bytes.next_multiple_of(16) as u64)
        };
        recorder.begin()?;
        for (place, command) in commands.iter().enumerate() {
            match (command, readers.next_if(|reader| reader.command == place)) {
                (Command::Launch(launch), Some(reader)) => {
                    let all = launch.native::<VkKernel>().layout.uniforms();
                    let uniform = |&(it, at): &(usize, usize)| (it, range(at, all[it].bytes));
                    let uniforms = &Vec::from_iter(reader.uniforms.iter().map(uniform));
                    let blocks = reader.blocks.map(|at| range(at, BLOCKS_BYTES));
                    // SAFETY: it runs only by the terms of `run`, which first writes the values.
                    unsafe { recorder.launch(launch, Indirect { uniforms, blocks }, constants) }?;
                }
                // SAFETY: it runs only by the terms of `run`.
                _ => unsafe { recorder.encode(command, constants) }?,
            }
        }
        recorder.end()?;
        self.made.push_front(Recording { key: self.key.clone(), recorder, last_batch: 0 });
        Ok(())
    }

    /// Adds the commands that it was [prepared](Section::prepare) for to a batch.
    ///
    /// # Safety
    /// The terms of [`Queue::submit`](crate::Queue::submit) hold for them. `batch` has begun, and will
    /// signal the stream's timeline with `number`.
    pub unsafe fn run(&mut self, batch: &mut Recorder, number: u64) {
        self.values.inspect(|values| batch.update(*values, &self.bytes));
        let recording = &mut self.made[0];
        recording.last_batch = number;
        // SAFETY: by its key, it names the memory that the commands do. It is not begun again before
        // `number` has been signalled, and a kept list outlives its submissions.
        unsafe { batch.run(&recording.recorder) };
    }
}
