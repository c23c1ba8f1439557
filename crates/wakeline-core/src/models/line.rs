//! Completion lines.

use std::num::NonZeroU32;

use crate::loom::kit::*;
use crate::{Line, Port};

#[test]
fn a_value_that_is_reached_has_its_data_visible() {
    model(|| {
        let (seen, ()) = race(
            &Arc::new((Line::new(0), Plain::<u8>::default())),
            |shared| shared.0.has_reached(1).then(|| shared.1.get()),
            |shared| {
                shared.1.change(|data| *data = 7);
                shared.0.store(1);
            },
        );
        assert_ne!(seen, Some(0));
    });
}

#[test]
fn a_failure_never_takes_in_the_values_before_it() {
    model(|| {
        let write = |line: &Arc<Line>| (line.store(1), line.fail(NonZeroU32::MIN));
        let (seen, _) = race(&Arc::new(Line::new(0)), |line| line.query(), write);
        assert!(seen.fault.is_none_or(|(from, _)| from == 2));
    });
}
