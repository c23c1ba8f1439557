//! Builds kernels.

use std::sync::Arc;

use wakeline_hal::support::{Deferred, unique_id};
use wakeline_hal::{Code, Compiled, Error, NativeProgram, Result};

use super::{DeviceState, lacking, nesting};

/// What a build leaves.
pub(crate) struct Outcome {
    pub kernels: Vec<Arc<Compiled>>,
    /// The kernels that the back end cannot run, and why.
    pub refused: Vec<(String, Error)>,
    pub native: Option<Deferred<Box<dyn NativeProgram>>>,
}

/// Compiles the form of `code` that `device` speaks. May block.
pub(crate) fn build(device: &DeviceState, mut code: Code) -> Result<Outcome> {
    // A text that nests too deeply is left out, as the back end may have another form to take.
    let (mut deepest, mut too_deep) = (0, None);
    for language in device.compiles {
        let depth = code.form(*language).map_or(0, nesting::depth);
        if depth <= nesting::MOST {
            deepest = deepest.max(depth);
            continue;
        }
        code.forms.remove(language);
        too_deep = Some(Error::invalid(format_args!(
            "the {language:?} source nests more than {} levels deep, counting each term of a sum and \
             each branch of an `else if` chain; split it into several statements",
            nesting::MOST
        )));
    }
    let compile = || device.backend.build(&code);
    let built =
        if device.compiles.is_empty() { compile() } else { nesting::with_stack(deepest, compile) };
    let built = built.map_err(|error| {
        device.note(&error);
        too_deep.unwrap_or_else(|| lacking::explain(error, &device.info))
    })?;
    let kernels = built.kernels.into_iter().map(|(info, native)| {
        let native = Deferred::new(native, &device.chores);
        Arc::new(Compiled { id: unique_id(), info, nesting: deepest, native })
    });
    let native = built.program.map(|native| Deferred::new(native, &device.chores));
    Ok(Outcome { kernels: kernels.collect(), refused: built.refused, native })
}
