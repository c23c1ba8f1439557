//! What a back end builds kernels from.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;

use crate::{Body, Error, ErrorKind};

/// A form in which kernels can be given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "each is named for its form")]
pub enum Language {
    Cuda,
    Hip,
    OpenCl,
    Wgsl,
    Msl,
    Ptx,
    SpirV,
    CudaBinary,
    HipBinary,
}

/// The value of a macro, an `override` or a specialisation constant. `Source::define` makes one from any
/// number, `bool` or string, and has an example.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Define {
    /// An integer of any width, signed or not.
    Integer(i128),
    /// An `f32`.
    Float(f32),
    /// An `f64`.
    Double(f64),
    /// A `bool`.
    Bool(bool),
    /// Source text.
    Text(String),
}

macro_rules! defines_from {
    ($($variant:ident($($from:ty),+) = $convert:expr;)+) => {$($(
        impl From<$from> for Define {
            fn from(value: $from) -> Self {
                Self::$variant($convert(value))
            }
        }
    )+)+};
}

defines_from! {
    Integer(i8, i16, i32, i64, isize, u8, u16, u32, u64, usize) = |value| value as i128;
    Float(f32) = f32::from;
    Double(f64) = f64::from;
    Bool(bool) = bool::from;
    Text(&str, &String, String) = String::from;
}

/// The same kernels in one or more forms, of which a back end takes the one that it speaks.
///
/// By the time that a back end sees it, the runtime has written the defines into the text of a C language.
/// OpenCL C and MSL have had their headers pasted in too, and `-D` and `-I` taken out of their options.
#[derive(Clone, Default)]
pub struct Code {
    /// Texts and binaries.
    pub forms: BTreeMap<Language, Arc<Vec<u8>>>,
    /// The kernels of the CPU device, by name.
    pub closures: BTreeMap<String, Body>,
    /// Macros, overrides or specialisation constants, by name. A form ignores those that it does not use.
    pub defines: BTreeMap<String, Define>,
    /// The texts that `#include` finds, by name.
    pub headers: BTreeMap<String, Arc<Vec<u8>>>,
    /// The folders in which `#include` looks after that, in order.
    pub include_dirs: Vec<PathBuf>,
    /// Each compiler's own flags, by the name of its back end in [`NAMES`](crate::NAMES).
    pub options: BTreeMap<&'static str, Vec<String>>,
    /// The C++ names, such as `twice<float>`, that the compiler is to instantiate.
    pub instances: Vec<String>,
}

impl Code {
    /// The text or binary in `language`, if there is one.
    pub fn form(&self, language: Language) -> Option<&[u8]> {
        Some(self.forms.get(&language)?)
    }

    /// The user's flags for the compiler of `backend`.
    pub fn options(&self, backend: &str) -> &[String] {
        self.options.get(backend).map_or(&[], |options| options)
    }

    /// The error for a device whose form is not here. `method` is the user's way to add it.
    pub fn lacks(&self, method: &str) -> Error {
        let message =
            format_args!("{self:?} has no form for this device; add one with .{method}(…)");
        Error::new(ErrorKind::Build, message)
    }
}

impl fmt::Debug for Code {
    /// Prints as `Source`, which is the name that users know this by.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpu = (!self.closures.is_empty()).then_some(format_args!("Cpu"));
        f.write_str("Source ")?;
        f.debug_list().entries(self.forms.keys()).entries(cpu).finish()
    }
}
