//! The devices. The two of each API differ in architecture, so code built for one fails on the other.

use super::{Api, Call, INVALID_DEVICE, Result};
use crate::settings::Writes;
pub use crate::vendor::{COUNT, GFX, SM};

pub const MEMORY: usize = 2 << 30;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_THREADS: u32 = 1024;
pub const MAX_PITCH: usize = i32::MAX as usize;
pub const MULTIPROCESSORS: i32 = 4;
/// How much shared memory a CUDA kernel can ask to be allowed.
pub const SHARED_OPT_IN: u32 = 160 << 10;

impl Api {
    pub fn max_grid(self) -> [u32; 3] {
        [i32::MAX as u32, 65_535, 65_535]
    }

    pub fn max_shared(self) -> u32 {
        if self == Self::Cuda { 48 << 10 } else { 64 << 10 }
    }

    /// The least and the greatest.
    pub fn priorities(self) -> (i32, i32) {
        if self == Self::Cuda { (0, -5) } else { (1, -1) }
    }

    pub fn device_name(self, device: usize) -> String {
        format!("Simulated {} device {device}", if self == Self::Cuda { "CUDA" } else { "HIP" })
    }
}

impl Call {
    pub fn device(&self, ordinal: i32) -> Result<usize> {
        self.require_init();
        usize::try_from(ordinal).ok().filter(|device| *device < COUNT).ok_or(INVALID_DEVICE)
    }

    pub fn require_init(&self) {
        require!(self.initialized || self.api == Api::Hip, "cuInit must come first");
    }

    pub fn attribute(&self, attribute: i32, device: usize) -> i32 {
        let (cuda, grid, shared) =
            (self.api == Api::Cuda, self.api.max_grid(), self.api.max_shared());
        let writes = u32::from(self.settings.writes != Writes::Absent);
        // CUDA's number, HIP's number, and the value.
        let table = [
            (1, 56, MAX_THREADS),
            (2, 26, MAX_BLOCK[0]),
            (3, 27, MAX_BLOCK[1]),
            (4, 28, MAX_BLOCK[2]),
            (5, 29, grid[0]),
            (6, 30, grid[1]),
            (7, 31, grid[2]),
            (8, 74, shared),
            (9, 83, 64 << 10),                                   // constant memory
            (10, 87, if cuda || device == 1 { 32 } else { 64 }), // warp size
            (11, 58, MAX_PITCH as u32),
            (12, 71, 64 << 10), // registers per block
            (13, 5, 1_000_000), // clock in kHz
            (16, 63, MULTIPROCESSORS as u32),
            (18, 16, 0),                 // integrated
            (19, 3, 1),                  // can map host memory
            (20, 6, 0),                  // compute mode
            (31, 8, 1),                  // concurrent kernels
            (33, 67, 1 + device as u32), // PCI bus
            (34, 68, 0),                 // PCI device
            (36, 60, 1_000_000),         // memory clock in kHz
            (37, 59, 256),               // memory bus width
            (38, 19, 4 << 20),           // L2 cache
            (39, 57, 2048),              // threads per multiprocessor
            (41, 85, 1),                 // unified addressing
            (75, 23, if cuda { SM[device] / 10 } else { [9, 11][device] }),
            (76, 61, 0),                                    // minor compute capability
            (78, 78, 1),                                    // stream priorities
            (81, 10002, SHARED_OPT_IN),                     // shared memory per multiprocessor
            (97, 75, if cuda { SHARED_OPT_IN } else { 0 }), // shared memory on request
            (108, 70, if cuda { 2 << 20 } else { 0 }),      // persisting L2 cache
            (115, 88, self.settings.pools.into()),
            (122, 10013, writes),
        ];
        let row = table.iter().find(|row| attribute == if cuda { row.0 } else { row.1 });
        row.unwrap_or_else(|| breach!("device attribute {attribute} is not simulated")).2 as i32
    }
}
