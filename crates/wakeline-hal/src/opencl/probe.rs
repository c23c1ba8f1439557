//! Asks the compiler what the driver does not tell of a struct, an enum or a typedef: its size, and
//! whether it is a number.
//!
//! The source is compiled once more, with empty kernels after it. Their `reqd_work_group_size` is a
//! constant expression that the driver reports, so the answers are read without running anything.

use std::collections::BTreeMap;
use std::ffi::CString;

use cl3::kernel::{CL_KERNEL_COMPILE_WORK_GROUP_SIZE, create_kernel, get_kernel_work_group_info};

use super::Context;
use super::handle::{Call, Owned};
use super::params::{Declared, Role};
use crate::{Error, ErrorKind, Number, Parameter, Result};

/// Each side of a probe's workgroup is one digit in this base, plus 1. That keeps it within the limits
/// of every device, which a compiler may check.
const BASE: usize = 16;

/// The kinds of type that the compiler tells apart. Any other is 0.
const INTEGER: usize = 1;
const FLOAT: usize = 2;
const FLOAT_VECTOR: usize = 3;
const SAMPLER: usize = 4;

/// Fills in what is unknown of the parameters of `kernels`. `compile` builds their source with a
/// suffix, and is called only if something is unknown. If it fails, those parameters go unchecked.
pub(super) fn complete(
    context: &Context,
    kernels: &mut [Vec<Declared>],
    compile: impl FnOnce(&str) -> Result<Owned>,
) {
    let mut by_type = BTreeMap::<_, Vec<_>>::new();
    for Declared { role, type_name, .. } in kernels.iter_mut().flatten().filter(|it| is_open(it)) {
        by_type.entry(&**type_name).or_default().push(role);
    }
    if by_type.is_empty() {
        return;
    }
    let probed = compile(&suffix(by_type.keys().copied())).and_then(|program| {
        by_type.into_values().enumerate().try_for_each(|(number, roles)| {
            let (size, kind) = answer(context, &program, number)?;
            for role in roles {
                // A driver that takes only one size has the last word: rusticl leaves out a struct's tail padding.
                let taken =
                    if let Role::Argument(Parameter::Scalar(it, _)) = role { *it } else { None };
                *role = role_of(taken.unwrap_or(size), kind);
            }
            Ok(())
        })
    });
    if let Err(error) = probed {
        tracing::warn!(%error, "the sizes of structs and typedefs among parameters are not checked");
    }
}

/// Whether the compiler could tell more of `param` than the driver has.
fn is_open(param: &Declared) -> bool {
    let Role::Argument(Parameter::Scalar(size, None)) = param.role else { return false };
    let name = &param.type_name;
    // An unnamed struct is reported with its file and line, which is no name for a type.
    let is_named =
        !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || " _".contains(c));
    // Only a type that is as small as a number can be given the wrong kind of number.
    is_named && size.is_none_or(|size| size <= size_of::<u64>() && !name.starts_with("struct "))
}

/// The source of the probes for `types`.
fn suffix<'a>(types: impl Iterator<Item = &'a str>) -> String {
    let lanes = ["char", "uchar", "short", "ushort", "int", "uint", "long", "ulong"];
    let with_lengths =
        |lane| ["", "2", "3", "4", "8"].map(|length| format!("WAKELINE_IS(T, {lane}{length})"));
    let is_integer = Vec::from_iter(lanes.into_iter().flat_map(with_lengths)).join(" || ");
    // An enum is compatible with an integer type. A compiler that is not Clang tells only sizes.
    let mut text = format!(
        "
#ifdef __clang__
#define WAKELINE_IS(T, U) __builtin_types_compatible_p(T, U)
#else
#define WAKELINE_IS(T, U) 0
#endif
#ifdef cl_khr_fp64
#define WAKELINE_IS_FLOAT(T) (WAKELINE_IS(T, float) || WAKELINE_IS(T, double))
#else
#define WAKELINE_IS_FLOAT(T) WAKELINE_IS(T, float)
#endif
#define WAKELINE_KIND(T) (({is_integer}) * {INTEGER} + WAKELINE_IS_FLOAT(T) * {FLOAT} \
    + WAKELINE_IS(T, float2) * {FLOAT_VECTOR} + WAKELINE_IS(T, sampler_t) * {SAMPLER})
"
    );
    for (number, name) in types.enumerate() {
        let size = format!("sizeof({name})");
        let digits = [
            (format!("{size} % {BASE}"), format!("{size} / {BASE} % {BASE}")),
            (format!("{size} / {BASE} / {BASE}"), format!("WAKELINE_KIND({name})")),
        ];
        for (half, (x, y)) in digits.iter().enumerate() {
            text += &format!(
                "__kernel __attribute__((reqd_work_group_size({x} + 1, {y} + 1, 1))) \
                 void {}(void) {{}}\n",
                kernel_name(number, half)
            );
        }
    }
    text
}

/// The answer for each type takes two kernels, which are its halves.
fn kernel_name(number: usize, half: usize) -> String {
    format!("wakeline_probe_{number}_{half}")
}

/// The size and the kind of the type with this number.
fn answer(context: &Context, program: &Owned, number: usize) -> Result<(usize, usize)> {
    let digits = |half| -> Result<[usize; 2]> {
        let name = CString::new(kernel_name(number, half)).expect("it has no NUL");
        let kernel = Owned::kernel(create_kernel(program.raw(), &name).call("clCreateKernel")?);
        let asked = CL_KERNEL_COMPILE_WORK_GROUP_SIZE;
        let sides = get_kernel_work_group_info(kernel.raw(), context.device, asked);
        match Vec::<usize>::from(sides.call("clGetKernelWorkGroupInfo")?)[..] {
            [x, y, 1] if x > 0 && y > 0 => Ok([x - 1, y - 1]),
            _ => Err(Error::new(ErrorKind::Driver, "reqd_work_group_size is not reported")),
        }
    };
    let ([low, middle], [high, kind]) = (digits(0)?, digits(1)?);
    Ok(((high * BASE + middle) * BASE + low, kind))
}

fn role_of(size: usize, kind: usize) -> Role {
    let number = match kind {
        INTEGER => Some(Number::Integer),
        FLOAT => Some(Number::Float),
        FLOAT_VECTOR => Some(Number::FloatVector),
        SAMPLER => return Role::Object,
        _ => None,
    };
    Role::Argument(Parameter::Scalar(Some(size), number))
}
