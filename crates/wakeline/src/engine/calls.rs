//! Turns a user's call into a command, or says what is wrong with it.

use std::fmt::Display;
use std::sync::Arc;

use smallvec::SmallVec;
use wakeline_hal::{Argument, Command, Compiled, Destinations, Launch, Result, SharedArgument};

use super::grid::Geometry;
use super::tracking::Use;
use super::{Access, Arguments, DeviceRef, Grid, Placeholder, Span, StreamState, bindings};

/// A fill that the driver cannot do starts from about this many bytes, staged on the host.
const SEED: usize = 16 << 10;

/// Where a command goes once it has been validated.
pub(crate) trait Sink {
    /// The word for this sink in error messages.
    const NAME: &'static str;

    fn device(&self) -> &DeviceRef;

    /// Checks that this sink can use `span`. `what` names the span in an error.
    #[inline]
    fn check_buffer(&self, span: &Span<'_>, what: impl Display) -> Result<()> {
        if let Some(placeholder) = span.allocation.placeholder {
            return self.check_placeholder(placeholder, what);
        }
        let what = format_args!("{what} is a buffer");
        self.device().check_owns(&span.allocation.device, what, Self::NAME)
    }

    /// Checks that this sink can use `placeholder`. `what` names the placeholder in an error.
    fn check_placeholder(&self, _placeholder: Placeholder, what: impl Display) -> Result<()> {
        Err(Placeholder::misplaced(what))
    }

    /// Takes `command`, or empty work. `Err` takes nothing.
    fn accept(&mut self, command: Option<Command>, uses: &[Use<'_>]) -> Result<()>;

    /// Takes a fill of `to` with repeats of `seed`, which it first has to put in host memory.
    fn accept_seed(&mut self, seed: &[u8], to: Span<'_>) -> Result<()>;
}

/// A kernel, and the device that it was built for.
pub(crate) type KernelOn<'a> = (&'a Arc<Compiled>, &'a DeviceRef);

#[inline]
pub(crate) fn launch(
    stream: &Arc<StreamState>,
    kernel: KernelOn<'_>,
    grid: Grid,
    args: Arguments<'_>,
) -> Result<()> {
    let to = check_launch(&stream, kernel, &args)?;
    let geometry = grid.resolve(&kernel.0.info, &args.shared)?;
    let launch = geometry.map(|it| launch_over(it, kernel.0, args.values, args.shared, to));
    stream.accept_call(launch, &args.uses, &args.tracked)
}

/// Checks all of a launch but its grid. If the kernel has bindings, says which of them each argument goes to.
#[inline]
pub(super) fn check_launch<S: Sink>(
    sink: &S,
    (kernel, device): KernelOn<'_>,
    args: &Arguments<'_>,
) -> Result<Destinations> {
    let name = &kernel.info.name;
    sink.device().check_owns(device, format_args!("{name:?} is a kernel"), S::NAME)?;
    args.check_usable(sink, format_args!("kernel {name:?}"))?;
    args.check_starts(name, &sink.device().info)?;
    match &kernel.info.bindings {
        Some(bindings) => bindings::bind(&kernel.info, bindings, args),
        None => args.check_params(&kernel.info).map(|()| Destinations::new()),
    }
}

#[inline]
pub(super) fn launch_over(
    Geometry { blocks, block, shared }: Geometry,
    kernel: &Arc<Compiled>,
    args: SmallVec<[Argument; 4]>,
    shared_args: Vec<SharedArgument>,
    destinations: Destinations,
) -> Command {
    Command::Launch(Box::new(Launch {
        kernel: kernel.clone(),
        blocks,
        block,
        shared,
        shared_args,
        args,
        destinations,
    }))
}

/// The shortest pattern whose repeats make up `element`, which is not empty.
fn period(element: &[u8]) -> &[u8] {
    let repeats = |size: &usize| {
        element.len().is_multiple_of(*size) && element[*size..] == element[..element.len() - size]
    };
    &element[..(1..element.len()).find(repeats).unwrap_or(element.len())]
}

/// Sets each element of `span` to the bytes of `element`.
pub(crate) fn fill(sink: &mut impl Sink, span: Span<'_>, element: &[u8]) -> Result<()> {
    let Some(to) = span.region() else { return sink.accept(None, &[]) };
    let pattern = period(element);
    if sink.device().backend.fills(pattern) {
        let fill = Command::Fill { to, pattern: pattern.into() };
        return sink.accept(Some(fill), &[(span, span.replaced())]);
    }
    sink.accept_seed(&pattern.repeat(SEED.min(span.bytes).div_ceil(pattern.len())), span)
}

/// Copies between two spans of one length.
#[inline]
pub(crate) fn copy(sink: &mut impl Sink, source: Span<'_>, target: Span<'_>) -> Result<()> {
    let copy = source.region().zip(target.region()).map(|(from, to)| Command::Copy { from, to });
    sink.accept(copy, &[(source, Access::Read), (target, target.replaced())])
}

/// Copies `rows` runs of `width` bytes. Each span reaches from the first run to the end of the last,
/// and comes with its pitch in bytes.
pub(crate) fn copy_2d(
    sink: &mut impl Sink,
    (source, from_pitch): (Span<'_>, usize),
    (target, to_pitch): (Span<'_>, usize),
    width: usize,
    rows: usize,
) -> Result<()> {
    let (Some(from), Some(to)) = (source.region(), target.region()) else {
        return sink.accept(None, &[]);
    };
    let access = if to.bytes == width * rows { target.replaced() } else { Access::Update };
    let copy = if rows == 1 {
        // A single row's pitches are unchecked and may be huge, so the driver must not see them.
        Command::Copy { from, to }
    } else {
        Command::Copy2d { from, from_pitch, to, to_pitch, width, rows }
    };
    sink.accept(Some(copy), &[(source, Access::Read), (target, access)])
}
