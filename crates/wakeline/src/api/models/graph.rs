//! Replays against each other, against plain calls, and against drops and failures.

use wakeline_core::Signature;
use wakeline_core::loom::kit::*;

use super::driver::{Block, FAULTS, IS_REFUSED, RUNS};
use super::rig::{CHORES, Rig, Setup, WORKER, queue, retire};
use crate::{
    Args, Graph, GraphBuilder, GraphForm, Grid, Program, Result, Source, Stream, Timeline, block_on,
};

const REFERENCE: Setup = Setup { preemptions: 1, depth: 8, form: GraphForm::Reference };
const NATIVE: Setup = Setup { form: GraphForm::Native, ..REFERENCE };

fn build(rig: &Rig, add: impl FnOnce(&mut GraphBuilder) -> Result<()>) -> Graph {
    let mut graph = rig.device.graph();
    add(&mut graph).unwrap();
    block_on(graph.build()).unwrap()
}

/// A graph of two launches, which takes their tag and a buffer for them to write.
fn two_launches(rig: &Rig) -> Graph {
    let kernel = Program::build(&rig.device, Source::new()).unwrap().kernel("k").unwrap();
    build(rig, |graph| {
        let (tag, mut x) = (graph.param::<u8>(), graph.slot::<u8>(2));
        // SAFETY: this driver runs no kernel.
        (0..2).try_for_each(|_| unsafe { graph.launch(&kernel, Grid::linear(1), (tag, &mut x)) })
    })
}

fn replay<'a>(stream: &Stream, graph: &Graph, args: impl Args<'a>) -> Result<()> {
    // SAFETY: this driver runs no kernel.
    unsafe { stream.replay(graph, args) }
}

/// Lets a paused driver run, and blocks until it has finished with all the work of `streams`.
fn drain<const N: usize>(rig: &Rig, streams: [&Stream; N]) {
    rig.driver.resume();
    streams.iter().for_each(|stream| retire(stream.state().end_of_work(Signature::default())));
}

#[test]
fn replays_on_two_streams_are_in_one_order_on_every_buffer_that_the_graph_names() {
    Setup { preemptions: 2, ..REFERENCE }.run(|rig| {
        let [mut x, mut y] = rig.buffers();
        let graph = build(rig, |graph| graph.fill(&mut x, 1).and_then(|()| graph.fill(&mut y, 2)));
        let (first, second) = (rig.stream(), rig.stream());
        let theirs = second.clone();
        rig.driver.pause();
        race(
            &graph,
            move |graph| replay(&theirs, graph, ()).unwrap(),
            |graph| replay(&first, graph, ()).unwrap(),
        );
        drain(rig, [&first, &second]);
        assert_eq!(rig.driver.tags(), [1, 2, 1, 2]);
    });
}

#[test]
fn a_call_on_a_named_buffer_comes_wholly_before_or_after_a_replay_that_it_races() {
    REFERENCE.run(|rig| {
        let mut x = rig.buffer(Arc::default());
        let graph = build(rig, |graph| (1..=3).try_for_each(|tag| graph.fill(&mut x, tag)));
        let (replaying, calling) = (rig.stream(), rig.stream());
        rig.driver.pause();
        race(
            &replaying,
            move |stream| replay(stream, &graph, ()).unwrap(),
            |_| calling.fill(&mut x, 9).unwrap(),
        );
        drain(rig, [&replaying, &calling]);
        let tags = rig.driver.tags();
        assert!(tags == [1, 2, 3, 9] || tags == [9, 1, 2, 3], "{tags:?}");
    });
}

#[test]
fn replays_behind_a_hold_each_keep_their_own_values() {
    for setup in [REFERENCE, NATIVE] {
        setup.run(|rig| {
            let (graph, stream, gate) = (two_launches(rig), rig.stream(), Timeline::new());
            let ([mut x, mut y], queued) = (rig.buffers(), Arc::<Token>::default());
            stream.wait_for(&gate.at(1)).unwrap();
            let theirs = (stream.clone(), graph.clone(), queued.clone());
            spawn(move || {
                let (stream, graph, queued) = theirs;
                replay(&stream, &graph, (1u8, &mut x)).unwrap();
                queued.give();
                gate.signal(1);
                drop((stream, graph, x));
                thread::stand_in_for(WORKER);
            });
            replay(&stream, &graph, (2u8, &mut y)).unwrap();
            queued.take();
            stream.record().wait().unwrap();
            let tags = rig.driver.tags();
            assert!(tags == [1, 1, 2, 2] || tags == [2, 2, 1, 1], "{tags:?}");
        });
    }
}

/// Both streams stay open, and make no later call that could release anything.
#[test]
fn a_graph_that_is_dropped_in_flight_is_released_after_its_replays_and_no_sooner() {
    for names_a_buffer in [false, true] {
        REFERENCE.run(move |rig| {
            let [released, queued] = [(); 2].map(|()| Arc::<Token>::default());
            let (token, streams) = (released.clone(), [(); 2].map(|()| rig.stream()));
            let mut x = rig.buffer(Block::on_release(move || token.give()));
            let graph = build(rig, |graph| {
                let mut scratch = graph.scratch(2);
                if names_a_buffer {
                    graph.copy(&scratch, &mut x)
                } else {
                    graph.fill(&mut scratch, RUNS)
                }
            });
            drop(x);
            rig.driver.pause();
            let (stream, theirs, driver) = (streams[1].clone(), graph.clone(), rig.driver.clone());
            let has_queued = queued.clone();
            spawn(move || {
                replay(&stream, &theirs, ()).unwrap();
                has_queued.give();
                drop((theirs, stream));
                driver.resume();
                thread::stand_in_for(CHORES);
            });
            replay(&streams[0], &graph, ()).unwrap();
            drop(graph);
            released.take();
            queued.take();
            assert!(rig.driver.await_releases() == 2 && rig.driver.tags().len() == 2);
        });
    }
}

#[test]
fn a_replay_whose_native_form_is_being_made_ends_whether_or_not_its_stream_fails() {
    for fate in [RUNS, FAULTS] {
        NATIVE.run(move |rig| {
            let (graph, stream, block) = (two_launches(rig), rig.stream(), Arc::<Block>::default());
            let mut x = rig.buffer(block.clone());
            rig.driver.pause();
            queue(stream.state(), fate).unwrap();
            replay(&stream, &graph, (1u8, &mut x)).unwrap();
            let done = stream.record();
            spawn(|| thread::stand_in_for(WORKER));
            rig.driver.resume();
            assert_eq!(done.wait().is_ok(), fate == RUNS);
            retire(done.point);
            let tags = rig.driver.tags();
            if fate == RUNS {
                // Ours, and the buffer's.
                assert_eq!((&tags[..], Arc::strong_count(&block)), (&[RUNS, 1, 1][..], 2));
            } else {
                assert!(tags == [FAULTS] || tags == [FAULTS, 1, 1], "{tags:?}");
            }
        });
    }
}

#[test]
fn a_refusal_within_a_replay_fails_a_later_reader_of_even_its_first_write() {
    REFERENCE.run(|rig| {
        let [mut x, mut y, mut copy] = rig.buffers();
        let graph = build(rig, |graph| {
            graph.fill(&mut x, 1)?;
            [IS_REFUSED, 3].into_iter().try_for_each(|tag| graph.fill(&mut y, tag))
        });
        let (replaying, reading) = (rig.stream(), rig.stream());
        rig.driver.pause();
        let ((), read) = race(
            &replaying,
            move |stream| replay(stream, &graph, ()).unwrap(),
            |_| reading.copy(&x, &mut copy),
        );
        drain(rig, [&replaying, &reading]);
        replaying.record().wait().unwrap_err();
        let (read, tags) = (read.and_then(|()| reading.record().wait()), rig.driver.tags());
        assert!(read.is_ok() == (tags == [RUNS, 1]) && !tags.contains(&3), "{read:?} {tags:?}");
    });
}
