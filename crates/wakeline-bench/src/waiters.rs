//! The ways of waiting for one job.

use std::sync::{Arc, mpsc};

use anyhow::{Context, Result};
use tokio::sync::oneshot;

use crate::driver::{Driver, Ticket};
use crate::lab::Lab;
use crate::workload::Job;
use crate::{AwaitEvent, RoundTrip};

pub const SPIN: &str = "spin";
pub const CALLBACK: &str = "callback";
pub const WGPU: &str = "wgpu, blocking poll";
pub const AUTO: &str = "wakeline auto";
pub const BLOCK: &str = "wakeline block";
pub const AUTO_ON_TOKIO: &str = "wakeline auto, tokio host";

type Errand = Box<dyn FnOnce() + Send>;

pub enum Way {
    /// Spins on the driver, holding up the executor.
    Spin,
    /// The driver's blocking wait, holding up the executor.
    Blocking,
    /// The driver's callback sends a oneshot.
    Callback,
    SpawnBlocking,
    /// A thread polls the driver, yielding in between, and sends a oneshot.
    Watcher(mpsc::Sender<Errand>),
    /// A thread spins on a flag that the device writes, and sends a oneshot.
    Scanner(mpsc::Sender<Errand>),
    /// A thread makes the driver's calls, and the driver's callback sends a oneshot.
    Dedicated(mpsc::Sender<Errand>),
    Peer(AwaitEvent),
    /// Another library launches and blocks, on a device of its own.
    Own(RoundTrip),
    /// `record().await` on the lab's stream.
    Wakeline,
}

/// A thread that sleeps until it is sent something to do.
pub fn errand_thread() -> Result<mpsc::Sender<Errand>> {
    let (sender, errands) = mpsc::channel::<Errand>();
    std::thread::Builder::new()
        .name("bench-errands".into())
        .spawn(|| errands.into_iter().for_each(|errand| errand()))?;
    Ok(sender)
}

pub struct Waiter {
    pub name: &'static str,
    pub way: Way,
    pub lab: Arc<Lab>,
    /// Launches on the baselines' lab.
    pub driver: Arc<dyn Driver>,
}

/// One of the waiters that every device has.
pub fn named<'a>(waiters: &'a [Arc<Waiter>], name: &str) -> &'a Arc<Waiter> {
    waiters.iter().find(|waiter| waiter.name == name).expect("it is always there")
}

impl Waiter {
    pub fn launch_with_oneshot(
        &self,
        job: Job,
    ) -> Result<(Box<dyn Ticket>, oneshot::Receiver<()>)> {
        let (sender, done) = oneshot::channel();
        Ok((self.driver.launch(job, Some(Box::new(|| _ = sender.send(()))))?, done))
    }

    /// Launches `job` and waits for it. Gives the time of resuming, read before any clean-up.
    pub async fn round_trip(&self, job: Job) -> Result<u64> {
        let (driver, now) = (&self.driver, || Ok(self.lab.clock.now()));
        let gone = "the helper thread has gone";
        for _ in 1..job.launches {
            match self.way {
                Way::Wakeline => self.lab.launch(job)?,
                _ => {
                    driver.launch_bare(job).unwrap_or_else(|| driver.launch(job, None).map(drop))?
                }
            }
        }
        match &self.way {
            Way::Spin => {
                let ticket = driver.launch(job, None)?;
                ticket.spin();
                now()
            }
            Way::Blocking => {
                let ticket = driver.launch_to_block(job)?;
                ticket.block();
                now()
            }
            Way::Callback => {
                let (_ticket, done) = self.launch_with_oneshot(job)?;
                done.await?;
                now()
            }
            Way::SpawnBlocking => {
                let ticket = driver.launch_to_block(job)?;
                let _ticket = tokio::task::spawn_blocking(|| (ticket.block(), ticket)).await?;
                now()
            }
            Way::Watcher(thread) => {
                let (ticket, (sender, done)) = (driver.launch(job, None)?, oneshot::channel());
                let watch = || {
                    while !ticket.is_done() {
                        std::thread::yield_now();
                    }
                    _ = sender.send(ticket);
                };
                thread.send(Box::new(watch)).ok().context(gone)?;
                let _ticket = done.await?;
                now()
            }
            Way::Scanner(thread) => {
                let (ticket, (sender, done)) = (driver.launch_with_flag(job)?, oneshot::channel());
                let scan = move || {
                    ticket.spin();
                    _ = sender.send(());
                };
                thread.send(Box::new(scan)).ok().context(gone)?;
                done.await?;
                now()
            }
            Way::Dedicated(thread) => {
                let (driver, (sender, done)) = (driver.clone(), oneshot::channel());
                let submit =
                    move || drop(driver.launch(job, Some(Box::new(|| _ = sender.send(())))));
                thread.send(Box::new(submit)).ok().context(gone)?;
                done.await?;
                now()
            }
            Way::Own(round_trip) => {
                round_trip(job.kernel, &self.lab.clock.immediates(job))?;
                now()
            }
            Way::Peer(wait) => {
                let ticket = driver.launch(job, None)?;
                // SAFETY: the ticket keeps the event alive.
                let done = unsafe { wait(ticket.event().context("peers need OpenCL")?) };
                done.await;
                now()
            }
            Way::Wakeline => {
                self.lab.launch(job)?;
                self.lab.stream.record().await?;
                now()
            }
        }
    }
}
