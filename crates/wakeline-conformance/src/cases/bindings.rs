//! Which binding of a WGSL kernel each argument goes to.

use wakeline::{Args, Buffer, GraphForm, Kernel, Result, Uniform, Value};

use super::graphs::{forms, replay};
use super::prelude::*;
use crate::kernels;
use crate::vulkan::{commands, shim};

cases! {
    Once => [one_call_gives_a_uniform_from_a_buffer_on_every_device],
    Backend("vulkan") => [
        uniforms_and_buffers_take_arguments_in_the_order_of_their_bindings,
        a_call_covers_the_used_bindings_or_the_declared_ones,
        a_call_with_a_buffer_for_each_number_keeps_its_meaning,
        an_error_names_the_binding,
        a_graph_varies_any_uniform,
        a_gpu_reads_uniforms_from_buffers_after_their_writes,
    ],
    Backend("metal") => [
        uniforms_and_buffers_take_arguments_in_the_order_of_their_bindings,
        a_call_covers_the_used_bindings_or_the_declared_ones,
        a_call_with_a_buffer_for_each_number_keeps_its_meaning,
        an_error_names_the_binding,
        a_graph_varies_any_uniform,
    ],
}

/// Declared in no order. It writes out what it gets: `pair.a`, `pair.b`, `table[1].w`, `last` and `x[0]`.
const SCATTERED: &str = "
    struct Pair { a: u32, b: f32 }
    @group(3) @binding(0) var<uniform> last: u32;
    @group(1) @binding(900) var<storage, read_write> y: array<u32>;
    @group(0) @binding(0) var<uniform> pair: Pair;
    @group(1) @binding(4) var<storage> x: array<u32>;
    @group(0) @binding(9) var<uniform> table: array<vec4<u32>, 2>;
    @compute @workgroup_size(1) fn k() {
        y[0] = pair.a; y[1] = u32(pair.b); y[2] = table[1].w; y[3] = last; y[4] = x[0];
    }";

const TABLE: [u32; 8] = [0, 0, 0, 0, 0, 0, 0, 3];

fn build(device: &Device, text: &str) -> Result<Kernel> {
    block_on(device.build(Source::new().wgsl(text)))?.kernel("k")
}

fn launch<'a>(stream: &Stream, kernel: &Kernel, args: impl Args<'a>) -> Result<()> {
    // SAFETY: these kernels have one thread, and WGSL checks its bounds.
    unsafe { stream.launch(kernel, Grid::linear(1), args) }
}

/// What `y` holds, which is then zeroed for the next launch.
fn take(stream: &Stream, y: &mut Buffer<u32>) -> Result<Vec<u32>> {
    read(stream, &*y).and_then(|held| stream.fill(y, 0).map(|()| held))
}

fn one_call_gives_a_uniform_from_a_buffer_on_every_device(cx: &Context) -> Outcome {
    let source = kernels::source()
        .opencl(
            "kernel void add(uint n, uint a, constant uint *x, global uint *y) {
                for (uint i = 0; i < n && get_global_id(0) == 0; i++) y[i] = x[i] + a;
            }",
        )
        .msl(
            "kernel void add(constant uint &n [[buffer(0)]], constant uint &a [[buffer(1)]],
                constant uint *x [[buffer(2)]], device uint *y [[buffer(3)]],
                uint i [[thread_position_in_grid]]) { if (i < n) y[i] = x[i] + a; }",
        )
        .wgsl(
            "struct By { n: u32, a: u32 }
            @group(0) @binding(0) var<uniform> by: By;
            @group(0) @binding(1) var<uniform> x: vec4<u32>;
            @group(0) @binding(2) var<storage, read_write> y: array<u32>;
            @compute @workgroup_size(4) fn add(@builtin(global_invocation_id) id: vec3<u32>) {
                if id.x < by.n { y[id.x] = x[id.x] + by.a; }
            }",
        );
    for form in forms(cx)? {
        let (device, stream) = cx.open_with(|builder| builder.graph_form(form))?;
        let (add, grid) = (block_on(device.build(source.clone()))?.kernel("add")?, Grid::linear(4));
        let (x, mut y) = (stream.upload(&[1u32, 2, 3, 4])?, stream.zeros::<u32>(4)?);
        let mut graph = device.graph();
        let (from, mut to) = (graph.slot::<u32>(4), graph.slot::<u32>(4));
        // SAFETY: the types match, and each buffer has four elements.
        unsafe {
            stream.launch(&add, grid, (4u32, 10u32, Uniform(&x), &mut y))?;
            graph.launch(&add, grid, (4u32, 100u32, Uniform(&from), &mut to))?;
        }
        let mut z = stream.zeros::<u32>(4)?;
        replay(&stream, &block_on(graph.build())?, (&y, &mut z))?;
        assert_eq!(read(&stream, &z)?, [111, 112, 113, 114]);
    }
    Ok(())
}

fn uniforms_and_buffers_take_arguments_in_the_order_of_their_bindings(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (k, x, mut y) = (build(&device, SCATTERED)?, stream.upload(&[5u32])?, stream.zeros(5)?);
    let (pair, table) = (stream.upload(&[1, 2f32.to_bits()])?, stream.upload(&TABLE)?);
    // Longer than any device's uniform has to be, with the value 256 bytes in.
    let last =
        stream.upload(&Vec::from_iter((0..1 << 20).map(|at| if at == 64 { 4u32 } else { 9 })))?;
    let (last, whole) = (Uniform(last.slice(64..)?), Value([1, 2f32.to_bits()]));

    launch(&stream, &k, (1u32, 2f32, Value(TABLE), 4u32, &x, &mut y))?;
    assert_eq!(take(&stream, &mut y)?, [1, 2, 3, 4, 5]);
    launch(&stream, &k, (&x, whole, Value(TABLE), &mut y, 4u32))?;
    assert_eq!(take(&stream, &mut y)?, [1, 2, 3, 4, 5]);
    launch(&stream, &k, (1u32, &x, 2f32, Uniform(&table), &mut y, last))?;
    assert_eq!(take(&stream, &mut y)?, [1, 2, 3, 4, 5]);
    launch(&stream, &k, (Uniform(&pair), &x, &mut y, Value(TABLE), 4u32))?;
    assert_eq!(take(&stream, &mut y)?, [1, 2, 3, 4, 5]);
    Ok(())
}

fn a_call_covers_the_used_bindings_or_the_declared_ones(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let text = "
        struct Spare { a: f32, b: f32 }
        @group(0) @binding(0) var<uniform> spare: Spare;
        @group(0) @binding(1) var<uniform> value: u32;
        @group(0) @binding(2) var<storage, read_write> other: array<u32>;
        @group(0) @binding(3) var<storage, read_write> y: array<u32>;
        @group(1) @binding(0) var image: texture_2d<f32>;
        @compute @workgroup_size(1) fn k() { y[0] = value; }";
    let rest = "@compute @workgroup_size(1) fn rest() { other[0] = u32(spare.a); }";
    let (mut y, mut other) = (stream.zeros::<u32>(1)?, stream.zeros::<u32>(1)?);
    let none = stream.zeros::<u8>(0)?;
    // naga drops the unused variables only if there is another entry point.
    for k in [build(&device, text)?, build(&device, &format!("{text} {rest}"))?] {
        launch(&stream, &k, (7u32, &mut y))?;
        assert_eq!(take(&stream, &mut y)?, [7]);
        launch(&stream, &k, (1f32, 2f32, 8u32, &mut other, &mut y))?;
        assert_eq!((take(&stream, &mut y)?, read(&stream, &other)?), (vec![8], vec![0]));
        launch(&stream, &k, (Uniform(&none), 9u32, &none, &mut y))?;
        assert_eq!(take(&stream, &mut y)?, [9]);
        let between = launch(&stream, &k, (7u32, &none, &mut y));
        fails(between, InvalidInput, &["argument 0", "a float", "\"a\" of \"spare\""]);
    }

    let shared = format!("{text} @group(0) @binding(2) var<storage> again: u32;");
    let k = build(&device, &shared)?;
    let all = launch(&stream, &k, (1f32, 2f32, 8u32, &other, &other, &mut y));
    fails(all, InvalidInput, &["argument 0", "\"value\""]);
    Ok(launch(&stream, &k, (7u32, &mut y))?)
}

/// Each call fits both the bindings 0, 1, 2… and all that are declared, and the two disagree.
fn a_call_with_a_buffer_for_each_number_keeps_its_meaning(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (mut first, mut second) = (stream.zeros::<u32>(1)?, stream.zeros::<u32>(1)?);
    let both = |first: &mut _, second: &mut _| -> Result<_> {
        Ok([take(&stream, first)?[0], take(&stream, second)?[0]])
    };
    let text = |uniform: &str, value: &str| {
        format!(
            "@group(0) @binding(1) var<storage, read_write> y: u32; {uniform}
            @group(0) @binding(5) var<storage, read_write> spare: u32;
            @compute @workgroup_size(1) fn k() {{ y = {value}; }}"
        )
    };
    let k = build(&device, &text("", "7u"))?;
    launch(&stream, &k, (&mut first, &mut second))?;
    assert_eq!(both(&mut first, &mut second)?, [0, 7]);
    // Binding 1 is written, so this call is not by number.
    launch(&stream, &k, (&mut first, &second))?;
    assert_eq!(both(&mut first, &mut second)?, [7, 0]);
    // A length never chooses the meaning.
    let short = launch(&stream, &k, (&mut first, second.slice_mut(..0)?));
    fails(short, InvalidInput, &["argument 1", "\"y\"", "at least 4"]);

    let uniform = "struct S { @size(8) a: u32 } @group(0) @binding(2) var<uniform> s: S;";
    let (k, s) = (build(&device, &text(uniform, "s.a"))?, stream.upload(&[5u32, 0])?);
    launch(&stream, &k, (3u32, &mut first, &mut second))?;
    assert_eq!(both(&mut first, &mut second)?, [0, 3]);
    // A call by number has neither a padded value for a single field, nor a `Uniform`.
    launch(&stream, &k, (Value([4u32, 0]), &mut first, &mut second))?;
    assert_eq!(both(&mut first, &mut second)?, [4, 0]);
    launch(&stream, &k, (Uniform(&s), &mut first, &mut second))?;
    assert_eq!(both(&mut first, &mut second)?, [5, 0]);

    // The numbers between the last buffer and the uniform take a buffer too.
    let k = build(&device, &text("@group(0) @binding(3) var<uniform> s: vec2<u32>;", "s.y"))?;
    launch(&stream, &k, (&mut first, &mut second, &s, Value([0u32, 6])))?;
    assert_eq!(both(&mut first, &mut second)?, [0, 6]);
    Ok(())
}

fn an_error_names_the_binding(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (k, x, mut y) =
        (build(&device, SCATTERED)?, stream.upload(&[5u32])?, stream.zeros::<u32>(5)?);
    let (table, before) = (Value(TABLE), stream.total_ops());
    let refused = |result, words: &[&str]| fails(result, InvalidInput, words);
    let pair = "\"pair\" at @group(0) @binding(0)";

    let words = ["argument 5", "\"y\" at @group(1) @binding(900)", "&mut"];
    refused(launch(&stream, &k, (1u32, 2f32, table, 4u32, &x, &y)), &words);
    let words = ["argument 1", "a float, not i32", "type f32", "\"b\"", pair];
    refused(launch(&stream, &k, (1u32, 2, table, 4u32, &x, &mut y)), &words);
    let words = ["argument 0", "4 bytes", "whole uniform has 8", "has 12", pair];
    refused(launch(&stream, &k, (Value([0u32; 3]), table, 4u32, &x, &mut y)), &words);
    refused(launch(&stream, &k, (1u64, table, 4u32, &x, &mut y)), &["u64 has 8", pair]);
    let words = ["argument 1", "must be a value", "\"b\""];
    refused(launch(&stream, &k, (1u32, Uniform(&x), table, 4u32, &x, &mut y)), &words);
    let words = ["argument 2", "4 bytes", "\"table\"", "at least 32"];
    refused(launch(&stream, &k, (1u32, 2f32, Uniform(&x), 4u32, &x, &mut y)), &words);
    let words = ["takes 6 arguments, not 5", "\"last\" at @group(3) @binding(0)"];
    refused(launch(&stream, &k, (1u32, 2f32, table, &x, &mut y)), &words);
    let words = ["argument 5", "Uniform(&buffer)"];
    refused(launch(&stream, &k, (1u32, 2f32, table, &x, &mut y, &x)), &words);
    let words = ["argument 5", "must be a buffer"];
    refused(launch(&stream, &k, (1u32, 2f32, table, 4u32, &x, 0u32)), &words);
    assert_eq!(stream.total_ops(), before);
    Ok(())
}

/// Replays a graph in which a field, a whole value and a buffer each vary, and scratch gives a uniform.
fn varies_uniforms(device: &Device, stream: &Stream) -> Outcome {
    let (k, x, mut graph) = (build(device, SCATTERED)?, stream.upload(&[5u32])?, device.graph());
    let (b, table, last) = (graph.param::<f32>(), graph.param::<[u32; 8]>(), graph.slot::<u32>(1));
    let ([mut y, mut z], mut between) =
        ([(); 2].map(|()| graph.slot::<u32>(5)), graph.scratch::<u32>(5));
    let one = Grid::linear(1);
    // SAFETY: as for `launch`.
    unsafe {
        graph.launch(&k, one, (1u32, b, table, Uniform(&last), &x, &mut y))?;
        graph.launch(&k, one, (Value([8u32, 0]), table, 0u32, &x, &mut between))?;
        graph.launch(&k, one, (Uniform(&between), Value(TABLE), Uniform(&y), &last, &mut z))?;
    }
    let (graph, mut last) = (block_on(graph.build())?, stream.zeros::<u32>(1)?);
    let (mut y, mut z) = (stream.zeros::<u32>(5)?, stream.zeros::<u32>(5)?);
    for n in 20..24u32 {
        stream.fill(&mut last, n + 2)?;
        replay(stream, &graph, (n as f32, Value([n + 1; 8]), &last, &mut y, &mut z))?;
        assert_eq!(take(stream, &mut y)?, [1, n, n + 1, n + 2, 5]);
        assert_eq!(take(stream, &mut z)?, [8, 0, 3, 1, n + 2]);
    }
    Ok(())
}

fn a_graph_varies_any_uniform(cx: &Context) -> Outcome {
    forms(cx)?.into_iter().try_for_each(|form| {
        let (device, stream) = cx.open_with(|builder| builder.graph_form(form))?;
        varies_uniforms(&device, &stream)
    })
}

/// A driver for the CPU reads plain uniforms as storage buffers, so the other cases do not show this.
fn a_gpu_reads_uniforms_from_buffers_after_their_writes(cx: &Context) -> Outcome {
    shim::GPU.store(true, SeqCst);
    let builder = cx.builder().graph_form(GraphForm::Native);
    let (device, stream) = shim::open_from(cx, builder, Default::default())?;
    varies_uniforms(&device, &stream)?;
    assert_eq!(commands::RERUNS.load(SeqCst), 4);

    let text = "@group(0) @binding(0) var<uniform> n: u32;
        @group(0) @binding(1) var<storage, read_write> y: u32;
        @compute @workgroup_size(1) fn k() { y = n + 1u; }";
    let (k, mut graph) = (build(&device, text)?, device.graph());
    let (x, mut between, mut y) =
        (graph.slot::<u32>(1), graph.scratch::<u32>(1), graph.slot::<u32>(1));
    // SAFETY: as for `launch`.
    unsafe {
        graph.launch(&k, Grid::linear(1), (Uniform(&x), &mut between))?;
        graph.launch(&k, Grid::linear(1), (Uniform(&between), &mut y))?;
    }
    let (graph, x) = (block_on(graph.build())?, stream.upload(&Vec::from_iter(0..200u32))?);
    let mut y = stream.zeros::<u32>(1)?;
    let mut barriers = || -> Result<_> {
        stream.record().wait()?;
        let before = shim::BARRIERS.load(SeqCst);
        replay(&stream, &graph, (x.slice(64..65)?, &mut y))?;
        stream.record().wait().map(|()| shim::BARRIERS.load(SeqCst) - before)
    };
    // Only the first replay records the launches.
    assert_eq!(barriers()?, barriers()? + 1, "one lies between the write and the read");
    assert_eq!(read(&stream, &y)?, [66]);

    // A storage buffer could start here, but the shim wants more of a uniform.
    let askew = x.slice(32..33)?;
    if device.info().slice_align > 128 {
        return Ok(());
    }
    fails(launch(&stream, &k, (Uniform(askew), &mut y)), InvalidInput, &["byte 128", "256"]);
    fails(replay(&stream, &graph, (askew, &mut y)), InvalidInput, &["byte 128", "256"]);
    Ok(())
}
