//! Arguments that order nothing, buffers that are tracked and not passed, and outputs.

use wakeline::{ArgList, Args, Kernel, Out, Result};

use super::graphs::{Bench, in_each_form, replay};
use super::parts::PAGE;
use super::prelude::*;

cases! {
    EachMode => [
        an_untracked_pool_orders_nothing_and_a_tracked_page_does,
        an_output_heals_only_a_whole_buffer,
        a_call_waits_for_the_latest_of_its_pages,
    ],
    Once => [
        a_kernel_works_in_place,
        a_launch_that_a_replay_may_leave_out_heals_nothing,
        memory_outlives_the_work_that_only_tracks_it,
        an_untracked_buffer_waits_for_its_allocation,
        only_a_buffer_of_the_device_can_be_tracked,
    ],
}

/// Launches a kernel of the suite over `len` elements.
fn launch<'a>(stream: &Stream, kernel: &Kernel, len: usize, args: impl Args<'a>) -> Result<()> {
    // SAFETY: the cases give each kernel its types, and pass or track all that it uses.
    unsafe { stream.launch(kernel, Grid::linear(len), args) }
}

fn an_untracked_pool_orders_nothing_and_a_tracked_page_does(cx: &Context) -> Outcome {
    in_each_form(cx, |Bench { device, stream: free, kernels, .. }| {
        let (bump, pool) = (kernels.get("bump"), block_on(device.alloc::<u32>(2 * PAGE))?);
        let (all, (mut first, mut second)) = (pool.untracked(), pool.split_at(PAGE)?);
        let mut graph = device.graph();
        let len = graph.param::<u32>();
        // SAFETY: each replay tracks the elements that it says.
        unsafe { graph.launch(&bump, Grid::linear(PAGE), (len, &all)) }?;
        let graph = block_on(graph.build())?;
        let bump_first =
            |stream: &Stream, len: usize, page: &mut wakeline::Buffer<u32>, replays: bool| {
                let mut args = ArgList::new();
                args.push(len as u32).track(page);
                if replays {
                    return replay(stream, &graph, args);
                }
                args.push(all.clone());
                launch(stream, &bump, PAGE, args)
            };
        for (count, replays) in [(1, false), (3, true)] {
            // Another request is stuck with the pool and a page of its own, and then fails.
            let stuck = device.stream()?;
            let held = gate(&stuck)?;
            bump_first(&stuck, 0, &mut second, replays)?;
            bump_first(free, PAGE, &mut first, replays)?;
            assert_eq!(read(free, &first)?, [count; PAGE]);
            stuck.cancel();
            fails(read(free, &second), Poisoned, &["cancelled"]);
            free.fill(&mut second, 0)?;

            let slow = device.stream()?;
            slow.wait_for(&held.at(1))?;
            bump_first(&slow, PAGE, &mut first, replays)?;
            let seen = free.download(&first);
            held.signal(1);
            assert_eq!(block_on(seen)?, [count + 1; PAGE]);
        }
        Ok(())
    })
}

fn a_call_waits_for_the_latest_of_its_pages(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (kernels, mut pages) =
        (Kernels::build(&device)?, stream.zeros::<u32>(2 * PAGE)?.into_chunks(PAGE)?);
    for order in [[0, 1], [1, 0]] {
        let (writer, reader, mut gates) = (device.stream()?, device.stream()?, Vec::new());
        for page in &mut pages {
            gates.push(gate(&writer)?);
            writer.fill(page, 1)?;
        }
        let mut args = ArgList::new();
        args.track(&pages[order[0]]).track(&pages[order[1]]);
        kernels.nothing_over(&reader, Grid::new(1, 1), args)?;
        gates[0].signal(1);
        read(&stream, &pages[0])?;
        gates[1].fail("the later page");
        fails(reader.record().wait(), ErrorKind::Timeline, &["the later page"]);
    }
    Ok(())
}

fn an_output_heals_only_a_whole_buffer(cx: &Context) -> Outcome {
    in_each_form(cx, |Bench { device, stream, kernels, .. }| {
        let (add, x) = (kernels.get("add"), stream.upload(&[1u32, 2])?);
        let mut graph = device.graph();
        let mut slot = graph.slot::<u32>(2);
        // SAFETY: the types match, and the kernel writes both elements.
        unsafe { graph.launch(&add, Grid::linear(2), (2u32, 20u32, &x, Out(&mut slot))) }?;
        let graph = block_on(graph.build())?;
        // SAFETY: it is read only once it has been overwritten.
        let mut y = unsafe { stream.uninit::<u32>(2) }?;
        for replays in [false, true] {
            let doomed = device.stream()?;
            let _held = gate(&doomed)?;
            doomed.fill(&mut y, 0)?;
            doomed.cancel();
            fails(launch(stream, &add, 2, (2u32, 0u32, &x, &mut y)), Poisoned, &[]);
            fails(launch(stream, &add, 1, (1u32, 0u32, &x, Out(y.slice_mut(..1)?))), Poisoned, &[]);
            match replays {
                true => replay(stream, &graph, (&mut y,))?,
                false => launch(stream, &add, 2, (2u32, 20u32, &x, Out(&mut y)))?,
            }
            assert_eq!(read(&device.stream()?, &y)?, [21, 22]);
        }
        Ok(())
    })
}

fn a_launch_that_a_replay_may_leave_out_heals_nothing(cx: &Context) -> Outcome {
    in_each_form(cx, |Bench { device, stream, kernels, .. }| {
        let (mut graph, x) = (device.graph(), stream.upload(&[1u32, 2])?);
        let (grid, mut slot) = (graph.grid(), graph.slot::<u32>(2));
        // SAFETY: the types match, and the kernel stays within two elements.
        unsafe { graph.launch(&kernels.get("add"), grid, (2u32, 20u32, &x, Out(&mut slot))) }?;
        let (graph, doomed) = (block_on(graph.build())?, device.stream()?);
        let _held = gate(&doomed)?;
        let mut y = doomed.zeros::<u32>(2)?;
        doomed.cancel();
        fails(replay(stream, &graph, (Grid::linear(0), &mut y)), Poisoned, &[]);
        replay(stream, &graph, (Grid::linear(2), Out(&mut y)))?;
        assert_eq!(read(stream, &y)?, [21, 22]);
        Ok(())
    })
}

fn a_kernel_works_in_place(cx: &Context) -> Outcome {
    in_each_form(cx, |Bench { device, stream, .. }| {
        let source = crate::kernels::source().cpu("add", |block, args| {
            for at in block.range_within(args.len(3)) {
                // SAFETY: blocks use disjoint elements, and each reference ends before the next begins.
                unsafe {
                    let sum = args.write::<u32>(2, at..=at)[0] + args.scalar::<u32>(1);
                    args.write(3, at..=at)[0] = sum;
                }
            }
        });
        let (add, len) = (block_on(device.build(source))?.kernel("add")?, PAGE as u32);
        let mut x = stream.upload(&[1u32; 2 * PAGE])?.split_at(PAGE)?.1;
        launch(stream, &add, PAGE, (len, 10u32, x.untracked(), &mut x))?;

        let mut graph = device.graph();
        let mut slot = graph.slot::<u32>(PAGE);
        // SAFETY: each thread reads its element, and then writes it.
        unsafe {
            graph.launch(&add, Grid::linear(PAGE), (len, 100u32, slot.untracked(), &mut slot))
        }?;
        replay(stream, &block_on(graph.build())?, (&mut x,))?;
        assert_eq!(read(stream, &x)?, [111; PAGE]);
        Ok(())
    })
}

fn memory_outlives_the_work_that_only_tracks_it(cx: &Context) -> Outcome {
    in_each_form(cx, |Bench { device, stream, kernels, .. }| {
        let mut graph = device.graph();
        // SAFETY: the kernel touches nothing.
        unsafe { graph.launch(&kernels.get("nothing"), Grid::new(1, 1), ()) }?;
        let graph = block_on(graph.build())?;
        replay(stream, &graph, ())?;
        stream.record().wait()?;
        for call in ["launch", "replay", "enqueue"] {
            let (page, mut args) = (block_on(device.alloc::<u32>(PAGE))?, ArgList::new());
            let latch = Latch::hold(stream)?;
            args.track(&page);
            match call {
                "launch" => kernels.nothing_over(stream, Grid::new(1, 1), args)?,
                "replay" => replay(stream, &graph, args)?,
                // SAFETY: the closure queues nothing.
                _ => unsafe { stream.enqueue(args, |_| Ok(())) }?,
            }
            drop(page);
            let in_use = device.memory().in_use;
            latch.open();
            stream.record().wait()?;
            assert_eq!((in_use, device.memory().in_use), (4 * PAGE, 0), "{call}");
        }
        Ok(())
    })
}

fn an_untracked_buffer_waits_for_its_allocation(cx: &Context) -> Outcome {
    let (device, stream, rig) = cx.rigged()?;
    let bump = Kernels::build(&device)?.get("bump");
    rig.allocs_block.set();
    rig.allocs.shut();
    // SAFETY: nothing depends on the elements.
    let all = unsafe { stream.uninit::<u32>(2 * PAGE) }?.split_at(PAGE)?.1.untracked();
    launch(&stream, &bump, PAGE, (PAGE as u32, all))?;
    assert_eq!(rig.submissions.get(), 0);
    rig.allocs.open();
    // Nobody waits, and no call follows.
    eventually("the kernel is launched", || rig.submissions.get() == 1);
    stream.record().wait()?;
    assert_eq!(device.memory().in_use, 0);
    Ok(())
}

fn only_a_buffer_of_the_device_can_be_tracked(cx: &Context) -> Outcome {
    let ((device, stream), (_, other)) = (cx.open()?, cx.open()?);
    let (kernels, theirs) = (Kernels::build(&device)?, other.zeros::<u32>(1)?);
    let (graph, slot) = (block_on(device.graph().build())?, device.graph().slot::<u32>(1));
    type Mistake<'a> = &'a dyn Fn(&mut ArgList<'_>);
    let mistakes: [(Mistake<'_>, &str); 4] = [
        (&|args| _ = args.track(7u32), "a u32 to track"),
        (&|args| _ = args.track(theirs.untracked()), "another device"),
        (&|args| _ = args.track(slot.untracked()), "placeholder"),
        (&|args| _ = args.track(Grid::linear(1)), "only a buffer"),
    ];
    for (mistake, words) in mistakes {
        let args = || {
            let mut args = ArgList::new();
            mistake(&mut args);
            args
        };
        fails(kernels.nothing_over(&stream, Grid::new(1, 1), args()), InvalidInput, &[words]);
        fails(replay(&stream, &graph, args()), InvalidInput, &[words]);
    }
    assert_eq!(stream.total_ops(), 0);
    Ok(())
}
