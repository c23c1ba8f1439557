//! The guarantees, as a machine that does each operation at once and in the program's order.
//!
//! Whether a timeline will fail is settled beforehand, so an operation's fate is known when it is
//! queued. The runtime is free in one thing: it may refuse a doomed call, which then has no effect.

use wakeline::Error;

use super::program::{EVENTS, Layout, Part, VALUES, Work};

/// Why work may fail. Each is a bit of [`Fate::causes`].
#[derive(Clone, Copy)]
pub enum Cause {
    Driver,
    Panic,
    Foreign,
    Timeline,
}

impl Cause {
    const ALL: [Self; 4] = [Self::Driver, Self::Panic, Self::Foreign, Self::Timeline];

    /// What an error that follows from it must show.
    pub fn text(self) -> &'static str {
        ["a planted fault", "a planted panic", "a planted error", "the timeline was"][self as usize]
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
    buffers: Vec<Buffer>,
}

pub fn count_from(first: u32, len: usize) -> Vec<u32> {
    (first..).take(len).collect()
}

impl Work {
    fn reads(&self) -> Option<&Part> {
        use Work::*;
        let (Copy { from, .. } | Rows { from, .. } | Add { from, .. } | Download { from, .. }) =
            self
        else {
            return None;
        };
        Some(from).filter(|from| !from.1.is_empty())
    }

    /// The part, and whether all that was in it is replaced.
    fn writes(&self) -> Option<(&Part, bool)> {
        use Work::*;
        let written = match self {
            Write { to, .. } | Fill { to, .. } | Copy { to, .. } => (to, true),
            Rows { to, width, pitch, .. } => (to, width == pitch || to.1.len() == *width),
            Add { to, .. } | Bump { to } | Foreign { to, .. } => (to, false),
            _ => return None,
        };
        Some(written).filter(|(to, _)| !to.1.is_empty())
    }

    /// Whether the driver is given a command for it.
    pub fn is_command(&self) -> bool {
        matches!(self, Self::Upload { .. } | Self::Zeros { .. })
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
        }
    }

    pub fn data(&self, part: &Part) -> &[u32] {
        &self.buffers[part.0].data[part.1.clone()]
    }

    pub fn renew(&mut self, buffer: usize) {
        self.buffers[buffer] = Buffer::zeros(self.layout.buffers[buffer].1);
    }

    /// The fate that `work` has before it runs, from what it depends on.
    pub fn inherited(&self, stream: usize, work: &Work) -> Fate {
        let mut fate = self.streams[stream];
        if let Some(from) = work.reads() {
            fate.follow(self.buffers[from.0].write);
        }
        if let Some((to, replaces)) = work.writes() {
            let buffer = &self.buffers[to.0];
            fate.come_after(buffer.reads);
            match replaces && to.1.len() == buffer.data.len() {
                true => fate.come_after(buffer.write),
                false => fate.follow(buffer.write),
            }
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
                if hold % VALUES >= self.layout.timelines[hold / VALUES] {
                    fate.doom(Cause::Timeline);
                }
            }
            Work::Upload { buffer, .. } | Work::Zeros { buffer } => {
                self.renew(buffer);
                let Buffer { data, write, .. } = &mut self.buffers[buffer];
                *write = fate;
                if let Work::Upload { first, .. } = work {
                    *data = count_from(*first, data.len());
                }
            }
            _ => {}
        }
        self.streams[stream] = fate;
        let source = work.reads().map_or(Vec::new(), |from| {
            // Between devices, the read need not be on the stream.
            let is_here = self.layout.buffers[from.0].0 == self.layout.streams[stream];
            let needs = if is_here { fate.needs } else { 0 };
            self.buffers[from.0].reads.come_after(Fate { needs, ..fate });
            self.data(from).to_vec()
        });
        let Some((to, _)) = work.writes() else { return false };
        let buffer = &mut self.buffers[to.0];
        for (at, cell) in buffer.data[to.1.clone()].iter_mut().enumerate() {
            *cell = match *work {
                Work::Write { first, .. } => first + at as u32,
                Work::Fill { value, .. } => value,
                Work::Copy { .. } => source[at],
                Work::Rows { width, pitch, .. } if at % pitch < width => source[at],
                Work::Add { amount, .. } => source[at] + amount,
                Work::Bump { .. } => *cell + 1,
                _ => *cell,
            };
        }
        buffer.reads = Fate::default();
        std::mem::replace(&mut buffer.write, fate).fails() && !fate.fails()
    }
}
