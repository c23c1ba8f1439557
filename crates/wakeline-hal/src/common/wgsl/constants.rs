//! Gives a source's defines to WGSL's overrides and SPIR-V's specialisation constants. Unlike macros,
//! those have types, which a value has to fit.

use std::collections::BTreeMap;
use std::fmt;

use half::f16;

use crate::{Define, Error, ErrorKind, Result};

pub(crate) type Defines = BTreeMap<String, Define>;

/// The type of a constant. A number comes with its bits, of which there are 1 to 64.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Bool,
    Signed(u32),
    Unsigned(u32),
    Float(u32),
}

/// A value that fits a [`Kind`]. A bool is 0 or 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Constant {
    Integer(i128),
    Float(f64),
}

/// The value that `defines` give one constant, by any of its `names` or by its `id`. `what` is the
/// language's word for such a constant.
pub(crate) fn find(
    defines: &Defines,
    what: &str,
    (names, id): (&[&str], Option<u32>),
    kind: Kind,
) -> Result<Option<Constant>> {
    let (id, mut found) = (id.map(|id| id.to_string()), None);
    let keys = names.iter().copied().chain(id.as_deref());
    for (key, define) in keys.filter_map(|key| defines.get_key_value(key)) {
        let refuse = |why: fmt::Arguments<'_>| Error::new(ErrorKind::Build, why);
        let value = convert(define, kind).ok_or_else(|| {
            let value = show(define);
            refuse(format_args!(
                "define {key:?} is {value}, which does not fit the type of its {what}, {kind}"
            ))
        })?;
        if let Some((other, _)) = found.replace((key, value)).filter(|(_, old)| *old != value) {
            return Err(refuse(format_args!(
                "defines {other:?} and {key:?} name the same {what}, but differ"
            )));
        }
    }
    Ok(found.map(|(_, value)| value))
}

/// Only a float is ever rounded.
fn convert(define: &Define, kind: Kind) -> Option<Constant> {
    let (whole, real) = match *define {
        Define::Text(ref text) => return convert(&parse(text)?, kind),
        Define::Bool(flag) => {
            return (kind == Kind::Bool).then_some(Constant::Integer(flag.into()));
        }
        Define::Float(real) => return convert(&Define::Double(real.into()), kind),
        Define::Double(real) => ((real.fract() == 0.0).then_some(real as i128), real),
        Define::Integer(whole) => (Some(whole), whole as f64),
    };
    let range = match kind {
        Kind::Bool => 0..2,
        Kind::Signed(bits) => -(1 << (bits - 1))..1 << (bits - 1),
        Kind::Unsigned(bits) => 0..1 << bits,
        Kind::Float(bits) => {
            let is_finite = match bits {
                16 => f16::from_f64(real).is_finite(),
                32 => (real as f32).is_finite(),
                _ => real.is_finite(),
            };
            return is_finite.then_some(Constant::Float(real));
        }
    };
    whole.filter(|whole| range.contains(whole)).map(Constant::Integer)
}

/// Reads text that is one literal of C or WGSL, such as `16u`, `0x10`, `0.5f` or `true`.
fn parse(text: &str) -> Option<Define> {
    let text = text.trim().to_ascii_lowercase();
    let digits = text.trim_end_matches(['u', 'l', 'i']);
    let whole = match digits.split_once("0x") {
        Some((sign @ ("" | "-"), hex)) => i128::from_str_radix(&format!("{sign}{hex}"), 16),
        _ => digits.parse(),
    };
    let real = || text.strip_suffix(['f', 'h']).unwrap_or(&text).parse().map(Define::Double).ok();
    whole.map(Define::Integer).ok().or_else(real).or_else(|| text.parse().map(Define::Bool).ok())
}

fn show(define: &Define) -> String {
    let value: &dyn fmt::Debug = match define {
        Define::Integer(value) => value,
        Define::Float(value) => value,
        Define::Double(value) => value,
        Define::Bool(value) => value,
        Define::Text(value) => value,
    };
    format!("{value:?}")
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool => f.write_str("bool"),
            Self::Signed(bits) => write!(f, "i{bits}"),
            Self::Unsigned(bits) => write!(f, "u{bits}"),
            Self::Float(bits) => write!(f, "f{bits}"),
        }
    }
}
