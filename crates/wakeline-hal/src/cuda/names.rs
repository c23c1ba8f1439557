//! The C++ names of a program's templates, and how they travel with its binary.
//!
//! Only the compiler can tell which symbol `twice<float>` is. So a saved binary ends with a table of such
//! names, which drivers and the vendors' tools never read: an ELF file states its own extent, and PTX ends
//! at its NUL.

use std::collections::BTreeMap;

/// The symbol for each name that was instantiated.
pub(super) type Names = BTreeMap<String, String>;

/// The last bytes of a binary that has a table. Before them is a NUL, and then a line for each name.
const END: &[u8] = b"wakeline names 1\n";

/// `image`, followed by the table of `names`.
pub(super) fn append(image: &[u8], names: &Names) -> Vec<u8> {
    if names.is_empty() {
        return image.to_vec();
    }
    let table = String::from_iter(names.iter().map(|(name, symbol)| format!("{symbol} {name}\n")));
    [image, b"\0", table.as_bytes(), END].concat()
}

/// Undoes [`append`]. A binary from elsewhere has no names.
pub(super) fn split(binary: &[u8]) -> (&[u8], Names) {
    let parts = || {
        let rest = binary.strip_suffix(END)?;
        let nul = rest.iter().rposition(|byte| *byte == 0)?;
        let entry =
            |line: &str| line.split_once(' ').map(|(symbol, name)| (name.into(), symbol.into()));
        Some((
            &rest[..nul],
            str::from_utf8(&rest[nul + 1..]).ok()?.lines().filter_map(entry).collect(),
        ))
    };
    parts().unwrap_or((binary, Names::new()))
}

/// The symbol of the variable called `name`, which may be in a namespace or have been instantiated.
pub(super) fn variable(name: &str, names: &Names) -> String {
    let bare = |name: &str| name.replace(' ', "").trim_start_matches(['&', ':']).to_owned();
    let name = bare(name);
    match names.iter().find(|(known, _)| bare(known) == name) {
        Some((_, symbol)) => symbol.clone(),
        None if name.contains("::") => {
            let parts = name.split("::").map(|part| format!("{}{part}", part.len()));
            format!("_ZN{}E", String::from_iter(parts))
        }
        None => name,
    }
}
