//! Graphs: what a replay does, in the native form and in the reference form.

use wakeline::{Args, Buffer, Graph, GraphForm, Rect, Result, Threading, Value};

use super::prelude::*;
use crate::rig::Rig;

cases! {
    EachMode => [
        each_replay_has_its_own_values,
        every_command_gives_what_a_stream_does,
        replays_on_several_streams_have_their_own_scratch,
        a_replay_orders_with_all_its_buffers,
        threads_that_share_a_graphs_buffers_lose_no_update,
        a_graph_and_its_buffers_may_be_dropped_in_flight,
        a_long_graph_never_overfills_the_driver,
    ],
    Once => [
        scalars_of_every_size_vary,
        a_grid_varies_and_may_be_empty,
        a_slot_takes_slices_and_memory_that_has_been_reused,
        a_closure_gets_each_replays_arguments,
        a_replay_counts_as_one_operation,
        an_empty_graph_is_empty_work,
        scratch_goes_with_its_stream_or_its_graph,
        the_form_can_be_forced,
        a_backlog_drains_as_one_list,
        a_long_replay_shares_the_feeder,
    ],
}

/// A rigged device, with one of its streams and the suite's kernels.
pub(super) struct Bench {
    pub device: Device,
    pub stream: Stream,
    pub rig: Arc<Rig>,
    pub kernels: Kernels,
}

impl Bench {
    pub fn open(cx: &Context, form: GraphForm) -> Result<Self> {
        let (device, stream, rig) = cx.rigged_with(|builder| builder.graph_form(form))?;
        Ok(Self { kernels: Kernels::build(&device)?, device, stream, rig })
    }

    /// A graph of `(a, &x, &mut y)` that sets `y = x + 2a + 1`, by way of scratch.
    pub fn twice_plus_one(&self, len: usize) -> Result<Graph> {
        let mut graph = self.device.graph();
        let (a, x, mut y) = (graph.param::<u32>(), graph.slot(len), graph.slot(len));
        let mut between = graph.scratch(len);
        self.kernels.add_in(&mut graph, a, &x, &mut between)?;
        self.kernels.bump_in(&mut graph, &mut between)?;
        self.kernels.add_in(&mut graph, a, &between, &mut y)?;
        block_on(graph.build())
    }
}

/// Whether the device's back end has a native form of graphs.
pub(super) fn has_native_form(cx: &Context) -> Result<bool> {
    let (device, _) = cx.open_with(|builder| builder.graph_form(GraphForm::Native))?;
    match block_on(device.graph().build()) {
        Err(error) if error.kind() == Unsupported => Ok(false),
        built => built.map(|_| true),
    }
}

/// The forms that the device has.
pub(super) fn forms(cx: &Context) -> Result<Vec<GraphForm>> {
    let native = has_native_form(cx)?.then_some(GraphForm::Native);
    Ok(native.into_iter().chain([GraphForm::Reference]).collect())
}

/// Runs `case` in each form that the device has.
pub(super) fn in_each_form(cx: &Context, case: impl Fn(&Bench) -> Outcome) -> Outcome {
    forms(cx)?.into_iter().try_for_each(|form| case(&Bench::open(cx, form)?))
}

pub(super) fn replay<'a>(stream: &Stream, graph: &Graph, args: impl Args<'a>) -> Result<()> {
    // SAFETY: the suite's graphs stay within their buffers, whatever values they are given.
    unsafe { stream.replay(graph, args) }
}

fn zeros(stream: &Stream, count: usize, len: usize) -> Result<Vec<Buffer<u32>>> {
    (0..count).map(|_| stream.zeros(len)).collect()
}

/// All are queued before any runs: first behind a hold in the driver, and then in the backlog.
fn each_replay_has_its_own_values(cx: &Context) -> Outcome {
    in_each_form(cx, |bench @ Bench { stream, .. }| {
        let (graph, x) = (bench.twice_plus_one(3)?, stream.upload(&[10u32, 20, 30])?);
        let mut ys = zeros(stream, 12, 3)?;
        replay(stream, &graph, (0u32, &x, &mut ys[0]))?;
        stream.record().wait()?;
        let (latch, mut held) = (Latch::hold(stream)?, None);
        for (a, y) in (0u32..).zip(&mut ys) {
            if a == 6 {
                held = Some(gate(stream)?);
            }
            replay(stream, &graph, (a / 2, &x, y))?;
        }
        latch.open();
        held.inspect(|gate| gate.signal(1));
        for (a, y) in (0..).zip(&ys) {
            assert_eq!(read(stream, y)?, [11, 21, 31].map(|x| x + a / 2 * 2), "replay {a}");
        }
        Ok(())
    })
}

fn every_command_gives_what_a_stream_does(cx: &Context) -> Outcome {
    macro_rules! commands {
        ($on:expr, $from:ident, $to:ident, $spare:ident) => {
            $on.fill(&mut $spare, 7)?;
            $on.copy($from.slice(3..504)?, $spare.slice_mut(1..502)?)?;
            $on.fill($spare.slice_mut(5..18)?, 9)?;
            $on.copy_2d(&$spare, &mut $to, Rect::new(7, 9).source(2, 1, 20).target(1, 3, 30))?;
            $on.copy($spare.slice(400..)?, $to.slice_mut(400..)?)?;
            $on.fill($to.slice_mut(513..515)?, 1)?;
        };
    }
    in_each_form(cx, |Bench { device, stream, .. }| {
        let mut graph = device.graph();
        let (from, mut to, mut spare) =
            (graph.slot::<u8>(600), graph.slot(600), graph.scratch(600));
        // No driver fills with the first of these patterns by itself.
        let (mut odd, mut words) = (graph.slot::<[u8; 5]>(9000), graph.slot::<u32>(70));
        commands!(graph, from, to, spare);
        graph.fill(odd.slice_mut(1..)?, [1, 2, 3, 4, 5])?;
        graph.fill(words.slice_mut(..69)?, 0x0102_0304)?;
        let graph = block_on(graph.build())?;

        for round in 0..3 {
            let from = stream.upload(&Vec::from_iter((0..600).map(|at| (at * 7 + round) as u8)))?;
            let (mut to, mut spare) = (stream.zeros(600)?, stream.zeros(600)?);
            commands!(stream, from, to, spare);
            let (mut ours, mut odd) = (stream.zeros::<u8>(600)?, stream.zeros::<[u8; 5]>(9000)?);
            let mut words = stream.zeros::<u32>(70)?;
            replay(stream, &graph, (&from, &mut ours, &mut odd, &mut words))?;
            assert_eq!(read(stream, &ours)?, read(stream, &to)?);
            let (odd, words) = (read(stream, &odd)?, read(stream, &words)?);
            assert!(odd[0] == [0; 5] && odd[1..].iter().all(|it| *it == [1, 2, 3, 4, 5]));
            assert!(words[69] == 0 && words[..69] == [0x0102_0304; 69]);
        }
        Ok(())
    })
}

fn scalars_of_every_size_vary(cx: &Context) -> Outcome {
    in_each_form(cx, |Bench { device, stream, kernels, .. }| {
        if kernels.are_wgsl() {
            return skip("WGSL has no narrow integers");
        }
        let mut graph = device.graph();
        let (triple, byte, long) =
            (graph.param::<[u32; 3]>(), graph.param::<u8>(), graph.param::<u64>());
        let (float, mut y) = (graph.param::<f32>(), graph.slot::<u32>(7));
        let args = (triple, byte, -2i16, long, float, &mut y);
        // SAFETY: the types match, and the kernel writes seven words.
        unsafe { graph.launch(&kernels.get("unpack"), Grid::new(1, 1), args) }?;
        let (graph, mut y) = (block_on(graph.build())?, stream.zeros::<u32>(7)?);
        for n in [1, 200] {
            replay(
                stream,
                &graph,
                (Value([n, 2, n + 2]), n as u8, u64::from(n) << 32, n as f32, &mut y),
            )?;
            assert_eq!(read(stream, &y)?, [n, 2, n + 2, n, -2i32 as u32, n, (n as f32).to_bits()]);
        }
        Ok(())
    })
}

fn a_grid_varies_and_may_be_empty(cx: &Context) -> Outcome {
    in_each_form(cx, |Bench { device, stream, kernels, .. }| {
        let mut graph = device.graph();
        let (grid, mut y, mut count) = (graph.grid(), graph.slot::<u32>(5000), stream.zeros(1)?);
        for _ in 0..2 {
            // SAFETY: the types match, and the kernel stays within `y` over any grid.
            unsafe { graph.launch(&kernels.get("bump"), grid, (5000u32, &mut y)) }?;
            kernels.bump_in(&mut graph, &mut count)?;
        }
        let graph = block_on(graph.build())?;
        let (mut ours, mut theirs) = (stream.zeros::<u32>(5000)?, stream.zeros::<u32>(5000)?);
        for grid in [0, 1, 5000, 0, 2048, 2048].map(Grid::linear) {
            replay(stream, &graph, (grid, &mut ours))?;
            for _ in 0..2 {
                // SAFETY: as above.
                unsafe { stream.launch(&kernels.get("bump"), grid, (5000u32, &mut theirs)) }?;
            }
        }
        let ours = read(stream, &ours)?;
        assert_eq!((ours[0], ours[4999], read(stream, &count)?[0]), (8, 2, 12));
        assert_eq!(ours, read(stream, &theirs)?);
        Ok(())
    })
}

/// With no pool, each buffer is freed, and the next may get its handle from the driver.
fn a_slot_takes_slices_and_memory_that_has_been_reused(cx: &Context) -> Outcome {
    for form in [GraphForm::Auto, GraphForm::Reference] {
        let (device, stream, rig) =
            cx.rigged_with(|builder| builder.graph_form(form).pool_limit(0))?;
        let bench = Bench { kernels: Kernels::build(&device)?, device, stream, rig };
        let (graph, stream) = (bench.twice_plus_one(64)?, &bench.stream);
        let x = stream.upload(&Vec::from_iter(0..256u32))?;
        for round in 0..8 {
            let (mut y, from, to) = (stream.zeros::<u32>(192)?, round % 4 * 64, round / 3 * 64);
            replay(stream, &graph, (1u32, x.slice(from..from + 64)?, y.slice_mut(to..to + 64)?))?;
            let mut expected = [0; 192];
            (0..64).for_each(|at| expected[to + at] = (from + at + 3) as u32);
            assert_eq!(read(stream, &y)?, expected, "round {round}");
            let live = bench.rig.live();
            drop(y);
            eventually("the buffer is freed", || bench.rig.live() < live);
        }
    }
    Ok(())
}

fn a_closure_gets_each_replays_arguments(cx: &Context) -> Outcome {
    in_each_form(cx, |Bench { device, stream, kernels, .. }| {
        let (sender, calls) = std::sync::mpsc::channel();
        let mut graph = device.graph();
        let (a, mut y) = (graph.param::<u32>(), graph.slot::<u32>(128));
        kernels.bump_in(&mut graph, &mut y)?;
        let foreign = move |raw: &wakeline::Raw| {
            fails(raw.scalar::<f32>(0), InvalidInput, &["scalar 0", "u32", "f32"]);
            fails(raw.scalar::<u32>(2), InvalidInput, &["scalar 2", "missing"]);
            let [y] = raw.buffers[..] else { panic!("{:?}", raw.buffers) };
            _ = sender.send((raw.scalar::<u32>(0)?, raw.scalar::<u8>(1)?, y.offset, y.bytes));
            Ok(())
        };
        // SAFETY: the closure queues nothing.
        unsafe { graph.enqueue((a, y.slice(64..)?, 5u8), foreign) }?;
        kernels.bump_in(&mut graph, &mut y)?;
        let (graph, mut y) = (block_on(graph.build())?, stream.zeros::<u32>(192)?);
        replay(stream, &graph, (1u32, y.slice_mut(..128)?))?;
        replay(stream, &graph, (2u32, y.slice_mut(64..)?))?;
        assert_eq!(read(stream, &y)?, [[2; 64], [4; 64], [2; 64]].concat());
        assert_eq!(Vec::from_iter(calls.try_iter()), [(1, 5, 256, 256), (2, 5, 512, 256)]);
        drop(graph);
        assert!(calls.recv_timeout(PATIENCE).is_err_and(|why| why.to_string().contains("closed")));
        Ok(())
    })
}

fn replays_on_several_streams_have_their_own_scratch(cx: &Context) -> Outcome {
    in_each_form(cx, |bench| {
        let (graph, x) = (bench.twice_plus_one(4096)?, bench.stream.zeros::<u32>(4096)?);
        on_threads(4, |id| {
            let stream = bench.device.stream()?;
            let mut ys = zeros(&stream, 20, 4096)?;
            (0..)
                .zip(&mut ys)
                .try_for_each(|(at, y)| replay(&stream, &graph, (id * 100 + at, &x, y)))?;
            for (at, y) in (0..).zip(&ys) {
                assert!(read(&stream, y)? == [2 * (id * 100 + at) + 1; 4096], "{id} {at}");
            }
            Ok(())
        })?;
        // Nor does a stream that is held keep another from the graph.
        let (held, mut ys) = (gate(&bench.stream)?, zeros(&bench.device.stream()?, 2, 4096)?);
        replay(&bench.stream, &graph, (1u32, &x, &mut ys[0]))?;
        let other = bench.device.stream()?;
        replay(&other, &graph, (2u32, &x, &mut ys[1]))?;
        assert_eq!(read(&other, &ys[1])?[0], 5);
        held.signal(1);
        assert_eq!(read(&other, &ys[0])?[0], 3);
        Ok(())
    })
}

fn a_replay_orders_with_all_its_buffers(cx: &Context) -> Outcome {
    in_each_form(cx, |Bench { device, stream, kernels, .. }| {
        let (mut weights, mut sum) = (stream.upload(&[1u32])?, stream.zeros::<u32>(1)?);
        let mut graph = device.graph();
        let (x, mut y) = (graph.slot::<u32>(1), graph.slot::<u32>(1));
        kernels.add_in(&mut graph, 10u32, &weights, &mut sum)?;
        kernels.add_in(&mut graph, 100u32, &x, &mut y)?;
        let (graph, other) = (block_on(graph.build())?, device.stream()?);
        let (mut x, mut y) = (stream.upload(&[2u32])?, stream.zeros::<u32>(1)?);

        // What comes after a held replay waits for it, whether it reads its results or writes its inputs.
        let held = gate(stream)?;
        replay(stream, &graph, (&x, &mut y))?;
        let streams = [(); 4].map(|()| device.stream().expect("a stream"));
        let results = [streams[0].download(&sum), streams[1].download(&y)];
        streams[2].fill(&mut weights, 3)?;
        streams[3].fill(&mut x, 4)?;
        works(&other);
        assert!(streams.iter().all(|it| it.is_complete().is_ok_and(|done| !done)));
        held.signal(1);
        assert_eq!(results.map(|it| block_on(it).ok()), [Some(vec![11]), Some(vec![102])]);

        // A replay waits for each of those that is held.
        for (turn, expected) in [[15, 104], [15, 106], [15, 106], [15, 106]].into_iter().enumerate()
        {
            let held = gate(&other)?;
            match turn {
                0 => other.fill(&mut weights, 5)?,
                1 => other.fill(&mut x, 6)?,
                2 => drop(other.download(&sum)),
                _ => drop(other.download(&y)),
            }
            replay(stream, &graph, (&x, &mut y))?;
            assert!(!stream.record().wait_timeout(Duration::from_millis(5))?, "turn {turn}");
            held.signal(1);
            assert_eq!([read(stream, &sum)?[0], read(stream, &y)?[0]], expected);
        }
        Ok(())
    })
}

/// The graph copies one buffer to another in between two bumps, so any overlap shows in a count.
fn threads_that_share_a_graphs_buffers_lose_no_update(cx: &Context) -> Outcome {
    const ROUNDS: u32 = 150;
    in_each_form(cx, |Bench { device, stream, kernels, .. }| {
        let (mut a, mut b) = (stream.zeros::<u32>(64)?, stream.zeros::<u32>(64)?);
        let mut graph = device.graph();
        let mut copy = graph.scratch(64);
        kernels.add_in(&mut graph, 1u32, &a, &mut copy)?;
        kernels.bump_in(&mut graph, &mut b)?;
        graph.copy(&copy, &mut a)?;
        let (graph, a) = (block_on(graph.build())?, std::sync::Mutex::new(a));
        on_threads(4, |id| {
            let stream = device.stream()?;
            (0..ROUNDS).try_for_each(|_| match id {
                0 => kernels.bump(&stream, &mut *a.lock().unwrap()),
                _ => replay(&stream, &graph, ()),
            })?;
            Ok(stream.record().wait()?)
        })?;
        assert_eq!(read(stream, &*a.lock().unwrap())?, [4 * ROUNDS; 64]);
        assert_eq!(read(stream, &b)?, [3 * ROUNDS; 64]);
        Ok(())
    })
}

fn a_graph_and_its_buffers_may_be_dropped_in_flight(cx: &Context) -> Outcome {
    in_each_form(cx, |Bench { device, stream, .. }| {
        let (kernels, mut graph) = (Kernels::build(device)?, device.graph());
        let (weights, mut y) = (stream.upload(&[5u32; 64])?, stream.zeros::<u32>(64)?);
        let (mut x, mut out, mut spare) = (graph.slot(64), graph.slot(64), graph.scratch(64));
        kernels.add_in(&mut graph, 1u32, &weights, &mut spare)?;
        kernels.add_in(&mut graph, 1u32, &spare, &mut x)?;
        graph.copy(&x, &mut out)?;
        let graph = block_on(graph.build())?;
        drop((kernels, weights));
        replay(stream, &graph, (&mut stream.zeros::<u32>(64)?, &mut stream.zeros::<u32>(64)?))?;
        let mut x = stream.zeros::<u32>(64)?;
        stream.record().wait()?;

        let latch = Latch::hold_alone(stream)?;
        replay(stream, &graph, (&mut x, &mut y))?;
        drop((graph, x));
        // These would get the graph's memory, if it had been released.
        let other = device.stream()?;
        let spoilers: Vec<_> = (0..8).map(|_| other.upload(&[9u32; 64])).collect::<Result<_>>()?;
        other.record().wait()?;
        latch.open();
        assert_eq!(read(stream, &y)?, [7; 64]);
        for spoiler in spoilers {
            assert_eq!(read(&other, &spoiler)?, [9; 64]);
        }
        assert_eq!(device.memory().in_use, 256);
        Ok(())
    })
}

fn a_long_graph_never_overfills_the_driver(cx: &Context) -> Outcome {
    let rig = Arc::new(Rig::default());
    rig.depth.set(16).expect("it is new");
    let (device, stream) =
        cx.open_with(|builder| rig.install(builder.graph_form(GraphForm::Reference)))?;
    let (kernels, mut graph, mut y) = (Kernels::build(&device)?, device.graph(), stream.zeros(4)?);
    (0..700).try_for_each(|_| kernels.bump_in(&mut graph, &mut y))?;
    let (graph, latch) = (block_on(graph.build())?, Latch::hold(&stream)?);
    (0..2).try_for_each(|_| replay(&stream, &graph, ()))?;
    latch.open();
    assert_eq!(read(&stream, &y)?, [1400; 4]);
    assert!(rig.deepest.load(SeqCst) <= 16, "{:?}", rig.deepest);
    drop(graph);

    // Nor does a call wait for the real driver, whose queue may be shorter than the graph.
    in_each_form(cx, |Bench { device, stream, kernels, .. }| {
        let (mut graph, mut y) = (device.graph(), stream.zeros(4)?);
        (0..1500).try_for_each(|_| kernels.bump_in(&mut graph, &mut y))?;
        let (graph, latch) = (block_on(graph.build())?, Latch::hold_many(stream)?);
        replay(stream, &graph, ())?;
        latch.open();
        assert_eq!(read(stream, &y)?, [1500; 4]);
        Ok(())
    })
}

fn a_replay_counts_as_one_operation(cx: &Context) -> Outcome {
    let (device, stream) = cx.open_with(|builder| builder.backlog_limits(4, 1 << 20))?;
    let (kernels, mut graph, mut y) = (Kernels::build(&device)?, device.graph(), stream.zeros(1)?);
    (0..10).try_for_each(|_| kernels.bump_in(&mut graph, &mut y))?;
    let graph = block_on(graph.build())?;
    stream.record().wait()?;
    let (before, held) = (stream.total_ops(), gate(&stream)?);
    (0..3).try_for_each(|_| replay(&stream, &graph, ()))?;
    fails(replay(&stream, &graph, ()), BacklogFull, &["4 of 4"]);
    assert_eq!((stream.total_ops() - before, stream.pending_ops()), (4, 4));
    held.signal(1);
    stream.record().wait()?;
    assert_eq!((stream.pending_ops(), read(&device.stream()?, &y)?[0]), (0, 30));
    Ok(())
}

fn an_empty_graph_is_empty_work(cx: &Context) -> Outcome {
    in_each_form(cx, |Bench { device, stream, kernels, .. }| {
        let mut graph = device.graph();
        let (_, mut none, _) = (graph.param::<u32>(), graph.slot::<u32>(0), graph.scratch::<u8>(9));
        graph.fill(&mut none, 1)?;
        kernels.bump_in(&mut graph, &mut none).or_else(|error| {
            // Some Vulkan devices cannot bind an empty buffer.
            if kernels.are_wgsl() { Ok(()) } else { Err(error) }
        })?;
        let (graph, mut none) = (block_on(graph.build())?, stream.zeros::<u32>(0)?);
        let before = stream.total_ops();
        replay(stream, &graph, (1u32, &mut none))?;
        fails(replay(stream, &graph, ()), InvalidInput, &["takes 2 arguments"]);
        stream.record().wait()?;
        assert_eq!((stream.total_ops() - before, device.memory().in_use), (1, 0));
        Ok(())
    })
}

fn scratch_goes_with_its_stream_or_its_graph(cx: &Context) -> Outcome {
    in_each_form(cx, |bench @ Bench { device, stream, .. }| {
        let (graph, mut ys) = (bench.twice_plus_one(1024)?, zeros(stream, 1, 1024)?);
        let (x, other) = (stream.zeros::<u32>(1024)?, device.stream()?);
        let scratch = || device.memory().in_use / 4096 - 2;
        assert_eq!(scratch(), 0);
        for stream in [stream, &other, stream, &other] {
            replay(stream, &graph, (1u32, &x, &mut ys[0]))?;
        }
        assert_eq!(scratch(), 2);
        drop(other);
        eventually("the dropped stream's scratch is back", || scratch() == 1);
        // With no record and no wait after the last replay.
        let (latch, mut graph) = (Latch::hold(stream)?, Some(graph));
        replay(stream, &graph.take().expect("it is there"), (1u32, &x, &mut ys[0]))?;
        assert_eq!(scratch(), 1);
        latch.open();
        eventually("the dropped graph's scratch is back", || scratch() == 0);
        Ok(())
    })
}

fn the_form_can_be_forced(cx: &Context) -> Outcome {
    // How many native forms were made, native replays there were, and commands came one by one.
    let counts = |bench: Bench| -> Result<_> {
        let (graph, x) = (bench.twice_plus_one(1)?, bench.stream.upload(&[1u32])?);
        let mut y = bench.stream.zeros::<u32>(1)?;
        bench.stream.record().wait()?;
        let before = bench.rig.submissions.get();
        (0..5u32).try_for_each(|a| replay(&bench.stream, &graph, (a, &x, &mut y)))?;
        assert_eq!(read(&bench.stream, &y)?, [10]);
        let Rig { native_forms, native_replays, submissions, .. } = &*bench.rig;
        Ok([native_forms.get(), native_replays.get(), submissions.get() - before - 1])
    };
    let (native, reference) = ([1, 5, 0], [0, 0, 15]);
    assert_eq!(counts(Bench::open(cx, GraphForm::Reference)?)?, reference);
    let is_native = ["cpu", "cuda", "vulkan"].contains(&cx.open()?.0.info().backend);
    assert_eq!(has_native_form(cx)?, is_native);
    if !is_native {
        fails(counts(Bench::open(cx, GraphForm::Native)?), Unsupported, &["native graphs"]);
        assert_eq!(counts(Bench::open(cx, GraphForm::Auto)?)?, reference);
        return Ok(());
    }
    let refusing = |form| Bench::open(cx, form).inspect(|it| it.rig.refuse_next_native_form.set());
    assert_eq!(counts(Bench::open(cx, GraphForm::Auto)?)?, native);
    assert_eq!(counts(Bench::open(cx, GraphForm::Native)?)?, native);
    assert_eq!(counts(refusing(GraphForm::Auto)?)?, reference);
    fails(counts(refusing(GraphForm::Native)?), Driver, &["planted"]);
    Ok(())
}

fn a_backlog_drains_as_one_list(cx: &Context) -> Outcome {
    let Bench { stream, rig, kernels, .. } = &Bench::open(cx, GraphForm::Auto)?;
    let mut y = stream.zeros(1)?;
    stream.record().wait()?;
    let (before, held, mut events) = (rig.lists.get(), gate(stream)?, Vec::new());
    for _ in 0..2 {
        (0..10).try_for_each(|_| kernels.bump(stream, &mut y))?;
        events.push(stream.record());
    }
    held.signal(1);
    events.iter().try_for_each(Event::wait)?;
    assert_eq!((rig.lists.get() - before, read(stream, &y)?[0]), (1, 20));
    Ok(())
}

fn a_long_replay_shares_the_feeder(cx: &Context) -> Outcome {
    let (device, stream, rig) =
        cx.rigged_with(|it| it.graph_form(GraphForm::Reference).threading(Threading::Dedicated))?;
    let (kernels, mut graph, mut y) = (Kernels::build(&device)?, device.graph(), stream.zeros(1)?);
    (0..2000).try_for_each(|_| kernels.bump_in(&mut graph, &mut y))?;
    let (graph, door) = (block_on(graph.build())?, Door::closed());
    stream.record().wait()?;
    // In this mode these closures are the feeder's jobs too, one before the replay's and one after.
    let (before, counted, shut) = (rig.submissions.get(), rig.clone(), door.clone());
    drop(device.run(move || shut.pass()));
    replay(&stream, &graph, ())?;
    let fed = device.run(move || counted.submissions.get() - before);
    door.open();
    let fed = block_on(fed)?;
    assert!(fed <= 512, "{fed} commands came before the feeder's next job");
    assert_eq!(read(&stream, &y)?, [2000]);
    Ok(())
}
