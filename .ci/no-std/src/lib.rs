//! Compiles only while nothing under `wakeline-core` links `std`, whose panic handler would clash.

#![no_std]

pub use wakeline_core::*;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    loop {
        core::hint::spin_loop();
    }
}
