//! Graphs and their executables, which are CUDA's only.
//!
//! A node is a call that has been noted down, and a launch makes those calls on its stream. So each
//! node takes a slot of the launch queue, and is held to every rule of the plain call.

use std::collections::{HashMap, HashSet};

use super::memory::Identity;
use super::module::KernelCall;
use super::order::Clock;
use super::transfer::Fill;
use super::{Call, Handle, INVALID_VALUE, Result, Side, Work, stale, valid};

/// The first version that is taken to accept pool memory in a memset node. Drivers of mid-2023 refuse it.
const FILLS_POOLS: i32 = 12030;

/// What a node does.
#[derive(Clone)]
pub enum Action {
    Kernel(KernelCall),
    Copy {
        to: Side,
        from: Side,
        size: [usize; 3],
    },
    Fill(Fill),
    /// A stream write that was captured. Every launch writes this same value.
    Write {
        address: usize,
        value: u64,
    },
}

#[derive(Clone)]
struct Node {
    handle: Handle,
    after: Vec<Handle>,
    action: Action,
    /// The allocations that a copy or a fill was given. A kernel's pointers are only bytes.
    operands: Vec<Identity>,
}

#[derive(Default)]
pub struct Graph {
    nodes: Vec<Node>,
    /// The allocations that captured work names. Its owner may launch it at any time.
    pub(super) captured: Vec<usize>,
    /// How many captured calls have no node.
    pub(super) dropped: usize,
}

pub struct Executable {
    pub context: Handle,
    source: Handle,
    /// In the order in which they run.
    nodes: Vec<Node>,
    places: HashMap<Handle, usize>,
    last_launch: Clock,
}

impl Action {
    /// The addresses of a copy's or a fill's memory.
    fn addresses(&self) -> Vec<usize> {
        match self {
            Self::Copy { to, from, .. } => vec![to.address, from.address],
            Self::Fill(fill) => vec![fill.address],
            Self::Kernel(_) | Self::Write { .. } => Vec::new(),
        }
    }

    /// Whether an executable's node may be changed from this to `new`, leaving their memory aside.
    fn may_become(&self, new: &Self) -> bool {
        match (self, new) {
            (Self::Kernel(_), Self::Kernel(_)) => true,
            (Self::Copy { size: old, .. }, Self::Copy { size: new, .. }) => {
                old[1..] == [1, 1] && new[1..] == [1, 1]
            }
            // The header allows some other changes "opportunistically", which no program can rely on.
            (Self::Fill(old), Self::Fill(new)) => old.shape() == new.shape(),
            _ => false,
        }
    }
}

impl Call {
    pub fn add_graph(&mut self, graph: Graph) -> Handle {
        let handle = self.new_handle();
        self.graphs.insert(handle, graph);
        handle
    }

    fn graph(&mut self, handle: Handle) -> &mut Graph {
        self.graphs.get_mut(&handle).unwrap_or_else(|| stale("graph", handle))
    }

    pub fn destroy_graph(&mut self, graph: Handle) {
        self.graphs.remove(&graph).unwrap_or_else(|| stale("graph", graph));
    }

    /// A node that runs in `context`, which must be the current one. Work that is empty is refused.
    fn node(&mut self, action: Action, context: Handle) -> Result<Node> {
        self.healthy()?;
        valid(context != 0)?;
        self.context_mut(context);
        self.require_current("node", context);
        match &action {
            Action::Kernel(kernel) => self.check_launch(kernel)?,
            Action::Copy { size, .. } => valid(!size.contains(&0))?,
            Action::Fill(fill) => valid(fill.width > 0 && fill.height > 0)?,
            Action::Write { .. } => {}
        }
        let identify = |address| self.identify(address).ok_or(INVALID_VALUE);
        let operands = action.addresses().into_iter().map(identify).collect::<Result<_>>()?;
        Ok(Node { handle: self.new_handle(), after: Vec::new(), action, operands })
    }

    pub fn add_node(
        &mut self,
        graph: Handle,
        after: &[Handle],
        action: Action,
        context: Handle,
    ) -> Result<Handle> {
        let node = Node { after: after.into(), ..self.node(action, context)? };
        if let Action::Fill(_) = node.action {
            valid(!node.operands[0].is_pooled || self.settings.cuda >= FILLS_POOLS)?;
        }
        let (handle, nodes) = (node.handle, &mut self.graph(graph).nodes);
        // A handle that is given twice is counted once, and so refused too.
        valid(nodes.iter().filter(|node| after.contains(&node.handle)).count() == after.len())?;
        nodes.push(node);
        Ok(handle)
    }

    /// If `stream` is capturing, makes the call that has just been submitted to it the next node.
    pub(super) fn capture_node(&mut self, stream: Handle, action: impl FnOnce() -> Action) {
        if !self.captures.contains_key(&stream) {
            return;
        }
        let (handle, action) = (self.new_handle(), action());
        let operands = action.addresses().into_iter().filter_map(|it| self.identify(it)).collect();
        let graph = &mut self.captures.get_mut(&stream).expect("it was just found").graph;
        let after = Vec::from_iter(graph.nodes.last().map(|node| node.handle));
        graph.nodes.push(Node { handle, after, action, operands });
        graph.dropped -= 1;
    }

    pub fn instantiate(&mut self, source: Handle) -> Result<Handle> {
        self.blocks("it builds an executable graph");
        let context = self.healthy()?;
        self.spoils_captures();
        let Graph { nodes, dropped, .. } = self.graph(source);
        require!(*dropped == 0, "a graph with such captured calls is not simulated");
        // Of the nodes that may run, the newest does, so that a missing dependency shows.
        let (mut left, mut nodes, mut done) = (nodes.clone(), Vec::new(), HashSet::new());
        let is_ready =
            |node: &Node, done: &HashSet<_>| node.after.iter().all(|it| done.contains(it));
        while let Some(place) = left.iter().rposition(|node| is_ready(node, &done)) {
            done.insert(left[place].handle);
            nodes.push(left.remove(place));
        }
        let places = nodes.iter().enumerate().map(|(place, node)| (node.handle, place)).collect();
        let (handle, last_launch) = (self.new_handle(), Clock::default());
        self.executables.insert(handle, Executable { context, source, nodes, places, last_launch });
        Ok(handle)
    }

    fn executable(&mut self, handle: Handle) -> &mut Executable {
        let found = self.executables.get(&handle);
        let owner = found.unwrap_or_else(|| stale("executable graph", handle)).context;
        self.require_current("executable graph", owner);
        self.executables.get_mut(&handle).expect("it was just found")
    }

    /// Changes neither the source graph nor any launch that has been queued.
    pub fn update_node(
        &mut self,
        executable: Handle,
        node: Handle,
        action: Action,
        context: Handle,
    ) -> Result {
        let source = self.executable(executable).source;
        require!(
            self.graphs.contains_key(&source),
            "an update needs the source graph, which is gone"
        );
        let Node { action, operands, .. } = self.node(action, context)?;
        let Executable { nodes, places, .. } = self.executable(executable);
        let old = &mut nodes[*places.get(&node).ok_or(INVALID_VALUE)?];
        let is_alike = old.operands.iter().zip(&operands).all(|(old, new)| old.is_like(new));
        valid(old.action.may_become(&action) && is_alike)?;
        (old.action, old.operands) = (action, operands);
        Ok(())
    }

    pub fn launch_graph(&mut self, handle: Handle, stream: Handle) -> Result {
        let Executable { nodes, last_launch, .. } = self.executable(handle);
        let (nodes, earlier) = (nodes.clone(), last_launch.clone());
        let stream = self.stream_with_room(stream)?;
        // Launches of one executable run one at a time, whichever streams they are on.
        if !self.before(stream).follows(&earlier) {
            self.submit(stream, Work::Nothing, &earlier);
        }
        for Node { action, operands, .. } in nodes {
            let now = action.addresses().into_iter().filter_map(|address| self.identify(address));
            require!(now.eq(operands), "a graph is launched with a node whose memory was freed");
            match action {
                Action::Kernel(kernel) => self.launch(kernel, stream),
                // SAFETY: both sides were just found to be the driver's allocations.
                Action::Copy { to, from, size } => unsafe { self.copy(to, from, size, stream) },
                Action::Fill(fill) => self.fill_rows(fill, stream),
                Action::Write { address, value } => self.write(stream, address, value, 0),
            }?;
        }
        self.executable(handle).last_launch = self.streams[&stream].tail.clone();
        Ok(())
    }

    /// Launches that have been queued still run.
    pub fn destroy_executable(&mut self, handle: Handle) -> Result {
        self.blocks("it frees an executable graph");
        self.spoils_captures();
        self.executable(handle);
        self.executables.remove(&handle);
        self.healthy().map(drop)
    }
}
