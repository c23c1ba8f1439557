//! Vulkan's native form of graphs: what it records once, what it records anew, and when.

use std::sync::atomic::AtomicUsize;

use ash::vk;
use wakeline::{Buffer, Graph, GraphForm, Kernel, RawStream, Result, VulkanFeatures};

use super::graphs::replay;
use super::prelude::*;
use super::shaders::scale_modules;
use crate::vulkan::{commands, handles, shim};

cases! {
    Backend("vulkan") => [
        pending_replays_share_a_recording_and_keep_their_values,
        the_values_of_a_long_graph_all_arrive,
        barriers_lie_on_both_sides_of_a_recording,
        each_slice_of_a_buffer_has_its_own_recording,
        memory_that_comes_again_gets_a_recording,
        a_recording_gives_way_only_once_it_has_run,
        a_recording_never_runs_with_other_memory_of_the_same_handle,
        push_constants_that_vary_are_recorded_anew,
        a_replay_on_a_gpu_stays_short_for_the_watchdog,
        a_replay_stops_where_the_queue_is_full,
        a_refused_recording_leaves_single_commands,
        a_refusal_halfway_fails_the_replay,
        a_deep_kernel_is_compiled_again_with_enough_stack,
        a_scalar_that_steers_a_loop_leaks_no_kernels,
        each_slot_tells_recordings_apart,
    ],
}

/// How many recordings the back end keeps of each part of a graph.
const KEPT: usize = 8;
/// The words in each buffer, and the threads in a block of `FOLD`.
const LEN: usize = 64;
const BLOCK: usize = 4;
/// What a latch submits by itself, beside its one batch.
const LATCH: usize = 2;

/// `(a, &mut y)`: each thread folds `a` into its word, so that every value and their order show.
const FOLD: &str = "
    @group(0) @binding(0) var<storage, read_write> y: array<u32>;
    @group(0) @binding(1) var<uniform> a: u32;
    @compute @workgroup_size(4)
    fn fold(@builtin(global_invocation_id) id: vec3<u32>) { y[id.x] = y[id.x] * 31u + a; }";

/// A device over the shim.
struct Lab {
    device: Device,
    stream: Stream,
    fold: Kernel,
}

/// A buffer, and what it should hold once all that has been queued has run.
struct Modelled(Buffer<u32>, [u32; LEN]);

impl Modelled {
    fn fold(&mut self, a: u32, blocks: usize) {
        let words = self.1.iter_mut().take(blocks * BLOCK);
        words.for_each(|y| *y = y.wrapping_mul(31).wrapping_add(a));
    }
}

impl Lab {
    /// With no pool, so that a dropped buffer is freed.
    fn open(cx: &Context, form: GraphForm, as_gpu: bool) -> Outcome<Self> {
        shim::GPU.store(as_gpu, SeqCst);
        let builder = cx.builder().graph_form(form).pool_limit(0);
        let (device, stream) = shim::open_from(cx, builder, VulkanFeatures::default())?;
        let fold = block_on(device.build(Source::new().wgsl(FOLD)))?.kernel("fold")?;
        Ok(Self { device, stream, fold })
    }

    fn buffer(&self) -> Result<Modelled> {
        let buffer = self.stream.zeros(LEN)?;
        self.stream.record().wait().map(|()| Modelled(buffer, [0; LEN]))
    }

    /// A graph of `(a, grid, &mut y)`, which folds that many times.
    fn folds(&self, launches: usize) -> Result<(Graph, usize)> {
        let mut graph = self.device.graph();
        let (a, grid, mut y) = (graph.param::<u32>(), graph.grid(), graph.slot::<u32>(LEN));
        // SAFETY: the types match, and WGSL checks its bounds.
        (0..launches).try_for_each(|_| unsafe { graph.launch(&self.fold, grid, (a, &mut y)) })?;
        Ok((block_on(graph.build())?, launches))
    }

    fn replay(
        &self,
        graph: &(Graph, usize),
        a: u32,
        blocks: usize,
        y: &mut Modelled,
    ) -> Result<()> {
        (0..graph.1).for_each(|_| y.fold(a, blocks));
        replay(&self.stream, &graph.0, (a, Grid::new(blocks, BLOCK), &mut y.0))
    }

    /// A graph from [`folds`](Self::folds) that has been recorded for the buffer that comes with it.
    fn recorded(&self, launches: usize) -> Result<((Graph, usize), Modelled)> {
        let (graph, mut y) = (self.folds(launches)?, self.buffer()?);
        self.replay(&graph, 1, 1, &mut y)?;
        self.check(&y).map(|()| (graph, y))
    }

    #[track_caller]
    fn check(&self, y: &Modelled) -> Result<()> {
        assert_eq!(read(&self.stream, &y.0)?, y.1);
        Ok(())
    }
}

/// Waits for `count` to reach `expected`, as calls may go by way of the backlog, and allows no more.
#[track_caller]
fn reaches(what: &str, count: &AtomicUsize, expected: usize) {
    eventually(&format!("there are {expected} {what}"), || count.load(SeqCst) >= expected);
    assert_eq!(count.load(SeqCst), expected, "{what}");
}

/// Checks what `work` records: secondary command buffers, runs of those, and direct dispatches. The
/// launches of `Lab::folds` are direct only where they go into a batch one by one.
#[track_caller]
fn records(expected: [usize; 3], work: impl FnOnce() -> Result<()>) -> Result<()> {
    let counts = [&commands::RECORDINGS, &commands::RERUNS, &commands::DISPATCHES];
    counts.iter().for_each(|count| count.store(0, SeqCst));
    work()?;
    for (at, what) in ["recordings", "reruns", "direct dispatches"].into_iter().enumerate() {
        reaches(what, counts[at], expected[at]);
    }
    Ok(())
}

/// Other work on the same buffer and kernel comes between the replays, in the same batches.
fn pending_replays_share_a_recording_and_keep_their_values(cx: &Context) -> Outcome {
    for (as_gpu, replays) in [(false, 300), (true, 60)] {
        let lab = Lab::open(cx, GraphForm::Native, as_gpu)?;
        let ((graph, mut y), stream) = (lab.recorded(3)?, &lab.stream);
        let latch = Latch::hold(stream)?;
        records([0, replays, replays / 3 * 2], || {
            for round in 0..replays {
                lab.replay(&graph, round as u32, 1 + round * 7 % 16, &mut y)?;
                if round % 3 > 0 {
                    // SAFETY: the types match, and WGSL checks its bounds.
                    unsafe { stream.launch(&lab.fold, Grid::new(2, BLOCK), (9u32, &mut y.0)) }?;
                    y.fold(9, 2);
                }
            }
            Ok(())
        })?;
        latch.open();
        lab.check(&y)?;
    }
    Ok(())
}

/// They are more than one command of Vulkan's can write.
fn the_values_of_a_long_graph_all_arrive(cx: &Context) -> Outcome {
    let lab = Lab::open(cx, GraphForm::Native, false)?;
    let (graph, mut y) = lab.recorded(2100)?;
    records([0, 1, 0], || lab.replay(&graph, 5, 2, &mut y))?;
    Ok(lab.check(&y)?)
}

/// A driver on the CPU would give the right bytes without them.
fn barriers_lie_on_both_sides_of_a_recording(cx: &Context) -> Outcome {
    let lab @ Lab { stream, .. } = &Lab::open(cx, GraphForm::Native, false)?;
    let ((graph, mut y), mut copy) = (lab.recorded(1)?, lab.buffer()?);
    shim::SUBMISSIONS.store(0, SeqCst);
    // With two batches in the driver, the next stays open.
    let latch = Latch::hold(stream)?;
    drop(stream.record());
    stream.fill(&mut copy.0, 0)?;
    drop(stream.record());
    reaches("submissions", &shim::SUBMISSIONS, LATCH + 2);
    shim::BARRIERS.store(0, SeqCst);
    lab.replay(&graph, 2, 16, &mut y)?;
    reaches("barriers", &shim::BARRIERS, 1);
    stream.copy(&y.0, &mut copy.0)?;
    reaches("barriers", &shim::BARRIERS, 2);
    latch.open();
    Ok(lab.check(&Modelled(copy.0, y.1))?)
}

fn each_slice_of_a_buffer_has_its_own_recording(cx: &Context) -> Outcome {
    let lab @ Lab { stream, .. } = &Lab::open(cx, GraphForm::Native, false)?;
    let ((graph, _), mut y) = (lab.folds(1)?, stream.zeros::<u32>(2 * LEN)?);
    records([2, 5, 1], || {
        [0, LEN].repeat(3).into_iter().try_for_each(|at| {
            let grid = Grid::linear(LEN);
            replay(stream, &graph, (1 + at as u32, grid, y.slice_mut(at..at + LEN)?))
        })
    })?;
    assert_eq!(read(stream, &y)?, [[993; LEN], [993 * 65; LEN]].concat());
    Ok(())
}

fn memory_that_comes_again_gets_a_recording(cx: &Context) -> Outcome {
    let lab = Lab::open(cx, GraphForm::Native, false)?;
    let ((graph, mut front), mut back) = (lab.recorded(2)?, lab.buffer()?);
    for expected in [[0, 1, 2], [1, 2, 0], [0, 2, 0]] {
        let both =
            || [&mut back, &mut front].into_iter().try_for_each(|y| lab.replay(&graph, 3, 9, y));
        records(expected, both)?;
    }
    // Buffers that come only once are not recorded, and push no recording out.
    for _ in 0..2 * KEPT {
        let mut once = lab.buffer()?;
        records([0, 0, 2], || lab.replay(&graph, 4, 16, &mut once))?;
        lab.check(&once)?;
    }
    records([0, 1, 0], || lab.replay(&graph, 5, 3, &mut front))?;
    Ok(lab.check(&front).and(lab.check(&back))?)
}

fn a_recording_gives_way_only_once_it_has_run(cx: &Context) -> Outcome {
    let lab = Lab::open(cx, GraphForm::Native, false)?;
    let (graph, mut first) = lab.recorded(2)?;
    let mut ys: Vec<_> = (0..KEPT).map(|_| lab.buffer()).collect::<Result<_>>()?;
    let twice = |y: &mut _, expected| {
        records(expected, || (6..8).try_for_each(|a| lab.replay(&graph, a, 16, y)))
    };
    let latch = Latch::hold(&lab.stream)?;
    twice(&mut first, [0, 2, 0])?;
    ys[1..].iter_mut().try_for_each(|y| twice(y, [1, 1, 2]))?;
    // Every recording is pending.
    twice(&mut ys[0], [0, 0, 4])?;
    latch.open();
    lab.check(&first)?;
    // The one that has not run for the longest goes, which is now not the first to be made.
    twice(&mut first, [0, 2, 0])?;
    twice(&mut ys[0], [1, 2, 0])?;
    twice(&mut first, [0, 2, 0])?;
    twice(&mut ys[1], [1, 1, 2])?;
    Ok(ys.iter().chain([&first]).try_for_each(|y| lab.check(y))?)
}

fn a_recording_never_runs_with_other_memory_of_the_same_handle(cx: &Context) -> Outcome {
    let lab = Lab::open(cx, GraphForm::Native, false)?;
    let (graph, _) = lab.recorded(1)?;
    for _ in 0..3 * KEPT {
        let mut y = lab.buffer()?;
        let thrice = || (1..4).try_for_each(|a| lab.replay(&graph, a, 16, &mut y));
        records([1, 2, 1], thrice)?;
        lab.check(&y)?;
        drop(y);
        eventually("the buffer is released", || lab.device.memory().in_use == 0);
    }
    Ok(())
}

/// A graph of `(a, &mut y)`, which scales the one number in `y` with each of `kernels` in turn: by `a`
/// where it varies, and else by 2. They are of `scale.comp`, and those at 1 have push constants.
fn scales(lab: &Lab, kernels: &[(usize, bool)]) -> Outcome<Graph> {
    // SAFETY: the modules are valid.
    let build = |words| block_on(lab.device.build(unsafe { Source::new().spirv(words) }));
    let (programs, mut graph) = (scale_modules()?.map(build), lab.device.graph());
    let (a, mut y, mut x) = (graph.param::<f32>(), graph.slot::<f32>(1), graph.scratch::<f32>(1));
    graph.copy(&y, &mut x)?;
    for (kernel, varies) in kernels {
        let (kernel, grid) = (programs[*kernel].clone()?.kernel("main")?, Grid::linear(1));
        // SAFETY: the types match, and each buffer has one element.
        unsafe {
            match varies {
                true => graph.launch(&kernel, grid, (1u32, a, &x, &mut y)),
                false => graph.launch(&kernel, grid, (1u32, 2f32, &x, &mut y)),
            }
        }?;
        std::mem::swap(&mut x, &mut y);
    }
    Ok(block_on(graph.build())?)
}

fn push_constants_that_vary_are_recorded_anew(cx: &Context) -> Outcome {
    let lab @ Lab { stream, .. } = &Lab::open(cx, GraphForm::Native, false)?;
    let graph = scales(lab, &[(0, true), (1, true), (1, true), (1, false), (0, false)])?;
    let mut y = stream.upload(&[1f32])?;
    replay(stream, &graph, (1f32, &mut y))?;
    assert_eq!(read(stream, &y)?, [4.0]);
    let latch = Latch::hold(stream)?;
    for a in [3f32, 5.0, 0.5] {
        records([0, 2, 2], || replay(stream, &graph, (a, &mut y)))?;
    }
    latch.open();
    assert_eq!(read(stream, &y)?, [4.0 * 108.0 * 500.0 * 0.5]);
    Ok(())
}

fn a_replay_on_a_gpu_stays_short_for_the_watchdog(cx: &Context) -> Outcome {
    let Lab { device, stream, .. } = &Lab::open(cx, GraphForm::Native, true)?;
    let (bump, mut graph) = (Kernels::build(device)?.get("bump"), device.graph());
    let (grid, mut y) = (graph.grid(), stream.zeros::<u32>(1)?);
    // SAFETY: the kernel stops at the length that it is given.
    (0..2 * 16 + 2).try_for_each(|_| unsafe { graph.launch(&bump, grid, (1u32, &mut y)) })?;
    let graph = block_on(graph.build())?;
    replay(stream, &graph, (Grid::linear(1),))?;
    stream.record().wait()?;
    shim::SUBMISSIONS.store(0, SeqCst);
    let latch = Latch::hold(stream)?;
    reaches("submissions", &shim::SUBMISSIONS, LATCH + 1);
    for (threads, expected, batches) in [
        (1, [0, 3, 0], 2),
        // The last two launches are in an open batch, which the next sixteen cannot join.
        (1, [0, 3, 0], 3),
        // Each now counts as two, so a recording of sixteen is too long for a batch.
        (1 << 19, [0, 1, 32], 4),
    ] {
        shim::SUBMISSIONS.store(0, SeqCst);
        records(expected, || replay(stream, &graph, (Grid::linear(threads),)))?;
        reaches("submissions", &shim::SUBMISSIONS, batches);
    }
    latch.open();
    assert_eq!(read(stream, &y)?, [4 * 34]);
    Ok(())
}

/// A GPU's queue takes 24 batches. A stream parks the rest of 1,024 launches, unless it is adopted.
fn a_replay_stops_where_the_queue_is_full(cx: &Context) -> Outcome {
    let mut lab = Lab::open(cx, GraphForm::Native, true)?;
    let raw = RawStream::vulkan(handles(&lab.device));
    // SAFETY: the device keeps its handles valid.
    let adopted = unsafe { lab.device.adopt_stream(raw, lab.device.clone()) }?;
    for (stream, reruns) in [(lab.stream.clone(), 1024 / 16), (adopted, 24 - 1)] {
        lab.stream = stream;
        let (graph, mut y) = lab.recorded(16 * (reruns + 2))?;
        shim::SUBMISSIONS.store(0, SeqCst);
        // The latch has one batch.
        let latch = Latch::hold(&lab.stream)?;
        reaches("submissions", &shim::SUBMISSIONS, LATCH + 1);
        records([0, reruns, 0], || lab.replay(&graph, 7, 2, &mut y))?;
        reaches("submissions", &shim::SUBMISSIONS, LATCH + 24);
        latch.open();
        lab.check(&y)?;
    }
    Ok(())
}

fn a_refused_recording_leaves_single_commands(cx: &Context) -> Outcome {
    let (forced, lab) =
        (Lab::open(cx, GraphForm::Native, false)?, Lab::open(cx, GraphForm::Auto, false)?);
    let ((graph, _), mut y) = (lab.recorded(2)?, lab.buffer()?);
    commands::RECORD.set(vk::Result::ERROR_OUT_OF_DEVICE_MEMORY);
    fails(forced.recorded(2).map(drop), OutOfMemory, &["vkBeginCommandBuffer"]);
    records([1, 0, 2], || lab.recorded(2).map(drop))?;
    let mut twice = || (0..2).try_for_each(|a| lab.replay(&graph, a, 5, &mut y));
    records([1, 0, 4], &mut twice)?;
    commands::RECORD.set(vk::Result::SUCCESS);
    records([1, 1, 2], twice)?;
    Ok(lab.check(&y)?)
}

fn a_refusal_halfway_fails_the_replay(cx: &Context) -> Outcome {
    let Some(step) = cx.step.as_deref() else {
        let steps = ["vkAllocateDescriptorSets", "vkQueueSubmit", "lost"];
        return steps.into_iter().try_for_each(|step| cx.rerun(step, &[]).map(drop));
    };
    let lab @ Lab { device, stream, .. } = &Lab::open(cx, GraphForm::Native, true)?;
    // Recordings come before and after a launch that is recorded anew, and a batch ends in between.
    let graph = scales(lab, &[&[(0, true); 20][..], &[(1, true), (0, true), (0, true)]].concat())?;
    let (mut y, other) = (stream.upload(&[1f32])?, device.stream()?);
    replay(stream, &graph, (1f32, &mut y))?;
    let earlier = stream.record();
    earlier.wait()?;
    let (call, code, kind) = match step {
        "vkQueueSubmit" => (&shim::SUBMIT, vk::Result::ERROR_OUT_OF_HOST_MEMORY, OutOfMemory),
        "lost" => (&shim::SUBMIT, vk::Result::ERROR_DEVICE_LOST, DeviceLost),
        _ => (&commands::ALLOCATE_SETS, vk::Result::ERROR_OUT_OF_HOST_MEMORY, OutOfMemory),
    };
    call.set(code);
    let reruns = if step == "vkAllocateDescriptorSets" { 2 } else { 1 };
    records([0, reruns, 0], || replay(stream, &graph, (2f32, &mut y)))?;
    fails(stream.record().wait(), kind, &[&format!("{code:?}")]);
    call.set(vk::Result::SUCCESS);
    earlier.wait()?;
    if kind == DeviceLost {
        fails(replay(&other, &graph, (1f32, &mut y)), DeviceLost, &["vkQueueSubmit"]);
        return Ok(());
    }
    fails(read(&other, &y), Poisoned, &[step]);
    other.fill(&mut y, 1.0)?;
    replay(&other, &graph, (2f32, &mut y))?;
    assert_eq!(read(&other, &y)?, [2f32.powi(23)]);
    drop((graph, y));
    eventually("all is released", || device.memory().in_use == 0);
    Ok(())
}

/// A kernel whose scalar varies is given to the driver's compiler once more, on a worker.
fn a_deep_kernel_is_compiled_again_with_enough_stack(cx: &Context) -> Outcome {
    if cx.step.is_none() {
        // A kernel that overflowed a worker's usual stack would take minutes to compile.
        return cx.rerun("small stacks", &[("RUST_MIN_STACK", "131072".as_ref())]).map(drop);
    }
    let mut lab = Lab::open(cx, GraphForm::Native, false)?;
    let branch = |n| format!("if a == {n} {{ y[id.x] = y[id.x] * 31u + {n}; }}");
    let chain = Vec::from_iter((0..300).map(branch)).join(" else ");
    let source = Source::new().wgsl(FOLD.replace("y[id.x] = y[id.x] * 31u + a;", &chain));
    lab.fold = block_on(lab.device.build(source))?.kernel("fold")?;
    Ok(lab.recorded(1).map(drop)?)
}

/// From a uniform, lavapipe 22.3 would put the scalar into the kernel's code at each launch.
fn a_scalar_that_steers_a_loop_leaks_no_kernels(cx: &Context) -> Outcome {
    let (probe, mut lab) = (Probe::new()?, Lab::open(cx, GraphForm::Native, false)?);
    let round = "y[id.x] = (y[id.x] ^ (y[id.x] >> 15u)) * 31u + n;".repeat(20);
    let steered = format!("for (var n = 0u; n < a; n++) {{ {round} }} y[id.x] *= 31u;");
    let source = Source::new().wgsl(FOLD.replace("y[id.x] = y[id.x] * 31u + a;", &steered));
    lab.fold = block_on(lab.device.build(source))?.kernel("fold")?;
    let (graph, mut y) = (lab.folds(50)?, lab.buffer()?);
    let mut size_after = |replays| {
        (0..replays).try_for_each(|_| lab.replay(&graph, 0, 1, &mut y))?;
        lab.check(&y).map(|()| probe.own_bytes())
    };
    let (before, after) = (size_after(2)?, size_after(20)?);
    assert!(after < before + (8 << 20), "1,000 launches took it from {before} to {after} bytes");
    Ok(())
}

fn each_slot_tells_recordings_apart(cx: &Context) -> Outcome {
    let Lab { device, stream, .. } = &Lab::open(cx, GraphForm::Native, false)?;
    let mut graph = device.graph();
    let (from, mut to) = (graph.slot::<u32>(2), graph.slot::<u32>(2));
    (0..2).try_for_each(|at| graph.copy(from.slice(at..=at)?, to.slice_mut(at..=at)?))?;
    let graph = block_on(graph.build())?;
    let xs = [stream.upload(&[1u32, 2])?, stream.upload(&[3u32, 4])?];
    let mut ys = [stream.zeros::<u32>(2)?, stream.zeros::<u32>(2)?];
    records([4, 9, 0], || {
        for (x, y) in [(0, 0), (1, 0), (1, 1), (0, 1)].repeat(3) {
            replay(stream, &graph, (&xs[x], &mut ys[y]))?;
            assert_eq!(read(stream, &ys[y])?, [[1, 2], [3, 4]][x]);
        }
        Ok(())
    })?;
    Ok(())
}
