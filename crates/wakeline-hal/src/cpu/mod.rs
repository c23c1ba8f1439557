//! The CPU device: each busy stream has a thread, and a kernel's blocks spread over the cores.

mod launch;
mod memory;
#[cfg(all(test, loom))]
mod models;
mod queue;
mod task;

use std::sync::{Arc, LazyLock};

use crate::common::heap::Heap;
use crate::support::host_total;
use crate::support::sync::AtomicUsize;
use crate::support::threads::ThreadPool;
use crate::{
    Backend, Built, Code, Command, DeviceInfo, DeviceKind, Found, Hole, Keeper, Kept, KernelInfo,
    Memory, NativeKernel, Origin, Place, Queue, RawBuffer, RawDevice, Region, Result, SharedMemory,
    foreign_stream,
};

/// The same as on GPUs, so that a grid that works here works there.
const MAX_THREADS: usize = 1024;
const MAX_SHARED: usize = 64 << 10;

/// The device's threads.
struct Cores {
    workers: ThreadPool,
    count: usize,
    /// Jobs that have been spawned to help with a launch, and have not ended.
    helpers: AtomicUsize,
}

struct Cpu(Arc<Cores>);

pub(super) fn find() -> Found {
    static NAME: LazyLock<String> = LazyLock::new(|| {
        let mut system = sysinfo::System::new();
        system.refresh_cpu_list(sysinfo::CpuRefreshKind::nothing());
        let brand = system.cpus().first().map(|cpu| cpu.brand().trim());
        brand.filter(|brand| !brand.is_empty()).unwrap_or(std::env::consts::ARCH).into()
    });
    let count = std::thread::available_parallelism().map_or(1, usize::from);
    let info = DeviceInfo {
        backend: "cpu",
        index: 0,
        name: NAME.clone(),
        driver: concat!("wakeline ", env!("CARGO_PKG_VERSION")).into(),
        architecture: None,
        kind: DeviceKind::Cpu,
        integrated: true,
        compute_units: count,
        max_block_threads: MAX_THREADS,
        max_shared: MAX_SHARED,
        memory: host_total(),
        max_buffer: host_total(),
        max_binding: host_total(),
        slice_align: 1,
        // Kernels are Rust, which has no 16-bit float.
        float16: false,
        float64: true,
        int64_atomics: cfg!(target_has_atomic = "64"),
        subgroups: false,
        subgroup_size: None,
    };
    let open = move |_| -> Result<Arc<dyn Backend>> {
        let workers = ThreadPool::start("wakeline-cpu", usize::MAX)?;
        Ok(Arc::new(Cpu(Arc::new(Cores { workers, count, helpers: AtomicUsize::new(0) }))))
    };
    Found { info, compiles: &[], open: Box::new(open) }
}

impl Backend for Cpu {
    fn raw(&self) -> RawDevice {
        RawDevice::Cpu
    }

    fn queue(&self, origin: &Origin) -> Result<Box<dyn Queue>> {
        if let Origin::Adopted(raw, _) = origin {
            return Err(foreign_stream(*raw, self.raw()));
        }
        Ok(Box::new(queue::CpuQueue::new(self.0.clone())))
    }

    fn depth(&self) -> usize {
        16_384
    }

    fn notifies_anywhere(&self) -> bool {
        true
    }

    fn alloc(&self, _: Place, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(Heap::new(bytes)?))
    }

    fn alloc_blocks(&self, _: Place, _: usize) -> bool {
        false
    }

    unsafe fn import(&self, raw: RawBuffer) -> Result<(Box<dyn Memory>, usize)> {
        let (base, offset) = raw.aligned_base();
        Ok((Box::new(memory::Imported(base.cast())), offset))
    }

    fn export(&self, region: &Region) -> Result<RawBuffer> {
        Ok(memory::export(region))
    }

    fn fills(&self, _: &[u8]) -> bool {
        true
    }

    fn keeper(&self) -> Option<&dyn Keeper> {
        Some(self)
    }

    fn build(&self, source: &Code) -> Result<Built> {
        if source.closures.is_empty() {
            return Err(source.lacks("cpu"));
        }
        let kernels = source.closures.iter().map(|(name, body)| {
            let info = KernelInfo {
                name: name.clone(),
                params: None,
                declarations: Vec::new(),
                max_threads: MAX_THREADS,
                max_block: [MAX_THREADS; 3],
                max_blocks: KernelInfo::MAX_BLOCKS,
                max_blocks_name: None,
                bindings: None,
                max_grid_threads: usize::MAX,
                linear_block: MAX_THREADS,
                fixed_block: None,
                shared: SharedMemory::up_to(MAX_SHARED),
            };
            let kernel = Arc::new(launch::Closure { name: name.clone(), body: body.clone() });
            (info, Box::new(kernel) as Box<dyn NativeKernel>)
        });
        Ok(kernels.collect())
    }
}

impl Keeper for Cpu {
    fn keep(&self, commands: &[Command], holes: &[Hole]) -> Result<Option<Box<dyn Kept>>> {
        Ok(Some(Box::new(task::KeptTasks::new(commands, holes))))
    }
}
