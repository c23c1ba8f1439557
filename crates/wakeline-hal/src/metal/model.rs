//! Stands in for `objc/`: a model of Metal that panics wherever Metal would abort or block.
//!
//! A command buffer's blits and tiles happen when it is committed. Other kernels are only noted.
//! Its handler runs on a thread of its own, or when a test says so.
//!
//! The tests that use it are in `wakeline-conformance`, as they need the runtime above this crate.
#![allow(missing_docs, clippy::missing_safety_doc, reason = "`objc/` documents the same calls")]

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::command::{Bind, Dispatch};
pub use super::error::Failure;
pub use super::flags::{Flags, Math};
use super::kernel::Reflection;
pub use super::kernel::Slot;
pub use super::queue::{BATCH, MOST_BATCHES};
use super::{Facts, MAX_BYTES};
use crate::Backend;
use crate::support::sync::Mutex;

/// A kernel with every kind of binding, which are declared out of order.
pub const SCALE: &str = "
    struct Scalars { n: u32, a: f32 }
    struct Counted { count: u32, items: array<u32> }
    @group(0) @binding(2) var<storage, read_write> y: array<f32>;
    @group(0) @binding(3) var<uniform> s: Scalars;
    @group(0) @binding(0) var<storage> x: Counted;
    var<workgroup> tile: array<f32, 5>;
    var<workgroup> unused: u32;
    var<workgroup> last: u32;
    @compute @workgroup_size(5) fn kernel(@builtin(local_invocation_index) i: u32) {
        tile[i] = s.a * f32(arrayLength(&x.items));
        last = 4u;
        workgroupBarrier();
        y[s.n] = tile[last - i];
    }";

pub type Made<T> = Result<T, &'static str>;
type Handler = Box<dyn FnOnce(Result<f64, Failure>) + Send>;

pub fn pooled<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[derive(Clone, Default)]
pub struct Device(pub Arc<Mutex<Gpu>>);

#[derive(Default)]
pub struct Gpu {
    /// Whether handlers are left in `commits` for the test to run.
    pub held: bool,
    pub commits: Vec<Commit>,
    pub launches: Vec<Launched>,
    /// The next call of this name gives nil.
    pub refuse: Option<&'static str>,
    /// The slots of every kernel compiled from here on.
    pub slots: Vec<Slot>,
    /// Those of the last text that was compiled.
    pub flags: Flags,
}

pub struct Commit {
    /// Its blits and dispatches.
    pub commands: usize,
    pub follows_all: bool,
    pub handler: Option<Handler>,
}

/// The binds of a launch, each as what it gives the kernel, and its threadgroup memory.
pub type Launched = (Vec<(usize, Vec<u8>)>, Vec<(usize, usize)>);

/// Its contents start `SKEW` bytes in, and so are aligned to no more than the allocator's 16.
#[derive(Clone)]
pub struct Buffer(Arc<Mutex<Vec<u8>>>);
const SKEW: usize = 16;

pub struct Pipeline(String);

/// An `MTLCommandQueue`.
pub struct Line {
    pub device: Device,
    pub capacity: usize,
    pub unfinished: AtomicUsize,
}

pub struct Queue {
    line: Arc<Line>,
    open: Option<Open>,
}

#[derive(Default)]
struct Open {
    work: Vec<Box<dyn FnOnce() + Send>>,
    follows_all: bool,
}

/// # Safety
/// `raw` is null or points into a live `Arc<T>`.
unsafe fn retain<T>(raw: *mut c_void) -> Option<Arc<T>> {
    // SAFETY: by this function's terms.
    (!raw.is_null()).then(|| unsafe {
        Arc::increment_strong_count(raw.cast::<T>());
        Arc::from_raw(raw.cast())
    })
}

impl Device {
    /// The real back end, on this device.
    pub fn open(&self) -> crate::Result<Arc<dyn Backend>> {
        super::open(self.clone(), self.facts(), None)
    }

    pub fn all() -> Option<Vec<Self>> {
        Some(Vec::new())
    }

    pub unsafe fn retain(device: *mut c_void) -> Option<Self> {
        // SAFETY: the handle is one of the model's.
        unsafe { retain(device) }.map(Self)
    }

    pub unsafe fn of_queue(queue: *mut c_void) -> Option<Self> {
        // SAFETY: the handle is one of the model's.
        unsafe { retain::<Line>(queue) }.map(|line| line.device.clone())
    }

    pub fn raw(&self) -> *mut c_void {
        Arc::as_ptr(&self.0).cast_mut().cast()
    }

    pub fn id(&self) -> u64 {
        self.raw().addr() as u64
    }

    pub(super) fn facts(&self) -> Facts {
        Facts {
            name: "model".into(),
            system: "0".into(),
            architecture: None,
            unified: true,
            is_apple: true,
            cores: None,
            max_block: [1024; 3],
            max_shared: 32 << 10,
            memory: 1 << 30,
            max_buffer: 1 << 30,
        }
    }

    fn answer(&self, call: &'static str) -> Made<()> {
        self.0.lock().refuse.take_if(|refused| *refused == call).map_or(Ok(()), Err)
    }

    pub unsafe fn retain_buffer(&self, handle: *mut c_void) -> Option<(Buffer, usize)> {
        let all = BUFFERS.lock().unwrap();
        let mut alive = all.iter().filter_map(std::sync::Weak::upgrade).map(Buffer);
        let buffer = alive.find(|buffer| buffer.raw() == handle)?;
        let length = buffer.0.lock().len() - SKEW;
        Some((buffer, length))
    }

    pub fn buffer(&self, bytes: usize, _: bool) -> Option<Buffer> {
        assert!(bytes > 0);
        let fresh = || Buffer(Arc::new(Mutex::new(vec![0xee; SKEW + bytes])));
        self.answer("newBufferWithLength").ok()?;
        let (buffer, mut all) = (fresh(), BUFFERS.lock().unwrap());
        all.retain(|buffer| buffer.strong_count() > 0);
        all.push(Arc::downgrade(&buffer.0));
        Some(buffer)
    }

    pub(super) fn compile(
        &self,
        text: &str,
        flags: Flags,
    ) -> Result<Vec<(Reflection, Pipeline)>, (&'static str, Failure)> {
        self.0.lock().flags = flags;
        if let Some(log) = text.strip_prefix("#error ") {
            return Err(("newLibraryWithSource", Failure { code: 3, text: log.into() }));
        }
        let kernel = |rest: &str| {
            let name = rest.split('(').next().unwrap_or_default().to_owned();
            let slots = self.0.lock().slots.clone();
            (
                Reflection { name: name.clone(), max_threads: 512, own_shared: 0, slots },
                Pipeline(name),
            )
        };
        Ok(text.split("kernel void ").skip(1).map(kernel).collect())
    }

    pub fn queue(&self, capacity: usize) -> Made<Queue> {
        let line = Arc::new(Line { device: self.clone(), capacity, unfinished: 0.into() });
        self.answer("newCommandQueue").map(|()| Queue { line, open: None })
    }

    pub unsafe fn adopt_queue(&self, queue: *mut c_void) -> Made<Queue> {
        // SAFETY: the handle is one of the model's.
        Ok(Queue { line: unsafe { retain(queue) }.expect("it is not nil"), open: None })
    }
}

/// Every buffer, so that one can be found by its handle.
static BUFFERS: std::sync::Mutex<Vec<std::sync::Weak<Mutex<Vec<u8>>>>> =
    std::sync::Mutex::new(Vec::new());

impl Buffer {
    pub fn raw(&self) -> *mut c_void {
        self.contents().cast()
    }

    pub fn contents(&self) -> *mut u8 {
        self.0.lock().as_mut_ptr().wrapping_add(SKEW)
    }

    fn read(&self, from: usize) -> Vec<u8> {
        self.0.lock()[SKEW + from..].to_vec()
    }

    fn write(&self, to: usize, bytes: &[u8]) {
        self.0.lock()[SKEW + to..][..bytes.len()].copy_from_slice(bytes);
    }
}

#[track_caller]
fn assert_words(numbers: &[usize], bytes: usize) {
    assert!(bytes > 0 && numbers.iter().chain([&bytes]).all(|number| number % 4 == 0));
}

/// Runs `copy_tile` of `transfer.metal`, thread by thread.
fn copy_tile(unit: usize, source: &[u8], target: &Buffer, tile: &[u8], grid: [usize; 2]) {
    let [from, to, from_pitch, to_pitch, width, rows] =
        bytemuck::pod_read_unaligned::<[u64; 6]>(tile).map(|field| field as usize);
    for (left, top) in (0..grid[0]).flat_map(|x| (0..grid[1]).map(move |y| (x, y))) {
        for row in (top..rows).step_by(grid[1]) {
            for x in (left..width).step_by(grid[0]) {
                let element = &source[(from + row * from_pitch + x) * unit..][..unit];
                target.write((to + row * to_pitch + x) * unit, element);
            }
        }
    }
}

impl Queue {
    pub fn raw(&self) -> (*mut c_void, *mut c_void) {
        let open = self.open.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
        (Arc::as_ptr(&self.line).cast_mut().cast(), open.cast_mut().cast())
    }

    pub fn begin(&mut self) -> Made<()> {
        self.line.device.answer("commandBuffer")?;
        assert!(
            self.line.unfinished.fetch_add(1, SeqCst) < self.line.capacity,
            "Metal would block"
        );
        assert!(self.open.replace(Open::default()).is_none());
        Ok(())
    }

    fn open(&mut self) -> &mut Open {
        self.open.as_mut().expect("a command buffer is open")
    }

    fn push(&mut self, encoder: &'static str, work: impl FnOnce() + Send + 'static) -> Made<()> {
        self.line.device.answer(encoder).map(|()| self.open().work.push(Box::new(work)))
    }

    pub unsafe fn copy(
        &mut self,
        (source, from): (&Buffer, usize),
        (target, to): (&Buffer, usize),
        bytes: usize,
    ) -> Made<()> {
        assert_words(&[from, to], bytes);
        let (source, target) = (source.clone(), target.clone());
        self.push("blitCommandEncoder", move || target.write(to, &source.read(from)[..bytes]))
    }

    pub unsafe fn fill(&mut self, target: &Buffer, to: usize, bytes: usize, value: u8) -> Made<()> {
        assert_words(&[to], bytes);
        let target = target.clone();
        self.push("blitCommandEncoder", move || target.write(to, &vec![value; bytes]))
    }

    pub(super) unsafe fn dispatch(&mut self, work: &Dispatch<'_>) -> Made<()> {
        let Dispatch { pipeline: Pipeline(name), binds, shared, blocks, block } = *work;
        assert!(block.iter().product::<usize>() <= 512 && !blocks.contains(&0));
        assert!(shared.iter().all(|(_, bytes)| *bytes > 0 && bytes % 16 == 0));
        let keep = |&(index, bind): &(usize, Bind<'_>)| match bind {
            _ if index >= 31 => panic!("the table of buffers has no index {index}"),
            Bind::Buffer(buffer, offset) => (index, buffer.clone(), offset),
            Bind::Bytes(bytes) => {
                assert!((1..=MAX_BYTES).contains(&bytes.len()));
                (index, Buffer(Arc::new(Mutex::new([&[0; SKEW], bytes].concat()))), 0)
            }
        };
        let (binds, shared) = (Vec::from_iter(binds.iter().map(keep)), shared.to_vec());
        let unit =
            [("copy_bytes", 1), ("copy_words", 4)].into_iter().find(|(ours, _)| ours == name);
        let (device, grid) = (self.line.device.clone(), [0, 1].map(|at| blocks[at] * block[at]));
        self.push("computeCommandEncoder", move || match (unit, &binds[..]) {
            (Some((_, unit)), [(0, source, 0), (1, target, 0), (2, tile, 0)]) => {
                copy_tile(unit, &source.read(0), target, &tile.read(0), grid);
            }
            _ => {
                let seen = binds.iter().map(|(index, buffer, from)| (*index, buffer.read(*from)));
                device.0.lock().launches.push((seen.collect(), shared));
            }
        })
    }

    pub fn follow_all(&mut self) {
        self.open().follows_all = true;
    }

    pub(super) fn commit(&mut self, ended: impl FnOnce(Result<f64, Failure>) + Send + 'static) {
        let Open { work, follows_all } = self.open.take().expect("a command buffer is open");
        let (line, commands) = (self.line.clone(), work.len());
        work.into_iter().for_each(|work| work());
        let mut handler = Some(Box::new(move |outcome| {
            line.unfinished.fetch_sub(1, SeqCst);
            ended(outcome);
        }) as Handler);
        let gpu = &mut *self.line.device.0.lock();
        if let Some(handler) = handler.take_if(|_| !gpu.held) {
            std::thread::spawn(move || handler(Ok(1.0)));
        }
        gpu.commits.push(Commit { commands, follows_all, handler });
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        assert!(self.open.is_none() || std::thread::panicking(), "an encoder was never ended");
    }
}
