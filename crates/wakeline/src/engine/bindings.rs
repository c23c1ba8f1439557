//! Checks the arguments of a kernel that binds its buffers and takes its scalars as the members of one
//! struct, as WGSL and SPIR-V kernels do. Buffers and scalars are each matched in their own order.

use wakeline_hal::{Argument, Parameter, Type};

use super::arguments::check_number;
use super::{Arguments, Span};

/// The error is the place of a wrong argument, if it has one, and what is wrong.
pub(super) fn check(
    params: &[Parameter],
    list: &Arguments<'_>,
) -> Result<(), (Option<usize>, String)> {
    let args = &list.values[..];
    let (buffers, mut scalars) =
        params.split_at(params.partition_point(|param| matches!(param, Parameter::Binding { .. })));
    let takes = format_args!("it takes {} buffers and {} scalars", buffers.len(), scalars.len());
    let whole = as_one_struct(scalars, args);
    if let Some(whole) = &whole {
        scalars = std::slice::from_ref(whole);
    }
    if buffers.len() + scalars.len() != args.len() {
        return Err((None, format!("takes {} arguments, not {}", params.len(), args.len())));
    }
    let (mut buffers, mut scalars) = (buffers.iter().zip(&list.uses), scalars.iter());
    args.iter().enumerate().try_for_each(|(index, arg)| {
        let checked = match arg {
            Argument::Buffer { written, .. } => match buffers.next() {
                Some((param, (span, _))) => buffer(param, span, *written),
                None => Err(format!("must be a scalar, not a buffer: {takes}")),
            },
            Argument::Scalar { of, .. } => match scalars.next() {
                Some(param) => scalar(param, *of),
                None => Err(format!("must be a buffer, not a scalar {}: {takes}", of.name())),
            },
        };
        checked.map_err(|why| (Some(index), why))
    })
}

/// If the only scalar given is a struct as large as all the members together, returns one parameter to
/// check it against in their place.
fn as_one_struct(members: &[Parameter], args: &[Argument]) -> Option<Parameter> {
    let [Parameter::Member { whole, .. }, _, ..] = *members else { return None };
    let mut given = args.iter().filter_map(|arg| match arg {
        Argument::Scalar { of, .. } => Some(*of),
        Argument::Buffer { .. } => None,
    });
    let sole = given.next().filter(|_| given.next().is_none())?;
    (sole.size() == whole && sole.number().is_none()).then_some(Parameter::Member {
        size: whole,
        number: None,
        whole,
    })
}

fn buffer(param: &Parameter, span: &Span<'_>, writable: bool) -> Result<(), String> {
    let Span { allocation, offset, bytes } = *span;
    match *param {
        Parameter::Binding { written: true, .. } if !writable => {
            Err("is written by the kernel, so it must be passed as &mut".into())
        }
        Parameter::Binding { empty: true, .. } if bytes == 0 => Ok(()),
        // A binding is rounded up to whole 4-byte words, so the kernel could write past this slice.
        Parameter::Binding { written: true, .. }
            if !bytes.is_multiple_of(4) && offset + bytes < allocation.bytes =>
        {
            Err(format!(
                "is a slice of {bytes} bytes, and the kernel writes whole words: end it at a \
                 multiple of 4 bytes, or at the end of its buffer"
            ))
        }
        Parameter::Binding { least, .. } if bytes.next_multiple_of(4) < least => {
            Err(format!("has {bytes} bytes, and its type in the kernel needs at least {least}"))
        }
        Parameter::Binding { most, limit, .. } if bytes > most => {
            Err(format!("has {bytes} bytes, and {limit} is {most}: pass a slice"))
        }
        _ => Ok(()),
    }
}

fn scalar(param: &Parameter, of: Type) -> Result<(), String> {
    match *param {
        Parameter::Member { size, .. } if size != of.size() => {
            Err(format!("must have {size} bytes, but {} has {}", of.name(), of.size()))
        }
        // Rust has no 16-bit float, so its bits are passed in an integer.
        Parameter::Member { number: Some(wanted), size: 4.., .. } => check_number(wanted, of),
        _ => Ok(()),
    }
}
