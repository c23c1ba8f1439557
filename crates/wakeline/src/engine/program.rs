//! Builds kernels.

use std::sync::Arc;

use wakeline_hal::support::{Deferred, unique_id};
use wakeline_hal::{Code, Compiled, Error, ErrorKind, Language, NativeProgram, Result};

use super::{DeviceState, includes, lacking, nesting};

/// What a build leaves.
pub(crate) struct Outcome {
    pub kernels: Vec<Arc<Compiled>>,
    /// The kernels that the back end cannot run, and why.
    pub refused: Vec<(String, Error)>,
    pub native: Option<Deferred<Box<dyn NativeProgram>>>,
}

/// Compiles the form of `code` that `device` speaks. May block.
pub(crate) fn build(device: &DeviceState, mut code: Code) -> Result<Outcome> {
    let backend = device.info.backend;
    if let ("cpu" | "vulkan", [option, ..]) = (backend, code.options(backend)) {
        let message =
            format_args!("the {backend} back end takes no options, and was given {option:?}");
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    // A text that cannot be compiled is left out, as the back end may have another form to take.
    let (mut deepest, mut left_out) = (0, None);
    for &language in device.compiles {
        let why = match includes::resolve(&mut code, language) {
            Ok(depth) if depth <= nesting::MOST => {
                deepest = deepest.max(depth);
                continue;
            }
            Ok(_) => Error::invalid(format_args!(
                "the {language:?} source nests more than {} levels deep, counting each term of a sum and \
                 each branch of an `else if` chain; split it into several statements",
                nesting::MOST
            )),
            Err(why) => {
                let why = why.then(format_args!("cannot build the {language:?} source"));
                // A binary needs no include folder. But to build Metal's WGSL instead would hide a mistake.
                if !matches!(language, Language::Cuda | Language::Hip) {
                    return Err(why);
                }
                why
            }
        };
        code.forms.remove(&language);
        left_out = Some(why);
    }
    let compile = || device.backend.build(&code);
    let built =
        if device.compiles.is_empty() { compile() } else { nesting::with_stack(deepest, compile) };
    let mut built = built.map_err(|error| {
        device.note(&error);
        left_out.unwrap_or_else(|| lacking::explain(error, &device.info))
    })?;
    for (_, why) in &mut built.refused {
        *why = lacking::explain(why.clone(), &device.info);
    }
    if built.program.is_none() {
        // The source may be for several back ends, so this fails only if the template is asked for.
        built.refused.extend(code.instances.iter().map(|name| {
            let message = format_args!(
                "the {backend} back end cannot instantiate {name:?}; cuda and hip can"
            );
            (name.clone(), Error::new(ErrorKind::Unsupported, message))
        }));
    }
    let kernels = built.kernels.into_iter().map(|(info, native)| {
        let native = Deferred::new(native, &device.chores);
        Arc::new(Compiled { id: unique_id(), info, nesting: deepest, native })
    });
    let native = built.program.map(|native| Deferred::new(native, &device.chores));
    Ok(Outcome { kernels: kernels.collect(), refused: built.refused, native })
}
