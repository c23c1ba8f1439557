//! Mistakes in building a graph and in replaying one. Each is refused by name, and queues nothing.

use wakeline::{Buffer, GraphForm, Value};

use super::graphs::{Bench, replay};
use super::prelude::*;

cases! {
    Once => [
        a_replays_arguments_are_checked,
        one_buffer_serves_two_uses_only_to_be_read,
        a_placeholder_works_only_in_its_own_builder,
        a_builder_validates_as_a_stream_does,
        an_impossible_placeholder_fails_the_build,
        the_form_comes_from_the_environment,
    ],
}

fn a_replays_arguments_are_checked(cx: &Context) -> Outcome {
    let bench @ Bench { device, stream, kernels, .. } = &Bench::open(cx, GraphForm::Auto)?;
    let (graph, elsewhere) = (&bench.twice_plus_one(64)?, cx.open()?.1);
    let (x, mut y) = (stream.zeros::<u32>(64)?, stream.zeros::<u32>(64)?);
    let (long, floats) = (stream.zeros::<u32>(65)?, stream.zeros::<f32>(64)?);
    let mut gridded = device.graph();
    let (grid, mut slot) = (gridded.grid(), gridded.slot::<u32>(64));
    // SAFETY: the types match, and the kernel stays within the slot over any grid.
    unsafe { gridded.launch(&kernels.get("bump"), grid, (64u32, &mut slot)) }?;
    let (gridded, before) = (&block_on(gridded.build())?, stream.total_ops());

    let refused = |result, words: &[&str]| fails::<()>(result, InvalidInput, words);
    refused(
        replay(stream, graph, (1u32, &x)),
        &["takes 3", "a scalar u32, a buffer of 64 u32", "not 2"],
    );
    refused(replay(stream, graph, (1u32, &x, &mut y, 1u32)), &["takes 3", "not 4"]);
    refused(replay(stream, graph, (1, &x, &mut y)), &["argument 0", "u32, not a scalar i32"]);
    refused(replay(stream, graph, (Value([1u32]), &x, &mut y)), &["argument 0", "[u32; 1]"]);
    refused(
        replay(stream, graph, (&x, 1u32, &mut y)),
        &["argument 0", "a scalar u32, not a buffer"],
    );
    refused(replay(stream, graph, (1u32, 1u32, &mut y)), &["argument 1", "must be a buffer"]);
    refused(replay(stream, graph, (Grid::linear(1), &x, &mut y)), &["argument 0", "not a grid"]);
    refused(replay(stream, graph, (1u32, &long, &mut y)), &["argument 1", "64 u32", "65 u32"]);
    refused(replay(stream, graph, (1u32, &floats, &mut y)), &["argument 1", "64 u32", "64 f32"]);
    refused(replay(stream, graph, (1u32, &x, &y)), &["argument 2", "&mut"]);
    let theirs = elsewhere.zeros::<u32>(64)?;
    refused(replay(stream, graph, (1u32, &theirs, &mut y)), &["argument 1", "another device"]);
    refused(replay(&elsewhere, graph, (1u32, &x, &mut y)), &["graph", "another device"]);
    refused(replay(stream, gridded, (1u32, &mut y)), &["argument 0", "must be a grid"]);
    refused(replay(stream, gridded, (Grid::new(1, 1 << 20), &mut y)), &["\"bump\"", "1048576"]);
    refused(kernels.nothing_over(stream, Grid::new(1, 1), (Grid::linear(1),)), &["only a replay"]);
    assert_eq!(stream.total_ops(), before);

    // A slot that is only read takes `&mut` too.
    replay(stream, graph, (1u32, &mut stream.zeros::<u32>(64)?, &mut y))?;
    assert_eq!(read(stream, &y)?, [3; 64]);
    Ok(())
}

fn one_buffer_serves_two_uses_only_to_be_read(cx: &Context) -> Outcome {
    let Bench { device, stream, .. } = &Bench::open(cx, GraphForm::Auto)?;
    let (mut input, mut output) = (stream.upload(&[1u32])?, stream.zeros::<u32>(3)?);
    let mut graph = device.graph();
    let (a, b, mut c) = (graph.slot::<u32>(1), graph.slot::<u32>(1), graph.slot::<u32>(1));
    for (at, from) in [&input, &a, &b].into_iter().enumerate() {
        graph.copy(from, output.slice_mut(at..=at)?)?;
    }
    graph.fill(&mut c, 9)?;
    let (graph, mut c) = (&block_on(graph.build())?, stream.zeros::<u32>(1)?);

    replay(stream, graph, (&input, &input, &mut c))?;
    assert_eq!(read(stream, &output)?, [1; 3]);
    let words = |place| [place, "the graph names", "writes"];
    fails(replay(stream, graph, (&c, &c, &mut input)), InvalidInput, &words("argument 2"));
    fails(
        replay(stream, graph, (&input, output.slice(..1)?, &mut c)),
        InvalidInput,
        &words("argument 1"),
    );
    assert_eq!(read(stream, &input)?, [1]);
    Ok(())
}

fn a_placeholder_works_only_in_its_own_builder(cx: &Context) -> Outcome {
    let bench @ Bench { device, stream, kernels, .. } = &Bench::open(cx, GraphForm::Auto)?;
    let (mut first, mut second, bump) = (device.graph(), device.graph(), &kernels.get("bump"));
    let (a, grid) = (first.param::<u32>(), first.grid());
    let (mut slot, mut scratch) = (first.slot::<u32>(1), first.scratch::<u32>(1));
    // So that each of those has a namesake here.
    let _ = (second.param::<u32>(), second.grid(), second.slot::<u32>(1), second.scratch::<u32>(1));
    let (x, mut y) = (stream.zeros::<u32>(1)?, stream.zeros::<u32>(1)?);

    let other = |result, what| fails::<()>(result, InvalidInput, &[what, "of another graph"]);
    other(kernels.add_in(&mut second, a, &x, &mut y), "argument 1");
    other(kernels.bump_in(&mut second, &mut slot), "argument 1");
    other(second.fill(&mut scratch, 1), "the target of fill");
    other(second.copy(&slot, &mut y), "the source of copy");
    // SAFETY: the types match, and the kernel stays within `y` over any grid.
    let [theirs, shared, on_stream] = unsafe {
        [
            second.launch(bump, grid, (1u32, &mut y)),
            first.launch(bump, grid.shared(4), (1u32, &mut y)),
            stream.launch(bump, grid, (1u32, &mut y)),
        ]
    };
    other(theirs, "the grid");
    fails(shared, InvalidInput, &["shared()", "each replay"]);

    let misplaced = |result, what| fails::<()>(result, InvalidInput, &[what, "only the builder"]);
    misplaced(on_stream, "the grid");
    misplaced(kernels.bump(stream, &mut slot), "argument 1");
    misplaced(kernels.nothing_over(stream, Grid::new(1, 1), (a,)), "argument 0");
    misplaced(stream.write(&mut scratch, &[1]), "the target of write");
    misplaced(read(stream, &slot).map(drop), "the source of download");
    misplaced(stream.copy_peer(&slot, &mut y), "the source of copy_peer");
    let graph = &bench.twice_plus_one(1)?;
    misplaced(replay(stream, graph, (a, &x, &mut y)), "argument 0");
    misplaced(replay(stream, graph, (1u32, &slot, &mut y)), "argument 1");

    assert!(format!("{:?}", block_on(second.build())?).contains("0 operations"));
    works(stream);
    Ok(())
}

fn a_builder_validates_as_a_stream_does(cx: &Context) -> Outcome {
    let Bench { device, stream, kernels, .. } = &Bench::open(cx, GraphForm::Auto)?;
    let (elsewhere, its_stream) = cx.open()?;
    let (mut graph, mut theirs) = (device.graph(), its_stream.zeros::<u32>(1)?);
    let (mut y, short) = (graph.slot::<u32>(100), graph.scratch::<u32>(99));
    fails(graph.copy(&short, &mut y), InvalidInput, &["99", "100"]);
    fails(
        graph.copy_2d(&short, &mut y, wakeline::Rect::new(10, 10)),
        InvalidInput,
        &["does not fit"],
    );
    fails(graph.fill(&mut theirs, 1), InvalidInput, &["the graph is on another device"]);
    fails(Kernels::build(&elsewhere)?.bump_in(&mut graph, &mut y), InvalidInput, &["is a kernel"]);
    // SAFETY: it is refused.
    let huge = unsafe { graph.launch(&kernels.get("nothing"), Grid::new(1, 1 << 20), ()) };
    fails(huge, InvalidInput, &["\"nothing\"", "1048576"]);

    kernels.bump_in(&mut graph, &mut y)?;
    let mut y = stream.zeros::<u32>(100)?;
    replay(stream, &block_on(graph.build())?, (&mut y,))?;
    assert_eq!(read(stream, &y)?, [1; 100]);
    Ok(())
}

fn an_impossible_placeholder_fails_the_build(cx: &Context) -> Outcome {
    let (device, stream) = cx.open_with(|builder| builder.memory_limit(4096))?;
    let (mut overflowing, mut too_long, mut sizeless) =
        (device.graph(), device.graph(), device.graph());
    let (mut slot, _) = (overflowing.slot::<u64>(usize::MAX), too_long.scratch::<u8>(4097));
    fails(overflowing.fill(&mut slot, 1), OutOfMemory, &["placeholder", "overflows"]);
    fails(block_on(overflowing.build()), OutOfMemory, &["overflows"]);
    fails(block_on(too_long.build()), OutOfMemory, &["4097", "at most 4096"]);
    let mut slot: Buffer<()> = sizeless.slot(1);
    fails(sizeless.fill(slot.slice_mut(..)?, ()), InvalidInput, &["must have a size"]);

    // Scratch that has no room just now fails only the call.
    let mut graph = device.graph();
    let mut scratch = graph.scratch::<u8>(4096);
    graph.fill(&mut scratch, 1)?;
    let (graph, hog) = (block_on(graph.build())?, stream.zeros::<u8>(1)?);
    fails(replay(&stream, &graph, ()), OutOfMemory, &["4096", "in use"]);
    stream.record().wait()?;
    drop(hog);
    replay(&stream, &graph, ())?;
    Ok(stream.record().wait()?)
}

fn the_form_comes_from_the_environment(cx: &Context) -> Outcome {
    match cx.step.as_deref() {
        None => {
            cx.rerun("reference", &[("WAKELINE_GRAPHS", " Reference\r\n".as_ref())])?;
            cx.rerun("wrong", &[("WAKELINE_GRAPHS", "fast".as_ref())])?;
        }
        Some("wrong") => fails(cx.open(), InvalidInput, &["WAKELINE_GRAPHS", "\"fast\"", "native"]),
        Some(_) => {
            let (device, stream, rig) = cx.rigged()?;
            let (mut graph, mut y) = (device.graph(), stream.zeros::<u32>(1)?);
            graph.fill(&mut y, 7)?;
            replay(&stream, &block_on(graph.build())?, ())?;
            assert_eq!((read(&stream, &y)?[0], rig.native_forms.get()), (7, 0));
        }
    }
    Ok(())
}
