//! Metal's failures as errors.

use crate::{Error, ErrorKind};

/// An `NSError`.
#[derive(Clone, Debug)]
pub struct Failure {
    /// Its `code`.
    pub code: i64,
    /// Its `localizedDescription`.
    pub text: String,
}

impl Failure {
    /// The error of a command buffer that ended with this. Metal goes on after most, so they fail
    /// only their stream.
    pub fn of_commands(&self) -> Error {
        use ErrorKind::{DeviceLost, Driver, OutOfMemory};
        let (kind, name) = match self.code {
            1 => (Driver, "Internal"),
            2 => (Driver, "Timeout"),
            3 => (Driver, "PageFault"),
            4 => (DeviceLost, "AccessRevoked"),
            7 => (DeviceLost, "NotPermitted"),
            8 => (OutOfMemory, "OutOfMemory"),
            9 => (Driver, "InvalidResource"),
            10 => (Driver, "Memoryless"),
            11 => (DeviceLost, "DeviceRemoved"),
            12 => (Driver, "StackOverflow"),
            _ => (Driver, ""),
        };
        let text = format!("MTLCommandBufferError{name}: {}", self.text);
        Error::vendor(kind, "a command buffer", self.code, &text)
    }

    /// The error of a build in which `call` gave this, whose text is the compiler's log.
    pub fn of_build(&self, call: &'static str) -> Error {
        Error::vendor(ErrorKind::Build, call, self.code, "an NSError")
            .then(format_args!("the MSL source did not compile:\n{}\ncause", self.text.trim()))
    }
}

/// The error of a call that gave nil, and no reason.
pub(super) fn refused(kind: ErrorKind, call: &'static str) -> Error {
    Error::vendor(kind, call, 0, "nil")
}

/// The error for a null handle of the user's.
pub(super) fn nil(what: &str) -> Error {
    Error::invalid(format_args!("cannot adopt a Metal {what} that is nil"))
}
