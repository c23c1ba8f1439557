//! The right to spin.

use crate::loom::kit::*;
use crate::{SpinCore, Time};

fn at(nanos: u64) -> Time {
    Time::from_nanos(nanos)
}

#[test]
fn exactly_one_of_two_spinners_gets_the_core() {
    model(|| {
        let take = |core: &Arc<SpinCore>| core.lease(None, at(1), at(10)).is_some();
        let (a, b) = race(&Arc::new(SpinCore::new()), take, take);
        assert_ne!(a, b);
    });
}

#[test]
fn an_expired_lease_is_renewed_or_taken_but_not_both() {
    model(|| {
        let core = Arc::new(SpinCore::new());
        let held = core.lease(None, at(1), at(10));
        let (renewed, taken) = race(
            &core,
            |core| core.lease(held, at(9), at(20)).is_some(),
            |core| core.lease(None, at(11), at(21)).is_some(),
        );
        assert_ne!(renewed, taken);
    });
}

#[test]
fn a_late_release_does_not_end_the_next_lease() {
    model(|| {
        let core = Arc::new(SpinCore::new());
        let held = core.lease(None, at(1), at(10)).unwrap();
        let take = |core: &Arc<SpinCore>| core.lease(None, at(11), at(20)).is_some();
        let ((), taken) = race(&core, |core| core.release(held), take);
        assert_ne!(taken, take(&core));
    });
}
