//! The exports. Each has the signature and the meaning that the vendor's header gives it.
//!
//! Opaque pointers and device addresses are `usize`, and enums are integers. Where CUDA and HIP
//! agree, one body serves both names.
//!
//! # Safety
//! Pointers are valid as the vendor's header asks. A null one for a result is refused.

#![allow(missing_docs, clippy::missing_safety_doc, non_snake_case, reason = "the vendors' own")]

use std::ffi::c_char;

use crate::model::{Result, valid};

/// Defines exports whose bodies get the call and give a [`Result`], and `EXPORTS`, which lists them.
macro_rules! exports {
    ($call:ident; $(fn $($name:ident)|+ ($($parameters:tt)*) $body:block)*) => {
        $(exports!(@each $call [$($name)+] ($($parameters)*) $body);)*
        pub(super) const EXPORTS: &[(&str, *const ())] =
            &[$($((stringify!($name), $name as *const ())),+),*];
    };
    (@each $call:ident [$($name:ident)+] $parameters:tt $body:block) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, unused_variables)]
        pub unsafe extern "C" fn $name $parameters -> i32 {
            // SAFETY: the caller keeps to the vendor's header.
            crate::model::Call::run(stringify!($name), |$call| unsafe { $body })
        }
    )+};
}

mod compiler;
mod control;
mod device;
mod errors;
mod graph;
mod lookup;
mod memory;
mod module;
mod stream;

pub use self::{
    compiler::*, control::*, device::*, errors::*, graph::*, lookup::*, memory::*, module::*,
    stream::*,
};

/// The exports that later drivers added, each with the first CUDA version or ROCm major to have it.
pub(crate) const NEWER: [(&str, i32); 8] = [
    ("cuFuncGetName", 12030),
    ("cuFuncGetParamInfo", 12040),
    ("cuFuncLoad", 12040),
    ("cuModuleEnumerateFunctions", 12040),
    ("cuModuleGetFunctionCount", 12040),
    ("cuCtxCreate_v4", 12050),
    ("cuEventElapsedTime_v2", 12080),
    ("hipGetDevicePropertiesR0600", 6),
];

/// The names of the vendors' functions that return a code.
pub fn names() -> impl Iterator<Item = &'static str> {
    exports().map(|(name, _)| name)
}

fn exports() -> impl Iterator<Item = (&'static str, *const ())> {
    let lists = [
        compiler::EXPORTS,
        device::EXPORTS,
        errors::EXPORTS,
        graph::EXPORTS,
        lookup::EXPORTS,
        memory::EXPORTS,
        module::EXPORTS,
        stream::EXPORTS,
    ];
    lists.into_iter().flatten().copied()
}

/// The export with this name, in any letter case.
pub(crate) fn exported(name: &str) -> Option<&'static str> {
    names().find(|known| known.eq_ignore_ascii_case(name))
}

unsafe fn put<T>(place: *mut T, value: T) -> Result {
    // SAFETY: the caller's pointer is valid unless it is null.
    valid(!place.is_null()).map(|()| unsafe { place.write(value) })
}

/// Writes as much of `text` as fits in `room` bytes with a NUL after it.
unsafe fn put_text(place: *mut c_char, room: usize, text: &str) -> Result {
    valid(!place.is_null() && room > 0)?;
    let len = text.len().min(room - 1);
    // SAFETY: the caller's pointer has that room.
    unsafe {
        place.copy_from(text.as_ptr().cast(), len);
        put(place.add(len), 0)
    }
}

fn unsupported(what: &str) -> ! {
    breach!("{what} is not simulated")
}
