//! Writes a source's defines as `#define` lines, and reads the `-D` and `-I` among its flags.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use wakeline_hal::{Define, Error, Result};

use super::lines;

/// A macro's name, with any parameters, and its value. Each is on one line.
pub(super) type Macro = (String, String);

/// Whether a define may have this name: a word or a number, or a word with parameters as in `SQUARE(x)`.
pub(crate) fn is_name(name: &str) -> bool {
    let (word, parameters) = name.split_once('(').unwrap_or((name, ")"));
    let is_list = |list: &str| list.chars().all(|c| lines::is_word(c) || ", .".contains(c));
    !word.is_empty()
        && word.chars().all(lines::is_word)
        && parameters.strip_suffix(')').is_some_and(is_list)
}

/// The defines that are macros. One whose name is a number is the id of a shader's constant.
pub(super) fn of(defines: &BTreeMap<String, Define>) -> Result<Vec<Macro>> {
    let macros = defines.iter().filter(|(name, _)| !name.starts_with(|c: char| c.is_ascii_digit()));
    macros.map(|(name, value)| checked(name, &literal(value))).collect()
}

fn literal(value: &Define) -> String {
    let float = |text: String, suffix| match &*text {
        "inf" => format!("(1.0{suffix} / 0.0{suffix})"),
        "-inf" => format!("(-1.0{suffix} / 0.0{suffix})"),
        "NaN" => format!("(0.0{suffix} / 0.0{suffix})"),
        _ => text + suffix,
    };
    match value {
        // Integers are bare, so that they can be pasted into names. These two would then fit no type.
        Define::Integer(value) if *value > i64::MAX.into() => format!("{value}U"),
        Define::Integer(value) if *value == i64::MIN.into() => format!("({} - 1)", value + 1),
        Define::Integer(value) => value.to_string(),
        Define::Float(value) => float(format!("{value:?}"), "f"),
        Define::Double(value) => float(format!("{value:?}"), ""),
        Define::Bool(value) => u8::from(*value).to_string(),
        Define::Text(text) => text.clone(),
        other => unreachable!("{other:?} has no literal in C"),
    }
}

fn checked(name: &str, value: &str) -> Result<Macro> {
    let value = lines::one_line(value);
    let refuse = |why| Error::invalid(format_args!("the value of the macro {name} {why}"));
    Ok((name.into(), value.map_err(refuse)?))
}

/// The text that defines `macros`. A compiler's log shows each as a file of its own.
pub(super) fn lines(macros: &[Macro]) -> String {
    // The empty line is for a value that ends in `??/`, which OpenCL C reads as a backslash.
    let define =
        |(name, value): &Macro| format!("#line 1 \"<define {name}>\"\n#define {name} {value}\n\n");
    macros.iter().map(define).collect()
}

/// A compiler's flags, sorted.
#[derive(Default)]
pub(super) struct Flags {
    pub macros: Vec<Macro>,
    pub folders: Vec<PathBuf>,
    pub others: Vec<String>,
}

impl Flags {
    pub fn read(options: &[String]) -> Result<Self> {
        let (mut flags, mut options) = (Self::default(), options.iter());
        while let Some(option) = options.next() {
            let after = |short, long| option.strip_prefix(short).or(option.strip_prefix(long));
            let (define, folder) = (after("-D", "--define-macro="), after("-I", "--include-path="));
            let refuse = |why| Err(Error::invalid(format_args!("the option {option:?} {why}")));
            let value = match define.or(folder).map(str::trim) {
                None => {
                    flags.others.push(option.clone());
                    continue;
                }
                Some("") => options.next().map_or("", |value| value),
                Some(value) => value,
            };
            let has_flag = [" -D", " -I", " -W", " -O", " -cl-", " --"]
                .iter()
                .any(|flag| value.contains(flag));
            if value.is_empty() {
                return refuse("has no value");
            } else if has_flag && !value.contains('"') && !Path::new(value).is_dir() {
                return refuse("holds several flags; give each as an item of its own");
            } else if folder.is_some() {
                flags.folders.push(value.trim_matches('"').into());
                continue;
            }
            let (name, value) = value.split_once('=').unwrap_or((value, "1"));
            if !is_name(name.trim()) {
                return refuse("names no macro");
            }
            flags.macros.push(checked(name.trim(), value)?);
        }
        Ok(flags)
    }
}
