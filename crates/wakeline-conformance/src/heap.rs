//! Measures and caps the process's memory, through glibc.

pub use system::*;

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod system {
    use crate::context::{Outcome, skip};
    use crate::probe::Probe;

    /// The bytes that are allocated, by the runtime and by its driver.
    pub fn allocated() -> Outcome<usize> {
        // SAFETY: it has no precondition. Its successor is missing from older systems.
        let heap = unsafe { libc::mallinfo() };
        match heap.uordblks as u32 as usize + heap.hblkhd as u32 as usize {
            0 => skip("another allocator has taken the place of glibc's"),
            bytes => Ok(bytes),
        }
    }

    /// Makes later threads share one arena, as each one's own would take 64 MiB of a cap.
    pub fn share() {
        // SAFETY: it has no precondition.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }

    /// Gives the system the free pages that the allocator keeps.
    pub fn trim() {
        // SAFETY: it has no precondition.
        unsafe { libc::malloc_trim(0) };
    }

    /// Lets the address space grow by only `room` bytes from now on.
    pub fn cap(room: usize) -> Outcome {
        // A sanitizer's allocator aborts at the cap.
        allocated()?;
        let most = (Probe::new()?.mapped_bytes() + room) as libc::rlim_t;
        // SAFETY: the call only reads its arguments.
        let refused = unsafe {
            libc::setrlimit(libc::RLIMIT_AS, &libc::rlimit { rlim_cur: most, rlim_max: most })
        };
        let mut beyond = Vec::<u8>::new();
        if refused != 0 || beyond.try_reserve_exact(2 * room).is_ok() {
            std::hint::black_box(beyond);
            return skip("this system does not cap the address space");
        }
        Ok(())
    }
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
mod system {
    use crate::context::{Outcome, skip};

    pub fn allocated() -> Outcome<usize> {
        skip("this case measures the heap through glibc")
    }

    pub fn share() {}

    pub fn trim() {}

    pub fn cap(_: usize) -> Outcome {
        skip("this case caps the address space through glibc")
    }
}
