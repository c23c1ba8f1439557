//! Random programs. A seed decides every step, whatever the earlier steps come to.

use std::collections::VecDeque;
use std::ops::Range;

use fastrand::Rng;

use super::oracle::Access;
use super::recipe::{Recipe, Replay, Role, THREADS};
use crate::rig::Fault;

/// Hold `n` is value `n % VALUES + 1` of timeline `n / VALUES`. A set of holds fits a `u64`.
pub const VALUES: usize = 2;
pub const TIMELINES: usize = 32;
/// The holds from this one on are never signalled. Each holds one stream, which is cancelled to release it.
pub const FIRST_CANCEL: usize = 56;
/// How many events a program keeps for streams to wait for.
pub const EVENTS: usize = 4;
/// How many graphs a program has on each device, if it has any.
const GRAPHS: usize = 2;
/// A kernel's slice starts at a multiple of this many elements.
const ALIGN: usize = wakeline::SLICE_ALIGN / size_of::<u32>();

/// A part starts at a multiple of this many elements, which suits every driver of the suite.
pub const PART_ALIGN: usize = 128;

/// Some elements of a buffer.
#[derive(Clone, Debug)]
pub struct Span(pub usize, pub Range<usize>);

/// A call that queues one operation. Data counts up from `first`.
#[derive(Clone, Debug)]
pub enum Work {
    /// Replaces the buffer with a new one, and drops the old.
    Upload {
        buffer: usize,
        first: u32,
    },
    /// As `Upload`.
    Zeros {
        buffer: usize,
    },
    /// Writes a new pool that was uninitialised, and cuts it in two. The back part replaces `buffer`, and
    /// the front one replaces `front`, or is dropped.
    Carve {
        front: Option<usize>,
        buffer: usize,
        first: u32,
    },
    Write {
        to: Span,
        first: u32,
        pinned: bool,
    },
    Fill {
        to: Span,
        value: u32,
    },
    /// `from` may be on another device.
    Copy {
        from: Span,
        to: Span,
    },
    /// Copies the first `width` of every `pitch` elements.
    Rows {
        from: Span,
        to: Span,
        width: usize,
        pitch: usize,
    },
    Add {
        from: Span,
        to: Span,
        amount: u32,
        /// Whether `to` is passed as an `Out`.
        out: bool,
    },
    /// Copies `len` elements between two places in `to`, counted from its start.
    Within {
        to: Span,
        places: [usize; 2],
        len: usize,
    },
    Bump {
        to: Span,
        /// Whether the kernel is given the buffer untracked, and tracks `to`, which then starts at 0.
        untracked: bool,
    },
    /// Another library's work, which claims to write `to` and does nothing.
    Foreign {
        to: Span,
        fails: bool,
    },
    Download {
        from: Span,
        pinned: bool,
    },
    Call {
        panics: bool,
    },
    Hold(usize),
    WaitFor {
        event: usize,
    },
    Replay(Replay),
}

/// A step that names a future takes the pending one at that place, counted round.
#[derive(Clone, Debug)]
pub enum Step {
    Queue {
        stream: usize,
        work: Work,
        fault: Option<Fault>,
    },
    Record {
        stream: usize,
        event: usize,
        timed: bool,
    },
    Synchronize {
        device: usize,
    },
    /// Replaces the buffer with one from `Device::alloc`, and drops the old in a `Device::run`.
    Alloc {
        buffer: usize,
        /// Whether the program gets an import of the new buffer's memory.
        imported: bool,
    },
    /// Replaces the buffer with a part that is all of it, by way of another type.
    Recut {
        buffer: usize,
    },
    Trim {
        device: usize,
    },
    RunAhead {
        stream: usize,
        ops: usize,
    },
    /// Cancels the stream wherever it has got to, which is havoc: the oracle cannot know what is skipped.
    Interrupt {
        stream: usize,
    },
    /// Replaces the stream with a new one, and drops the old.
    Renew {
        stream: usize,
    },
    /// Builds the graph anew, with the buffers that the program has now, and drops the old.
    Build {
        graph: usize,
    },
    /// Signals or fails a hold's timeline, or cancels its stream.
    Release(usize),
    /// Holds the stream inside the driver, until the program next blocks.
    Latch {
        stream: usize,
    },
    Poll(usize),
    /// Releases only the holds that the future may need, and blocks on it.
    Await(usize),
    /// As `Await`, with a kept event's own blocking wait.
    Wait {
        event: usize,
    },
    Drop(usize),
    /// Polls the future, and then leaves it alone for the rest of the program.
    Forget(usize),
    Havoc {
        device: usize,
        kind: Havoc,
    },
}

/// The driver refuses its next call of one kind, whoever makes it, or loses the device.
#[derive(Clone, Copy, Debug)]
pub enum Havoc {
    Alloc,
    NativeForm,
    Fence,
    Record,
    Flush,
    Loss,
}

#[derive(Debug, Default)]
pub struct Layout {
    /// The device of each stream.
    pub streams: Vec<usize>,
    /// The device and the length of each buffer.
    pub buffers: Vec<(usize, usize)>,
    /// The last value that each timeline reaches. It fails those above.
    pub timelines: [usize; TIMELINES],
    pub graphs: Vec<Recipe>,
}

impl Layout {
    fn whole(&self, buffer: usize) -> Span {
        Span(buffer, 0..self.buffers[buffer].1)
    }
}

pub struct Program {
    pub layout: Layout,
    pub steps: Vec<Step>,
}

impl Program {
    pub fn random(mut rng: Rng, devices: usize) -> Self {
        let faults = [0, 10, 25, 80][rng.usize(..4)];
        let lens = [(); 2].map(|()| [1, 7, 64, 128, 130, 256, 700][rng.usize(..7)]);
        let (streams, buffers) = (rng.usize(2..=4) * devices, rng.usize(2..=5) * devices);
        let mut layout = Layout {
            streams: (0..streams).map(|at| at % devices).collect(),
            buffers: (0..buffers).map(|at| (at % devices, lens[rng.usize(..4) / 3])).collect(),
            timelines: [(); TIMELINES]
                .map(|()| if rng.u32(..200) < faults { rng.usize(..VALUES) } else { VALUES }),
            graphs: Vec::new(),
        };
        // Some programs have no graph, as a plain call takes another path once a graph names its buffer.
        let replays = [0, 10, 25, 40][rng.usize(..4)];
        for at in 0..if replays > 0 { GRAPHS * devices } else { 0 } {
            layout.graphs.push(Dice::plain(rng.fork(), &layout, devices).recipe(at % devices));
        }
        let (count, patient) = (rng.usize(50..300), rng.u32(..3) == 0);
        let churn = [0, 0, 15, 30][rng.usize(..4)];
        let mut dice =
            Dice { faults, patient, churn, replays, ..Dice::plain(rng, &layout, devices) };
        let steps = (0..count).map(|_| dice.step()).collect();
        Self { layout, steps }
    }
}

struct Dice<'a> {
    rng: Rng,
    layout: &'a Layout,
    devices: usize,
    /// In a thousand commands.
    faults: u32,
    /// Whether it blocks only at its end, so that a deep web of held work builds up.
    patient: bool,
    /// How many more steps in a hundred renew a stream. Young streams are not yet entangled.
    churn: u32,
    /// How many more steps in a hundred replay a graph, or build one anew.
    replays: u32,
    /// The next steps, where several only show something together.
    script: VecDeque<Step>,
    /// The newest hold.
    hold: usize,
    /// How many of the holds that end in a cancel have been used.
    cancels: usize,
}

impl<'a> Dice<'a> {
    fn plain(rng: Rng, layout: &'a Layout, devices: usize) -> Self {
        let (faults, patient, churn, replays, script, hold, cancels) = Default::default();
        Self { rng, layout, devices, faults, patient, churn, replays, script, hold, cancels }
    }

    fn step(&mut self) -> Step {
        if let Some(step) = self.script.pop_front() {
            return step;
        }
        let (stream, any) = (self.rng.usize(..self.layout.streams.len()), self.rng.usize(..100));
        let (device, event) = (self.layout.streams[stream], self.rng.usize(..EVENTS));
        if self.rng.u32(..100) < self.churn {
            let hold = (any < 50).then(|| Step::Queue { stream, work: self.hold(), fault: None });
            self.script.extend(hold);
            return Step::Renew { stream };
        }
        let fault = [Fault::Refuse, Fault::Fail][any % 2];
        if self.rng.u32(..100) < self.replays {
            let graph = self.rng.usize(..GRAPHS) * self.devices + device;
            match any {
                0..12 => return Step::Build { graph },
                12..22 if !self.patient => return self.drop_in_flight(stream, graph),
                22..32 if self.faults > 0 => return self.replay_on_poison(stream, graph),
                32..42 => return self.replay_behind_a_hold(stream, graph),
                _ => {}
            }
            let fault = self.is_faulty(2).then_some(fault);
            return Step::Queue { stream, work: Work::Replay(self.replay(graph)), fault };
        }
        match self.rng.u32(..110) {
            100..103 => Step::Recut { buffer: self.buffer(device) },
            103 => Step::Trim { device },
            104..106 => Step::RunAhead { stream, ops: [0, 1, 2, 3, 8, usize::MAX][any % 6] },
            106..108 => Step::Interrupt { stream },
            108..110 => self.cancel(stream),
            0..66 => {
                let fault = self.is_faulty(1).then_some(fault);
                Step::Queue { stream, work: self.work(device), fault }
            }
            66..73 => Step::Record { stream, event, timed: any < 25 },
            73 => Step::Synchronize { device },
            74 => Step::Alloc { buffer: self.buffer(device), imported: any < 50 },
            75..81 => Step::Renew { stream },
            81..84 => Step::Release(self.recent_hold()),
            84..86 => Step::Latch { stream },
            86..91 => Step::Poll(any),
            91..96 if self.patient => Step::Queue { stream, work: self.hold(), fault: None },
            91..95 => Step::Await(any),
            95 => Step::Wait { event },
            96..98 => Step::Drop(any),
            98 => Step::Forget(any),
            _ => {
                use Havoc::*;
                let kinds = [Alloc, Alloc, Alloc, NativeForm, Fence, Record, Record, Flush, Loss];
                Step::Havoc { device, kind: kinds[any % kinds.len()] }
            }
        }
    }

    /// Queues work behind a hold that ends in a cancel: now and then soon, and else once something needs it.
    fn cancel(&mut self, stream: usize) -> Step {
        let hold = FIRST_CANCEL + self.cancels;
        if hold == TIMELINES * VALUES {
            return Step::Renew { stream };
        }
        self.cancels += 1;
        let device = self.layout.streams[stream];
        for _ in 0..self.rng.usize(..5) {
            let work = match self.replays > 0 && self.rng.bool() {
                true => Work::Replay(self.replay(device)),
                false => self.work(device),
            };
            self.script.push_back(Step::Queue { stream, work, fault: None });
        }
        self.script.push_back(Step::Renew { stream });
        self.script.extend((!self.patient && self.rng.bool()).then_some(Step::Release(hold)));
        Step::Queue { stream, work: Work::Hold(hold), fault: None }
    }

    /// Another stream of the same device.
    fn sibling(&self, stream: usize) -> usize {
        (stream + self.devices) % self.layout.streams.len()
    }

    /// Queues replays with different values before any can run, and reads what each has written.
    fn replay_behind_a_hold(&mut self, stream: usize, graph: usize) -> Step {
        let queue = |work| Step::Queue { stream, work, fault: None };
        for _ in 0..3 {
            let replay = self.replay(graph);
            let reads = replay
                .slots
                .iter()
                .map(|from| Work::Download { from: from.clone(), pinned: false });
            self.script.extend([Work::Replay(replay.clone())].into_iter().chain(reads).map(queue));
        }
        if self.rng.bool() { Step::Latch { stream } } else { queue(self.hold()) }
    }

    /// Holds a replay inside the driver while its graph and its slots' buffers are dropped, and while
    /// another stream makes buffers that would get their memory if it were released.
    fn drop_in_flight(&mut self, stream: usize, graph: usize) -> Step {
        let (other, replay) = (self.sibling(stream), self.replay(graph));
        let queue = |stream, work| Step::Queue { stream, work, fault: None };
        // A first replay waits in the backlog for its scratch and its native form.
        self.script.extend([
            queue(stream, Work::Replay(replay.clone())),
            Step::Record { stream, event: 0, timed: false },
            Step::Wait { event: 0 },
            Step::Renew { stream: other },
            Step::Latch { stream },
            queue(stream, Work::Replay(replay.clone())),
        ]);
        let buffers = replay.slots.iter().map(|span| span.0);
        for buffer in buffers.clone().chain(buffers.clone()) {
            let first = self.rng.u32(..1 << 24);
            self.script.push_back(queue(other, Work::Upload { buffer, first }));
        }
        self.script.extend([
            Step::Build { graph },
            Step::Record { stream, event: 0, timed: false },
            Step::Wait { event: 0 },
        ]);
        let download = |buffer| Work::Download { from: self.layout.whole(buffer), pinned: false };
        self.script.extend(buffers.map(|buffer| queue(other, download(buffer))));
        Step::Renew { stream }
    }

    /// Poisons a buffer, and replays on a stream that is well. That may heal it, fail or pass it by.
    fn replay_on_poison(&mut self, stream: usize, graph: usize) -> Step {
        let (other, replay) = (self.sibling(stream), self.replay(graph));
        let buffer = self.buffer(self.layout.streams[stream]);
        let fill = Work::Fill { to: self.layout.whole(buffer), value: 0 };
        self.script.extend([
            Step::Queue { stream: other, work: fill, fault: Some(Fault::Fail) },
            Step::Renew { stream },
            Step::Queue { stream, work: Work::Replay(replay), fault: None },
            Step::Record { stream, event: 0, timed: false },
            Step::Renew { stream: other },
        ]);
        Step::Renew { stream: other }
    }

    fn work(&mut self, device: usize) -> Work {
        let (buffer, value) = (self.buffer(device), self.rng.u32(..1 << 24));
        let pinned = self.rng.u32(..8) == 0;
        match self.rng.u32(..108) {
            100..104 => {
                let fits = |front: &usize| {
                    *front != buffer && self.layout.buffers[*front].1.is_multiple_of(PART_ALIGN)
                };
                let front = self.rng.usize(..self.layout.buffers.len() / self.devices);
                let front = Some(front * self.devices + device).filter(fits);
                Work::Carve { front, buffer, first: value }
            }
            104..108 => {
                let to = self.span(buffer, 1);
                let len = self.rng.usize(..=to.1.len() / 2);
                let mut places = [0, self.rng.usize(len..=to.1.len() - len)];
                self.rng.shuffle(&mut places);
                Work::Within {
                    to: if len > 0 { to } else { Span(buffer, 0..0) },
                    places: places.map(|at| at * len.min(1)),
                    len,
                }
            }
            0..5 => Work::Upload { buffer, first: value },
            5..7 => Work::Zeros { buffer },
            7..16 => Work::Write { to: self.span(buffer, 1), first: value, pinned },
            16..24 => Work::Fill { to: self.span(buffer, 1), value },
            24..36 => {
                let source = if value % 3 == 0 { self.rng.usize(..self.devices) } else { device };
                let (from, to) = self.pair(source, buffer, 1);
                Work::Copy { from, to }
            }
            36..39 => {
                let ((mut from, mut to), pitch) =
                    (self.pair(device, buffer, 1), self.rng.usize(1..9));
                let width = self.rng.usize(1..=pitch);
                // From the first element of the first row to the last of the last.
                let len = (to.1.len() / pitch * pitch).saturating_sub(pitch - width);
                (from.1.end, to.1.end) = (from.1.start + len, to.1.start + len);
                Work::Rows { from, to, width, pitch }
            }
            39..48 => {
                let (from, to) = self.pair(device, buffer, ALIGN);
                Work::Add { from, to, amount: value % 1000, out: self.rng.bool() }
            }
            48..56 => {
                let to = self.span(buffer, ALIGN);
                Work::Bump { untracked: to.1.start == 0 && self.rng.bool(), to }
            }
            56..58 => Work::Foreign { to: self.layout.whole(buffer), fails: self.is_faulty(5) },
            58..78 => Work::Download { from: self.span(buffer, 1), pinned },
            78..85 => Work::Call { panics: self.is_faulty(3) },
            85..94 => self.hold(),
            _ => Work::WaitFor { event: self.rng.usize(..EVENTS) },
        }
    }

    fn recipe(&mut self, device: usize) -> Recipe {
        // Each slot is modelled on a buffer that the graph does not name, so a replay has one to give it.
        let mut buffers = Vec::new();
        for (at, &(_, len)) in
            self.layout.buffers.iter().enumerate().skip(device).step_by(self.devices)
        {
            buffers.push(match self.rng.u32(..10) {
                0..3 => (Role::Named(at), len),
                3..5 => (Role::Slot, len),
                5..8 => (Role::Slot, self.rng.usize(1..=len.div_ceil(2))),
                _ => (Role::Scratch, len),
            });
        }
        let lens = buffers.iter().map(|(_, len)| (0, *len)).collect();
        let inside = Layout { buffers: lens, ..Layout::default() };
        let mut dice = Dice::plain(self.rng.fork(), &inside, 1);
        let mut recipe = Recipe { device, buffers, nodes: Vec::new() };
        let count = [0, 1, 2, 2, 3, 3, 4, 6, 9, 14][self.rng.usize(..10)];
        while recipe.nodes.len() < count {
            let work = dice.work(0);
            let varies = match work {
                Work::Fill { .. } | Work::Copy { .. } | Work::Rows { .. } | Work::Within { .. } => {
                    false
                }
                Work::Add { .. } | Work::Bump { .. } => work.is_command() && self.rng.u32(..3) > 0,
                Work::Foreign { .. } => true,
                _ => continue,
            };
            for (buffer, access) in work.uses(|at| inside.buffers[at].1) {
                let (role, len) = recipe.buffers[buffer];
                if role == Role::Scratch
                    && access != Access::Overwrite
                    && recipe.access(buffer).is_none()
                {
                    let fill =
                        Work::Fill { to: Span(buffer, 0..len), value: self.rng.u32(..1 << 24) };
                    recipe.nodes.push((fill, false));
                }
            }
            recipe.nodes.push((work, varies));
        }
        recipe
    }

    fn replay(&mut self, graph: usize) -> Replay {
        let (Layout { buffers, graphs, .. }, mut slots) = (self.layout, Vec::<Span>::new());
        let recipe = &graphs[graph];
        // Now and then a slot may get a buffer that the graph names, which may be refused.
        let is_rash = self.rng.u32(..8) == 0;
        while let Some(slot) = recipe.slots().nth(slots.len()) {
            let (buffer, len) = (self.buffer(recipe.device), recipe.buffers[slot].1);
            let is_named = recipe.buffers.iter().any(|(role, _)| *role == Role::Named(buffer));
            if slots.iter().any(|taken| taken.0 == buffer) {
                // An earlier slot may have taken the only buffer that is long enough.
                slots.clear();
            } else if len <= buffers[buffer].1 && (is_rash || !is_named) {
                slots.push(self.place(buffer, len, ALIGN));
            }
        }
        Replay {
            graph,
            amount: self.rng.u32(..1000),
            fails: self.is_faulty(3),
            threads: THREADS * [0, 1, 2, 3, 11][self.rng.usize(..5)],
            slots,
            untracked: !is_rash && self.rng.u32(..4) == 0,
            victim: self.rng.u64(..1000),
        }
    }

    fn is_faulty(&mut self, times: u32) -> bool {
        self.rng.u32(..1000) < self.faults * times
    }

    fn hold(&mut self) -> Work {
        self.hold = (self.hold + self.rng.usize(..4)).min(FIRST_CANCEL - 1);
        Work::Hold(self.recent_hold())
    }

    fn recent_hold(&mut self) -> usize {
        self.hold.saturating_sub(self.rng.usize(..3) * self.rng.usize(..3))
    }

    fn buffer(&mut self, device: usize) -> usize {
        self.rng.usize(..self.layout.buffers.len() / self.devices) * self.devices + device
    }

    /// Often all of the buffer, and now and then none of it.
    fn span(&mut self, buffer: usize, align: usize) -> Span {
        let most = self.layout.buffers[buffer].1;
        let len = if self.rng.u32(..5) < 3 { most } else { self.rng.usize(..=most) };
        self.place(buffer, len, align)
    }

    fn place(&mut self, buffer: usize, len: usize, align: usize) -> Span {
        let start = self.rng.usize(..=self.layout.buffers[buffer].1 - len) / align * align;
        Span(buffer, start..start + len)
    }

    /// A span of another buffer, which is on `device`, and one as long of `to`.
    fn pair(&mut self, device: usize, to: usize, align: usize) -> (Span, Span) {
        let from = std::iter::repeat_with(|| self.buffer(device)).find(|from| *from != to);
        let from = from.expect("each device has two buffers");
        let len = self.span(to, align).1.len().min(self.layout.buffers[from].1);
        (self.place(from, len, align), self.place(to, len, align))
    }
}
