//! A line as a port.

use core::num::NonZeroU32;

use wakeline_core::{Line, Port};

#[test]
fn order_wraps() {
    let line = Line::new(u64::MAX - 1);
    assert_eq!([u64::MAX - 2, u64::MAX, 0].map(|n| line.has_reached(n)), [true, false, false]);
    line.store(2);
    assert_eq!([u64::MAX, 2, 3].map(|n| line.has_reached(n)), [true, true, false]);
}

#[test]
fn the_first_failure_stays_and_spares_what_was_reached() {
    let line = Line::new(5);
    assert_eq!(line.query().fault, None);
    line.fail(NonZeroU32::new(7).unwrap());
    line.fail(NonZeroU32::new(8).unwrap());
    let progress = line.query();
    let (from, error) = progress.fault.unwrap();
    assert_eq!((progress.reached, from, error.code.get()), (5, 6, 7));
}

#[test]
fn a_line_shares_its_cache_line_with_nothing() {
    assert_eq!((size_of::<Line>(), align_of::<Line>()), (128, 128));
}
