//! Matches the arguments of a launch to the bindings of a WGSL or SPIR-V kernel.
//!
//! Storage bindings take the buffers and uniforms take the other arguments, each in their own order. A
//! kernel has up to three [lists](Bindings) of bindings, and a launch covers the first that fits. Only the
//! arguments' types choose the list, and never a buffer's length, so that one call always means the same.

use wakeline_hal::{
    Argument, BindingList, Bindings, BufferBinding, Destination, Destinations, Error, Field,
    KernelInfo, Limit, Result, Type, UniformBinding,
};

use super::arguments::check_number;
use super::{Arguments, Span};

/// Why a list does not fit. It holds no text, as a good call may pass over a list at every launch.
enum Misfit<'a> {
    /// Bindings are left over.
    TooFew,
    /// The argument has no binding left.
    TooMany,
    ReadOnly(&'a BufferBinding),
    /// The value does not suit the uniform's field of this number.
    Value(&'a UniformBinding, usize, Type),
    /// A buffer cannot give this uniform from its field of this number on.
    Buffer(&'a UniformBinding, usize),
}

/// Checks `args`, and says where each goes.
pub(super) fn bind(
    kernel: &KernelInfo,
    bindings: &Bindings,
    args: &Arguments<'_>,
) -> Result<Destinations> {
    let mut to = Destinations::new();
    if !lists(bindings).any(|list| fit(list, args, &mut to).is_ok()) {
        return Err(explain(kernel, bindings, args));
    }
    let BindingList { buffers, uniforms } = &bindings.used;
    for (index, span) in args.buffers() {
        let (checked, label) = match to[index] {
            Destination::Storage(at) => {
                let binding = &buffers[usize::from(at)];
                (check_storage(binding, span, bindings.buffer_bytes), &binding.label)
            }
            Destination::Uniform(at) => {
                let binding = &uniforms[usize::from(at)];
                (check_uniform(binding, span, bindings.uniform_align), &binding.label)
            }
            Destination::Field(..) | Destination::Nowhere => continue,
        };
        checked.map_err(|why| refuse(kernel, args.place_of(index), Some(label), &why))?;
    }
    let Limit { name, most } = bindings.value_bytes;
    for (at, UniformBinding { label, bytes, .. }) in
        (0..).zip(uniforms).filter(|it| it.1.bytes > most)
    {
        let starts = [Destination::Uniform(at), Destination::Field(at, 0)];
        let index = to.iter().position(|to| starts.contains(to)).expect("each uniform is given");
        if !args.is_uniform(index) {
            let why = format!("is for {bytes} bytes, and {name} is {most}: pass Uniform(&buffer)");
            return Err(refuse(kernel, args.place_of(index), Some(label), &why));
        }
    }
    Ok(to)
}

/// The error for the argument at `place`, which goes to what has this `label`.
fn refuse(kernel: &KernelInfo, place: usize, label: Option<&str>, why: &str) -> Error {
    let (name, label) = (&kernel.name, label.map(|it| format!(" ({it})")).unwrap_or_default());
    Error::invalid(format_args!("argument {place} of kernel {name:?}{label} {why}"))
}

/// The lists in the order in which they are tried, each with whether it is the numbered one.
fn lists(bindings: &Bindings) -> impl Iterator<Item = (&BindingList, bool)> {
    let Bindings { numbered, used, declared, .. } = bindings;
    let others = [used].into_iter().chain(declared).map(|list| (list, false));
    numbered.iter().map(|list| (list, true)).chain(others)
}

/// Sets `to` to the destinations of `args`. If the list does not fit, it ends before the argument at fault.
///
/// The numbered list comes first so that calls written for it keep their meaning. It takes no more than
/// those calls could give: no `Uniform`, and one value for a whole uniform only if that has several fields.
fn fit<'a>(
    (list, is_numbered): (&'a BindingList, bool),
    args: &Arguments<'_>,
    to: &mut Destinations,
) -> Result<(), Misfit<'a>> {
    to.clear();
    // The uniforms that are left, and the field of the first of them that comes next.
    let (mut buffers, mut uniforms, mut next) = (list.buffers.iter(), &list.uniforms[..], 0);
    for (index, arg) in args.values.iter().enumerate() {
        let value = match arg {
            Argument::Scalar { of, .. } => Some(*of),
            Argument::Buffer { .. } if args.is_uniform(index) => None,
            Argument::Buffer { written, .. } => {
                let buffer = buffers.next().ok_or(Misfit::TooMany)?;
                if buffer.written && !written {
                    return Err(Misfit::ReadOnly(buffer));
                }
                to.push(buffer.index.map_or(Destination::Nowhere, Destination::Storage));
                continue;
            }
        };
        let uniform = uniforms.first().ok_or(Misfit::TooMany)?;
        let UniformBinding { index: at, bytes, fields, is_pushed, .. } = uniform;
        let may_be_whole = next == 0 && (!is_numbered || fields.len() > 1 && value.is_some());
        let is_whole = match value {
            Some(of) if suits(of, &fields[next]) => false,
            Some(of) if may_be_whole && of.size() == *bytes && of.number().is_none() => true,
            Some(of) => return Err(Misfit::Value(uniform, next, of)),
            None if may_be_whole && !is_pushed => true,
            None => return Err(Misfit::Buffer(uniform, next)),
        };
        to.push(match *at {
            None => Destination::Nowhere,
            Some(at) if is_whole => Destination::Uniform(at),
            Some(at) => Destination::Field(at, next as u16),
        });
        next += 1;
        if is_whole || next == fields.len() {
            (uniforms, next) = (&uniforms[1..], 0);
        }
    }
    if buffers.len() + uniforms.len() > 0 { Err(Misfit::TooFew) } else { Ok(()) }
}

fn suits(of: Type, field: &Field) -> bool {
    // Rust has no 16-bit float, so its bits are passed in an integer.
    let is_other_number =
        of.number().zip(field.number).is_some_and(|(given, wanted)| given != wanted);
    of.size() == field.size && (field.size < 4 || !is_other_number)
}

fn check_storage(binding: &BufferBinding, span: &Span<'_>, limit: Limit) -> Result<(), String> {
    let (Span { allocation, offset, bytes }, Limit { name, most }) = (*span, limit);
    let BufferBinding { written, least, empty, .. } = *binding;
    if empty && bytes == 0 {
        Ok(())
    } else if written && !bytes.is_multiple_of(4) && offset + bytes < allocation.bytes {
        // A binding is rounded up to whole 4-byte words, so the kernel could write past this slice.
        Err(format!(
            "is a slice of {bytes} bytes, and the kernel writes whole words: end it at a multiple of 4 \
             bytes, or at the end of its buffer"
        ))
    } else if bytes.next_multiple_of(4) < least {
        Err(format!("has {bytes} bytes, and its type in the kernel needs at least {least}"))
    } else if bytes > most {
        Err(format!("has {bytes} bytes, and {name} is {most}: pass a slice"))
    } else {
        Ok(())
    }
}

fn check_uniform(binding: &UniformBinding, span: &Span<'_>, align: usize) -> Result<(), String> {
    let (start, bytes, least) = (span.start(), span.bytes, binding.bytes);
    if bytes < least {
        Err(format!("has {bytes} bytes, and its type in the kernel needs at least {least}"))
    } else if !start.is_multiple_of(align) {
        Err(format!(
            "is a slice at byte {start}, and a uniform must start at a multiple of {align}"
        ))
    } else {
        Ok(())
    }
}

/// The error for `args`, which fit no list. It is about the list that the caller most likely meant: the one
/// with as many buffers that fits furthest, or else the one of the bindings that are used.
#[cold]
fn explain(kernel: &KernelInfo, bindings: &Bindings, args: &Arguments<'_>) -> Error {
    let buffers = args.buffers().filter(|(index, _)| !args.is_uniform(*index)).count();
    let attempt = |(list, is_numbered)| {
        let mut to = Destinations::new();
        fit((list, is_numbered), args, &mut to).err().map(|misfit| (list, to.len(), misfit))
    };
    let rank = |(list, reached, _): &(&BindingList, usize, _)| {
        ((list.buffers.len() == buffers).then_some(*reached), std::ptr::eq(*list, &bindings.used))
    };
    let (list, index, misfit) =
        lists(bindings).filter_map(attempt).max_by_key(rank).expect("there is always a list");
    let fields: usize = list.uniforms.iter().map(|it| it.fields.len()).sum();
    let [wanted, given] =
        [list.buffers.len() + fields, args.values.len()].map(|it| it + args.shared.len());
    let (label, why) = match misfit {
        Misfit::ReadOnly(BufferBinding { label, .. }) => {
            (Some(label.clone()), "is written by the kernel, so it must be passed as &mut".into())
        }
        Misfit::Value(uniform, field, of) => {
            (Some(label(uniform, field)), wrong_value(uniform, field, of))
        }
        Misfit::Buffer(uniform, 0) if !uniform.is_pushed => {
            let why = "is a Uniform(&buffer), so pass no buffer for a number that has no binding";
            (None, format!("{why}: {}", takes(bindings)))
        }
        Misfit::Buffer(uniform, field) => {
            (Some(label(uniform, field)), "must be a value, not a Uniform(&buffer)".into())
        }
        Misfit::TooMany if wanted >= given => {
            let wrong = match &args.values[index] {
                Argument::Scalar { of, .. } if buffers < list.buffers.len() => {
                    format!("must be a buffer, not a scalar {of:?}")
                }
                Argument::Scalar { .. } => "is one too many".into(),
                _ if args.is_uniform(index) => "is a Uniform, and no uniform is left for it".into(),
                _ => {
                    "must be a scalar, not a buffer, unless it is passed as Uniform(&buffer)".into()
                }
            };
            (None, format!("{wrong}: {}", takes(bindings)))
        }
        Misfit::TooMany | Misfit::TooFew => {
            let (name, takes) = (&kernel.name, takes(bindings));
            return Error::invalid(format_args!(
                "kernel {name:?} takes {wanted} arguments, not {given}: {takes}"
            ));
        }
    };
    refuse(kernel, args.place_of(index), label.as_deref(), &why)
}

fn wrong_value(uniform: &UniformBinding, field: usize, of: Type) -> String {
    let (Field { size, number, .. }, has, whole) =
        (&uniform.fields[field], of.size(), uniform.bytes);
    if let Some(Err(why)) = number.filter(|_| has == *size).map(|it| check_number(it, of)) {
        return why;
    }
    let all = format!("; one Value for the whole uniform has {whole} bytes");
    let all = if field == 0 && whole != *size { &all } else { "" };
    format!("must have {size} bytes, but {of:?} has {has}{all}")
}

/// What errors call a uniform's field of this number.
fn label(uniform: &UniformBinding, field: usize) -> String {
    let Field { name, type_name, .. } = &uniform.fields[field];
    let label = match (&**name, uniform.fields.len()) {
        ("", 1) => uniform.label.clone(),
        ("", _) => format!("field {field} of {}", uniform.label),
        _ => format!("field {name:?} of {}", uniform.label),
    };
    if type_name.is_empty() { label } else { format!("{label}, of type {type_name}") }
}

/// Says what a kernel takes.
fn takes(Bindings { used, declared, .. }: &Bindings) -> String {
    let show = |BindingList { buffers, uniforms }: &BindingList| {
        let uniform = |it: &UniformBinding| match it.fields.len() {
            1 => it.label.clone(),
            fields => format!("{} with {fields} fields", it.label),
        };
        let buffers = Vec::from_iter(buffers.iter().map(|it| &*it.label)).join("; ");
        let uniforms = Vec::from_iter(uniforms.iter().map(uniform)).join("; ");
        format!("the buffers [{buffers}] and the uniforms [{uniforms}]")
    };
    let all = declared.as_ref().map(|all| format!(", and its file declares {}", show(all)));
    format!("it uses {}{}", show(used), all.unwrap_or_default())
}
