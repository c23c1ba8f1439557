//! Gives a source in a C language its macros and headers.
//!
//! The compilers cannot be left to do this. Metal takes one text and nothing else. OpenCL takes its flags as
//! one string, which each driver splits in its own way. NVRTC refuses a byte-order mark, and does not look
//! beside a header that it was given in memory. And each header has to be measured before a compiler recurses
//! over it.
//!
//! So every `#include` is followed here, whatever `#if` it is under, as only the compiler can evaluate those.
//! One that is not found is left to the compiler, and one that cannot be read becomes an `#error`. Either is
//! harmless in a false branch. `#line` keeps the user's names and numbers in the log.
//!
//! | File | Job |
//! |---|---|
//! | `macros` | Writes `#define` lines, and reads `-D` and `-I` flags. |
//! | `lines` | Finds the directives in a text. |
//! | `files` | Finds and reads the headers that a source may include. |
//! | `paste` | Makes one text of them all, for OpenCL and Metal. |

mod files;
mod lines;
mod macros;
mod paste;
#[cfg(all(test, not(loom)))]
mod tests;

use std::sync::Arc;

pub(crate) use files::tidy;
pub(crate) use macros::is_name;
use wakeline_hal::{Code, Error, Language, Result};

use self::files::Files;
use self::macros::Flags;
use super::nesting;

/// The most bytes in one form of a source, with its headers.
pub(crate) const MAX_BYTES: usize = 256 << 20;

fn too_large() -> Error {
    Error::invalid(format_args!(
        "with its headers it has over {MAX_BYTES} bytes, which is the limit"
    ))
}

/// Rewrites the form in `language` as its back end takes it, and gives how deeply it nests.
///
/// OpenCL C and MSL become one text. CUDA and HIP keep their headers apart, as C++ libraries are too large
/// to paste: `code.headers` is then every header that was found, under the name that the texts now use.
pub(super) fn resolve(code: &mut Code, language: Language) -> Result<usize> {
    let Some(form) = code.forms.get(&language).cloned() else { return Ok(0) };
    // The names are those that each compiler's log has always had for the source, where it has one.
    let (backend, name, is_pasted) = match language {
        Language::OpenCl => ("opencl", "source.cl", true),
        Language::Msl => ("metal", "program_source", true),
        Language::Cuda => ("cuda", "source.cu", false),
        Language::Hip => ("hip", "source.hip", false),
        _ => return Ok(nesting::depth(&form)),
    };
    let flags = Flags::read(code.options(backend))?;
    // CUDA and HIP paste these into the source, or define them, by themselves.
    let unseen =
        code.instances.iter().filter(|_| !is_pasted).chain(flags.macros.iter().map(|it| &it.1));
    let mut depth = unseen.map(|text| nesting::depth(text.as_bytes())).max().unwrap_or(0);

    let folders = [&code.include_dirs[..], &flags.folders].concat();
    let mut macros = macros::of(&code.defines)?;
    let written = macros.len() + if is_pasted { flags.macros.len() } else { 0 };
    macros.extend(flags.macros);
    if macros.is_empty() && folders.is_empty() && code.headers.is_empty() {
        return Ok(depth.max(nesting::depth(&form)));
    }
    if let Some(folder) = code.include_dirs.iter().find(|folder| !folder.is_dir()) {
        let why = folder.metadata().map_or_else(|why| why.to_string(), |_| "not a folder".into());
        return Err(Error::invalid(format_args!("include_dir({folder:?}): {why}")));
    }

    let mut files = Files::new(&code.headers, &folders, &macros);
    files.read(&macros::lines(&macros[..written]), name, &form, !is_pasted)?;
    let files = files.all;
    let text = if is_pasted {
        let text = paste::exactly(&files)?;
        depth = depth.max(nesting::depth(text.as_bytes()));
        code.options.insert(backend, flags.others);
        code.include_dirs = folders;
        text
    } else {
        depth = depth.max(nesting::depth(paste::roughly(&files)?.as_bytes()));
        let header = |file: &files::File| (file.alias.clone(), Arc::new(file.apart(&files).into()));
        code.headers = files[1..].iter().map(header).collect();
        files[0].apart(&files)
    };
    code.forms.insert(language, Arc::new(text.into()));
    Ok(depth)
}
