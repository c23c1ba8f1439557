//! The guarantees, as a machine that does each operation at once and in the program's order.
//!
//! Whether a timeline will fail is settled beforehand, so an operation's fate is known when it is
//! queued. The runtime is free in one thing: it may refuse a doomed call, which then has no effect.

use wakeline::Error;

use super::program::{EVENTS, FIRST_CANCEL, Layout, PART_ALIGN, Span, VALUES, Work};
use super::recipe::{Recipe, Replay, Role};

/// Why work may fail. Each is a bit of [`Fate::causes`].
#[derive(Clone, Copy)]
pub enum Cause {
    Driver,
    Panic,
    Foreign,
    Timeline,
    Cancel,
}

impl Cause {
    const ALL: [Self; 5] = [Self::Driver, Self::Panic, Self::Foreign, Self::Timeline, Self::Cancel];

    /// What an error that follows from it must show.
    pub fn text(self) -> &'static str {
        [
            "a planted fault",
            "a planted panic",
            "a planted error",
            "the timeline was",
            "was cancelled",
        ][self as usize]
    }
}

/// What becomes of an operation.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fate {
    /// It fails if there are any.
    causes: u8,
    /// The holds that it may wait for.
    pub may_need: u64,
    /// The holds without which it cannot succeed.
    pub needs: u64,
}

impl Fate {
    pub const ANY_FAILURE: Self = Self { causes: u8::MAX, may_need: 0, needs: 0 };

    pub fn fails(&self) -> bool {
        self.causes != 0
    }

    pub fn doom(&mut self, cause: Cause) {
        self.causes |= 1 << cause as u8;
    }

    pub fn explains(&self, error: &Error) -> bool {
        let shows = |cause: Cause| error.to_string().contains(cause.text());
        Cause::ALL.into_iter().any(|cause| self.causes >> cause as u8 & 1 == 1 && shows(cause))
    }

    /// Depends on `other` succeeding.
    pub fn follow(&mut self, other: Self) {
        self.causes |= other.causes;
        self.come_after(other);
    }

    /// Depends on `other` ending. Failed work may skip its holds.
    pub fn come_after(&mut self, other: Self) {
        self.may_need |= other.may_need;
        self.needs |= if other.fails() { 0 } else { other.needs };
    }
}

/// What an operation does to a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Writes, but leaves or reads some of the old contents.
    Update,
    /// Replaces all of it, which heals it.
    Overwrite,
}

struct Buffer {
    data: Vec<u32>,
    write: Fate,
    reads: Fate,
}

impl Buffer {
    fn zeros(len: usize) -> Self {
        Self { data: vec![0; len], write: Fate::default(), reads: Fate::default() }
    }
}

pub struct Oracle<'a> {
    layout: &'a Layout,
    /// The fate of each one's last operation.
    pub streams: Vec<Fate>,
    pub events: [Fate; EVENTS],
    /// All that the program has had, as a graph keeps those that it names.
    buffers: Vec<Buffer>,
    /// Which of them the program has at each of its places.
    current: Vec<usize>,
    /// For each graph that has been built, which of them it names, in its recipe's order.
    graphs: Vec<Vec<Option<usize>>>,
}

pub fn count_from(first: u32, len: usize) -> Vec<u32> {
    (first..).take(len).collect()
}

impl Work {
    fn reads(&self) -> Option<&Span> {
        use Work::*;
        let (Copy { from, .. } | Rows { from, .. } | Add { from, .. } | Download { from, .. }) =
            self
        else {
            return None;
        };
        Some(from).filter(|from| !from.1.is_empty())
    }

    /// The span, and whether all that was in it is replaced.
    fn writes(&self) -> Option<(&Span, bool)> {
        use Work::*;
        let written = match self {
            Write { to, .. } | Fill { to, .. } | Copy { to, .. } => (to, true),
            Rows { to, width, pitch, .. } => (to, width == pitch || to.1.len() == *width),
            Add { to, out, .. } => (to, *out),
            Bump { to, .. } | Within { to, .. } | Foreign { to, .. } => (to, false),
            _ => return None,
        };
        Some(written).filter(|(to, _)| !to.1.is_empty())
    }

    /// The buffers of its spans, given the length of each. A replay's are its recipe's to tell.
    pub fn uses<F: Fn(usize) -> usize>(
        &self,
        len: F,
    ) -> impl Iterator<Item = (usize, Access)> + use<F> {
        let write = self.writes().map(|(Span(buffer, range), replaces)| {
            let is_whole = replaces && range.len() == len(*buffer);
            (*buffer, if is_whole { Access::Overwrite } else { Access::Update })
        });
        self.reads().map(|from| (from.0, Access::Read)).into_iter().chain(write)
    }

    /// Does to `target` what it does to the span that it writes. `source` is the span that it reads.
    fn compute(&self, source: &[u32], target: &mut [u32]) {
        if let Self::Within { places: [from, to], len, .. } = *self {
            return target.copy_within(from..from + len, to);
        }
        for (at, cell) in target.iter_mut().enumerate() {
            *cell = match *self {
                Self::Write { first, .. } => first + at as u32,
                Self::Fill { value, .. } => value,
                Self::Copy { .. } => source[at],
                Self::Rows { width, pitch, .. } if at % pitch < width => source[at],
                Self::Add { amount, .. } => source[at] + amount,
                Self::Bump { .. } => *cell + 1,
                _ => *cell,
            };
        }
    }

    /// Whether the driver is given a command for it, if it is no replay.
    pub fn is_command(&self) -> bool {
        matches!(self, Self::Upload { .. } | Self::Zeros { .. } | Self::Carve { .. })
            || self.reads().is_some()
            || self.writes().is_some()
    }
}

impl<'a> Oracle<'a> {
    pub fn new(layout: &'a Layout) -> Self {
        Self {
            layout,
            streams: vec![Fate::default(); layout.streams.len()],
            events: Default::default(),
            buffers: layout.buffers.iter().map(|(_, len)| Buffer::zeros(*len)).collect(),
            current: (0..layout.buffers.len()).collect(),
            graphs: vec![Vec::new(); layout.graphs.len()],
        }
    }

    pub fn data(&self, span: &Span) -> &[u32] {
        &self.buffers[self.current[span.0]].data[span.1.clone()]
    }

    pub fn renew(&mut self, buffer: usize) {
        self.current[buffer] = self.buffers.len();
        self.buffers.push(Buffer::zeros(self.layout.buffers[buffer].1));
    }

    /// Renews a buffer by work with this fate, which counts up from `first` or else leaves zeros.
    fn make(&mut self, buffer: usize, first: Option<u32>, fate: Fate) {
        self.renew(buffer);
        let Buffer { data, write, .. } = &mut self.buffers[self.current[buffer]];
        *write = fate;
        first.inspect(|first| *data = count_from(*first, data.len()));
    }

    pub fn build(&mut self, graph: usize) {
        let named = |(role, _): &(Role, _)| match role {
            Role::Named(buffer) => Some(self.current[*buffer]),
            Role::Slot | Role::Scratch => None,
        };
        self.graphs[graph] = self.layout.graphs[graph].buffers.iter().map(named).collect();
    }

    /// For each buffer of the replay's recipe, the span of `buffers` that it is. Scratch is none.
    fn spans(&self, replay: &Replay) -> Vec<Option<Span>> {
        let whole = |buffer: usize| Span(buffer, 0..self.buffers[buffer].data.len());
        let mut spans = Vec::from_iter(self.graphs[replay.graph].iter().map(|it| it.map(whole)));
        for (slot, given) in self.layout.graphs[replay.graph].slots().zip(&replay.slots) {
            spans[slot] = Some(Span(self.current[given.0], given.1.clone()));
        }
        spans
    }

    /// What `work` does to each of `buffers` that it uses.
    fn uses(&self, work: &Work) -> Vec<(usize, Access)> {
        let Work::Replay(replay) = work else {
            let uses = work.uses(|buffer| self.layout.buffers[buffer].1);
            return uses.map(|(buffer, access)| (self.current[buffer], access)).collect();
        };
        let used = |(at, span): (usize, Option<Span>)| {
            let (Span(buffer, range), access) =
                span.zip(self.layout.graphs[replay.graph].access(at))?;
            let is_partial =
                access == Access::Overwrite && range.len() < self.buffers[buffer].data.len();
            Some((buffer, if is_partial { Access::Update } else { access }))
        };
        self.spans(replay).into_iter().enumerate().filter_map(used).collect()
    }

    /// Whether `work` writes a buffer that it also uses in another way, and so must be refused.
    pub fn conflicts(&self, work: &Work) -> bool {
        let uses = self.uses(work);
        let is_shared = |buffer| uses.iter().filter(|(other, _)| *other == buffer).count() > 1;
        uses.iter().any(|(buffer, access)| *access != Access::Read && is_shared(*buffer))
    }

    /// Whether a driver's refusal of `work` on `stream` has to fail the stream, and not the call.
    pub fn is_final(&self, stream: usize, work: &Work) -> bool {
        let is_named = |(buffer, _): &(usize, _)| {
            self.naming(*buffer).any(|recipe| recipe.device == self.layout.streams[stream])
        };
        matches!(work, Work::Replay(_)) || self.uses(work).iter().any(is_named)
    }

    /// Whether a graph names the buffer that the program has at this place.
    pub fn is_named(&self, buffer: usize) -> bool {
        self.naming(self.current[buffer]).next().is_some()
    }

    /// The recipes of the graphs that name one of `buffers`.
    fn naming(&self, buffer: usize) -> impl Iterator<Item = &Recipe> {
        let names = move |(recipe, named): &(&Recipe, &Vec<Option<usize>>)| {
            (0..named.len()).any(|at| named[at] == Some(buffer) && recipe.access(at).is_some())
        };
        self.layout.graphs.iter().zip(&self.graphs).filter(names).map(|(recipe, _)| recipe)
    }

    /// How many commands the driver is given for `work`.
    pub fn commands(&self, work: &Work) -> u64 {
        let Work::Replay(replay) = work else { return work.is_command().into() };
        self.layout.graphs[replay.graph].works(replay).filter(Work::is_command).count() as u64
    }

    /// The fate that `work` has before it runs, from what it depends on.
    pub fn inherited(&self, stream: usize, work: &Work) -> Fate {
        let mut fate = self.streams[stream];
        for (buffer, access) in self.uses(work) {
            let Buffer { write, reads, .. } = self.buffers[buffer];
            if access != Access::Read {
                fate.come_after(reads);
            }
            if access == Access::Overwrite { fate.come_after(write) } else { fate.follow(write) }
        }
        fate
    }

    /// Does `work`, which the runtime has accepted. Says whether it healed a buffer.
    pub fn apply(&mut self, stream: usize, work: &Work, mut fate: Fate) -> bool {
        match *work {
            Work::Call { panics: true } => fate.doom(Cause::Panic),
            Work::Foreign { fails: true, .. } => fate.doom(Cause::Foreign),
            Work::WaitFor { event } => fate.follow(self.events[event]),
            Work::Hold(hold) => {
                fate.follow(Fate { causes: 0, may_need: 1 << hold, needs: 1 << hold });
                if hold >= FIRST_CANCEL {
                    fate.doom(Cause::Cancel);
                } else if hold % VALUES >= self.layout.timelines[hold / VALUES] {
                    fate.doom(Cause::Timeline);
                }
            }
            Work::Zeros { buffer } => self.make(buffer, None, fate),
            Work::Upload { buffer, first } => self.make(buffer, Some(first), fate),
            Work::Carve { front, buffer, first } => {
                let before = front.map_or(PART_ALIGN, |front| self.layout.buffers[front].1);
                front.into_iter().for_each(|front| self.make(front, Some(first), fate));
                self.make(buffer, Some(first + before as u32), fate);
            }
            Work::Replay(ref replay) => self.replay(replay, &mut fate),
            _ => {}
        }
        if let Some((to, _)) = work.writes() {
            let source = work.reads().map_or(Vec::new(), |from| self.data(from).to_vec());
            work.compute(&source, &mut self.buffers[self.current[to.0]].data[to.1.clone()]);
        }
        self.streams[stream] = fate;
        // Between devices, the read need not be on the stream.
        let is_elsewhere =
            |from: &Span| self.layout.buffers[from.0].0 != self.layout.streams[stream];
        let needs = if work.reads().is_some_and(is_elsewhere) { 0 } else { fate.needs };
        let mut has_healed = false;
        for (buffer, access) in self.uses(work) {
            let Buffer { write, reads, .. } = &mut self.buffers[buffer];
            if access == Access::Read {
                reads.come_after(Fate { needs, ..fate });
            } else {
                *reads = Fate::default();
                has_healed |= std::mem::replace(write, fate).fails() && !fate.fails();
            }
        }
        has_healed
    }

    /// Runs the nodes on copies of the replay's buffers, and puts the copies back.
    fn replay(&mut self, replay: &Replay, fate: &mut Fate) {
        let (recipe, spans) = (&self.layout.graphs[replay.graph], self.spans(replay));
        let copy = |(span, (_, len)): (&Option<Span>, &(_, usize))| match span {
            Some(Span(buffer, range)) => self.buffers[*buffer].data[range.clone()].to_vec(),
            None => vec![0; *len],
        };
        let mut copies = Vec::from_iter(spans.iter().zip(&recipe.buffers).map(copy));
        for work in recipe.works(replay) {
            if let Work::Foreign { fails: true, .. } = work {
                fate.doom(Cause::Foreign);
            }
            let Some((to, _)) = work.writes() else { continue };
            let source =
                work.reads().map_or(Vec::new(), |from| copies[from.0][from.1.clone()].to_vec());
            work.compute(&source, &mut copies[to.0][to.1.clone()]);
        }
        for (at, (span, copy)) in spans.into_iter().zip(copies).enumerate() {
            if let Some(Span(buffer, range)) = span.filter(|_| recipe.writes(at)) {
                self.buffers[buffer].data[range].copy_from_slice(&copy);
            }
        }
    }
}
