//! The loom models of the exit handler, against threads that enter the driver's compiler.

use wakeline_core::loom::kit::*;

use super::{AtomicBool, BUSY, Busy, CALLING, EXITING, FirstLaunch, LaunchStage, wind_down};

/// For models in which the process does not exit. Counting each driver call would multiply the orders.
pub(crate) fn leave_out() {
    BUSY.freeze();
    CALLING.freeze();
    EXITING.freeze();
}

/// Not one of loom's, so that it tells the order in which things really ran.
type Exited = Arc<std::sync::atomic::AtomicBool>;

fn exit(exited: &Exited) {
    wind_down();
    exited.store(true, Relaxed);
}

#[test]
fn no_thread_is_in_the_compiler_once_the_handler_has_returned() {
    large_model(|| {
        race(&Exited::default(), exit, |exited| {
            if let Some(_busy) = Busy::try_enter() {
                thread::yield_now();
                assert!(!exited.load(Relaxed));
            }
        });
    });
}

#[test]
fn a_first_launch_holds_the_exit_from_its_call_until_it_has_started() {
    struct Launch(AtomicBool);
    impl FirstLaunch for Launch {
        fn stage(&self) -> LaunchStage {
            if self.0.load(Relaxed) { LaunchStage::Started } else { LaunchStage::Compiling }
        }
    }
    large_model(|| {
        race(&Exited::default(), exit, |exited| {
            let Some(busy) = Busy::try_enter() else { return };
            let launch = Arc::new(Launch(AtomicBool::new(false)));
            busy.until_started(&launch);
            thread::yield_now();
            assert!(!exited.load(Relaxed));
            launch.0.store(true, Relaxed);
        });
    });
}
