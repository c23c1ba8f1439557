//! The one error type.

use std::fmt;
use std::sync::Arc;

/// The result of a wakeline call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong, as [`Error::kind`] tells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// No such device is present.
    NoDevice,
    /// A length, argument, name, plan or setting is wrong.
    InvalidInput,
    /// Source did not compile.
    Build,
    /// A size overflows, or exceeds the memory that there is.
    OutOfMemory,
    /// The stream's backlog is at its limit. `Stream::reserve` waits for room.
    BacklogFull,
    /// The device is at its limit of streams.
    TooManyStreams,
    /// A CPU kernel or a closure panicked.
    Panic,
    /// The last write to a buffer failed, and nothing has wholly overwritten it since.
    Poisoned,
    /// A timeline was failed or dropped.
    Timeline,
    /// The wait could never end, because the thread that waits is needed for the work.
    Deadlock,
    /// The handle came from the parent of a forked process.
    Forked,
    /// The driver or the operating system refused one call.
    Driver,
    /// The device has failed for good.
    DeviceLost,
    /// The device or its back end has no such feature.
    Unsupported,
    /// The stream was cancelled, or nobody wants the results of a pipeline's `Workers` any more.
    Cancelled,
    /// An error from the user's own code.
    Other,
}

/// An error, cheap to clone. When it follows from an earlier one, it shows that first cause.
///
/// Match on its [`kind`](Self::kind). Its text is for people, and may change in any release. That
/// text already ends with the [`source`](std::error::Error::source), so print it alone.
///
/// ```
/// # use wakeline_hal::{Error, ErrorKind};
/// fn is_worth_another_try(error: &Error) -> bool {
///     eprintln!("{error}");
///     matches!(error.kind(), ErrorKind::OutOfMemory | ErrorKind::BacklogFull)
/// }
/// ```
#[derive(Clone)]
pub struct Error(Arc<Inner>);

struct Inner {
    kind: ErrorKind,
    message: String,
    vendor: Option<(&'static str, i64)>,
    /// Always a first cause itself, so that a long chain of streams makes no long chain of errors.
    cause: Option<Error>,
}

impl Error {
    /// An error of the given kind.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self(Arc::new(Inner { kind, message: message.to_string(), vendor: None, cause: None }))
    }

    /// An error that a vendor's `call` gave as `code`, whose name is `text`.
    ///
    /// From the closure of `enqueue`, the kind [`DeviceLost`](ErrorKind::DeviceLost) fails the whole
    /// device.
    ///
    /// ```
    /// # use wakeline_hal::{Error, ErrorKind};
    /// let error = Error::vendor(ErrorKind::Driver, "cublasSgemm", 13, "EXECUTION_FAILED");
    /// assert_eq!((error.call(), error.code()), (Some("cublasSgemm"), Some(13)));
    /// ```
    pub fn vendor(kind: ErrorKind, call: &'static str, code: i64, text: &str) -> Self {
        let message = format!("{call} failed with {text} ({code})");
        Self(Arc::new(Inner { kind, message, vendor: Some((call, code)), cause: None }))
    }

    /// An error of the kind [`InvalidInput`](ErrorKind::InvalidInput).
    #[doc(hidden)]
    pub fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// A later error of the same kind, which follows from this one.
    #[doc(hidden)]
    pub fn then(&self, message: impl fmt::Display) -> Self {
        self.then_as(self.kind(), message)
    }

    /// A later error of another kind, which follows from this one.
    #[doc(hidden)]
    pub fn then_as(&self, kind: ErrorKind, message: impl fmt::Display) -> Self {
        let cause = self.0.cause.as_ref().unwrap_or(self).clone();
        let vendor = cause.0.vendor;
        Self(Arc::new(Inner { kind, message: message.to_string(), vendor, cause: Some(cause) }))
    }

    /// The same text as a first cause, so that a later error shows all of it.
    #[doc(hidden)]
    pub fn as_first_cause(&self) -> Self {
        let Inner { kind, vendor, .. } = *self.0;
        Self(Arc::new(Inner { kind, message: self.to_string(), vendor, cause: None }))
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The vendor's function behind the first cause, such as `clCreateBuffer`.
    pub fn call(&self) -> Option<&'static str> {
        self.0.vendor.map(|(call, _)| call)
    }

    /// The code that [`call`](Self::call) gave.
    pub fn code(&self) -> Option<i64> {
        self.0.vendor.map(|(_, code)| code)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        self.0.cause.as_ref().map_or(Ok(()), |cause| write!(f, ": {cause}"))
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.cause.as_ref().map(|cause| cause as _)
    }
}

impl From<wakeline_core::PlanError> for Error {
    fn from(error: wakeline_core::PlanError) -> Self {
        Self::invalid(error)
    }
}

impl From<wakeline_core::LineError> for Error {
    fn from(error: wakeline_core::LineError) -> Self {
        Self::new(ErrorKind::Other, error)
    }
}

impl From<wakeline_core::executor::Stalled> for Error {
    fn from(stalled: wakeline_core::executor::Stalled) -> Self {
        Self::new(ErrorKind::Deadlock, stalled)
    }
}
