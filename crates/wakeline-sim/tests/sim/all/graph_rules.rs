//! The simulator's graphs, through the driver's own calls: what they do, refuse and report.

use std::ptr;

use wakeline_sim::abi::{Copy3d, FillNode, KernelNode};

use super::harness::Tests;
use super::raw::Api::{Cuda, Hip};
use super::raw::{NOT_READY, foreign, live, out, set, signal};

const INVALID_VALUE: i32 = 1;

/// A name, part of the message, and the offence.
type Offence = (&'static str, &'static str, fn(Scene));

const OFFENCES: &[Offence] = &[
    ("update_with_no_source_graph", "needs the source graph", |it| {
        let (node, executable) = (it.add_fill(&[], &row(it.memory, 1)), it.instantiate());
        ok!(cuGraphDestroy(it.graph));
        it.update_fill(executable, node, &row(it.memory, 2));
    }),
    ("stale_executable", "no live executable graph", |it| {
        let executable = it.instantiate();
        foreign(|| ok!(cuGraphExecDestroy(executable)));
        it.launch(executable);
    }),
    ("executable_of_another_context", "executable graph belongs to", |it| {
        let executable = it.instantiate();
        Cuda.enter(1);
        call!(cuGraphLaunch(executable, Cuda.stream()));
    }),
    ("node_whose_memory_was_freed", "whose memory was freed", |it| {
        it.add_fill(&[], &row(it.memory, 1));
        let executable = it.instantiate();
        set("reuse=on");
        foreign(|| ok!(cuMemFree_v2(it.memory)));
        assert_eq!(Cuda.alloc(64), it.memory);
        it.launch(executable);
    }),
    ("node_whose_module_was_unloaded", "no live function", |it| {
        let (module, bump) = bump();
        it.add_bump(&[], bump);
        let executable = it.instantiate();
        foreign(|| ok!(cuModuleUnload(module)));
        it.launch(executable);
    }),
    ("free_under_a_launch", "freed while queued work", |it| {
        it.add_bump(&[], bump().1);
        it.launch(it.instantiate());
        foreign(|| call!(cuMemFree_v2(it.memory)));
    }),
    ("unordered_pool_use", "does not wait for its allocation", |it| {
        it.add_fill(&[], &row(Cuda.pooled(64, Cuda.stream()).1, 1));
        it.launch(it.instantiate());
    }),
    ("each_node_takes_a_slot", "the launch queue is full", |it| {
        (0..100).for_each(|_| _ = it.add_fill(&[], &row(it.memory, 1)));
        let executable = it.instantiate();
        Cuda.wait_for_word(it.stream, Cuda.pinned(4));
        (0..10).for_each(|_| it.launch(executable));
    }),
    ("blocking_instantiate", "a blocking call", |it| {
        call!(cuGraphInstantiateWithFlags(&mut 0, it.graph, 0));
    }),
    ("blocking_destroy", "a blocking call", |it| _ = call!(cuGraphExecDestroy(it.instantiate()))),
];

pub fn add(tests: &mut Tests) {
    for &(name, message, offend) in OFFENCES {
        tests
            .add(format!("cuda::rule::graph::{name}"), move || offend(Scene::new()))
            .breaches(message);
    }
    let mut add = |name, body: fn(Scene), settings| {
        tests.add(format!("cuda::rule::graph::{name}"), move || body(Scene::new())).on(settings);
    };
    add("an_update_affects_only_later_launches", an_update_affects_only_later_launches, "");
    add("only_dependencies_order_nodes", only_dependencies_order_nodes, "");
    add("an_executable_runs_once_at_a_time", an_executable_runs_once_at_a_time, "");
    add("what_the_header_forbids_is_refused", what_the_header_forbids_is_refused, "");
    add("a_captured_write_repeats_its_value", a_captured_write_repeats_its_value, "");
    add("old_drivers_fill_no_pool_memory", old_drivers_fill_no_pool_memory, "cuda=12.2");
    tests.add("hip::rule::graph::a_write_passes_a_capture_by", a_write_passes_a_capture_by);
}

/// An empty graph, a stream and 16 words, on device 0.
struct Scene {
    context: usize,
    graph: usize,
    stream: usize,
    memory: usize,
}

/// Sets two words.
fn row(address: usize, value: u32) -> FillNode {
    FillNode { address, pitch: 0, value, element: 4, width: 2, height: 1 }
}

/// The module and its kernel.
fn bump() -> (usize, usize) {
    Cuda.build(c"__global__ void bump(unsigned n, unsigned *y) {}", c"_Z4bumpv")
}

fn bumping(function: usize, n: u32, y: usize, call: impl FnOnce(&KernelNode)) {
    let values = [(&raw const n).cast(), (&raw const y).cast()];
    let (grid, block, arguments) = ([1; 3], [16, 1, 1], values.as_ptr());
    call(&KernelNode { function, grid, block, arguments, ..Default::default() });
}

impl Scene {
    fn new() -> Self {
        Cuda.enter(0);
        let (context, graph) =
            (out(|it| ok!(cuCtxGetCurrent(it))), out(|it| ok!(cuGraphCreate(it, 0))));
        Self { context, graph, stream: Cuda.stream(), memory: Cuda.alloc(64) }
    }

    fn try_fill(&self, node: *mut usize, after: &[usize], fill: &FillNode) -> i32 {
        call!(cuGraphAddMemsetNode(
            node,
            self.graph,
            after.as_ptr(),
            after.len(),
            fill,
            self.context
        ))
    }

    fn add_fill(&self, after: &[usize], fill: &FillNode) -> usize {
        out(|node| assert_eq!(self.try_fill(node, after, fill), 0))
    }

    fn add_copy(&self, copy: &Copy3d) -> usize {
        out(|it| ok!(cuGraphAddMemcpyNode(it, self.graph, ptr::null(), 0, copy, self.context)))
    }

    /// Adds 1 to the first word.
    fn add_bump(&self, after: &[usize], function: usize) -> usize {
        out(|it| {
            bumping(function, 1, self.memory, |node| {
                ok!(cuGraphAddKernelNode_v2(it, self.graph, after.as_ptr(), after.len(), node));
            });
        })
    }

    fn instantiate(&self) -> usize {
        foreign(|| out(|it| ok!(cuGraphInstantiateWithFlags(it, self.graph, 0))))
    }

    fn update_fill(&self, executable: usize, node: usize, fill: &FillNode) -> i32 {
        call!(cuGraphExecMemsetNodeSetParams(executable, node, fill, self.context))
    }

    fn launch(&self, executable: usize) {
        ok!(cuGraphLaunch(executable, self.stream));
    }

    fn read(&self, words: usize) -> Vec<u32> {
        Cuda.read(self.memory, words, self.stream)
    }
}

fn an_update_affects_only_later_launches(it: Scene) {
    let function = bump().1;
    let (node, executable) = (it.add_bump(&[], function), it.instantiate());
    Cuda.fill(it.memory, 3, it.stream);
    let latch = Cuda.hold(it.stream);
    it.launch(executable);
    bumping(function, 2, it.memory + 4, |new| {
        ok!(cuGraphExecKernelNodeSetParams_v2(executable, node, new))
    });
    // Nor does a change to the source graph reach the executable.
    it.add_fill(&[node], &row(it.memory + 12, 5));
    it.launch(executable);
    foreign(|| ok!(cuGraphExecDestroy(executable)));
    drop(latch);
    assert_eq!(it.read(4), [8, 8, 8, 0xa5a5_a5a5]);
    // The source graph still has the first values.
    it.launch(it.instantiate());
    assert_eq!(it.read(4), [9, 8, 8, 5]);
    assert!(live().ends_with("module, executable graph, context, graph"), "{}", live());
}

fn only_dependencies_order_nodes(it: Scene) {
    let first = it.add_fill(&[], &row(it.memory, 1));
    it.add_fill(&[first], &row(it.memory + 4, 2));
    it.add_fill(&[], &FillNode { pitch: 12, width: 1, height: 2, ..row(it.memory, 3) });
    it.launch(it.instantiate());
    assert_eq!(it.read(4), [1, 2, 2, 3]);
}

fn an_executable_runs_once_at_a_time(it: Scene) {
    it.add_fill(&[], &row(it.memory, 1));
    let (executable, second, word) = (it.instantiate(), it.instantiate(), Cuda.pinned(4));
    let (behind, free) = (Cuda.stream(), Cuda.stream());
    Cuda.wait_for_word(it.stream, word);
    it.launch(executable);
    ok!(cuGraphLaunch(executable, behind));
    ok!(cuGraphLaunch(second, free));
    Cuda.synchronize(free);
    std::thread::sleep(std::time::Duration::from_millis(20));
    assert_eq!(call!(cuStreamQuery(behind)), NOT_READY);
    signal(word);
    Cuda.synchronize(behind);
}

fn what_the_header_forbids_is_refused(it: Scene) {
    Cuda.enter(1);
    let elsewhere = Cuda.alloc(64);
    Cuda.enter(0);
    let (memory, other, pooled) = (it.memory, Cuda.alloc(64), Cuda.pooled(64, it.stream).1);
    let rows = |address| FillNode { pitch: 16, height: 2, ..row(address, 1) };
    let (fill, fill_2d) = (it.add_fill(&[], &row(memory, 1)), it.add_fill(&[], &rows(memory)));
    let [copy, copy_2d] =
        [1, 2].map(|rows| it.add_copy(&Copy3d::dense(memory + 32, memory, 8, rows)));
    let executable = it.instantiate();
    let later = it.add_fill(&[], &row(memory, 1));

    let update_copy = |node, from, width, rows| {
        let copy = Copy3d::dense(memory + 32, from, width, rows);
        call!(cuGraphExecMemcpyNodeSetParams(executable, node, &copy, it.context))
    };
    let update_fill = |node, fill| it.update_fill(executable, node, &fill);
    let refused = [
        ("a copy that was 2-D", update_copy(copy_2d, other, 8, 1)),
        ("a copy that becomes 2-D", update_copy(copy, other, 8, 2)),
        ("an empty copy", update_copy(copy, other, 0, 1)),
        ("a copy from another context", update_copy(copy, elsewhere, 8, 1)),
        ("a copy from another kind of memory", update_copy(copy, pooled, 8, 1)),
        ("a copy for a fill's node", update_copy(fill, other, 8, 1)),
        ("a fill of another height", update_fill(fill, rows(other))),
        ("a fill of another pitch", update_fill(fill_2d, FillNode { pitch: 32, ..rows(other) })),
        ("a fill of another width", update_fill(fill, FillNode { width: 3, ..row(other, 1) })),
        ("a fill in another context", update_fill(fill, row(elsewhere, 1))),
        ("a fill of another kind of memory", update_fill(fill, row(pooled, 1))),
        ("a node that was added since", update_fill(later, row(other, 1))),
        ("an empty fill", it.try_fill(&mut 0, &[], &FillNode { width: 0, ..row(other, 1) })),
        (
            "elements of 8 bytes",
            it.try_fill(&mut 0, &[], &FillNode { element: 8, ..row(other, 1) }),
        ),
        ("a dependency given twice", it.try_fill(&mut 0, &[fill, fill], &row(other, 1))),
    ];
    refused.into_iter().for_each(|(what, code)| assert_eq!(code, INVALID_VALUE, "{what}"));
    let allowed = [
        update_copy(copy, other, 4, 1),
        update_fill(fill, row(other, 2)),
        update_fill(fill_2d, rows(other)),
    ];
    assert_eq!(allowed, [0; 3]);
}

fn a_captured_write_repeats_its_value(it: Scene) {
    ok!(cuStreamBeginCapture_v2(it.stream, 2));
    Cuda.fill(it.memory, 3, it.stream);
    ok!(cuStreamWriteValue64_v2(it.stream, it.memory, 1, 0));
    let it = Scene { graph: out(|graph| ok!(cuStreamEndCapture(it.stream, graph))), ..it };
    let executable = it.instantiate();
    assert_eq!(it.read(1), [0xa5a5_a5a5]);
    for later in [2, 3] {
        ok!(cuStreamWriteValue64_v2(it.stream, it.memory, later, 0));
        it.launch(executable);
        assert_eq!(it.read(3), [1, 0, 7]);
    }
}

fn old_drivers_fill_no_pool_memory(it: Scene) {
    assert_eq!(it.try_fill(&mut 0, &[], &row(Cuda.pooled(64, it.stream).1, 1)), INVALID_VALUE);
    it.add_fill(&[], &row(it.memory, 1));
}

fn a_write_passes_a_capture_by() {
    Hip.enter(0);
    let (stream, memory) = (Hip.stream(), Hip.alloc(12));
    ok!(hipStreamBeginCapture(stream, 2));
    Hip.fill(memory, 3, stream);
    ok!(hipStreamWriteValue64(stream, memory, 1, 0));
    ok!(hipStreamEndCapture(stream, &mut 0));
    assert_eq!(Hip.read(memory, 3, stream), [1, 0, 0xa5a5_a5a5]);
}
