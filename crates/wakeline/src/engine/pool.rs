//! Device and host memory, pooled.
//!
//! A [`Block`] is shared by its buffer and by every command that names it. A command is dropped
//! only once the driver has retired it, so the last reference going is the proof that reuse is safe.

use std::sync::{Arc, OnceLock, Weak};

use wakeline_hal::support::{Deferred, now, release_orphan, try_to_vec};
use wakeline_hal::{Backend, Backing, Error, ErrorKind, Memory, Place, Result, SLICE_ALIGN};

use super::shelves::{self, Shelves};
use crate::reactor::{Completer, Owner, Point};
use crate::trace::{Note, Tracer};
use wakeline_hal::support::role::may_call_driver;
use wakeline_hal::support::sync::Mutex;
use wakeline_hal::support::threads::ThreadPool;

/// The bounds of a pool, in bytes.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub total: usize,
    pub largest: usize,
    /// The most that is kept while free.
    pub pooled: usize,
}

pub(crate) struct Pool {
    place: Place,
    pub bounds: Bounds,
    /// On an integrated device, the other pool. Both draw on the same memory, so either may have to empty
    /// the other.
    rival: OnceLock<Weak<Self>>,
    /// Before `backend` and `chores`, so that what it holds is released first.
    state: Mutex<State>,
    backend: Arc<Deferred<Arc<dyn Backend>>>,
    allocators: Arc<ThreadPool>,
    chores: Arc<ThreadPool>,
    tracer: Arc<Tracer>,
}

#[derive(Default)]
struct State {
    in_use: usize,
    free: Shelves<Deferred<Box<dyn Memory>>>,
}

/// A piece of a pool, which goes back to it on drop.
pub(crate) struct Block {
    /// Unset while a worker allocates it.
    memory: OnceLock<Result<Deferred<Box<dyn Memory>>>>,
    /// 0 if the memory is not the pool's.
    size: usize,
    /// Weak, so that a leaked block keeps no thread.
    pool: Weak<Pool>,
}

impl Pool {
    pub fn new(
        place: Place,
        bounds: Bounds,
        backend: Arc<Deferred<Arc<dyn Backend>>>,
        allocators: Arc<ThreadPool>,
        chores: Arc<ThreadPool>,
        tracer: Arc<Tracer>,
    ) -> Arc<Self> {
        Arc::new(Self {
            place,
            bounds,
            rival: OnceLock::new(),
            state: Mutex::default(),
            backend,
            allocators,
            chores,
            tracer,
        })
    }

    /// Has each pool empty the other when it runs out.
    pub fn share_memory(one: &Arc<Self>, other: &Arc<Self>) {
        _ = (one.rival.set(Arc::downgrade(other)), other.rival.set(Arc::downgrade(one)));
    }

    fn rival(&self) -> Option<Arc<Self>> {
        self.rival.get()?.upgrade()
    }

    /// Whether emptying the pools would give any memory back.
    fn can_give_way(&self) -> bool {
        self.usage().1 > 0 || self.rival().is_some_and(|rival| rival.usage().1 > 0)
    }

    /// Bytes in use, and bytes kept free.
    pub fn usage(&self) -> (usize, usize) {
        let state = self.state.lock();
        (state.in_use, state.free.bytes())
    }

    /// Tells the tracer how many bytes are in use.
    #[inline]
    pub fn trace(&self) {
        if self.tracer.is_on() {
            // The time is taken under the lock, so that the latest note has the latest figure.
            let (state, is_staging) = (self.state.lock(), self.place == Place::Host);
            self.tracer.note(Note::Memory { time: now(), is_staging, bytes: state.in_use });
        }
    }

    fn out_of_memory(&self, bytes: usize, why: std::fmt::Arguments<'_>) -> Error {
        let place = if self.place == Place::Device { "device" } else { "host" };
        let message = format_args!("cannot allocate {bytes} bytes of {place} memory: {why}");
        Error::new(ErrorKind::OutOfMemory, message)
    }

    /// Fails if no block could ever have `bytes`.
    pub fn check_size(&self, bytes: usize) -> Result<()> {
        let largest = self.bounds.largest;
        if bytes <= largest {
            return Ok(());
        }
        Err(self.out_of_memory(bytes, format_args!("one allocation may have at most {largest}")))
    }

    /// Counts `bytes` as in use, and gives a block that has memory if the pool had some.
    fn reserve(self: &Arc<Self>, bytes: usize) -> Result<Arc<Block>> {
        let Bounds { total, largest, .. } = self.bounds;
        self.check_size(bytes)?;
        let mut state = self.state.lock();
        let room = total - state.in_use;
        if bytes > room {
            let why = format_args!("{} of {total} are in use", state.in_use);
            return Err(self.out_of_memory(bytes, why));
        }
        let size = shelves::size_class(bytes.max(SLICE_ALIGN)).min(largest).min(room);
        state.in_use += size;
        let memory = state.free.take(size).map_or_else(OnceLock::new, |memory| Ok(memory).into());
        let evicted = state.free.trim(room - size);
        drop((state, evicted));
        self.trace();
        Ok(Arc::new(Block { memory, size, pool: Arc::downgrade(self) }))
    }

    /// A block of at least `bytes`, which is above 0. Where the driver might block, a worker
    /// allocates it, and it is usable from the point that comes with it.
    pub fn take(self: &Arc<Self>, bytes: usize) -> Result<(Arc<Block>, Option<Point>)> {
        let block = self.reserve(bytes)?;
        let ready = (!self.fill_here(&block)?).then(|| self.fill_later(&block, |_| ()));
        Ok((block, ready))
    }

    /// Like [`take`](Self::take), for a block of host memory that holds a copy of `data`.
    pub fn stage(self: &Arc<Self>, data: &[u8]) -> Result<(Arc<Block>, Option<Point>)> {
        let put = |memory: &dyn Memory, data: &[u8]| {
            // SAFETY: the block is host memory at least this long, which nothing uses yet.
            unsafe { memory.host().copy_from_nonoverlapping(data.as_ptr(), data.len()) }
        };
        let block = self.reserve(data.len())?;
        if self.fill_here(&block)? {
            put(block.memory()?, data);
            return Ok((block, None));
        }
        let copy = try_to_vec(data)?;
        let ready = self.fill_later(&block, move |memory| put(memory, &copy));
        Ok((block, Some(ready)))
    }

    /// Like [`take`](Self::take), on a worker.
    pub fn take_blocking(self: &Arc<Self>, bytes: usize) -> Result<Arc<Block>> {
        let block = self.reserve(bytes)?;
        self.fill(&block)?;
        Ok(block)
    }

    /// A block of memory that is not the pool's: it is not counted, and is dropped on a worker.
    pub fn wrap(self: &Arc<Self>, memory: Box<dyn Memory>) -> Arc<dyn Backing> {
        let memory = Ok(Deferred::new(memory, &self.chores)).into();
        Arc::new(Block { memory, size: 0, pool: Arc::downgrade(self) })
    }

    /// Gives `block` its memory if that cannot block, and says whether it has it.
    fn fill_here(&self, block: &Block) -> Result<bool> {
        if block.memory.get().is_none()
            && may_call_driver()
            && !self.backend.alloc_blocks(self.place, block.size)
        {
            match self.alloc(block.size) {
                Ok(memory) => _ = block.memory.set(Ok(memory)),
                // Emptying the pool may help, and that is a job for a worker.
                Err(error) if error.kind() == ErrorKind::OutOfMemory && self.can_give_way() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(block.memory.get().is_some())
    }

    fn fill_later(
        self: &Arc<Self>,
        block: &Arc<Block>,
        prepare: impl FnOnce(&dyn Memory) + Send + 'static,
    ) -> Point {
        let (completer, ready) = Completer::new(Owner::Allocation);
        let (pool, block) = (self.clone(), block.clone());
        self.allocators.spawn(move || {
            let result = pool.fill(&block).map(prepare);
            drop(block);
            completer.complete(result);
        });
        ready
    }

    fn fill<'a>(&self, block: &'a Block) -> Result<&'a dyn Memory> {
        block.memory.get_or_init(|| {
            self.alloc(block.size).or_else(|error| {
                if error.kind() != ErrorKind::OutOfMemory {
                    return Err(error);
                }
                self.empty();
                self.rival().inspect(|rival| rival.empty());
                // What has been evicted may not have been freed yet.
                self.chores.settle();
                _ = self.backend.check_releases();
                self.alloc(block.size)
            })
        });
        block.memory()
    }

    /// Leaves all that is kept for reuse to the chores' threads to free.
    pub fn trim(&self) {
        let free = self.state.lock().free.trim(0);
        drop(free);
    }

    /// Frees all that is kept for reuse, on this thread, which is a worker.
    pub fn empty(&self) {
        let free = self.state.lock().free.trim(0);
        free.into_iter().for_each(Deferred::release_here);
    }

    fn alloc(&self, size: usize) -> Result<Deferred<Box<dyn Memory>>> {
        let memory = self.backend.alloc(self.place, size);
        let memory =
            memory.map_err(|error| error.then(format_args!("cannot allocate {size} bytes")))?;
        Ok(Deferred::new(memory, &self.chores))
    }
}

impl Backing for Block {
    #[inline]
    fn memory(&self) -> Result<&dyn Memory> {
        match self.memory.get().expect("a block is used only after the point that it is ready at") {
            Ok(memory) => Ok(&***memory),
            Err(error) => Err(error.clone()),
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let Some(pool) = self.pool.upgrade() else {
            // The block has outlived its device and that device's workers, because another device was
            // copying from it.
            return release_orphan(self.memory.take());
        };
        let memory =
            self.memory.take().and_then(Result::ok).filter(|memory| {
                (1..=pool.bounds.pooled).contains(&self.size) && memory.is_reusable()
            });
        let mut state = pool.state.lock();
        state.in_use -= self.size;
        if let Some(memory) = memory {
            state.free.put(self.size, memory);
        }
        let evicted = state.free.trim(pool.bounds.pooled);
        drop((state, evicted));
        pool.trace();
    }
}
