//! Arm's `wfet` and `wfe`, on Linux.
//!
//! Plain `wfe` has no timeout. It is safe only because Linux's event stream wakes it about every
//! 100 µs, so it is used only if the kernel says that the stream is on, and only for a limit at
//! least that long. A shorter limit spins.

use std::arch::asm;
use std::time::Duration;

use wakeline_core::Line;

const HWCAP_EVTSTRM: u64 = 1 << 2;
const HWCAP2_WFXT: u64 = 1 << 31;
const EVENT_STREAM_PERIOD: Duration = Duration::from_micros(100);

#[derive(Debug, PartialEq, Eq)]
enum Kind {
    Wfet,
    Wfe,
}

impl Kind {
    fn of(hwcap: u64, hwcap2: u64) -> Option<Self> {
        if hwcap2 & HWCAP2_WFXT != 0 {
            return Some(Self::Wfet);
        }
        (hwcap & HWCAP_EVTSTRM != 0).then_some(Self::Wfe)
    }
}

/// Proof that this machine has a wait for an event that is sure to end.
pub(super) struct Monitor(Kind);

/// Runs `$halt` unless the line has reached the value or failed. It is one block, as a memory
/// access that the compiler put in between might disarm the address.
macro_rules! halt_unless_reached {
    ($line:expr, $value:expr, $halt:literal $(, $($operand:tt)+)?) => {
        asm!(
            // Uses up any stale event, which would end the halt at once.
            "sevl",
            "wfe",
            // The exclusive load arms the address: losing it to a store is an event.
            "ldxr {seen}, [{line}]",
            "sub {seen}, {seen}, {value}",
            "tbz {seen}, #63, 2f",
            "ldr {seen:w}, [{line}, #8]",
            "cbnz {seen:w}, 2f",
            $halt,
            "2:",
            "clrex",
            line = in(reg) $line.as_ptr(),
            value = in(reg) $value,
            seen = out(reg) _,
            $($($operand)+,)?
            options(nostack, preserves_flags),
        )
    };
}

/// The value that the virtual counter will have after `limit`.
fn deadline(limit: Duration) -> u64 {
    let (now, hertz): (u64, u64);
    // SAFETY: Linux lets user space read both registers.
    unsafe {
        asm!(
            "mrs {now}, cntvct_el0",
            "mrs {hertz}, cntfrq_el0",
            now = out(reg) now,
            hertz = out(reg) hertz,
            options(nomem, nostack, preserves_flags),
        );
    }
    // Both factors fit 32 bits, so the product cannot overflow.
    let nanos = limit.as_nanos().min(u32::MAX.into()) as u64;
    now.saturating_add(nanos * u64::from(hertz as u32) / 1_000_000_000)
}

impl Monitor {
    pub fn probe() -> Option<Self> {
        // SAFETY: `getauxval` takes any key, and gives 0 for one that it lacks.
        let capabilities = |key| unsafe { libc::getauxval(key) };
        Kind::of(capabilities(libc::AT_HWCAP), capabilities(libc::AT_HWCAP2)).map(Self)
    }

    pub fn name(&self) -> &'static str {
        match self.0 {
            Kind::Wfet => "wfet",
            Kind::Wfe => "wfe",
        }
    }

    pub fn wait(&self, line: &Line, value: u64, limit: Duration) {
        match self.0 {
            // SAFETY: the probe found the instruction, and the line has its word at offset 0 and
            // its code at 8. The `msr` is `wfet`, as assemblers accept it without Armv8.7.
            Kind::Wfet => unsafe {
                let until = deadline(limit);
                halt_unless_reached!(line, value, "msr s0_3_c1_c0_0, {until}", until = in(reg) until);
            },
            // SAFETY: the line is read as above, and every aarch64 processor has `wfe`.
            Kind::Wfe if limit >= EVENT_STREAM_PERIOD => unsafe {
                halt_unless_reached!(line, value, "wfe");
            },
            Kind::Wfe => std::hint::spin_loop(),
        }
    }
}

#[test]
fn plain_wfe_is_chosen_only_with_the_event_stream() {
    assert_eq!(Kind::of(!HWCAP_EVTSTRM, !HWCAP2_WFXT), None);
    assert_eq!(Kind::of(HWCAP_EVTSTRM, 0), Some(Kind::Wfe));
    assert_eq!(Kind::of(HWCAP_EVTSTRM, HWCAP2_WFXT), Some(Kind::Wfet));
}

/// These two cases never reach the halt, so they are safe without the event stream.
#[test]
fn plain_wfe_leaves_a_reached_or_failed_line_as_it_was() {
    let (monitor, line) = (Monitor(Kind::Wfe), Line::new(3));
    monitor.wait(&line, u64::MAX, Duration::MAX);
    line.fail(std::num::NonZeroU32::MIN);
    monitor.wait(&line, 4, Duration::MAX);
    assert_eq!((line.load(), line.error().map(|error| error.code.get())), (3, Some(1)));
}

#[test]
fn a_longer_limit_gives_a_later_deadline() {
    let now = deadline(Duration::ZERO);
    assert!(now < deadline(Duration::from_secs(1)) && now < deadline(Duration::MAX));
}

/// `qemu-user` reports neither capability, so there the probe would never let these run.
#[test]
#[ignore = "needs WFxT and the event stream, or a recent qemu-user with `-cpu max`"]
fn both_halts_end_though_nobody_stores() {
    let line = Line::new(3);
    for kind in [Kind::Wfet, Kind::Wfe] {
        Monitor(kind).wait(&line, 4, EVENT_STREAM_PERIOD);
    }
    assert_eq!((line.load(), line.error()), (3, None));
}
