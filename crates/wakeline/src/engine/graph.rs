//! A graph that has been built: checks what each replay is given, and queues it as one operation.

use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, Weak};

use wakeline_hal::support::sync::Mutex;
use wakeline_hal::{Argument, Command, Error, ErrorKind, Result, Type};

use super::arguments::check_start;
use super::backlog::Cost;
use super::calls::Sink;
use super::op::{Action, Need, Op, load_over};
use super::replay::{Replay, StreamCopy, Template};
use super::tracking::{Accesses, Named, Use, merge};
use super::{
    Access, Arguments, DeviceRef, DeviceState, ForGraph, Placeholder, Span, StreamState,
    release_after, variants,
};

/// How a device replays graphs. Every form gives the same results.
///
/// ```
/// use wakeline::{Device, GraphForm};
///
/// let device = Device::builder("cpu").graph_form(GraphForm::Reference).open()?;
/// # Ok::<(), wakeline::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GraphForm {
    /// The native form where the back end has one and the driver makes it, and else the reference form.
    #[default]
    Auto,
    /// The back end's own, such as a CUDA graph. A build fails if the back end has none, and a replay
    /// fails if the driver refuses to make it. Commands that the form has no place for, such as a closure,
    /// still go one by one.
    Native,
    /// The graph's operations go to the driver one by one, as a stream's own calls do.
    Reference,
}

impl GraphForm {
    pub(super) fn check(self, device: &DeviceState) -> Result<()> {
        if self != Self::Native || device.backend.keeper().is_some() {
            return Ok(());
        }
        let why = format_args!("native graphs were asked for, but {} has none", device.info);
        Err(Error::new(ErrorKind::Unsupported, why))
    }
}

/// What a replay has to be given at one place among its arguments.
pub(super) enum Input {
    Scalar(Type),
    Slot { element: Type, bytes: usize, used: Option<SlotUse> },
    Grid,
}

/// What all of a graph's commands together do to a slot.
pub(super) struct SlotUse {
    pub access: Access,
    /// Whether a kernel that writes whole 4-byte words gets a part of the slot that ends within a word, and
    /// so may write past that end.
    pub overruns: bool,
    /// The most alignment that a command needs of it. That is more than its own elements have if it
    /// was cast to a wider type.
    pub align: usize,
}

pub(crate) struct GraphState {
    id: u64,
    template: Arc<Template>,
    inputs: Vec<Input>,
    /// The buffers that the graph names, in the order of their addresses, which is the order of locking.
    named: Vec<(Named, Access)>,
    /// The streams that have a copy of this graph. Dropping the graph removes those copies.
    streams: Mutex<Vec<Weak<StreamState>>>,
    pub device: DeviceRef,
}

impl GraphState {
    pub(super) fn new(
        id: u64,
        device: DeviceRef,
        template: Template,
        inputs: Vec<Input>,
        named: Vec<(Named, Access)>,
    ) -> Self {
        Self { id, template: Arc::new(template), inputs, named, streams: Mutex::default(), device }
    }

    /// How many commands it has.
    pub fn len(&self) -> usize {
        self.template.commands.len()
    }

    /// Queues one replay on `stream`. `Err` queues nothing.
    pub fn replay(&self, mut stream: &Arc<StreamState>, mut args: Arguments<'_>) -> Result<()> {
        stream.check()?;
        stream.device.check_owns(&self.device, "this is a graph", "stream")?;
        let uses = self.check_arguments(stream, &args)?;
        if self.len() == 0 {
            return stream.accept(None, &[]);
        }
        let (mut loads, mut grids) = (Cow::from(&self.template.loads), Vec::new());
        let mut needs = Vec::new();
        for (command, input) in &self.template.grids {
            let (Command::Launch(launch), Some(ForGraph::Grid(grid))) =
                (&self.template.commands[*command], args.for_graph_at(*input))
            else {
                unreachable!("only a launch has a grid, and the arguments have been checked");
            };
            let geometry = grid.resolve(&launch.kernel.info, &launch.shared_args)?;
            loads.to_mut()[*command] = load_over(launch, geometry.unwrap_or_default());
            let variant =
                geometry.and_then(|it| variants::needed_by(&self.device, launch, it.blocks));
            needs.extend(variant.map(Need::Outcome));
            grids.push(geometry);
        }
        for (input, value) in self.inputs.iter().zip(&mut args.values) {
            // The replay does not wait for a buffer that it never uses, whose memory may not be there yet.
            if let (Input::Slot { used: None, .. }, Argument::Buffer { region, .. }) =
                (input, value)
            {
                *region = None;
            }
        }
        // What it tracks is kept alive as its slots' buffers are.
        args.values.extend(args.tracked.iter().map(|(span, _)| Argument::Buffer {
            region: span.region(),
            element: Type::of::<u8>(),
            written: false,
        }));
        let copy = self.copy_for(stream)?;
        needs.extend(copy.scratch_needs());
        let replay = Replay::new(copy, args.values, grids);
        let (op, cost) = (
            Op::after(needs, Action::Replay(Box::new(replay))),
            Cost { bytes: 0, loads: &loads, exempt: false },
        );
        let last = stream.submit_at_once(op, &uses, cost)?;
        stream.replayed().note(
            self.id,
            last + 1 - self.len() as u64..last,
            stream.counter.retired(),
        );
        Ok(())
    }

    /// Checks a replay's arguments. Returns each buffer that the replay uses once, in the order of their
    /// addresses.
    fn check_arguments<'a, 'b: 'a>(
        &'a self,
        stream: &Arc<StreamState>,
        args: &Arguments<'b>,
    ) -> Result<Accesses<'a>> {
        args.check_no_shared("the replay")?;
        let (wanted, given) = (self.inputs.len(), args.values.len());
        if wanted != given {
            let inputs = Vec::from_iter(self.inputs.iter().map(Input::to_string)).join(", ");
            return Err(Error::invalid(format_args!(
                "the graph takes {wanted} arguments ({inputs}), not {given}"
            )));
        }
        let mut uses: Accesses<'a> =
            self.named.iter().map(|(it, access)| (&*it.0, *access)).collect();
        let mut given = args.uses.iter();
        for (index, (input, value)) in self.inputs.iter().zip(&args.values).enumerate() {
            let what = format_args!("argument {index} of the replay");
            let refuse =
                |why: fmt::Arguments<'_>| Err(Error::invalid(format_args!("{what} {why}")));
            match (input, value, args.for_graph_at(index)) {
                (_, _, Some(ForGraph::Param(_))) => return Err(Placeholder::misplaced(what)),
                (Input::Grid, _, Some(ForGraph::Grid(grid))) => {
                    if grid.placeholder().is_ok_and(|it| it.is_none()) {
                        continue;
                    }
                    return Err(Placeholder::misplaced(what));
                }
                (_, _, Some(ForGraph::Grid(_))) => {
                    return refuse(format_args!("must be {input}, not a grid"));
                }
                (Input::Scalar(wanted), Argument::Scalar { of, .. }, None) if wanted == of => {}
                (_, Argument::Scalar { of, .. }, None) => {
                    return refuse(format_args!("must be {input}, not a scalar {of:?}"));
                }
                (_, Argument::Buffer { element: of, written, .. }, None) => {
                    let given @ (span, _) = given.next().expect("each buffer has a span");
                    stream.check_buffer(span, what)?;
                    let used = match input {
                        Input::Slot { element, bytes, used }
                            if element == of && *bytes == span.bytes =>
                        {
                            used
                        }
                        _ => {
                            let given = Input::Slot { element: *of, bytes: span.bytes, used: None };
                            return refuse(format_args!("must be {input}, not {given}"));
                        }
                    };
                    if let Some(used) = used
                        && let Err(why) = add_slot(&mut uses, *given, *written, used)
                    {
                        return refuse(format_args!("{why}"));
                    }
                }
            }
        }
        args.check_tracked(&stream, "the replay")?;
        if !args.tracked.is_empty() {
            let tracked = args.tracked.iter().filter(|(span, _)| span.bytes > 0);
            uses.extend(tracked.map(|(span, access)| (&**span.allocation, *access)));
            merge(&mut uses);
        }
        Ok(uses)
    }

    /// The stream's own copy, which the first replay there makes.
    fn copy_for(&self, stream: &Arc<StreamState>) -> Result<Arc<StreamCopy>> {
        if let Some(copy) = stream.replayed().copy_of(self.id) {
            return Ok(copy);
        }
        // The copy is made with no lock held, as that allocates its scratch. If two threads race, the first
        // copy to be added stays.
        let made = Arc::new(StreamCopy::new(&self.template, &self.device)?);
        let copy = stream.replayed().add(self.id, &made);
        let mut streams = self.streams.lock();
        if streams.len() == streams.capacity() {
            streams.retain(|stream| stream.strong_count() > 0);
            // Leaves room for as many streams again, so that pruning costs a constant for each push.
            let left = streams.len();
            streams.reserve(left);
        }
        streams.push(Arc::downgrade(stream));
        Ok(copy)
    }
}

/// Adds the buffer that a slot is given to `uses`, or says why the slot cannot have it.
fn add_slot<'a>(
    uses: &mut Accesses<'a>,
    (span, given): Use<'a>,
    writable: bool,
    used: &SlotUse,
) -> Result<(), String> {
    let Span { allocation, offset, bytes } = span;
    if used.access != Access::Read && !writable {
        return Err("is written by the graph, so it must be passed as &mut".into());
    }
    check_start(offset, &allocation.device.info)?;
    if !span.start().is_multiple_of(used.align) {
        return Err(format!(
            "is a slice at byte {}, and the graph uses it as a uniform or a type that is aligned to {}",
            span.start(),
            used.align
        ));
    }
    if used.overruns && offset + bytes < allocation.bytes {
        return Err(format!(
            "is a slice of {bytes} bytes, and a kernel of the graph writes whole words: end it at \
             the end of its buffer"
        ));
    }
    let access = match (used.access, given) {
        _ if allocation.is_untracked => Access::Read,
        (Access::Overwrite, _) | (Access::Update, Access::Overwrite) => span.replaced(),
        (access, _) => access,
    };
    match uses.binary_search_by_key(&Arc::as_ptr(allocation), |(it, _)| std::ptr::from_ref(*it)) {
        Err(place) => uses.insert(place, (allocation, access)),
        Ok(place) if uses[place].1 == Access::Read && access == Access::Read => {}
        Ok(_) => {
            return Err(
                "is a buffer that the graph names or another slot has, and one of the two uses \
                        writes it"
                    .into(),
            );
        }
    }
    Ok(())
}

impl Drop for GraphState {
    fn drop(&mut self) {
        let streams = std::mem::take(&mut *self.streams.lock());
        for stream in streams.iter().filter_map(Weak::upgrade) {
            let removed = stream.replayed().remove(self.id);
            removed.inspect(|(_, last)| release_after(&stream.counter.at(*last)));
        }
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scalar(of) => write!(f, "a scalar {of:?}"),
            Self::Slot { element, bytes, .. } => {
                write!(f, "a buffer of {} {element:?}", bytes / element.size())
            }
            Self::Grid => f.write_str("a grid"),
        }
    }
}
