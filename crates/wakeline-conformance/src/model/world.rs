//! The devices that programs run on.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use fastrand::Rng;
use wakeline::{Device, GraphForm, RawDevice, Stream, WaitPlan};

use super::program::Havoc;
use crate::context::{Context, Outcome};
use crate::cuda::Words;
use crate::gate::Latch;
use crate::kernels::Kernels;
use crate::rig::Rig;
use crate::support::eventually;

/// The default is a device as users open it.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub plan: WaitPlan,
    pub graph_form: Option<GraphForm>,
    /// Backlogs are small, so any call may be refused.
    pub cramped: bool,
    pub no_pool: bool,
    pub depth: Option<usize>,
    pub holds_until_flush: bool,
    pub cannot_notify: bool,
    pub allocs_block: bool,
    /// Whether programs hold work inside the driver, which on some back ends leaks.
    pub latches: bool,
    /// Whether programs cause faults that may hit any work. Then only an `Ok` can be wrong.
    pub havoc: bool,
}

impl Settings {
    pub fn random(rng: &mut Rng, havoc: bool, has_native_form: bool) -> Self {
        use GraphForm::*;
        let form = [Reference, Reference, Auto, Native, Native][rng.usize(..5)];
        let plan = ["auto", "auto", "block", "block", "spin", "flag+predict"][rng.usize(..6)];
        let depth = rng.usize(1..=8);
        let mut one_in = |count| rng.u32(..count) == 0;
        let cramped = one_in(5);
        Self {
            plan: plan.parse().expect("a valid plan"),
            graph_form: Some(if has_native_form { form } else { Reference }),
            cramped,
            no_pool: one_in(3),
            depth: one_in(3).then_some(depth),
            holds_until_flush: one_in(3),
            cannot_notify: one_in(6),
            allocs_block: one_in(3),
            latches: !cramped && !havoc,
            havoc,
        }
    }
}

pub struct Rigged {
    pub device: Device,
    pub kernels: Kernels,
    pub rig: Arc<Rig>,
}

pub struct World {
    pub settings: Settings,
    pub devices: Vec<Rigged>,
    /// For latches on CUDA and HIP, where a program could fill the queue behind a host function.
    words: Option<Arc<Words>>,
    lost: AtomicBool,
}

impl World {
    /// Opens the trial's device `count` times.
    pub fn open(cx: &Context, count: usize, settings: Settings) -> Outcome<Self> {
        let open = |_| {
            let (rig, mut builder) = (Arc::new(Rig::default()), cx.builder());
            if let Some(form) = settings.graph_form {
                builder = builder.graph_form(form);
            }
            if settings.cramped {
                builder = builder.backlog_limits(6, 4096);
            }
            if settings.no_pool {
                builder = builder.pool_limit(0);
            }
            settings.depth.inspect(|depth| _ = rig.depth.set(*depth));
            let switches = [
                (settings.holds_until_flush, &rig.holds_until_flush),
                (settings.cannot_notify, &rig.cannot_notify),
                (settings.allocs_block, &rig.allocs_block),
            ];
            switches.into_iter().filter(|(on, _)| *on).for_each(|(_, switch)| switch.set());
            let device = cx.device(rig.install(builder.wait(settings.plan.clone())))?;
            Ok(Rigged { kernels: Kernels::build(&device)?, device, rig })
        };
        let devices: Vec<_> = (0..count).map(open).collect::<Outcome<_>>()?;
        let words = match devices[0].device.raw() {
            // From a device of their own, as all the memory of the others is accounted for.
            RawDevice::Cuda { .. } | RawDevice::Hip { .. } if settings.latches => {
                Some(Words::new(&cx.device(cx.builder())?)?)
            }
            _ => None,
        };
        Ok(Self { devices, settings, words, lost: false.into() })
    }

    /// Holds the stream inside the driver, with one command and without blocking.
    pub fn latch(&self, stream: &Stream) -> Outcome<Latch> {
        match &self.words {
            Some(words) => Ok(Latch::Turn(words.hold(stream)?)),
            None => Latch::hold(stream),
        }
    }

    /// Does nothing unless the settings ask for havoc.
    pub fn wreak(&self, device: usize, kind: Havoc) {
        if !self.settings.havoc {
            return;
        }
        let rig = &self.devices[device].rig;
        let (switch, loses) = match kind {
            Havoc::Alloc => (&rig.refuse_next_alloc, false),
            Havoc::NativeForm => (&rig.refuse_next_native_form, false),
            Havoc::Fence => (&rig.refuse_next_fence, false),
            Havoc::Record => (&rig.refuse_next_record, true),
            Havoc::Flush => (&rig.refuse_next_flush, true),
            Havoc::Loss => (&rig.lost, true),
        };
        self.lost.fetch_or(loses, SeqCst);
        switch.set();
    }

    /// Whether the end of some work may never be known, so that its memory is leaked.
    pub fn is_lost(&self) -> bool {
        self.lost.load(SeqCst)
    }

    /// Asserts that all memory comes back, now that no program runs.
    pub fn check_idle(&self) {
        for Rigged { device, rig, .. } in &self.devices {
            if self.settings.no_pool {
                eventually("only the device is left, with no further call", || rig.live() == 1);
            }
            eventually("no memory is in use", || {
                let memory = device.memory();
                memory.in_use + memory.staging_in_use == 0
            });
        }
    }

    /// Asserts that the driver gets all its objects back.
    pub fn close(self) {
        let rigs: Vec<_> = self.devices.into_iter().map(|rigged| rigged.rig).collect();
        eventually("the devices are released", || rigs.iter().all(|rig| rig.live() == 0));
        if let Some(words) = self.words {
            // SAFETY: a device is released only once its work is done.
            unsafe { words.free() };
        }
    }
}
