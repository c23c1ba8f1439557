//! Vulkan's kernels: WGSL and SPIR-V, their arguments and the device's limits.

use wakeline::{Kernel, Value};

use super::prelude::*;
use crate::vulkan::{handles, instructions, shim};

cases! {
    Backend("vulkan") => [
        arguments_are_checked_against_the_bindings,
        a_limit_is_named_when_it_is_passed,
        a_kernel_sees_whole_words_and_nothing_past_them,
        atomics_stay_within_their_buffer,
        wide_atomics_in_buffers_need_none_in_workgroup_memory,
        an_empty_buffer_has_no_element_or_is_refused,
        packed_integers_use_only_the_devices_features,
        scalars_of_any_layout_arrive_in_long_batches,
        scalars_wait_for_no_allocation_of_the_users,
        workgroup_memory_takes_any_type,
        wide_numbers_need_the_devices_features,
        spirv_runs_and_is_checked,
        push_constants_may_start_with_a_gap,
        a_workgroup_size_by_id_needs_its_feature,
    ],
}

/// The kernel `k` of `body`, which has the buffer `y`.
fn kernel(device: &Device, globals: &str, size: u32, body: &str) -> wakeline::Result<Kernel> {
    let text = format!(
        "{globals}
        @group(0) @binding(0) var<storage, read_write> y: array<u32>;
        @compute @workgroup_size({size})
        fn k(@builtin(global_invocation_id) id: vec3<u32>) {{ {body} }}"
    );
    block_on(device.build(Source::new().wgsl(text)))?.kernel("k")
}

fn arguments_are_checked_against_the_bindings(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (add, grid) = (Kernels::build(&device)?.get("add"), Grid::linear(2));
    let (x, mut y) = (stream.upload(&[1u32, 2])?, stream.zeros::<u32>(2)?);
    // SAFETY: the launches that are not refused have the right types and lengths.
    unsafe {
        fails(
            stream.launch(&add, grid, (2u32, 5u32, &x, &y)),
            InvalidInput,
            &["argument 3", "&mut"],
        );
        fails(stream.launch(&add, grid, (2u32, 5f32, &x, &mut y)), InvalidInput, &["integer"]);
        let narrow = stream.launch(&add, Grid::new(1, 2), (2u32, 5u32, &x, &mut y));
        fails(narrow, InvalidInput, &["needs a block of [64, 1, 1]"]);
        stream.launch(&add, grid, (&x, 2u32, &mut y, 5u32))?;
        assert_eq!(read(&stream, &y)?, [6, 7]);
        stream.launch(&add, grid, (Value([2u32, 7]), &x, &mut y))?;
    }
    assert_eq!(read(&stream, &y)?, [8, 9]);
    Ok(())
}

fn a_limit_is_named_when_it_is_passed(cx: &Context) -> Outcome {
    let (device, stream) = shim::open(cx)?;
    let (threads, shared) = (device.info().max_block_threads, device.info().max_shared);
    let wide = kernel(&device, "", threads as u32 + 1, "");
    fails(wide, Build, &["maxComputeWorkGroupInvocations", &threads.to_string()]);
    let tile = format!("var<workgroup> tile: array<u32, {}>;", shared / 4 + 1);
    let deep = kernel(&device, &tile, 1, "tile[0] = 1u;");
    fails(deep, Build, &["maxComputeSharedMemorySize", &shared.to_string()]);

    let (one, most) = (kernel(&device, "", 1, "y[0] = 1u;")?, shim::MOST_RANGE as usize);
    let mut y = stream.zeros::<u8>(most + 1)?;
    // SAFETY: the kernel writes one word.
    unsafe {
        let long = stream.launch(&one, Grid::linear(1), (&mut y,));
        fails(long, InvalidInput, &["maxStorageBufferRange", &most.to_string()]);
        let tall = stream.launch(&one, Grid::new([1, u32::MAX], 1), (y.slice_mut(..4)?,));
        fails(tall, InvalidInput, &["maxComputeWorkGroupCount"]);
        stream.launch(&one, Grid::linear(1), (y.slice_mut(..most)?,))?;
    }
    assert_eq!(read(&stream, y.slice(..4)?)?, 1u32.to_ne_bytes());
    Ok(())
}

fn a_kernel_sees_whole_words_and_nothing_past_them(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let careless = kernel(&device, "", 64, "y[id.x] = arrayLength(&y) * 0x01010101u;")?;
    let (mut odd, mut long) = (stream.zeros::<u8>(7)?, stream.zeros::<u8>(300)?);
    // SAFETY: WGSL skips a write that is out of bounds.
    unsafe {
        stream.launch(&careless, Grid::linear(4096), (&mut odd,))?;
        stream.launch(&careless, Grid::linear(4096), (long.slice_mut(..12)?,))?;
        let ragged = stream.launch(&careless, Grid::linear(4096), (long.slice_mut(..13)?,));
        fails(ragged, InvalidInput, &["13 bytes", "whole words"]);
    }
    assert_eq!(read(&stream, &odd)?, [2; 7]);
    assert_eq!(read(&stream, &long)?, [&[3; 12][..], &[0; 288]].concat());
    Ok(())
}

fn atomics_stay_within_their_buffer(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let globals = "@group(0) @binding(1) var<storage, read_write> z: array<array<atomic<u32>, 2>>;";
    let count = kernel(&device, globals, 64, "y[id.x] = 7u; atomicAdd(&z[id.x][1], 1u);")?;
    let (mut y, mut z) = (stream.zeros::<u32>(100)?, stream.zeros::<u32>(200)?);
    let grid = Grid::linear(64);
    // SAFETY: WGSL keeps each access within its buffer.
    unsafe {
        let short = stream.launch(&count, grid, (&mut y, z.slice_mut(..1)?));
        fails(short, InvalidInput, &["argument 1", "at least 8"]);
        match stream.launch(&count, grid, (y.slice_mut(..0)?, z.slice_mut(..0)?)) {
            empty if handles(&device).features.null_descriptor => empty?,
            empty => fails(empty, InvalidInput, &["at least 4"]),
        }
        stream.launch(&count, grid, (y.slice_mut(..2)?, z.slice_mut(..6)?))?;
    }
    assert_eq!(read(&stream, &y)?, [&[7; 2][..], &[0; 98]].concat());
    assert_eq!(read(&stream, &z)?, [&[0, 1, 0, 1, 0, 62][..], &[0; 194]].concat());
    Ok(())
}

fn wide_atomics_in_buffers_need_none_in_workgroup_memory(cx: &Context) -> Outcome {
    let mut has = handles(&cx.open()?.0).features;
    assert!(has.int64_buffer_atomics || !has.int64_atomics);
    if !has.int64_buffer_atomics {
        return skip("the device lacks shaderBufferInt64Atomics");
    }
    has.int64_atomics = false;
    let (device, stream) = shim::open_with(cx, has)?;
    let globals = "@group(0) @binding(1) var<storage, read_write> sum: atomic<u64>;
        var<workgroup> plain: u64; var<workgroup> narrow: atomic<u32>;
        var<workgroup> wide: array<atomic<u64>, 2>;";
    let body = "y[0] = atomicOr(&narrow, 0u); atomicAdd(&sum, plain + (1lu << 32u));";
    let count = kernel(&device, globals, 8, body)?;
    let (mut y, mut sum) = (stream.zeros::<u32>(1)?, stream.zeros::<u64>(1)?);
    // SAFETY: each buffer has the one element that the kernel uses.
    unsafe { stream.launch(&count, Grid::linear(8), (&mut y, &mut sum)) }?;
    assert_eq!(read(&stream, &sum)?, [8 << 32]);
    for body in ["atomicAdd(&wide[1], 1lu);", "atomicStore(&wide[id.x], 1lu);"] {
        fails(kernel(&device, globals, 2, body), Build, &["shaderSharedInt64Atomics"]);
    }
    Ok(())
}

fn an_empty_buffer_has_no_element_or_is_refused(cx: &Context) -> Outcome {
    for (device, stream) in [cx.open()?, shim::open(cx)?] {
        let globals = "@group(0) @binding(1) var<storage> x: array<u32>;";
        let measure = kernel(&device, globals, 1, "y[0] = arrayLength(&x) + 5u;")?;
        let copy = kernel(&device, globals, 1, "y[0] = x[0] + 9u;")?;
        let (mut y, mut none) = (stream.zeros::<u32>(1)?, stream.zeros::<u32>(0)?);
        let (x, grid) = (stream.zeros::<u32>(0)?, Grid::linear(1));
        // SAFETY: WGSL keeps each access within its buffer.
        unsafe {
            let measured = stream.launch(&measure, grid, (&mut y, &x));
            if handles(&device).features.null_descriptor {
                assert_eq!(measured.and_then(|()| read(&stream, &y))?, [5]);
            } else {
                fails(measured, InvalidInput, &["argument 1", "0 bytes", "at least 4"]);
            }
            stream.launch(&copy, grid, (&mut none, &x))?;
            stream.launch(&copy, grid, (&mut y, &x))?;
        }
        assert_eq!(read(&stream, &y)?, [9]);
    }
    Ok(())
}

fn packed_integers_use_only_the_devices_features(cx: &Context) -> Outcome {
    for (device, stream) in [cx.open()?, shim::open(cx)?] {
        let body = "y[0] = u32(dot4I8Packed(pack4xI8(unpack4xI8(y[0]) * 2), y[1]));
            y[1] = pack2x16float(unpack2x16float(y[2]) * 2.0);";
        let mut y = stream.upload(&[0x01ff_0302u32, 0x0102_0304, 0x3c00])?;
        // SAFETY: the kernel uses three words.
        unsafe { stream.launch(&kernel(&device, "", 1, body)?, Grid::linear(1), (&mut y,)) }?;
        assert_eq!(read(&stream, &y)?[..2], [4 * 4 + 6 * 3 - 2 * 2 + 2, 0x4000]);
    }
    assert_eq!(shim::MOST_CAPABILITIES.load(SeqCst), 1, "a plain device has only `Shader`");
    Ok(())
}

/// More launches than one descriptor pool or one piece of uniform memory takes.
fn scalars_of_any_layout_arrive_in_long_batches(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let globals = "struct S { at: u32, table: array<vec4<u32>, 20>, turn: mat2x2<f32> }
        @group(0) @binding(1) var<uniform> s: S;";
    let large = kernel(&device, globals, 1, "y[s.at] = s.table[19].w + u32(s.turn[1].x);")?;
    let globals = "@group(0) @binding(1) var<uniform> at: u32;";
    let small = kernel(&device, globals, 1, "y[at] += at;")?;
    let (mut y, latch) = (block_on(device.alloc::<u32>(400))?, Latch::hold(&stream)?);
    for at in 0..400u32 {
        let (table, turn) = (Value([at; 80]), Value([0f32, 0., 5., 0.]));
        // SAFETY: the types match, and the index is within the buffer.
        unsafe {
            stream.launch(&large, Grid::linear(1), (at, table, turn, &mut y))?;
            stream.launch(&small, Grid::linear(1), (at, &mut y))?;
        }
    }
    latch.open();
    assert_eq!(read(&stream, &y)?, Vec::from_iter((0..400).map(|at| 2 * at + 5)));
    Ok(())
}

fn scalars_wait_for_no_allocation_of_the_users(cx: &Context) -> Outcome {
    let (device, stream) = shim::open(cx)?;
    let globals = "@group(0) @binding(1) var<uniform> table: array<vec4<u32>, 2>;";
    let (pick, mut y) = (kernel(&device, globals, 1, "y[0] = table[1].w;")?, stream.zeros(1)?);
    stream.record().wait()?;
    shim::HUGE_ALLOCATIONS.shut();
    let huge = stream.device().stream()?.zeros::<u8>(shim::HUGE)?;
    shim::HUGE_ALLOCATIONS.await_waiters(1);
    // SAFETY: the types match, and the kernel writes one word.
    unsafe { stream.launch(&pick, Grid::linear(1), (Value([7u32; 8]), &mut y)) }?;
    stream.record().wait()?;
    shim::HUGE_ALLOCATIONS.open();
    assert_eq!((read::<u32>(&stream, &y)?, read(&stream, huge.slice(..1)?)?), (vec![7], vec![0]));
    Ok(())
}

/// Under the validation layer, it shows that only the types in buffers have a layout.
fn workgroup_memory_takes_any_type(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let globals = "struct Cell { turn: mat2x2<f32>, counts: array<u32, 3> }
        struct Row { @size(8) first: u32, rest: array<vec2<u32>, 2> }
        var<workgroup> cells: array<Cell, 2>;
        @group(0) @binding(1) var<storage> rows: array<Row>;";
    let body = "cells[1].counts[2] = rows[1].rest[1].y;
        let cell: Cell = cells[1];
        y[0] = cell.counts[2] + u32(cell.turn[1].x);";
    let (rows, mut y) = (stream.upload(&Vec::from_iter(0..12u32))?, stream.zeros::<u32>(1)?);
    // SAFETY: the kernel reads two rows, and writes one word.
    unsafe {
        stream.launch(&kernel(&device, globals, 1, body)?, Grid::linear(1), (&mut y, &rows))
    }?;
    assert_eq!(read(&stream, &y)?, [11]);
    Ok(())
}

fn wide_numbers_need_the_devices_features(cx: &Context) -> Outcome {
    let ((device, stream), (plain, _)) = (cx.open()?, shim::open(cx)?);
    let (has, mut ran) = (handles(&device).features, false);
    for (present, enable, ty, body, bytes) in [
        (has.int64, "", "u64", "u32(s >> 32u)", &(7u64 << 32).to_ne_bytes()[..]),
        (has.float64, "enable wgpu_f64;", "f64", "u32(s - 1e15)", &(1e15 + 7f64).to_ne_bytes()),
        (has.float16, "enable f16;", "f16", "u32(s)", &0x4700u16.to_ne_bytes()),
        (has.int16, "enable wgpu_int16;", "i16", "u32(-s)", &(-7i16).to_ne_bytes()),
    ] {
        let globals = format!("{enable} @group(0) @binding(1) var<uniform> s: {ty};");
        let build = |device| kernel(device, &globals, 1, &format!("y[0] = {body};"));
        fails(build(&plain), Build, &["WGSL"]);
        if present {
            let (mut y, mut args) = (stream.zeros::<u32>(1)?, wakeline::ArgList::new());
            match <[u8; 8]>::try_from(bytes) {
                Ok(long) => args.push(Value(long)),
                Err(_) => args.push(Value([bytes[0], bytes[1]])),
            };
            args.push(&mut y);
            // SAFETY: the bytes are of the kernel's type, and it writes one word.
            unsafe { stream.launch(&build(&device)?, Grid::linear(1), args) }?;
            assert_eq!(read(&stream, &y)?, [7], "{ty}");
            ran = true;
        }
    }
    if ran { Ok(()) } else { skip("the device has none of the optional types") }
}

/// `scale.comp`, with its scalars in a uniform and as push constants.
pub(super) fn scale_modules() -> Outcome<[Vec<u32>; 2]> {
    let words = |bytes: &[u8]| ash::util::read_spv(&mut std::io::Cursor::new(bytes));
    let uniform = words(include_bytes!("../vulkan/scale_uniform.spv"))?;
    Ok([uniform, words(include_bytes!("../vulkan/scale_pushed.spv"))?])
}

fn spirv_runs_and_is_checked(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    // SAFETY: the modules are valid, or refused before the driver sees them.
    let build = |words: &[u32]| block_on(device.build(unsafe { Source::new().spirv(words) }));
    for words in scale_modules()? {
        let (scale, grid) = (build(&words)?.kernel("main")?, Grid::linear(70));
        assert_eq!(scale.max_block_threads(), 32);
        let (x, mut y) = (stream.upload(&[1.5f32; 70])?, stream.zeros::<f32>(70)?);
        // SAFETY: the launch that is not refused has the right types and lengths.
        unsafe {
            fails(stream.launch(&scale, grid, (70u32, 2f32, &x, &y)), InvalidInput, &["&mut"]);
            fails(stream.launch(&scale, grid, (70u32, 2, &x, &mut y)), InvalidInput, &["float"]);
            stream.launch(&scale, grid, (70u32, 2f32, &x, &mut y))?;
        }
        assert_eq!(read(&stream, &y)?, [3.0; 70]);

        fails(build(&words[1..]), Build, &["header"]);
        fails(build(&words[..6]), Build, &["cut short"]);
        fails(build(&[&[words[0], 0x0001_0900], &words[2..]].concat()), Build, &["1.9"]);
        // `OpCapability Float64`.
        let wide = [&words[..5], &[0x0002_0011, 10], &words[5..]].concat();
        // SAFETY: it is refused before the driver sees it.
        let wide = shim::open(cx)?.0.build(unsafe { Source::new().spirv(wide) });
        fails(block_on(wide), Build, &["shaderFloat64"]);
    }
    Ok(())
}

/// Checks that `words`, with `scalars`, double 1.5.
fn doubles<const N: usize>(stream: &Stream, words: &[u32], scalars: [u32; N]) -> Outcome
where
    [u32; N]: wakeline::Element,
{
    let (x, mut y) = (stream.upload(&[1.5f32])?, stream.zeros::<f32>(1)?);
    // SAFETY: the callers' modules are valid, and take these arguments.
    unsafe {
        let module = block_on(stream.device().build(Source::new().spirv(words)))?;
        stream.launch(&module.kernel("main")?, Grid::linear(1), (Value(scalars), &x, &mut y))?;
    }
    assert_eq!(read(stream, &y)?, [3.0]);
    Ok(())
}

fn push_constants_may_start_with_a_gap(cx: &Context) -> Outcome {
    // `OpMemberDecorate`, and its `Offset`.
    const MEMBER: u32 = 0x0005_0048;
    const OFFSET: u32 = 35;
    let [_, words] = scale_modules()?;
    // Only the block of scalars has a second member.
    let block = instructions(&words).find_map(|it| match it {
        [MEMBER, block, 1, OFFSET, _] => Some(*block),
        _ => None,
    });
    let shifted = instructions(&words).flat_map(|it| match *it {
        [MEMBER, of, member, OFFSET, at] if Some(of) == block => {
            vec![MEMBER, of, member, OFFSET, at + 16]
        }
        _ => it.to_vec(),
    });
    let words: Vec<_> = words[..5].iter().copied().chain(shifted).collect();
    doubles(&cx.open()?.1, &words, [0, 0, 0, 0, 1, 2f32.to_bits()])
}

fn a_workgroup_size_by_id_needs_its_feature(cx: &Context) -> Outcome {
    let ([words, _], (device, stream)) = (scale_modules()?, cx.open()?);
    // Version 1.2 has `OpExecutionModeId`. Each side is a new constant.
    let (one, header) = (words[3], [words[0], words[1].max(0x0001_0200), 0, words[3] + 1, 0]);
    let changed = instructions(&words).flat_map(|it| match *it {
        [0x0006_0010, function, 17, ..] => vec![0x0006_014b, function, 38, one, one, one],
        [0x0004_0015, unsigned, 32, 0] => [it, &[0x0004_002b, unsigned, one, 1]].concat(),
        _ => it.to_vec(),
    });
    let words: Vec<_> = header.into_iter().chain(changed).collect();
    // SAFETY: it is refused before the driver sees it.
    let plain = shim::open(cx)?.0.build(unsafe { Source::new().spirv(&words) });
    fails(block_on(plain), Build, &["maintenance4"]);
    if !handles(&device).features.maintenance4 {
        return skip("the device lacks maintenance4");
    }
    doubles(&stream, &words, [1, 2f32.to_bits()])
}
