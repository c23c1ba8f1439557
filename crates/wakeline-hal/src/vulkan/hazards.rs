//! Decides where a command buffer needs a barrier: between two commands that use the same bytes,
//! unless both only read. The device may overlap all others.

use smallvec::SmallVec;

use super::memory::Range;

/// The most uses that are tracked. Beyond that, another barrier costs less than searching them.
const MOST_USES: usize = 32;

/// A range, and whether it is written.
pub(super) type Touch = (Range, bool);

/// The uses since the last barrier.
#[derive(Default)]
pub(super) struct Hazards {
    uses: SmallVec<[Touch; MOST_USES]>,
    /// There were others too, which are not listed.
    unknown: bool,
}

fn conflict((a, writes_a): &Touch, (b, writes_b): &Touch) -> bool {
    let overlap = a.offset < b.offset + b.bytes && b.offset < a.offset + a.bytes;
    a.buffer == b.buffer && overlap && (*writes_a || *writes_b)
}

impl Hazards {
    /// Notes the uses of the next command, and says whether a barrier has to come before it.
    pub fn needs_barrier(&mut self, uses: &[Touch]) -> bool {
        let crowded = !self.uses.is_empty() && self.uses.len() + uses.len() > MOST_USES;
        let conflicts = |new| self.uses.iter().any(|old| conflict(old, new));
        let needed = self.unknown || crowded || uses.iter().any(conflicts);
        if needed {
            self.clear();
        }
        self.uses.extend_from_slice(uses);
        needed
    }

    /// Notes commands whose uses are not known, so that the next command gets a barrier.
    pub fn assume_all(&mut self) {
        self.unknown = true;
    }

    /// Notes a barrier, after which no earlier use can conflict.
    pub fn clear(&mut self) {
        self.uses.clear();
        self.unknown = false;
    }
}

#[cfg(test)]
mod tests {
    use ash::vk::{self, Handle};

    use super::*;

    fn of(buffer: u64, bytes: std::ops::Range<u64>, written: bool) -> Touch {
        let (buffer, offset) = (vk::Buffer::from_raw(buffer), bytes.start);
        (Range { buffer, offset, bytes: bytes.end - offset }, written)
    }

    #[test]
    fn only_a_shared_byte_that_is_written_needs_a_barrier() {
        for (first, second, needed) in [
            (of(1, 0..8, true), of(1, 7..9, false), true),
            (of(1, 7..9, false), of(1, 0..8, true), true),
            (of(1, 0..8, true), of(1, 2..3, true), true),
            (of(1, 0..8, false), of(1, 0..8, false), false),
            (of(1, 0..8, true), of(1, 8..9, true), false),
            (of(1, 8..9, true), of(1, 0..8, true), false),
            (of(1, 0..8, true), of(2, 0..8, true), false),
        ] {
            let mut hazards = Hazards::default();
            assert!(!hazards.needs_barrier(&[first]));
            assert_eq!(hazards.needs_barrier(&[second]), needed, "{first:?} then {second:?}");
        }
    }

    #[test]
    fn a_use_is_forgotten_only_at_a_barrier() {
        for between in 0..3 * MOST_USES as u64 {
            let mut hazards = Hazards::default();
            hazards.needs_barrier(&[of(1, 0..8, true)]);
            let others = (0..between).map(|n| hazards.needs_barrier(&[of(2 + n, 0..8, true)]));
            let separated = others.filter(|barrier| *barrier).count() > 0;
            assert_eq!(hazards.needs_barrier(&[of(1, 0..8, false)]) && !separated, !separated);
            assert_eq!(separated, between >= MOST_USES as u64);
        }
    }
}
