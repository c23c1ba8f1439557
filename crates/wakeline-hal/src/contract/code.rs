//! What a back end builds kernels from.

use std::collections::BTreeMap;
use std::fmt;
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

/// The same kernels in one or more forms, of which a back end takes the one that it speaks.
#[derive(Clone, Default)]
pub struct Code {
    /// Texts and binaries.
    pub forms: BTreeMap<Language, Arc<Vec<u8>>>,
    /// The kernels of the CPU device, by name.
    pub closures: BTreeMap<String, Body>,
}

impl Code {
    /// The text or binary in `language`, if there is one.
    pub fn form(&self, language: Language) -> Option<&[u8]> {
        Some(self.forms.get(&language)?)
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
