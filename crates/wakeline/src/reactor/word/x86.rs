//! Intel's `umonitor` and `umwait`, and AMD's `monitorx` and `mwaitx`.

use std::arch::asm;
use std::arch::x86_64::{__cpuid_count, _rdtsc, CpuidResult};
use std::time::Duration;

use wakeline_core::Line;

/// CPUID leaf 7, ECX.
const WAITPKG: u32 = 1 << 5;
/// CPUID leaf 0x8000_0001, ECX.
const MONITORX: u32 = 1 << 29;

/// Asks `umwait` for C0.1, the state that wakes soonest.
const LIGHT_STATE: u32 = 1;
/// Keeps `mwaitx` out of the deep states.
const NO_DEEP_STATE: u32 = 0xf0;
/// Turns on the timer of `mwaitx`.
const TIMED: u32 = 1 << 1;

enum Kind {
    Umwait,
    Mwaitx,
}

/// Proof that this processor has the instructions.
pub(super) struct Monitor(Kind);

/// ECX of a CPUID leaf, or 0 if the processor has no such leaf.
#[allow(unused_unsafe, reason = "CPUID is a safe call only in newer compilers")]
fn features(leaf: u32) -> u32 {
    // SAFETY: every x86-64 processor has CPUID.
    let cpuid = |leaf| -> CpuidResult { unsafe { __cpuid_count(leaf, 0) } };
    // The first leaf of each range gives the last. One past that answers with another's data.
    if cpuid(leaf & 0x8000_0000).eax >= leaf { cpuid(leaf).ecx } else { 0 }
}

/// Both instructions count time-stamp ticks, whose rate is not told to user space. Taking it as
/// 1 GHz, about the slowest there is, only ends a wait early. Zero would turn AMD's timer off.
fn ticks(limit: Duration) -> u32 {
    limit.as_nanos().clamp(1, u32::MAX.into()) as u32
}

impl Monitor {
    pub fn probe() -> Option<Self> {
        if features(7) & WAITPKG != 0 {
            return Some(Self(Kind::Umwait));
        }
        (features(0x8000_0001) & MONITORX != 0).then_some(Self(Kind::Mwaitx))
    }

    pub fn name(&self) -> &'static str {
        match self.0 {
            Kind::Umwait => "umwait",
            Kind::Mwaitx => "mwaitx",
        }
    }

    pub fn wait(&self, line: &Line, value: u64, limit: Duration) {
        self.arm(line);
        // The error code shares the word's cache line, so a failure ends the halt too.
        if !line.has_reached(value) && line.error().is_none() {
            self.halt(ticks(limit));
        }
    }

    /// Neither block is marked `nomem`, which keeps the caller's loads between the two.
    fn arm(&self, line: &Line) {
        let address = line.as_ptr();
        match self.0 {
            // SAFETY: the probe found the instruction, and the address is readable.
            Kind::Umwait => unsafe {
                asm!("umonitor {}", in(reg) address, options(nostack, preserves_flags));
            },
            // SAFETY: as above. No extension or hint is asked for.
            Kind::Mwaitx => unsafe {
                asm!(
                    "monitorx",
                    in("rax") address,
                    in("ecx") 0,
                    in("edx") 0,
                    options(nostack, preserves_flags),
                );
            },
        }
    }

    fn halt(&self, ticks: u32) {
        match self.0 {
            // SAFETY: the probe found the instruction, which changes only the flags.
            Kind::Umwait => unsafe {
                let deadline = _rdtsc().saturating_add(ticks.into());
                asm!(
                    "umwait {:e}",
                    in(reg) LIGHT_STATE,
                    in("edx") (deadline >> 32) as u32,
                    in("eax") deadline as u32,
                    options(nostack),
                );
            },
            // SAFETY: the probe found the instruction. Its count goes in RBX, which belongs to the
            // compiler, and so is swapped in and back.
            Kind::Mwaitx => unsafe {
                asm!(
                    "xchg rsi, rbx",
                    "mwaitx",
                    "xchg rsi, rbx",
                    inout("rsi") u64::from(ticks) => _,
                    in("eax") NO_DEEP_STATE,
                    in("ecx") TIMED,
                    options(nostack),
                );
            },
        }
    }
}

#[test]
fn no_limit_becomes_a_wait_without_a_timer() {
    assert_eq!([Duration::ZERO, Duration::from_nanos(1 << 32)].map(ticks), [1, u32::MAX]);
}

#[test]
#[cfg(target_os = "linux")]
fn the_probe_finds_what_the_kernel_lists() {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    let listed = info.split_whitespace().any(|flag| flag == "waitpkg" || flag == "mwaitx");
    // Not the other way round: the kernel can be told to leave a flag out.
    assert!(!listed || Monitor::probe().is_some());
}
