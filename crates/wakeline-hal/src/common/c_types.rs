//! The built-in numbers and vectors of OpenCL C and MSL, which have the same names in both.

use crate::Number;

/// The size of the type called `name`, such as `uint` or `float4`, and the kind of number that a
/// parameter of that type takes.
pub(crate) fn builtin(name: &str) -> Option<(usize, Number)> {
    let lane = name.trim_end_matches(|c: char| c.is_ascii_digit());
    let lanes = match &name[lane.len()..] {
        "" => 1,
        "2" => 2,
        "3" | "4" => 4,
        "8" => 8,
        "16" => 16,
        _ => return None,
    };
    let float = if lanes == 1 { Number::Float } else { Number::FloatVector };
    // One integer may hold all the lanes of a short vector of integers, as a `u32` holds a colour.
    let (size, number) = match lane {
        "bool" | "char" | "uchar" => (1, Number::Integer),
        // Rust has no 16-bit float, so the bits of a `half` come in an integer.
        "short" | "ushort" | "half" => (2, Number::Integer),
        "int" | "uint" => (4, Number::Integer),
        "long" | "ulong" => (8, Number::Integer),
        "float" => (4, float),
        "double" => (8, float),
        _ => return None,
    };
    Some((size * lanes, number))
}
