//! A graph while it is being built: calls are validated as a stream's are, and then kept.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use wakeline_core::Signature;
use wakeline_hal::support::unique_id;
use wakeline_hal::{
    Argument, Command, Destination, Error, Foreign, Hole, Part, Region, Result, Type,
};

use super::calls::{self, KernelOn, Sink};
use super::graph::{GraphState, Input, SlotUse};
use super::grid::Geometry;
use super::op::load;
use super::parts::natural_align;
use super::placeholder::StandsFor;
use super::replay::{Filler, Template};
use super::tracking::{Named, Use};
use super::{
    Access, Allocation, Arguments, DeviceRef, ForGraph, Grid, Placeholder, Span, variants,
};
use crate::reactor::Point;

/// The most commands in a graph.
const MOST_COMMANDS: usize = 1 << 20;

pub(crate) struct Draft {
    id: u64,
    device: DeviceRef,
    template: Template,
    inputs: Vec<Input>,
    /// The real buffers that the commands name, by address, each with the commands' combined access.
    named: BTreeMap<usize, (Named, Access)>,
    /// The points at which workers will have staged the patterns of the fills that the driver cannot do,
    /// and compiled the variants of kernels that the launches need.
    ready_at: Vec<Point>,
    /// Why a placeholder could not be made. The calls that make them cannot fail themselves.
    mistake: Option<Error>,
}

impl Draft {
    pub fn new(device: &DeviceRef) -> Self {
        let (template, inputs, named, ready_at) = Default::default();
        Self {
            id: unique_id(),
            device: device.clone(),
            template,
            inputs,
            named,
            ready_at,
            mistake: None,
        }
    }

    fn input(&mut self, input: Input) -> Placeholder {
        self.inputs.push(input);
        Placeholder { graph: self.id, stands_for: StandsFor::Input(self.inputs.len() - 1) }
    }

    pub fn param(&mut self, of: Type) -> Placeholder {
        self.input(Input::Scalar(of))
    }

    pub fn grid(&mut self) -> Grid {
        Grid::standing_for(self.input(Input::Grid))
    }

    /// The size of a placeholder, which is 0 if no buffer of the device could have it.
    fn size(&mut self, bytes: Result<usize>) -> usize {
        let bytes = bytes.and_then(|bytes| self.device.memory.check_size(bytes).map(|()| bytes));
        bytes.map_err(|error| self.mistake.get_or_insert(error)).unwrap_or(0)
    }

    pub fn slot(&mut self, element: Type, bytes: Result<usize>) -> Arc<Allocation> {
        let bytes = self.size(bytes);
        let slot = self.input(Input::Slot { element, bytes, used: None });
        Allocation::standing_for(slot, &self.device, bytes)
    }

    pub fn scratch(&mut self, bytes: Result<usize>) -> Arc<Allocation> {
        let (bytes, number) = (self.size(bytes), self.template.scratch.len());
        self.template.scratch.push(bytes);
        let scratch = Placeholder { graph: self.id, stands_for: StandsFor::Scratch(number) };
        Allocation::standing_for(scratch, &self.device, bytes)
    }

    fn check(&self) -> Result<()> {
        self.device.usable()?;
        self.mistake.as_ref().map_or(Ok(()), |why| Err(why.then("a placeholder could not be made")))
    }

    pub fn launch(&mut self, kernel: KernelOn<'_>, grid: Grid, args: Arguments<'_>) -> Result<()> {
        let (info, varies) = (&kernel.0.info, grid.placeholder()?);
        let to = calls::check_launch(self, kernel, &args)?;
        let geometry = match varies {
            Some(grid) => {
                self.check_placeholder(grid, format_args!("the grid of kernel {:?}", info.name))?;
                if !args.shared.is_empty() {
                    super::shared::total(info, 0, &args.shared)?;
                }
                Some(Geometry::default())
            }
            None => grid.resolve(info, &args.shared)?,
        };
        let Some(geometry) = geometry else { return self.check() };
        let bound = Vec::from_iter(args.buffers().filter_map(|(at, it)| Some((*to.get(at)?, *it))));
        let launch = calls::launch_over(geometry, kernel.0, args.values, args.shared, to);
        let mut uses = [&args.uses, &*args.tracked].concat();
        // A replay may give an empty grid, and a launch that is left out heals nothing.
        for (_, access) in uses.iter_mut().filter(|_| varies.is_some()) {
            if *access == Access::Overwrite {
                *access = Access::Update;
            }
        }
        let command = self.add(launch, &uses)?;
        if let Command::Launch(launch) = &self.template.commands[command] {
            self.ready_at.extend(variants::needed_by(&self.device, launch, launch.blocks));
        }
        self.add_params(command, &args.for_graph);
        if let Some(Placeholder { stands_for: StandsFor::Input(input), .. }) = varies {
            let filler = Filler::Grid(self.template.grids.len());
            self.template.grids.push((command, input));
            self.template.holes.push((Hole { command, part: Part::Grid, input }, filler));
        }
        for (to, span) in bound {
            let (Some(Some(used)), Some(all)) = (self.slot_of(&span), &info.bindings) else {
                continue;
            };
            match to {
                Destination::Storage(at) if all.used.buffers[usize::from(at)].written => {
                    used.overruns |= !span.bytes.is_multiple_of(4);
                }
                Destination::Uniform(_) => used.align = used.align.max(all.uniform_align),
                _ => {}
            }
        }
        Ok(())
    }

    pub fn enqueue(
        &mut self,
        args: Arguments<'_>,
        closure: Foreign,
        site: Signature,
    ) -> Result<()> {
        args.check_no_shared("enqueue")?;
        args.check_usable(self, "enqueue")?;
        let foreign = Command::Foreign { args: args.values.into_vec(), closure: None, site };
        let command = self.add(foreign, &[&args.uses, &*args.tracked].concat())?;
        self.add_params(command, &args.for_graph);
        self.template.closures.push((command, closure));
        Ok(())
    }

    fn add_params(&mut self, command: usize, params: &[(usize, ForGraph)]) {
        for (index, param) in params {
            if let ForGraph::Param(Placeholder { stands_for: StandsFor::Input(input), .. }) = param
            {
                let hole = Hole { command, part: Part::Argument(*index), input: *input };
                self.template.holes.push((hole, Filler::Scalar));
            }
        }
    }

    /// How the slot that `span` is a part of has been used so far, if it is a part of one.
    fn slot_of(&mut self, span: &Span<'_>) -> Option<&mut Option<SlotUse>> {
        let StandsFor::Input(input) = span.allocation.placeholder?.stands_for else { return None };
        if let Input::Slot { used, .. } = &mut self.inputs[input] { Some(used) } else { None }
    }

    /// Keeps `command`, with a hole for each region of a placeholder. Gives its place.
    fn add(&mut self, mut command: Command, uses: &[Use<'_>]) -> Result<usize> {
        self.check()?;
        let place = self.template.commands.len();
        if place == MOST_COMMANDS {
            return Err(Error::invalid(format_args!(
                "a graph has at most {MOST_COMMANDS} operations"
            )));
        }
        for (span, access) in uses.iter().filter(|(span, _)| span.bytes > 0) {
            if let Some(used) = self.slot_of(span) {
                let used =
                    used.get_or_insert(SlotUse { access: *access, overruns: false, align: 1 });
                used.access = used.access.then(*access);
            } else if span.allocation.placeholder.is_none() {
                let named = self.named.entry(Arc::as_ptr(span.allocation).addr());
                let (_, so_far) = named.or_insert_with(|| (Named::new(span.allocation), *access));
                *so_far = so_far.then(*access);
            }
        }
        let args = (0..command.args_mut().len()).map(Part::Argument);
        for part in [Part::From, Part::To].into_iter().chain(args) {
            let align = alignment(&mut command, part);
            let Some(Region { block, offset, .. }) = command.region_mut(part) else { continue };
            match (&**block as &dyn Any).downcast_ref().map(|it: &Placeholder| it.stands_for) {
                Some(StandsFor::Input(input)) => {
                    if let Input::Slot { used: Some(used), .. } = &mut self.inputs[input] {
                        used.align = used.align.max(align);
                    }
                    let filler = Filler::Slot { offset: *offset, vacant: block.clone() };
                    self.template.holes.push((Hole { command: place, part, input }, filler));
                }
                Some(StandsFor::Scratch(number)) => {
                    self.template.scratch_uses.push((place, part, number))
                }
                None => {}
            }
        }
        self.template.loads.push(load(&command));
        self.template.commands.push(command);
        Ok(place)
    }

    /// The graph, and the points from which it may be replayed.
    pub fn finish(mut self) -> Result<(GraphState, Vec<Point>)> {
        self.check()?;
        self.device.graph_form.check(&self.device)?;
        let named = Vec::from_iter(self.named.into_values());
        self.template.named = named.iter().filter_map(|(named, _)| named.0.block.clone()).collect();
        Ok((
            GraphState::new(self.id, self.device, self.template, self.inputs, named),
            self.ready_at,
        ))
    }
}

/// The alignment that `command` needs of the memory in `part`, whatever the device.
fn alignment(command: &mut Command, part: Part) -> usize {
    match (command, part) {
        (Command::Fill { pattern, .. }, _) => natural_align(pattern.len()),
        (command, Part::Argument(index)) => match command.args_mut()[index] {
            Argument::Buffer { element, .. } => natural_align(element.size()),
            _ => 1,
        },
        _ => 1,
    }
}

impl Sink for Draft {
    const NAME: &'static str = "graph";

    fn device(&self) -> &DeviceRef {
        &self.device
    }

    fn check_placeholder(&self, placeholder: Placeholder, what: impl Display) -> Result<()> {
        if placeholder.graph != self.id {
            return Err(Error::invalid(format_args!("{what} is a placeholder of another graph")));
        }
        self.check()
    }

    fn accept(&mut self, command: Option<Command>, uses: &[Use<'_>]) -> Result<()> {
        match command {
            Some(command) => self.add(command, uses).map(drop),
            None => self.check(),
        }
    }

    fn accept_seed(&mut self, seed: &[u8], span: Span<'_>) -> Result<()> {
        let Some(to) = span.region() else { return self.check() };
        let staged = self.device.usable()?.staging.stage(seed);
        let (block, ready) = staged.inspect_err(|error| self.device.note(error))?;
        let from = Region { block, offset: 0, bytes: seed.len() };
        self.add(Command::Repeat { from, to }, &[(span, span.replaced())])?;
        self.ready_at.extend(ready);
        Ok(())
    }
}
