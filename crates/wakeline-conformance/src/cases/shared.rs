//! `Shared` arguments size a block's shared memory, in one call that serves every back end.

use wakeline::{ArgList, Args, Buffer, CpuArgs, CpuBlock, Kernel, Raw, Shared};

use super::graphs::{Bench, in_each_form, replay};
use super::prelude::*;
use crate::kernels;

cases! {
    Once => [
        one_call_gives_two_pieces_on_every_back_end,
        a_graph_keeps_its_pieces_while_the_rest_varies,
        a_single_pointer_takes_shared_or_the_grids,
        the_total_is_checked_against_the_limit,
        only_a_launch_takes_shared,
    ],
    Backend("opencl") => [each_local_pointer_needs_its_own_argument_in_its_place],
}

const BLOCK: usize = 16;
/// The sizes of the two pieces of `weave`: a word for each thread, and then two.
const FIRST: Shared = Shared(4 * BLOCK);
const SECOND: Shared = Shared(8 * BLOCK);

/// `(FIRST, a, SECOND, &mut y)`. Each thread leaves its element in the first piece, and `a` and its
/// own index in the second. Its element becomes the sum of what the thread opposite has left.
fn weave(device: &Device) -> Outcome<Kernel> {
    kernels::needs_compiler()?;
    let cuda = "extern \"C\" __global__ void weave(unsigned a, unsigned *y) {
        extern __shared__ unsigned first[];
        unsigned *second = first + 16, own = threadIdx.x, other = 15 - own;
        y += blockIdx.x * 16 + own;
        first[own] = *y; second[own] = a; second[16 + own] = own;
        __syncthreads();
        *y = first[other] + second[other] + second[16 + other];
    }";
    let opencl =
        "kernel void weave(local uint *first, uint a, local uint *second, global uint *y) {
        uint own = get_local_id(0), other = 15 - own;
        y += get_global_id(0);
        first[own] = *y; second[own] = a; second[16 + own] = own;
        barrier(CLK_LOCAL_MEM_FENCE);
        *y = first[other] + second[other] + second[16 + other];
    }";
    let msl = "kernel void weave(
        threadgroup uint *first [[threadgroup(0)]], constant uint &a [[buffer(0)]],
        threadgroup uint *second [[threadgroup(1)]], device uint *y [[buffer(1)]],
        uint i [[thread_position_in_grid]], uint own [[thread_position_in_threadgroup]]) {
        uint other = 15 - own;
        first[own] = y[i]; second[own] = a; second[16 + own] = own;
        metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup);
        y[i] = first[other] + second[other] + second[16 + other];
    }";
    let wgsl = "@group(0) @binding(0) var<storage, read_write> y: array<u32>;
        @group(0) @binding(1) var<uniform> a: u32;
        var<workgroup> first: array<u32, 16>;
        var<workgroup> second: array<u32, 32>;
        @compute @workgroup_size(16)
        fn weave(@builtin(global_invocation_id) id: vec3u, @builtin(local_invocation_index) own: u32) {
            first[own] = y[id.x]; second[own] = a; second[16 + own] = own;
            workgroupBarrier();
            y[id.x] = first[15 - own] + second[15 - own] + second[31 - own];
        }";
    let source = Source::new().cuda(cuda).hip(cuda).opencl(opencl).msl(msl).wgsl(wgsl);
    Ok(block_on(device.build(source.cpu("weave", weave_on_cpu)))?.kernel("weave")?)
}

fn weave_on_cpu(block: &CpuBlock, args: &CpuArgs) {
    assert_eq!(block.shared(), args.shared(0) + args.shared(2));
    let [mut first, mut second] = [0, 2].map(|place| vec![0u32; args.shared(place) / 4]);
    // SAFETY: blocks write disjoint ranges.
    let y = unsafe { args.write::<u32>(3, block.range()) };
    for own in 0..BLOCK {
        (first[own], second[own], second[BLOCK + own]) = (y[own], args.scalar(1), own as u32);
    }
    for (y, other) in y.iter_mut().zip((0..BLOCK).rev()) {
        *y = first[other] + second[other] + second[BLOCK + other];
    }
}

/// A buffer for this many blocks, and what `weave` makes of it with `a`.
fn input(stream: &Stream, blocks: usize, a: u32) -> Outcome<(Buffer<u32>, Vec<u32>)> {
    let indices = 0..(blocks * BLOCK) as u32;
    let expected = indices.clone().map(|i| 1000 * (i ^ 15) + a + (15 - i % 16));
    Ok((stream.upload(&Vec::from_iter(indices.map(|i| 1000 * i)))?, expected.collect()))
}

fn launch<'a>(
    stream: &Stream,
    kernel: &Kernel,
    grid: Grid,
    args: impl Args<'a>,
) -> wakeline::Result<()> {
    // SAFETY: each launch here that is not refused has an element for each thread, and at least the
    // shared memory that its kernel uses.
    unsafe { stream.launch(kernel, grid, args) }
}

fn one_call_gives_two_pieces_on_every_back_end(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (weave, (mut y, expected)) = (weave(&device)?, input(&stream, 3, 100)?);
    launch(&stream, &weave, Grid::new(3, BLOCK), (FIRST, 100u32, SECOND, &mut y))?;
    assert_eq!(read(&stream, &y)?, expected);
    // An error counts the arguments as the user does.
    let mut theirs = cx.open()?.1.zeros::<u32>(BLOCK)?;
    let foreign = launch(&stream, &weave, Grid::new(1, BLOCK), (FIRST, 1u32, SECOND, &mut theirs));
    fails(foreign, InvalidInput, &["argument 3", "another device"]);
    Ok(())
}

fn a_graph_keeps_its_pieces_while_the_rest_varies(cx: &Context) -> Outcome {
    in_each_form(cx, |Bench { device, stream, .. }| {
        let (weave, mut graph) = (weave(device)?, device.graph());
        let (grid, a, mut slot) =
            (graph.grid(), graph.param::<u32>(), graph.slot::<u32>(3 * BLOCK));
        // SAFETY: no replay has more than three blocks.
        unsafe {
            let too_much = graph.launch(&weave, grid, (FIRST, a, Shared(1 << 30), &mut slot));
            fails(too_much, InvalidInput, &["shared memory"]);
            graph.launch(&weave, grid, (FIRST, a, SECOND, &mut slot))?;
        }
        let graph = block_on(graph.build())?;
        for (blocks, a) in [(3, 100), (1, 200), (2, 300u32)] {
            let (mut y, mut expected) = input(stream, 3, a)?;
            (blocks * BLOCK..3 * BLOCK).for_each(|at| expected[at] = 1000 * at as u32);
            let grid = Grid::new(blocks, BLOCK);
            fails(replay(stream, &graph, (grid.shared(4), a, &mut y)), InvalidInput, &["both"]);
            replay(stream, &graph, (grid, a, &mut y))?;
            assert_eq!(read(stream, &y)?, expected, "with {blocks} blocks");
        }
        Ok(())
    })
}

fn a_single_pointer_takes_shared_or_the_grids(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (mirror, grid) = (Kernels::build(&device)?.get("mirror"), Grid::new(1, BLOCK));
    let mut y = stream.upload(&Vec::from_iter(0..16u32))?;
    let both = launch(&stream, &mirror, grid.shared(64), (&mut y, FIRST));
    fails(both, InvalidInput, &["both Grid::shared and Shared"]);
    launch(&stream, &mirror, grid, (&mut y, FIRST))?;
    assert!(read(&stream, &y)?.into_iter().eq((0..16).rev()));
    // Empty work needs no memory.
    Ok(launch(&stream, &mirror, Grid::new(0, BLOCK), (&mut y, Shared(0)))?)
}

fn the_total_is_checked_against_the_limit(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (weave, (mut y, expected)) = (weave(&device)?, input(&stream, 1, 1)?);
    let mut with = |first, second| {
        launch(&stream, &weave, Grid::new(1, BLOCK), (Shared(first), 1u32, Shared(second), &mut y))
    };
    // Each piece would fit alone.
    let most = device.info().max_shared;
    fails(with(most / 2, most / 2 + 16), InvalidInput, &["at most", &(most + 16).to_string()]);
    fails(with(usize::MAX, 128), InvalidInput, &["at most"]);
    // A driver may keep a little for the kernel itself, so the error tells what is left.
    let error = with(most, most).expect_err("it is twice the limit").to_string();
    let left: usize = error.split(' ').find_map(|word| word.parse().ok()).expect("it has a limit");
    assert!(most - left < 1024, "{error}");
    with(FIRST.0 + 16, left - FIRST.0 - 16)?;
    assert_eq!(read(&stream, &y)?, expected);
    Ok(())
}

fn only_a_launch_takes_shared(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (mut graph, words) = (device.graph(), ["argument 0", "only a launch"]);
    // SAFETY: the closures do nothing.
    unsafe {
        fails(stream.enqueue((FIRST,), |_: &Raw| Ok(())), InvalidInput, &words);
        fails(graph.enqueue((FIRST,), |_: &Raw| Ok(())), InvalidInput, &words);
    }
    let mut list = ArgList::new();
    list.track(FIRST);
    let tracked = Kernels::build(&device)?.nothing_over(&stream, Grid::new(1, 1), list);
    fails(tracked, InvalidInput, &["Shared to track"]);
    fails(replay(&stream, &block_on(graph.build())?, (FIRST,)), InvalidInput, &words);
    Ok(())
}

fn each_local_pointer_needs_its_own_argument_in_its_place(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (weave, kernels, grid) = (weave(&device)?, Kernels::build(&device)?, Grid::new(1, BLOCK));
    let (mut y, before) = (stream.zeros::<u32>(BLOCK)?, stream.total_ops());
    let refused = |result, words: &[&str]| fails::<()>(result, InvalidInput, words);
    let both = "`local uint* first, local uint* second`";
    refused(launch(&stream, &weave, grid.shared(192), (1u32, &mut y)), &[both, "not 0"]);
    refused(launch(&stream, &weave, grid, (FIRST, 1u32, &mut y)), &[both, "not 1"]);
    refused(
        launch(&stream, &weave, grid, (FIRST, SECOND, &mut y)),
        &["4 arguments, not 3", "`local uint* first, uint a, local uint* second, global uint* y`"],
    );
    refused(
        launch(&stream, &weave, grid, (FIRST, 1u32, &mut y, SECOND)),
        &["`local uint* second` as argument 2", "is argument 3"],
    );
    refused(
        launch(&stream, &weave, grid, (FIRST, 1u32, Shared(0), &mut y)),
        &["`local uint* second`", "argument 2 is Shared(0)"],
    );
    refused(
        launch(&stream, &weave, grid, (FIRST, 1f32, SECOND, &mut y)),
        &["argument 1", "uint a"],
    );
    refused(launch(&stream, &kernels.get("mirror"), grid, (&mut y,)), &["`local uint* tile`"]);
    refused(kernels.nothing_over(&stream, grid, (FIRST,)), &["no pointer to shared memory"]);
    assert_eq!(stream.total_ops(), before);
    Ok(())
}
