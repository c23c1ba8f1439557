//! The native form of graphs on CUDA: the calls that a replay makes, and drivers that refuse them.

use std::collections::BTreeMap;
use std::time::Duration;

use cudarc::driver::CudaContext;
use wakeline::ErrorKind::{Driver, InvalidInput, Unsupported};
use wakeline::{
    Args, Buffer, Device, DeviceBuilder, Graph, GraphForm, Grid, Rect, Source, Stream, WaitPlan,
    block_on,
};
use wakeline_sim::Setup;

use super::harness::{Tests, eventually};
use super::interop::overtaken_by_a_capture;
use super::raw::{Api, calls, foreign, live, set, signal};
use super::support::{Bench, fails, hold, leaves, with_handle};
use super::sweep::{BINDING, is_among};

const LAUNCH: &str = "cuGraphLaunch";
const INSTANTIATE: &str = "cuGraphInstantiateWithFlags";
const UPDATE_KERNEL: &str = "cuGraphExecKernelNodeSetParams_v2";
const UPDATE_COPY: &str = "cuGraphExecMemcpyNodeSetParams";
const UPDATE_FILL: &str = "cuGraphExecMemsetNodeSetParams";
const RECORD: &str = "cuEventRecord";
const WRITE: &str = "cuStreamWriteValue64_v2";

pub fn add(tests: &mut Tests) {
    let mut add = |name, body: fn(), settings| {
        tests.add(format!("cuda::graphs::{name}"), body).on(settings);
    };
    add("a_replay_of_100_launches_is_a_few_calls", a_replay_of_100_launches_is_a_few_calls, "");
    add("auto_marks_within_a_native_replay", auto_marks_within_a_native_replay, "");
    add("only_what_has_changed_is_updated", only_what_has_changed_is_updated, "");
    add("a_reused_address_is_a_change", a_reused_address_is_a_change, "reuse=on");
    add("a_refused_update_is_not_remembered", a_refused_update_is_not_remembered, "");
    add("a_refused_launch_fails_the_replay", a_refused_launch_fails_the_replay, "");
    add("commands_with_no_node_go_between_graphs", || commands_with_no_node(2, 0), "");
    add("so_does_a_fill_on_an_old_driver", || commands_with_no_node(1, 1), "cuda=12.0");
    add("a_launch_waits_for_pool_memory", a_launch_waits_for_pool_memory, "");
    add("long_graphs_block_nobody", long_graphs_block_nobody, "");
    add("a_module_outlives_the_graphs_that_name_it", a_module_outlives_its_graphs, "");
    add("a_capture_gets_no_replay", a_capture_gets_no_replay, "");
    add("a_captured_replay_keeps_its_memory", a_captured_replay_keeps_its_memory, "");
    for symbol in wakeline_sim::abi::names().filter(|name| name.starts_with("cuGraph")) {
        let name = format!("cuda::graphs::reference_form_without_{symbol}");
        tests.add(name, the_reference_form_stands_in).with(Ok(Setup::new("").without(symbol)));
    }
}

fn open(configure: impl FnOnce(DeviceBuilder) -> DeviceBuilder) -> Bench {
    let builder = Device::builder("cuda").graph_form(GraphForm::Native).wait(WaitPlan::block());
    Bench::on(configure(builder).open().unwrap()).unwrap()
}

fn replay<'a>(stream: &Stream, graph: &Graph, args: impl Args<'a>) {
    // SAFETY: these tests give values that keep their kernels within their buffers.
    unsafe { stream.replay(graph, args) }.unwrap();
}

fn read(stream: &Stream, y: &Buffer<u32>) -> Vec<u32> {
    block_on(stream.download(y)).unwrap()
}

type Counts = BTreeMap<&'static str, u64>;

/// The calls that any thread makes during `work`, but for those that bind the context.
fn calls_of(work: impl FnOnce()) -> Counts {
    let names = || wakeline_sim::abi::names().filter(|name| !is_among(BINDING, name));
    let before = Vec::from_iter(names().map(calls));
    work();
    let counts = names().zip(before).map(|(name, before)| (name, calls(name) - before));
    counts.filter(|(_, count)| *count > 0).collect()
}

/// A graph of `(n, &mut y)` that bumps the first `n` of two words, `count` times.
fn bumps(Bench { device, kernel, .. }: &Bench, count: usize) -> Graph {
    let mut graph = device.graph();
    let (n, mut y) = (graph.param::<u32>(), graph.slot::<u32>(2));
    for _ in 0..count {
        // SAFETY: the types match.
        unsafe { graph.launch(kernel, Grid::new(1, 2), (n, &mut y)) }.unwrap();
    }
    block_on(graph.build()).unwrap()
}

/// A graph of 100 launches. The first takes as many microseconds as each replay says, and the rest 20.
fn naps(device: &Device) -> Graph {
    let source = Source::new().cuda(r#"extern "C" __global__ void nap(unsigned micros) {}"#);
    let nap = block_on(device.build(source)).unwrap().kernel("nap").unwrap();
    let mut graph = device.graph();
    let micros = graph.param::<u32>();
    // SAFETY: the types match, and the kernel uses no memory.
    unsafe {
        graph.launch(&nap, Grid::new(1, 1), (micros,)).unwrap();
        (1..100).for_each(|_| graph.launch(&nap, Grid::new(1, 1), (20u32,)).unwrap());
    }
    block_on(graph.build()).unwrap()
}

/// Replays `naps` and records. Gives the calls which that took, and then waits.
fn step(stream: &Stream, naps: &Graph, micros: u32) -> (Counts, wakeline::Report) {
    let mut event = None;
    let counts = calls_of(|| {
        replay(stream, naps, (micros,));
        event = Some(stream.record());
    });
    (counts, block_on(event.unwrap().report()).unwrap())
}

/// Other threads' calls count too, and they may still be busy with the step before. So a count is
/// taken from the first of several steps that has no more than it should.
fn a_replay_of_100_launches_is_a_few_calls() {
    let Bench { device, stream, .. } = &open(|builder| builder);
    let graph = naps(device);
    let unchanged = Counts::from([(LAUNCH, 1), (WRITE, 1), (RECORD, 1)]);
    let mut changed = unchanged.clone();
    changed.insert(UPDATE_KERNEL, 1);
    let mut micros = 0;
    for (change, expected) in [(1, changed), (0, unchanged)] {
        let mut next = || {
            micros += change;
            step(stream, &graph, micros).0
        };
        let mut seen = Vec::new();
        let found =
            (0..20).map(|_| next()).inspect(|it| seen.push(it.clone())).any(|it| it == expected);
        assert!(found, "{seen:#?}");
    }
    // Every new value but the first was one update.
    assert_eq!(
        [INSTANTIATE, UPDATE_KERNEL, "cuLaunchKernel"].map(calls),
        [1, u64::from(micros) - 1, 0]
    );
}

fn auto_marks_within_a_native_replay() {
    let Bench { device, stream, .. } = &open(|builder| builder.wait(WaitPlan::auto()));
    device.assume_a_spare_core();
    let graph = naps(device);
    let expected = Counts::from([(UPDATE_KERNEL, 1), (LAUNCH, 2), (WRITE, 2), (RECORD, 2)]);
    let (mut marked, mut is_used, mut is_counted) = (Counts::new(), false, false);
    // A loaded machine only makes it take longer. No forecast can follow these times.
    for round in 0..1000u32 {
        let micros = 4000 + round.wrapping_mul(2_654_435_761).rotate_left(round) % 30_000;
        let (counts, report) = step(stream, &graph, micros);
        if report.marked {
            // It spins only after its mark, so it heard of that before the second half had ended.
            is_used |= report.spun > Duration::ZERO && counts.get(LAUNCH) == Some(&2);
            is_counted |= counts == expected;
            marked = counts;
        }
        if is_used && is_counted {
            return assert_eq!(calls("cuLaunchKernel"), 0);
        }
    }
    panic!("used: {is_used}, with the calls {marked:?}: {:?}", device.stats());
}

/// A graph of `(n, grid, &x, &mut y, &mut z)`, with a copy, a launch and a fill that have holes.
fn mixed(Bench { device, kernel, .. }: &Bench) -> Graph {
    let mut graph = device.graph();
    let (n, grid) = (graph.param::<u32>(), graph.grid());
    let (x, mut y, mut z) = (graph.slot::<u32>(2), graph.slot(2), graph.slot::<u32>(2));
    graph.copy(&x, &mut y).unwrap();
    // SAFETY: the types match.
    unsafe { graph.launch(kernel, grid, (n, &mut y)) }.unwrap();
    graph.fill(&mut z, 0x0102).unwrap();
    block_on(graph.build()).unwrap()
}

fn only_what_has_changed_is_updated() {
    let bench @ Bench { stream, .. } = &open(|builder| builder);
    let (graph, x) = (mixed(bench), stream.upload(&Vec::from_iter(0..66u32)).unwrap());
    let zeros = || [(); 2].map(|()| stream.zeros::<u32>(2).unwrap());
    let (mut ys, mut zs) = (zeros(), zeros());
    let (narrow, wide) = (Grid::new(1, 1), Grid::new(1, 2));
    // With the updates of kernels, copies and fills that there have then been, and the result.
    for (n, grid, from, y, z, updates, expected) in [
        (1u32, wide, 0, 0, 0, [0, 0, 0], [1, 1]),
        (1, wide, 0, 0, 0, [0, 0, 0], [1, 1]),
        (2, wide, 0, 0, 0, [1, 0, 0], [1, 2]),
        (2, narrow, 0, 0, 0, [2, 0, 0], [1, 1]),
        (2, Grid::new(2, 1), 0, 0, 0, [3, 0, 0], [1, 2]),
        (2, Grid::new(2, 1).shared(8), 0, 0, 0, [4, 0, 0], [1, 2]),
        (2, Grid::new(2, 1).shared(8), 64, 0, 0, [4, 1, 0], [65, 66]),
        (2, Grid::new(2, 1).shared(8), 64, 0, 1, [4, 1, 1], [65, 66]),
        (2, Grid::new(2, 1).shared(8), 64, 1, 1, [5, 2, 1], [65, 66]),
        (1, wide, 0, 0, 0, [6, 3, 2], [1, 1]),
    ] {
        let x = x.slice(from..from + 2).unwrap();
        replay(stream, &graph, (n, grid, x, &mut ys[y], &mut zs[z]));
        assert_eq!([read(stream, &ys[y]), read(stream, &zs[z])], [expected, [0x0102; 2]]);
        assert_eq!([UPDATE_KERNEL, UPDATE_COPY, UPDATE_FILL].map(calls), updates);
    }
    assert_eq!([INSTANTIATE, LAUNCH, "cuLaunchKernel"].map(calls), [1, 10, 0]);
}

/// The simulator ends the process if a copy's or a fill's node still has the freed allocation.
fn a_reused_address_is_a_change() {
    let bench @ Bench { stream, .. } = &open(|builder| builder.pool_limit(0));
    let graph = mixed(bench);
    for round in 1..=8 {
        let [x, mut y, mut z] = [round, 0, 0].map(|it| stream.upload(&[it; 2]).unwrap());
        replay(stream, &graph, (1u32, Grid::new(1, 2), &x, &mut y, &mut z));
        assert_eq!([read(stream, &y), read(stream, &z)], [[round + 1, round], [0x0102; 2]]);
        // In the reverse order, so that each gets its own address again.
        for buffer in [z, y, x] {
            let before = calls("cuMemFreeAsync");
            drop(buffer);
            eventually("it is freed", || calls("cuMemFreeAsync") > before);
        }
    }
}

fn a_refused_update_is_not_remembered() {
    let bench @ Bench { stream, .. } = &open(|builder| builder);
    let (graph, mut y) = (bumps(bench, 3), stream.zeros::<u32>(2).unwrap());
    let mut expected = [0; 2];
    // With the update that is refused, and then the totals of updates and of plain launches.
    for (n, refused, totals) in [
        (1u32, None, [0, 0]),
        (2, Some(2), [2, 3]),
        (2, None, [4, 3]),
        (1, Some(2), [6, 6]),
        // The first node has changed, the second may have, and the third has not.
        (2, None, [8, 6]),
    ] {
        refused.inspect(|nth| set(&format!("fail={UPDATE_KERNEL}:{nth}:1")));
        replay(stream, &graph, (n, &mut y));
        expected[..n as usize].iter_mut().for_each(|it| *it += 3);
        assert_eq!(read(stream, &y), expected);
        assert_eq!([UPDATE_KERNEL, "cuLaunchKernel"].map(calls), totals);
    }
}

fn a_refused_launch_fails_the_replay() {
    let bench = open(|builder| builder);
    let (graph, mut y) = (bumps(&bench, 3), bench.stream.zeros::<u32>(2).unwrap());
    set(&format!("fail={LAUNCH}:1:999"));
    replay(&bench.stream, &graph, (1u32, &mut y));
    fails(bench.stream.record().wait(), Driver, &[LAUNCH]);
    bench.works();
    drop((bench, graph, y));
    leaves("");
}

/// The driver cannot update a 2-D copy, nor fill with a pattern of 12 bytes.
fn commands_with_no_node(launches: u64, fills: u64) {
    let Bench { device, stream, kernel } = &open(|builder| builder);
    let mut graph = device.graph();
    let (mut y, mut odd) = (graph.slot::<u32>(4), graph.slot::<[u32; 3]>(2));
    let (mut first, mut second) = (graph.scratch::<u32>(4), graph.scratch::<u32>(4));
    let column = |from, to| Rect::new(1, 2).source(from, 0, 2).target(to, 0, 2);
    graph.fill(&mut first, 5).unwrap();
    graph.copy_2d(&first, &mut y, column(0, 1)).unwrap();
    graph.fill(&mut odd, [1, 2, 3]).unwrap();
    graph.copy_2d(&first, &mut second, column(0, 0)).unwrap();
    graph.copy(second.slice(2..3).unwrap(), y.slice_mut(..1).unwrap()).unwrap();
    // SAFETY: the types match, and the kernel stays within `y`.
    unsafe { graph.launch(kernel, Grid::new(1, 4), (4u32, &mut y)) }.unwrap();
    let graph = block_on(graph.build()).unwrap();
    let buffers =
        [(); 2].map(|()| (stream.zeros(4).unwrap(), stream.zeros::<[u32; 3]>(2).unwrap()));
    stream.record().wait().unwrap();
    for (mut y, mut odd) in buffers {
        let made = calls_of(|| {
            replay(stream, &graph, (&mut y, &mut odd));
            assert_eq!(read(stream, &y), [6, 6, 1, 6]);
        });
        assert_eq!(block_on(stream.download(&odd)).unwrap(), [[1, 2, 3]; 2]);
        let count = |name| made.get(name).copied().unwrap_or(0);
        let counts =
            [LAUNCH, "cuMemsetD32Async", "cuMemcpy3DAsync_v2", "cuLaunchKernel"].map(count);
        assert_eq!(counts, [launches, fills, 1, 0]);
    }
}

/// The simulator ends the process if the stream does not wait for the allocation.
fn a_launch_waits_for_pool_memory() {
    let Bench { device, stream, .. } = &open(|builder| builder);
    let mut graph = device.graph();
    // The first replay allocates it, and nothing else uses it before the graph does.
    let mut scratch = graph.scratch::<u32>(2);
    graph.fill(&mut scratch, 1).unwrap();
    let graph = block_on(graph.build()).unwrap();
    set("pool_delay_ms=200");
    replay(stream, &graph, ());
    stream.record().wait().unwrap();
    assert_eq!(calls(LAUNCH), 1);
}

/// The simulator ends the process if a launch finds the queue full.
fn long_graphs_block_nobody() {
    Api::Cuda.enter(0);
    let word = Api::Cuda.pinned(4);
    let bench @ Bench { stream, .. } = &open(|builder| builder);
    let (graph, mut y) = (bumps(bench, 1100), stream.zeros::<u32>(2).unwrap());
    replay(stream, &graph, (1u32, &mut y));
    stream.record().wait().unwrap();
    with_handle(stream, move |api, stream| api.wait_for_word(stream, word));
    (0..2).for_each(|_| replay(stream, &graph, (1u32, &mut y)));
    eventually("the queue fills", || calls(LAUNCH) >= 5 + 3);
    signal(word);
    assert_eq!(read(stream, &y), [3300, 0]);
    assert_eq!([INSTANTIATE, LAUNCH, "cuLaunchKernel"].map(calls), [5, 15, 0]);
}

fn a_module_outlives_its_graphs() {
    let bench = open(|builder| builder);
    let (graph, mut y) = (bumps(&bench, 1), bench.stream.zeros::<u32>(2).unwrap());
    let Bench { stream, kernel, .. } = bench;
    let latch = hold(&stream);
    replay(&stream, &graph, (1u32, &mut y));
    eventually("it is launched", || calls(LAUNCH) == 1);
    set("hang=cuGraphExecDestroy");
    drop((graph, kernel, latch));
    assert_eq!(read(&stream, &y), [1, 0]);
    eventually("the graph is being destroyed", || calls("cuGraphExecDestroy") == 1);
    std::thread::sleep(Duration::from_millis(200));
    assert_eq!([calls("cuGraphDestroy"), calls("cuModuleUnload")], [0, 0]);
    // The exit would wait for the call that hangs, but only for a bounded time.
}

/// A stream of cudarc's, with ours over it, on which a graph has been replayed once.
fn adopted() -> (std::sync::Arc<cudarc::driver::CudaStream>, Bench, Graph, Buffer<u32>) {
    let theirs = foreign(|| CudaContext::new(0)?.new_stream()).unwrap();
    let stream = Stream::from_cudarc(&theirs).unwrap();
    let bench = Bench { stream: stream.clone(), ..Bench::on(stream.device().clone()).unwrap() };
    let (graph, mut y) = (bumps(&bench, 3), stream.zeros::<u32>(2).unwrap());
    replay(&stream, &graph, (1u32, &mut y));
    assert_eq!((read(&stream, &y), calls(LAUNCH)), (vec![3, 0], 1));
    (theirs, bench, graph, y)
}

fn a_capture_gets_no_replay() {
    let (theirs, bench, graph, mut y) = adopted();
    ok!(cuStreamBeginCapture_v2(theirs.cu_stream().addr(), 2));
    replay(&bench.stream, &graph, (2u32, &mut y));
    fails(bench.stream.record().wait(), InvalidInput, &["capturing"]);
    assert_eq!([LAUNCH, UPDATE_KERNEL, "cuLaunchKernel"].map(calls), [1, 0, 0]);
    super::streams::end_capture(Api::Cuda, theirs.cu_stream().addr());
    drop((bench, graph, y));
    foreign(|| drop(theirs));
}

fn a_captured_replay_keeps_its_memory() {
    let (theirs, Bench { device, stream, .. }, graph, mut y) = adopted();
    overtaken_by_a_capture(&theirs, || {
        replay(&stream, &graph, (2u32, &mut y));
        stream.record().wait()
    });
    drop((graph, y, stream));
    fails(block_on(device.clone().close()), InvalidInput, &["capturing"]);
    assert!(device.memory().in_use > 0 && live().contains("module"));
    assert_eq!([LAUNCH, "cuMemFreeAsync"].map(calls), [2, 0]);
    foreign(|| drop(theirs));
}

fn the_reference_form_stands_in() {
    let forced = open(|builder| builder);
    fails(block_on(forced.device.graph().build()), Unsupported, &["native graphs"]);
    let bench @ Bench { stream, .. } = &Bench::open(Api::Cuda, 0);
    let (graph, mut y) = (bumps(bench, 3), stream.zeros::<u32>(2).unwrap());
    replay(stream, &graph, (1u32, &mut y));
    assert_eq!((read(stream, &y), calls("cuGraphCreate")), (vec![3, 0], 0));
}
