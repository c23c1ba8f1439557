//! What a case is given, and what it gives back.

use std::ffi::OsStr;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use wakeline::{Device, DeviceBuilder, Result, Stream, Threading, WaitPlan};

use crate::gate::Latch;
use crate::rig::Rig;
use crate::support::eventually;
use crate::{Mode, Trial, Verdict, child, watchdog};

/// A case fails by panicking too.
pub(crate) type Outcome<T = ()> = Result<T, Stop>;

#[derive(Debug)]
pub(crate) enum Stop {
    Skip(String),
    Fail(String),
}

impl<E: std::error::Error> From<E> for Stop {
    #[track_caller]
    fn from(error: E) -> Self {
        Self::Fail(format!("{}: {error}", Location::caller()))
    }
}

pub(crate) fn skip<T>(reason: &str) -> Outcome<T> {
    Err(Stop::Skip(reason.into()))
}

pub(crate) struct Context {
    pub trial: Trial,
    /// Set in a process that [`rerun`](Self::rerun) started.
    pub step: Option<String>,
}

impl Context {
    pub fn builder(&self) -> DeviceBuilder {
        let inline = self.trial.mode == Mode::Inline;
        Device::builder(&self.trial.device).threading(if inline {
            Threading::Inline
        } else {
            Threading::Dedicated
        })
    }

    /// The plans for a case that holds under any: its `usual` ones, or the one of a matrix run.
    pub fn plans(&self, usual: &[&str]) -> Outcome<Vec<wakeline::WaitPlan>> {
        Ok(match std::env::var("WAKELINE_WAIT") {
            Ok(plan) => vec![plan.parse()?],
            Err(_) => usual.iter().map(|plan| plan.parse()).collect::<Result<_, _>>()?,
        })
    }

    /// For a case that holds under any plan, and shows the most under `block`.
    pub fn plan_or_block(&self) -> Outcome<wakeline::WaitPlan> {
        Ok(self.plans(&["block"])?.remove(0))
    }

    /// Opens `builder`, and in the manual mode lends it a thread.
    pub fn device(&self, builder: DeviceBuilder) -> Result<Device> {
        if self.trial.mode != Mode::Manual {
            return builder.open();
        }
        let (device, runner) = builder.open_manual()?;
        let thread = std::thread::Builder::new().name("wakeline-lent".into());
        thread.spawn(|| runner.run()).expect("a thread");
        Ok(device)
    }

    pub fn open(&self) -> Result<(Device, Stream)> {
        self.open_with(|builder| builder)
    }

    pub fn open_with(
        &self,
        settings: impl FnOnce(DeviceBuilder) -> DeviceBuilder,
    ) -> Result<(Device, Stream)> {
        let device = self.device(settings(self.builder()))?;
        device.stream().map(|stream| (device, stream))
    }

    /// The device, with a rig between it and its driver.
    pub fn rigged(&self) -> Result<(Device, Stream, Arc<Rig>)> {
        self.rigged_with(|builder| builder)
    }

    pub fn rigged_with(
        &self,
        settings: impl FnOnce(DeviceBuilder) -> DeviceBuilder,
    ) -> Result<(Device, Stream, Arc<Rig>)> {
        let rig = Arc::new(Rig::default());
        let (device, stream) = self.open_with(|builder| rig.install(settings(builder)))?;
        Ok((device, stream, rig))
    }

    /// Skips the case where the driver gives no notifications, as where HIP's waits would spin.
    pub fn needs_notifications(&self) -> Outcome {
        let (_, stream, rig) = self.rigged_with(|builder| builder.wait(WaitPlan::block()))?;
        let (latch, event) = (Latch::hold(&stream)?, stream.record());
        let asked = || rig.armed.load(SeqCst) > 0;
        while !asked() {
            event.wait_timeout(Duration::from_millis(1))?;
        }
        latch.open();
        event.wait()?;
        drop(stream);
        eventually("all is released", || rig.live() == 0);
        if rig.declined.is_set() { skip("the driver gives no notifications") } else { Ok(()) }
    }

    /// Skips the case where the variables of a [`rerun`](Self::rerun) do not reach the driver.
    pub fn needs_driver_variables(&self) -> Outcome {
        match std::env::var_os("WINECONFIGDIR") {
            Some(_) => skip("under Wine, the host's driver does not see a process's variables"),
            None => Ok(()),
        }
    }

    /// Runs `step` of this case in another process with these variables, and gives its stderr.
    pub fn rerun(&self, step: &str, variables: &[(&str, &OsStr)]) -> Outcome<String> {
        let ended = child::run(&self.trial, Some(step), variables, watchdog() / 2);
        match ended.verdict {
            Verdict::Passed => Ok(ended.stderr),
            Verdict::Skipped(reason) => Err(Stop::Skip(reason)),
            Verdict::Failed(reason) => Err(Stop::Fail(format!("in step {step:?}: {reason}"))),
        }
    }
}
