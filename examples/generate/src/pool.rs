//! The KV pool: one buffer, cut into pages that are lent to sequences.
//!
//! A page holds the keys and values of [`PAGE`] tokens, for every layer. Kernels take the whole pool
//! untracked, so sequences do not wait for each other. Each page is also a buffer of its own, which a
//! sequence tracks, so the next borrower's work comes after whatever the last one left in the driver.

use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};
use tokio::sync::Semaphore;
use wakeline::{Buffer, Device, DeviceInfo, Untracked};

use crate::config::Config;
use crate::kernels::PAGE;

pub fn pages_for(tokens: usize) -> usize {
    tokens.div_ceil(PAGE)
}

#[derive(Clone, Copy)]
pub struct PoolSize {
    pub pages: usize,
    /// The floats in a page.
    page_len: usize,
}

impl PoolSize {
    /// The largest pool that a kernel can be given, and can reach with 32-bit indices.
    pub fn largest(config: &Config, device: &DeviceInfo) -> Self {
        let floats = 2 * PAGE * config.width as usize * config.layers.max(1) as usize;
        let page_len = floats.next_multiple_of(device.slice_align.div_ceil(size_of::<f32>()));
        let most = (device.max_binding / size_of::<f32>()).min(u32::MAX as usize);
        Self { pages: most / page_len, page_len }
    }

    pub fn new(config: &Config, device: &DeviceInfo, pages: usize) -> Result<Self> {
        let largest = Self::largest(config, device);
        ensure!(
            pages <= largest.pages,
            "a KV pool of {pages} pages is more than a kernel on {device} can take: with this model \
             the most is {} pages, which hold {} tokens",
            largest.pages,
            largest.pages * PAGE
        );
        Ok(Self { pages, ..largest })
    }

    pub fn floats(self) -> usize {
        self.pages * self.page_len
    }
}

pub struct Page {
    pub memory: Buffer<f32>,
    /// Where it starts in the pool, in floats.
    pub start: u32,
    /// Whether any sequence has queued work on it. If that was cancelled or failed, it is poisoned.
    pub is_used: bool,
}

pub struct Pool {
    pub whole: Untracked<f32>,
    free: Mutex<Vec<Page>>,
    /// One for each free page. It serves waiters in order, so small requests cannot starve a large one.
    permits: Semaphore,
}

/// Pages that go back to their pool when this is dropped.
pub struct Lease {
    pub pool: Arc<Pool>,
    pub pages: Vec<Page>,
}

impl Pool {
    pub async fn new(device: &Device, size: PoolSize) -> wakeline::Result<Arc<Self>> {
        let stream = device.stream()?;
        let buffer = stream.zeros(size.floats())?;
        stream.synchronize().await?;
        let whole = buffer.untracked();
        let parts =
            buffer.into_chunks(size.page_len)?.into_iter().zip((0..).step_by(size.page_len));
        let pages = parts.map(|(memory, start)| Page { memory, start, is_used: false }).collect();
        Ok(Arc::new(Self { whole, free: Mutex::new(pages), permits: Semaphore::new(size.pages) }))
    }

    /// Lends `count` pages if they are free and nobody waits for them.
    pub fn try_lend(self: &Arc<Self>, count: usize) -> Option<Lease> {
        self.permits.try_acquire_many(count as u32).ok()?.forget();
        Some(self.take(count))
    }

    /// Waits for `count` pages, which must be no more than the pool has in all.
    pub async fn lend(self: &Arc<Self>, count: usize) -> Lease {
        self.permits.acquire_many(count as u32).await.expect("nobody closes it").forget();
        self.take(count)
    }

    pub fn free_pages(&self) -> usize {
        self.free.lock().unwrap().len()
    }

    fn take(self: &Arc<Self>, count: usize) -> Lease {
        let mut free = self.free.lock().unwrap();
        let left = free.len() - count;
        Lease { pool: self.clone(), pages: free.split_off(left) }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let count = self.pages.len();
        self.pool.free.lock().unwrap().append(&mut self.pages);
        self.pool.permits.add_permits(count);
    }
}
