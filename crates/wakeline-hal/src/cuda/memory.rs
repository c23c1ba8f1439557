//! Device memory, from a stream-ordered pool where there is one, and pinned host memory.
//!
//! The runtime frees a block only once its last use has retired. So the pool's calls all go to the
//! context's service stream, and a queue has only to keep behind the allocations.

use std::any::Any;
use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::context::Context;
use super::sys::{self, Address, Bound, fetch};
use crate::support::sync::Mutex;
use crate::support::unique_id;
use crate::{Memory, Place, RawBuffer, Region, Result};

/// The free bytes that the driver's pool keeps. The runtime's own pool is the large one, but with
/// the default of 0 each small allocation would map memory anew.
const SLACK: u64 = 64 << 20;
/// With this many allocations unfinished, further ones are left to workers, and with twice as many
/// those wait. Each takes two of the service stream's slots, of which there are about 1,000.
const MOST_PENDING: u64 = 128;
/// A pool takes milliseconds to grow by a GiB, so allocations from this size are left to workers.
pub(super) const LARGE: usize = 16 << 20;

pub(super) struct DriverPool {
    pool: sys::Pool,
    /// An event recorded after the last allocation that was not ready at once. All are on one stream, so a
    /// later record covers an earlier one. The lock is never held while the pool grows.
    allocated: Mutex<sys::Event>,
    /// How many times `allocated` has been recorded.
    records: AtomicU64,
    /// The value of `records` when the service stream was last seen idle.
    settled: AtomicU64,
}

impl DriverPool {
    pub fn new(driver: &Bound, device: c_int) -> Result<Self> {
        let api = driver.api;
        let props = sys::PoolProps {
            kind: sys::POOL_PINNED.of(api),
            location_kind: sys::POOL_ON_DEVICE.of(api),
            location: device,
            ..Default::default()
        };
        let mut slack = SLACK;
        // SAFETY: the threshold is a 64-bit value, and the rest only write their handles.
        unsafe {
            let pool = fetch(|pool| driver.pool_create(pool, &props))?;
            let threshold =
                driver.pool_set(pool, sys::POOL_THRESHOLD.of(api), (&raw mut slack).cast());
            let event = threshold.ok().and_then(|()| {
                fetch(|event| driver.event_create(event, sys::EVENT_UNTIMED.flag(api)))
            });
            let event = event.inspect_err(|_| _ = driver.pool_destroy(pool))?;
            let (records, settled) = Default::default();
            Ok(Self { pool, allocated: Mutex::new(event), records, settled })
        }
    }

    fn pending(&self) -> u64 {
        self.records.load(Relaxed).saturating_sub(self.settled.load(Relaxed))
    }

    /// Whether the next allocation may have to wait for the earlier ones.
    pub fn is_behind(&self) -> bool {
        self.pending() >= MOST_PENDING
    }

    /// Keeps the service stream from filling up, which would block whoever holds the lock.
    fn catch_up(&self, driver: &Bound, service: sys::Stream) -> Result<()> {
        let (records, pending) = (self.records.load(Relaxed), self.pending());
        if pending >= 2 * MOST_PENDING {
            return self.settle(driver, service);
        }
        // SAFETY: the stream is this context's.
        if pending >= MOST_PENDING / 2 && unsafe { driver.stream_query(service) }.code == 0 {
            self.settled.fetch_max(records, Relaxed);
        }
        Ok(())
    }

    /// Blocks until every allocation so far has its memory.
    pub fn settle(&self, driver: &Bound, service: sys::Stream) -> Result<()> {
        let records = self.records.load(Acquire);
        if self.pending() > 0 {
            // SAFETY: the stream is this context's.
            unsafe { driver.stream_synchronize(service) }.ok()?;
            self.settled.fetch_max(records, Relaxed);
        }
        Ok(())
    }

    /// Gives back the free bytes that it keeps.
    pub fn trim(&self, driver: &Bound) -> Result<()> {
        // SAFETY: the pool is this context's.
        unsafe { driver.pool_trim(self.pool, 0) }.ok()
    }

    fn alloc(&self, driver: &Bound, service: sys::Stream, bytes: usize) -> Result<Address> {
        self.catch_up(driver, service)?;
        // SAFETY: the handles are this context's, and the memory has had no use when it is freed.
        unsafe {
            let address = fetch(|address| driver.pool_alloc(address, bytes, self.pool, service))?;
            if driver.stream_query(service).code != 0 {
                let recorded = driver.event_record(*self.allocated.lock(), service).ok();
                recorded.inspect_err(|_| _ = driver.pool_free(address, service))?;
                self.records.fetch_add(1, Release);
            }
            Ok(address)
        }
    }

    /// Keeps `stream` behind every allocation so far. `seen` is the stream's own note of how far
    /// that has been done. Gives whether it queued a wait.
    ///
    /// # Safety
    /// The stream is this context's.
    #[inline]
    pub unsafe fn order(
        &self,
        driver: &Bound,
        stream: sys::Stream,
        seen: &mut u64,
    ) -> Result<bool> {
        let records = self.records.load(Acquire);
        if records == *seen {
            return Ok(false);
        }
        // SAFETY: by this function's terms.
        unsafe { driver.stream_wait(stream, *self.allocated.lock(), 0) }.ok()?;
        *seen = records;
        Ok(true)
    }

    /// # Safety
    /// All its memory has been freed.
    pub unsafe fn destroy(self, driver: &Bound) -> Result<()> {
        // SAFETY: by this function's terms.
        unsafe {
            driver
                .event_destroy(*self.allocated.lock())
                .ok()
                .and(driver.pool_destroy(self.pool).ok())
        }
    }
}

pub(super) struct CudaMemory {
    /// The host's address, if it is host memory.
    address: Address,
    /// Unlike the address, it is never given to another allocation.
    pub id: u64,
    bytes: usize,
    /// `None` if it is another library's, which is on the device and not ours to free.
    place: Option<Place>,
    pub context: Arc<Context>,
}

/// The device's address of a region of device memory.
#[inline]
pub(super) fn address(region: &Region) -> Address {
    base(region).plus(region.offset)
}

/// The address of the allocation that a region is in.
#[inline]
pub(super) fn base(region: &Region) -> Address {
    region.native::<CudaMemory>().address
}

pub(super) fn export(region: &Region) -> RawBuffer {
    RawBuffer::addressed(base(region).0, region)
}

impl CudaMemory {
    pub fn new(context: Arc<Context>, place: Place, bytes: usize) -> Result<Self> {
        if place == Place::Host || context.pool.is_none() {
            context.keep_up_with_releases()?;
        }
        let driver = context.bind()?;
        // SAFETY: the calls only write the address.
        let address = unsafe {
            match (place, &context.pool) {
                (Place::Device, Some(pool)) => pool.alloc(&driver, context.service, bytes),
                (Place::Device, None) => fetch(|address| driver.alloc(address, bytes)),
                // The drivers align every allocation to 256 bytes, which is `SLICE_ALIGN`.
                (Place::Host, _) => {
                    let flags = sys::HOST_PORTABLE.flag(driver.api);
                    fetch(|host| driver.host_alloc(host, bytes, flags)).map(Address)
                }
            }
        };
        Ok(Self { address: address?, id: unique_id(), bytes, place: Some(place), context })
    }

    pub fn imported(context: Arc<Context>, address: Address) -> Self {
        Self { address, id: unique_id(), bytes: 0, place: None, context }
    }
}

impl Memory for CudaMemory {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn host(&self) -> *mut u8 {
        if self.place == Some(Place::Host) { self.address.0.cast() } else { ptr::null_mut() }
    }
}

impl Drop for CudaMemory {
    fn drop(&mut self) {
        let Self { address, bytes, place: Some(place), ref context, .. } = *self else { return };
        // SAFETY: the memory is ours, and the runtime drops it only after its last use.
        unsafe {
            match (place, &context.pool) {
                (Place::Host, _) => context.release_in_lull(bytes, move |driver| {
                    // The braces make the closure take the whole address, which is `Send`.
                    driver.host_free({ address }.0).ok()
                }),
                (Place::Device, None) => {
                    context.release_in_lull(bytes, move |driver| driver.free(address).ok());
                }
                (Place::Device, Some(_)) => context.release(|driver| {
                    driver.pool_free(address, context.service).ok()?;
                    // Only this makes the pool give back what it has beyond its slack.
                    driver.stream_synchronize(context.service).ok()
                }),
            }
        }
    }
}
