//! Declares functions, constants and layouts, and loads the functions from a library.

use std::ffi::{OsString, c_int};
use std::path::PathBuf;

use libloading::Library;

use crate::{Error, ErrorKind, Result};

/// What a function gives if the library lacks it. No vendor's code is negative.
pub(super) const MISSING: c_int = -1;

/// What a call returned.
#[must_use]
pub struct Status<'a> {
    pub(super) library: &'a dyn Explain,
    pub(super) call: &'static str,
    pub code: c_int,
}

/// What `call` writes to the place that it is given.
#[inline]
pub fn fetch<'a, T: Default>(call: impl FnOnce(*mut T) -> Status<'a>) -> Result<T> {
    let mut value = T::default();
    call(&raw mut value).ok().map(|()| value)
}

/// Names a library's codes.
pub(super) trait Explain {
    fn explain(&self, code: c_int) -> (ErrorKind, String);
}

impl Status<'_> {
    #[inline]
    pub fn ok(self) -> Result<()> {
        if self.code == 0 { Ok(()) } else { Err(self.error()) }
    }

    /// Like [`ok`](Self::ok), for a call that is not needed where it is not supported.
    pub fn if_supported(self) -> Result<()> {
        self.ok().or_else(
            |error| if error.kind() == ErrorKind::Unsupported { Ok(()) } else { Err(error) },
        )
    }

    #[cold]
    fn error(self) -> Error {
        if self.code == MISSING {
            let message = format_args!("the installed library has no {}", self.call);
            return Error::new(ErrorKind::Unsupported, message);
        }
        let (kind, text) = self.library.explain(self.code);
        Error::vendor(kind, self.call, self.code.into(), &text)
    }
}

/// Loads the first of `names` that the loader finds, or that is in one of `folders`. The library is
/// never unloaded, as its threads and exit handlers outlive any use of it.
pub(super) fn open(names: &[String], folders: &[PathBuf]) -> Result<(&'static Library, String)> {
    let in_folders = folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
    let mut reason = None;
    for path in names.iter().map(OsString::from).chain(in_folders.map(Into::into)) {
        let shown = path.to_string_lossy().into_owned();
        // SAFETY: these are the vendors' libraries, whose initialisers have no terms.
        match unsafe { Library::new(&path) } {
            Ok(library) => return Ok((Box::leak(Box::new(library)), shown)),
            Err(error) => {
                let text = std::error::Error::source(&error).unwrap_or(&error).to_string();
                // The loader names a file that it did find, or one that the library needs.
                if cfg!(unix) && !text.starts_with(&format!("{shown}: cannot open")) {
                    reason.get_or_insert(text);
                }
            }
        }
    }
    let folders: String =
        folders.iter().map(|folder| format!(" or in {}", folder.display())).collect();
    let message = match reason {
        _ if names.is_empty() => "it does not exist for this system".into(),
        Some(reason) => format!("its library did not load ({reason})"),
        None => format!("found no {} on the library path{folders}", names.join(" or ")),
    };
    Err(Error::new(ErrorKind::NoDevice, message))
}

/// Each function has its CUDA and its HIP symbol, or "" where that API has none of this signature.
/// Those after `optional` are missing from some of the versions that we support.
macro_rules! functions {
    (
        $table:ident of $owner:ident {
            required { $($required:tt)* }
            optional { $($optional:tt)* }
        }
    ) => {
        functions!(@all $table $owner $($required)* $($optional)*);
        functions!(@required $table $($required)*);
    };
    (@required $table:ident $($name:ident $args:tt = $cuda:literal | $hip:literal;)*) => {
        impl $table {
            /// Fails if `file`, which this was loaded from, lacks a required symbol.
            fn check(&self, api: Api, file: &str) -> Result<()> {
                let symbols = [$((api.pick($cuda, $hip), self.$name.is_some())),*];
                match symbols.into_iter().find(|(name, found)| !name.is_empty() && !found) {
                    Some((name, _)) => Err(Error::new(
                        ErrorKind::NoDevice,
                        format_args!("{file} has no {name}, so it is too old or is damaged"),
                    )),
                    None => Ok(()),
                }
            }
        }
    };
    (@all $table:ident $owner:ident
        $($name:ident($($arg:ident: $type:ty),*) = $cuda:literal | $hip:literal;)*
    ) => {
        pub(crate) struct $table {
            $(pub $name: Option<unsafe extern "C" fn($($type),*) -> c_int>,)*
        }

        impl $table {
            fn load(api: Api, library: &'static libloading::Library) -> Self {
                Self {$(
                    $name: Some(api.pick($cuda, $hip))
                        .filter(|name| !name.is_empty())
                        // SAFETY: the symbol has this type, and its library is never unloaded.
                        .and_then(|name| unsafe { library.get(name) }.ok())
                        .map(|symbol| *symbol),
                )*}
            }
        }

        impl $owner {$(
            #[inline]
            pub unsafe fn $name(&self, $($arg: $type),*) -> Status<'_> {
                // SAFETY: by this function's terms.
                let code = self.functions.$name.map_or(MISSING, |call| unsafe { call($($arg),*) });
                self.status(self.api.pick($cuda, $hip), code)
            }
        )*}

        #[cfg(all(test, target_os = "linux"))]
        pub(super) fn signatures(api: Api) -> Vec<(&'static str, String)> {
            use super::headers::CType;
            vec![$((api.pick($cuda, $hip), {
                let args: &[String] = &[$(<$type>::name(api)),*];
                format!("int({})", args.join(", "))
            })),*]
        }
    };
}

macro_rules! handles {
    ($($name:ident = $cuda:literal | $hip:literal;)*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name(pub *mut c_void);

        // SAFETY: it is only a name, and the driver's objects may be used from any thread.
        unsafe impl Send for $name {}
        // SAFETY: as above.
        unsafe impl Sync for $name {}

        #[cfg(all(test, target_os = "linux"))]
        impl headers::CType for $name {
            fn name(api: Api) -> String {
                api.pick($cuda, $hip).into()
            }
        }
    )*};
}

macro_rules! constants {
    ($($name:ident = $cuda:literal $ours:literal | $hip:literal $theirs:literal;)*) => {
        $(pub const $name: Constant = Constant($ours, $theirs);)*

        #[cfg(all(test, target_os = "linux"))]
        fn constants(api: Api) -> Vec<(&'static str, c_int)> {
            vec![$((api.pick($cuda, $hip), $name.of(api))),*]
        }
    };
}

/// A field with no name stands for some that stay zero.
macro_rules! layouts {
    ($($name:ident = $cuda:literal | $hip:literal { $($field:ident: $type:ty = $c:literal,)* })*) => {
        $(
            #[derive(Default)]
            #[repr(C)]
            pub struct $name {
                $(pub $field: $type,)*
            }

            #[cfg(all(test, target_os = "linux"))]
            impl headers::CType for $name {
                fn name(api: Api) -> String {
                    api.pick($cuda, $hip).into()
                }
            }
        )*

        #[cfg(all(test, target_os = "linux"))]
        fn layouts(api: Api) -> Vec<headers::Layout> {
            vec![$(headers::Layout {
                name: api.pick($cuda, $hip),
                size: size_of::<$name>(),
                fields: vec![$(($c, std::mem::offset_of!($name, $field), size_of::<$type>())),*],
            }),*]
        }
    };
}
