//! Grids with more blocks than one of Vulkan's dispatches may have.

use ash::vk;
use wakeline::{GraphForm, Kernel, Result};

use super::graphs::replay;
use super::prelude::*;
use super::shaders::scale_modules;
use crate::vulkan::{commands, shim};

cases! {
    Backend("vulkan") => [
        five_million_threads_each_run_once,
        every_thread_sees_the_ids_and_counts_of_one_grid,
        a_graphs_grid_grows_past_the_limit_and_shrinks_again,
        no_call_waits_for_the_compiler,
        a_refused_compilation_fails_only_its_stream,
        spirv_is_told_what_to_do,
    ],
}

/// What the shim claims as the most blocks along the first side.
const MOST: usize = 5;

/// `(a, &mut y)`: each thread adds up `a` and what it sees, in four words.
const SEE: &str = "
    @group(0) @binding(0) var<uniform> a: u32;
    @group(0) @binding(1) var<storage, read_write> y: array<vec4<u32>>;
    struct Blocks { @builtin(workgroup_id) own: vec3<u32>, @builtin(num_workgroups) all: vec3<u32> }
    var<workgroup> first: u32;
    @compute @workgroup_size(3) fn see(@builtin(global_invocation_id) id: vec3<u32>, blocks: Blocks) {
        if id.x % 3u == 0u { first = id.x; }
        workgroupBarrier();
        let at = (id.z * blocks.all.y + id.y) * blocks.all.x * 3u + id.x;
        let digits = vec3<u32>(1u, 100u, 1000u);
        y[at] += vec4<u32>(a, first, dot(blocks.own, digits), dot(blocks.all, digits));
    }";

/// The elements of a buffer for [`SEE`].
const LEN: usize = 256;

/// What [`SEE`] leaves in zeros.
fn seen(a: u32, blocks: [usize; 3]) -> Vec<[u32; 4]> {
    let [width, height, depth] = blocks.map(|side| side as u32);
    let thread = |at: u32| {
        let (x, y, z) = (at / 3 % width, at / 3 / width % height, at / 3 / width / height);
        [a, 3 * x, x + 100 * y + 1000 * z, width + 100 * height + 1000 * depth]
    };
    let all = (0..3 * width * height * depth).map(thread);
    all.chain(std::iter::repeat([0; 4])).take(LEN).collect()
}

fn open(cx: &Context, form: GraphForm) -> Outcome<(Device, Stream, Kernel)> {
    shim::MOST_BLOCKS.store(MOST, SeqCst);
    let (device, stream) = shim::open_from(cx, cx.builder().graph_form(form), Default::default())?;
    let see = block_on(device.build(Source::new().wgsl(SEE)))?.kernel("see")?;
    Ok((device, stream, see))
}

/// Launches `see`, and gives the buffer that it writes.
fn launch(stream: &Stream, see: &Kernel, blocks: [usize; 3]) -> Result<wakeline::Buffer<[u32; 4]>> {
    let mut y = stream.zeros(LEN)?;
    // SAFETY: each thread has its own element, and WGSL checks its bounds.
    unsafe { stream.launch(see, Grid::new(blocks, 3), (7u32, &mut y)) }.map(|()| y)
}

fn five_million_threads_each_run_once(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let mut y = stream.zeros::<u32>(5_000_011)?;
    Kernels::build(&device)?.bump(&stream, &mut y)?;
    assert!(read(&stream, &y)? == vec![1; y.len()]);
    Ok(())
}

fn every_thread_sees_the_ids_and_counts_of_one_grid(cx: &Context) -> Outcome {
    let (_, stream, see) = open(cx, GraphForm::Auto)?;
    // Each with the dispatches that it takes, and the shader modules that there then are.
    for (blocks, dispatches, modules) in [
        ([MOST, 2, 1], 1, 1),
        ([MOST + 1, 1, 1], 2, 2),
        ([3 * MOST, 1, 1], 3, 2),
        ([2 * MOST + 2, 3, 2], 3, 2),
        ([1, 1, 1], 1, 2),
    ] {
        assert_eq!(read(&stream, &launch(&stream, &see, blocks)?)?, seen(7, blocks), "{blocks:?}");
        let counts = (commands::DISPATCHES.swap(0, SeqCst), shim::MODULES.load(SeqCst));
        assert_eq!(counts, (dispatches, modules), "{blocks:?}");
    }
    fails(launch(&stream, &see, [1 << 31, 1, 1]), InvalidInput, &["4294967295 threads"]);
    Ok(())
}

fn a_graphs_grid_grows_past_the_limit_and_shrinks_again(cx: &Context) -> Outcome {
    for (form, first) in
        [(GraphForm::Native, 2), (GraphForm::Native, 13), (GraphForm::Reference, 2)]
    {
        let ((device, stream, see), fixed) = (open(cx, form)?, [2 * MOST + 1, 2, 1]);
        let (mut graph, before) = (device.graph(), shim::MODULES.load(SeqCst));
        let (a, grid) = (graph.param::<u32>(), graph.grid());
        let [mut y, mut z] = [(); 2].map(|()| graph.slot::<[u32; 4]>(LEN));
        graph.fill(&mut y, [0; 4])?;
        graph.fill(&mut z, [0; 4])?;
        // SAFETY: as for `launch`.
        unsafe {
            graph.launch(&see, grid, (a, &mut y))?;
            graph.launch(&see, Grid::new(fixed, 3), (a, &mut z))?;
        }
        let graph = block_on(graph.build())?;
        assert_eq!(shim::MODULES.load(SeqCst), before + 1, "the build compiles for the fixed grid");
        let (mut y, mut z) = (stream.zeros::<[u32; 4]>(LEN)?, stream.zeros::<[u32; 4]>(LEN)?);
        for (a, blocks) in (1u32..).zip([first, MOST, MOST + 1, 3, 4 * MOST, 1]) {
            replay(&stream, &graph, (a, Grid::linear(3 * blocks), &mut y, &mut z))?;
            assert_eq!(read(&stream, &y)?, seen(a, [blocks, 1, 1]), "{blocks} in {form:?}");
            assert_eq!(read(&stream, &z)?, seen(a, fixed), "{blocks} in {form:?}");
            let is_recorded = form == GraphForm::Native && blocks <= MOST;
            assert_eq!(commands::RERUNS.swap(0, SeqCst), usize::from(is_recorded));
        }
    }
    Ok(())
}

/// A launch that needs another pipeline holds up its own stream, and nothing else.
fn no_call_waits_for_the_compiler(cx: &Context) -> Outcome {
    let (device, stream, see) = open(cx, GraphForm::Reference)?;
    let build = || block_on(device.build(Source::new().wgsl(SEE)))?.kernel("see");
    let (varied, from_buffer, large) = (build()?, build()?, [MOST + 1, 1, 1]);
    let (mut graph, mut z) = (device.graph(), stream.zeros::<[u32; 4]>(LEN)?);
    let (a, grid) = (stream.upload(&[7u32])?, graph.grid());
    // SAFETY: as for `launch`.
    unsafe { graph.launch(&varied, grid, (7u32, &mut z)) }?;
    let (graph, mut w) = (block_on(graph.build())?, stream.zeros::<[u32; 4]>(LEN)?);
    let (others, before) = ([device.stream()?, device.stream()?], shim::MODULES.load(SeqCst));
    stream.record().wait()?;

    shim::COMPILER.shut();
    let ys = [launch(&stream, &see, large)?, launch(&stream, &see, large)?];
    replay(&others[0], &graph, (Grid::new(large, 3),))?;
    // SAFETY: as for `launch`.
    unsafe { others[1].launch(&from_buffer, Grid::new(1, 3), (wakeline::Uniform(&a), &mut w)) }?;
    shim::COMPILER.await_waiters(3);
    let free = device.stream()?;
    assert_eq!(read(&free, &launch(&free, &see, [1; 3])?)?, seen(7, [1; 3]));
    shim::COMPILER.open();

    for y in ys.iter().chain([&z]) {
        assert_eq!(read(&stream, y)?, seen(7, large));
    }
    assert_eq!(read(&stream, &w)?, seen(7, [1; 3]));
    assert_eq!(shim::MODULES.load(SeqCst) - before, 3, "two launches share one compilation");
    Ok(())
}

fn a_refused_compilation_fails_only_its_stream(cx: &Context) -> Outcome {
    let ((device, stream, see), large) = (open(cx, GraphForm::Auto)?, [MOST + 1, 1, 1]);
    shim::COMPILE.set(vk::Result::ERROR_OUT_OF_HOST_MEMORY);
    let y = launch(&stream, &see, large)?;
    fails(read(&stream, &y), OutOfMemory, &["vkCreateShaderModule"]);
    shim::COMPILE.set(vk::Result::SUCCESS);
    let stream = device.stream()?;
    assert_eq!(read(&stream, &launch(&stream, &see, large)?)?, seen(7, large));
    Ok(())
}

fn spirv_is_told_what_to_do(cx: &Context) -> Outcome {
    let ((device, stream, _), [words, _]) = (open(cx, GraphForm::Auto)?, scale_modules()?);
    let (x, mut y) = (stream.zeros::<f32>(1)?, stream.zeros::<f32>(1)?);
    // SAFETY: the module is valid, and the launch is refused.
    let launched = unsafe {
        let scale = block_on(device.build(Source::new().spirv(words)))?.kernel("main")?;
        stream.launch(&scale, Grid::linear(32 * MOST + 1), (0u32, 0f32, &x, &mut y))
    };
    fails(launched, InvalidInput, &["[6, 1, 1]", "maxComputeWorkGroupCount is [5,", "Grid::new"]);
    Ok(())
}
