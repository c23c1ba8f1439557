//! The flags of Apple's `metal` command that its compiler has at run time too, where they are properties.

use crate::{Error, ErrorKind, Result};

const KNOWN: &str = "-ffast-math, -fno-fast-math, -fmetal-math-mode=safe|relaxed|fast, \
                     -fmetal-math-fp32-functions=precise|fast, -std=metal3.0 and later, -O2, -Os, -D and -I";

/// How far the compiler may stray from IEEE arithmetic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Math {
    /// Not at all. Fast is Metal's default, and no other back end's.
    #[default]
    Safe,
    /// It may reorder, but keeps infinities and NaN.
    Relaxed,
    /// It may also assume that there are none.
    Fast,
}

/// How a text is compiled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags {
    /// The version of MSL. `None` is the newest that the system and the device have.
    pub version: Option<(u8, u8)>,
    /// For operators.
    pub math: Math,
    /// Whether functions such as `sin` are their `fast::` variants.
    pub fast_functions: bool,
    /// Whether to optimise for size.
    pub small: bool,
}

impl Flags {
    /// For text of our own: MSL 3.0, which every supported system has.
    pub(super) fn oldest() -> Self {
        Self { version: Some((3, 0)), ..Self::default() }
    }

    pub(super) fn read(options: &[String]) -> Result<Self> {
        let mut flags = Self::default();
        for option in options.iter().flat_map(|option| option.split_whitespace()) {
            match option {
                "-ffast-math" => (flags.math, flags.fast_functions) = (Math::Fast, true),
                "-fno-fast-math" => (flags.math, flags.fast_functions) = (Math::Safe, false),
                "-fmetal-math-mode=safe" => flags.math = Math::Safe,
                "-fmetal-math-mode=relaxed" => flags.math = Math::Relaxed,
                "-fmetal-math-mode=fast" => flags.math = Math::Fast,
                "-fmetal-math-fp32-functions=precise" => flags.fast_functions = false,
                "-fmetal-math-fp32-functions=fast" => flags.fast_functions = true,
                "-std=metal3.0" => flags.version = Some((3, 0)),
                "-std=metal3.1" => flags.version = Some((3, 1)),
                "-std=metal3.2" => flags.version = Some((3, 2)),
                "-std=metal4.0" => flags.version = Some((4, 0)),
                "-O2" | "-Os" => flags.small = option == "-Os",
                _ => {
                    let message = format_args!("metal has no option {option:?}: it takes {KNOWN}");
                    return Err(Error::new(ErrorKind::Build, message));
                }
            }
        }
        Ok(flags)
    }
}

/// The flags are for the user's MSL, and not for what wakeline makes of WGSL.
pub(super) fn refuse_for_wgsl(options: &[String]) -> Result<()> {
    let [option, ..] = options else { return Ok(()) };
    let message =
        format_args!("metal takes options only for MSL, and was given {option:?} for WGSL");
    Err(Error::new(ErrorKind::Unsupported, message))
}
