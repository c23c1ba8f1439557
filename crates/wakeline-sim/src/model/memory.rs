//! Device memory, pinned memory and pools.
//!
//! A device address is not a valid one for the processor, so the host cannot read it by accident.

use std::sync::Arc;

use super::order::Clock;
use super::{Api, Call, Handle, NOT_SUPPORTED, OUT_OF_MEMORY, Result, Work, device, stale, valid};
use crate::bytes::{Block, Region};

const FIRST_ADDRESS: usize = 0x0de0_0000_0000_0000;
const ALIGNMENT: usize = 256;
/// A pool takes long to grow by this much.
const LARGE: usize = 16 << 20;
const MAPPED: u32 = 2;
const HIP_NON_COHERENT: u32 = 0x8000_0000;

pub struct Allocation {
    pub context: Handle,
    identity: Identity,
    /// The flags of pinned memory.
    pub(super) pinned: Option<u32>,
    pool: Option<Handle>,
    /// Whether it is a variable of a module, and so goes only with that.
    is_variable: bool,
    block: Arc<Block>,
    /// Where pool memory was allocated.
    birth: Clock,
    uses: Clock,
}

/// Which allocation an address is in, and what kind of memory that is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Identity {
    serial: Handle,
    context: Handle,
    is_pinned: bool,
    pub is_pooled: bool,
}

impl Identity {
    /// Whether both are of one kind and one context.
    pub fn is_like(&self, other: &Self) -> bool {
        *self == Self { serial: self.serial, ..*other }
    }
}

impl Allocation {
    pub fn kind(&self) -> &'static str {
        if self.pinned.is_some() { "pinned allocation" } else { "device allocation" }
    }
}

impl Call {
    pub fn free_bytes(&mut self) -> usize {
        let (api, ordinal) = (self.api, self.context().device);
        let used = self.allocations.values().filter(|memory| {
            let context = &self.contexts[&memory.context];
            memory.pinned.is_none() && (context.api, context.device) == (api, ordinal)
        });
        device::MEMORY - used.map(|memory| memory.block.len).sum::<usize>()
    }

    fn add_allocation(&mut self, len: usize, pinned: Option<u32>) -> Result<usize> {
        let context = self.healthy()?;
        self.spoils_captures();
        if len == 0 {
            return valid(self.api == Api::Hip).map(|()| 0);
        } else if len > if pinned.is_some() { device::MEMORY } else { self.free_bytes() } {
            return Err(OUT_OF_MEMORY);
        }
        let block = Block::new(len, pinned.is_some())?;
        let address = match pinned {
            Some(_) => block.start().expose_provenance(),
            None => match self.vacant.iter().rposition(|(vacant, _)| *vacant == len) {
                Some(place) => self.vacant.remove(place).1,
                None => FIRST_ADDRESS + self.addresses,
            },
        };
        self.addresses += len.next_multiple_of(ALIGNMENT) + ALIGNMENT;
        let (birth, uses) = Default::default();
        let (serial, is_pinned) = (self.new_handle(), pinned.is_some());
        let identity = Identity { serial, context, is_pinned, is_pooled: false };
        let allocation = Allocation {
            context,
            identity,
            pinned,
            pool: None,
            is_variable: false,
            block,
            birth,
            uses,
        };
        self.allocations.insert(address, allocation);
        Ok(address)
    }

    /// The memory of a module's variable, which starts out as `first`.
    pub(super) fn add_variable(&mut self, first: &[u8]) -> Result<usize> {
        let address = self.add_allocation(first.len(), None)?;
        if let Some(memory) = self.allocations.get_mut(&address) {
            memory.is_variable = true;
            // SAFETY: the block is new, and has that length.
            unsafe { memory.block.start().copy_from(first.as_ptr(), first.len()) };
        }
        Ok(address)
    }

    /// Gives whether the work that uses it is known to be done.
    pub(super) fn remove_variable(&mut self, address: usize) -> bool {
        self.allocations.remove(&address).is_none_or(|memory| memory.uses.is_known())
    }

    /// Pinned memory if it has flags, else device memory.
    pub fn allocate(&mut self, len: usize, pinned: Option<u32>) -> Result<usize> {
        self.blocks("it allocates outside stream order");
        let known = if self.api == Api::Hip { 0xe000_0007 } else { 7 };
        valid(pinned.unwrap_or(0) & !known == 0)?;
        self.add_allocation(len, pinned)
    }

    /// From the device's default pool if none is given.
    pub fn allocate_on(
        &mut self,
        len: usize,
        pool: Option<Handle>,
        stream: Handle,
    ) -> Result<usize> {
        self.require_pools()?;
        if len >= LARGE {
            self.blocks("a pool takes milliseconds to grow");
        }
        pool.inspect(|pool| self.require_own_pool(*pool));
        let stream = self.stream_with_room(stream)?;
        let address = self.add_allocation(len, None)?;
        let birth = self.submit(stream, Work::Delay(self.settings.pool_delay), &Clock::default());
        if let Some(memory) = self.allocations.get_mut(&address) {
            (memory.pool, memory.uses, memory.birth) = (pool, birth.clone(), birth);
            memory.identity.is_pooled = true;
        }
        Ok(address)
    }

    fn take_allocation(&mut self, address: usize, is_pinned: bool) -> Allocation {
        let Some(memory) = self.allocations.remove(&address) else {
            breach!("{address:#x} starts no live allocation: a double free, or a wrong pointer")
        };
        require!(!memory.is_variable, "a module's variable is freed");
        require!(memory.pinned.is_some() == is_pinned, "the wrong free for a {}", memory.kind());
        self.require_current(memory.kind(), memory.context);
        let is_in_graph = self.graphs.values().any(|graph| graph.captured.contains(&address));
        require!(!is_in_graph, "a {} is freed while a graph names it", memory.kind());
        self.spoils_captures();
        if self.settings.reuse && !is_pinned {
            self.vacant.push((memory.block.len, address));
        }
        memory
    }

    pub fn free(&mut self, address: usize, is_pinned: bool) -> Result {
        self.blocks("it may wait for the device");
        if address == 0 {
            return self.healthy().map(drop);
        }
        let memory = self.take_allocation(address, is_pinned);
        self.healthy()?;
        require!(
            memory.uses.is_known(),
            "a {} is freed while queued work may use it",
            memory.kind()
        );
        self.wait_for_device();
        Ok(())
    }

    pub fn free_on(&mut self, address: usize, stream: Handle) -> Result {
        self.require_pools()?;
        let stream = self.stream_with_room(stream);
        let (memory, stream) = (self.take_allocation(address, false), stream?);
        let is_last = self.before(stream).follows(&memory.uses);
        require!(is_last, "memory is freed while queued work on another stream may use it");
        self.submit(stream, Work::Nothing, &Clock::default());
        Ok(())
    }

    /// The live allocation that `address` is in, or at the end of.
    pub(super) fn region(&self, address: usize) -> Option<Region> {
        let (&base, memory) = self.allocations.range(..=address).next_back()?;
        let offset = address - base;
        (offset <= memory.block.len).then(|| Region { block: memory.block.clone(), offset, base })
    }

    pub(super) fn identify(&self, address: usize) -> Option<Identity> {
        self.region(address).map(|region| self.allocations[&region.base].identity)
    }

    /// Memory that the device of `context` can reach. Pinned memory is open to all.
    pub(super) fn reach(&self, address: usize, context: Handle) -> Region {
        let Some(region) = self.region(address) else {
            breach!("{address:#x} is in no live allocation: a use after free, or a wrong pointer")
        };
        let memory = &self.allocations[&region.base];
        let is_own = memory.pinned.is_some() || memory.context == context;
        require!(is_own, "{address:#x} is memory of another context or device");
        region
    }

    pub fn mapped(&mut self, address: usize) -> Result<usize> {
        let context = self.healthy()?;
        let flags = self.allocations[&self.reach(address, context).base].pinned;
        valid(flags.is_some_and(|flags| flags & MAPPED != 0)).map(|()| address)
    }

    pub(super) fn require_coherent(&self, word: &Region) {
        let flags = self.allocations[&word.base].pinned.unwrap_or(0);
        require!(flags & HIP_NON_COHERENT == 0, "the host cannot watch non-coherent memory");
    }

    /// Submits work that uses the allocations at `bases`.
    pub(super) fn submit_using(&mut self, stream: Handle, work: Work, bases: &[usize]) -> Clock {
        let (before, done) = (self.before(stream), self.submit(stream, work, &Clock::default()));
        if let Some(capture) = self.captures.get_mut(&stream) {
            capture.graph.captured.extend(bases);
        }
        for base in bases {
            if let Some(memory) = self.allocations.get_mut(base) {
                let exists = before.follows(&memory.birth);
                require!(
                    exists,
                    "pool memory is used on a stream that does not wait for its allocation"
                );
                memory.uses.merge(&done);
            }
        }
        done
    }

    fn require_pools(&self) -> Result {
        self.settings.pools.then_some(()).ok_or(NOT_SUPPORTED)
    }

    pub fn require_own_pool(&mut self, pool: Handle) {
        let owner = *self.pools.get(&pool).unwrap_or_else(|| stale("pool", pool));
        self.require_current("pool", owner);
    }

    pub fn create_pool(&mut self, ordinal: usize) -> Result<Handle> {
        self.require_pools()?;
        let (context, pool) = (self.healthy()?, self.new_handle());
        require!(self.context().device == ordinal, "the pool is for a device that is not current");
        self.spoils_captures();
        self.pools.insert(pool, context);
        Ok(pool)
    }

    pub fn destroy_pool(&mut self, pool: Handle) -> Result {
        self.require_own_pool(pool);
        self.spoils_captures();
        self.pools.remove(&pool);
        self.healthy()?;
        let in_use = |memory: &Allocation| memory.pool == Some(pool) && !memory.uses.is_known();
        let is_idle = !self.allocations.values().any(in_use);
        require!(is_idle, "the pool is destroyed while queued work may use it");
        Ok(())
    }
}
