//! `cuGetProcAddress`, through which cuda-bindings finds every other call.

use std::ffi::{CStr, c_char};
use std::ops::Range;

use super::{NEWER, exports, put, unsupported};
use crate::model::valid;
use crate::rules::DOING;

/// The flag that asks for the forms in which a null stream is the thread's own. None is simulated.
const PER_THREAD_DEFAULT_STREAM: u64 = 2;

/// Names that in these versions mean a function with other parameters, which is not simulated.
const REPLACED: [(&str, Range<i32>); 3] = [
    ("cuCtxCreate", 11040..12050),
    ("cuCtxGetDevice", 13000..i32::MAX),
    ("cuCtxSynchronize", 13000..i32::MAX),
];

/// Stands for every function that is not simulated. cuda.core refuses a driver that lacks any of the
/// dozens that it may call, so they must all seem to exist.
extern "C" fn not_simulated() -> i32 {
    DOING.set("a function from cuGetProcAddress");
    unsupported("the function")
}

/// The newest form of `symbol` that a program for CUDA `version` means, on a driver that is no older.
fn look_up(symbol: &str, version: i32) -> Option<*const ()> {
    let is_meant = |name: &str| {
        name.strip_prefix(symbol).is_some_and(|rest| rest.is_empty() || rest.starts_with("_v"))
            && NEWER.iter().all(|(newer, since)| *newer != name || *since <= version)
    };
    let is_replaced =
        REPLACED.iter().any(|(name, versions)| *name == symbol && versions.contains(&version));
    let export = exports().filter(|(name, _)| is_meant(name) && !is_replaced).max();
    symbol.starts_with("cu").then(|| export.map_or(not_simulated as _, |(_, address)| address))
}

exports! { call;
    fn cuGetProcAddress_v2(symbol: *const c_char, function: *mut *const (), version: i32, flags: u64, status: *mut u32) {
        valid(!symbol.is_null() && flags <= PER_THREAD_DEFAULT_STREAM)?;
        let found = look_up(&CStr::from_ptr(symbol).to_string_lossy(), version);
        let found = found.filter(|_| flags != PER_THREAD_DEFAULT_STREAM && version <= call.settings.cuda);
        // The status may be null.
        _ = put(status, found.is_none().into());
        put(function, found.unwrap_or_default()).and(valid(version <= call.settings.cuda))
    }
}
