//! Has a C++ compiler hold every declaration of this module against the vendors' own headers.
//!
//! Types must be the same but for `const`, signs, and enums standing as integers of their size.

use std::ffi::{c_char, c_void};
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::*;

/// A type that has a name in the vendor's header.
pub(super) trait CType {
    fn name(api: Api) -> String;
}

pub(super) struct Layout {
    pub name: &'static str,
    pub size: usize,
    /// Each with its offset and size.
    pub fields: Vec<(&'static str, usize, usize)>,
}

macro_rules! named {
    ($($type:ty = $name:literal),*) => {$(
        impl CType for $type {
            fn name(_: Api) -> String {
                $name.into()
            }
        }
    )*};
}

named! {
    c_void = "void", i8 = "char", u8 = "char", u16 = "short", i32 = "int", u32 = "int", u64 = "uint64_t",
    usize = "size_t", f32 = "float", HipProperties = "Properties",
    HostFunction = "void (*)(void *)", StreamCallback = "void (*)(hipStream_t, int, void *)",
    SharedSize = "size_t (*)(int)"
}

impl<T: CType> CType for *mut T {
    fn name(api: Api) -> String {
        T::name(api) + " *"
    }
}

impl<T: CType> CType for *const T {
    fn name(api: Api) -> String {
        T::name(api) + " *"
    }
}

const PLAIN: &str = "
template <size_t> struct Integer;
template <class T, class = void> struct Plain { using type = T; };
template <class T> using plain = typename Plain<std::remove_cv_t<T>>::type;
template <class T> struct Plain<T, std::enable_if_t<std::is_integral_v<T> || std::is_enum_v<T>>> {
    using type = Integer<sizeof(T)> *;
};
template <class T> struct Plain<T *> { using type = plain<T> *; };
template <class R, class... A> struct Plain<R(A...)> { using type = plain<R>(plain<A>...); };
";

/// The macro makes the header declare every exported symbol under its own name, with no renaming.
const CUDA: &str = "
#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>
#include <nvrtc.h>
";

/// As C, which leaves out the overloads that would make the names ambiguous.
const HIP: &str = r#"
#include <assert.h>
#include <limits.h>
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_version.h>
#if HIP_VERSION_MAJOR < 6
#pragma push_macro("__cplusplus")
#undef __cplusplus
#endif
#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>
#if HIP_VERSION_MAJOR < 6
#pragma pop_macro("__cplusplus")
#endif
using Properties = hipDeviceProp_t;
"#;

fn same_type(symbol: &str, ours: &str) -> String {
    format!(
        "static_assert(std::is_same_v<plain<decltype({symbol})>, plain<{ours}>>, \"{symbol}\");\n"
    )
}

fn assertions(api: Api) -> String {
    let mut out = String::new();
    let text = format!("{}(int)", <*const c_char>::name(api));
    let named_errors = [
        (api.pick("", driver::HIP_ERROR_NAME), text.clone()),
        (api.pick(compiler::ERROR_NAME.0, compiler::ERROR_NAME.1), text),
    ];
    let functions =
        [driver::signatures(api), compiler::signatures(api), named_errors.into()].concat();
    for (symbol, ours) in functions.iter().filter(|(symbol, _)| !symbol.is_empty()) {
        out += &match *symbol {
            "hipGetDevicePropertiesR0600" => {
                format!("#if HIP_VERSION_MAJOR >= 6\n{}#endif\n", same_type(symbol, ours))
            }
            _ => same_type(symbol, ours),
        };
    }
    // One constant is a number cast to a handle, which no assertion can read. This drops the cast.
    let handle = Stream::name(api);
    writeln!(out, "#define {handle} int").unwrap();
    for (name, value) in constants(api).into_iter().filter(|(name, _)| !name.is_empty()) {
        writeln!(out, "static_assert(({name}) == {value}, \"{name}\");").unwrap();
    }
    writeln!(out, "#undef {handle}").unwrap();
    for Layout { name, size, fields } in
        layouts(api).iter().filter(|layout| !layout.name.is_empty())
    {
        writeln!(out, "static_assert(sizeof({name}) == {size} && alignof({name}) == 8);").unwrap();
        for (field, offset, size) in fields.iter().filter(|(field, ..)| !field.is_empty()) {
            let place = format!("offsetof({name}, {field}) == {offset}");
            writeln!(out, "static_assert({place} && sizeof({name}().{field}) == {size});").unwrap();
        }
    }
    if api == Api::Hip {
        let ((old, new), room) = (ARCHITECTURE_OFFSETS, size_of::<HipProperties>());
        let offset =
            format!("offsetof(Properties, gcnArchName) == (HIP_VERSION_MAJOR < 6 ? {old} : {new})");
        writeln!(out, "static_assert({offset} && sizeof(Properties) <= {room});").unwrap();
    }
    out
}

/// Compiles `assertions` against the headers in `include`, and gives the compiler's complaints.
fn complaints(api: Api, include: &Path, assertions: &str) -> Option<String> {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("check.cpp");
    let standard = "#include <cstddef>\n#include <cstdint>\n#include <type_traits>";
    std::fs::write(&file, format!("{standard}{}{PLAIN}{assertions}", api.pick(CUDA, HIP))).unwrap();
    let mut compiler = Command::new("c++");
    compiler.args(["-std=c++17", "-fsyntax-only", "-w", "-I"]).arg(include).arg(file);
    let output = compiler.output().expect("a C++ compiler is installed");
    (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into())
}

/// The headers are in `below`, within the folder that `variable` names.
fn check(api: Api, variable: &str, below: &str) {
    let root = std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} must be set"));
    let include = PathBuf::from(root).join(below);
    if let Some(complaints) = complaints(api, &include, &assertions(api)) {
        panic!("{complaints}");
    }
    let (record, event, stream) =
        (api.pick("cuEventRecord", "hipEventRecord"), Event::name(api), Stream::name(api));
    let swapped = complaints(api, &include, &same_type(record, &format!("int({stream}, {event})")));
    assert!(swapped.is_some_and(|text| text.contains("static assertion")), "a mistake passed");
}

#[test]
#[ignore = "needs the headers of CUDA 12, under WAKELINE_CUDA12"]
fn the_table_matches_cuda_12() {
    check(Api::Cuda, "WAKELINE_CUDA12", "targets/x86_64-linux/include");
}

#[test]
#[ignore = "needs the headers of CUDA 13, under WAKELINE_CUDA13"]
fn the_table_matches_cuda_13() {
    check(Api::Cuda, "WAKELINE_CUDA13", "targets/x86_64-linux/include");
}

#[test]
#[ignore = "needs the headers of HIP, under WAKELINE_HIP_HEADERS"]
fn the_table_matches_hip() {
    check(Api::Hip, "WAKELINE_HIP_HEADERS", "include");
}
