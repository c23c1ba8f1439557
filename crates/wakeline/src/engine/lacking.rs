//! Tells when a source may have failed to build because the device lacks an optional feature.
//!
//! A compiler sees only an unknown type or function, so its log does not say that another device would do.

use wakeline_hal::{DeviceInfo, Error, ErrorKind};

/// `error`, led by each feature that it mentions and `device` lacks.
pub(super) fn explain(error: Error, device: &DeviceInfo) -> Error {
    if error.kind() != ErrorKind::Build {
        return error;
    }
    let log = error.to_string().to_lowercase();
    // A type is a whole word, but for a vector's length, so that a variable `half_width` is not one.
    let names = |types: &[&str]| {
        let mut words = log.split(|c: char| !c.is_alphanumeric() && c != '_');
        words.any(|word| {
            types.contains(&word) || types.contains(&word.trim_end_matches(char::is_numeric))
        })
    };
    let mentions = |parts: &[&str]| parts.iter().any(|part| log.contains(part));
    let features = [
        (
            device.float16,
            names(&["half", "f16"]) || mentions(&["fp16", "float16"]),
            "16-bit floats (DeviceInfo::float16)",
        ),
        (
            device.float64,
            names(&["double", "f64"]) || mentions(&["fp64", "float64"]),
            "64-bit floats (DeviceInfo::float64)",
        ),
        (
            device.int64_atomics,
            mentions(&["atom"])
                && (names(&["long", "ulong", "i64", "u64"]) || mentions(&["int64"])),
            "64-bit atomics (DeviceInfo::int64_atomics)",
        ),
        (
            device.subgroups,
            mentions(&["subgroup", "sub_group"]),
            "subgroups (DeviceInfo::subgroups)",
        ),
    ];
    let lacked = features.iter().filter(|(has, is_mentioned, _)| !has && *is_mentioned);
    lacked.fold(error, |error, (.., what)| {
        error.as_first_cause().then(format_args!("{device} has no {what}"))
    })
}
