//! SPIR-V as GLSL's compiler writes it: descriptor sets, unused bindings and specialisation constants.

use wakeline::{GraphForm, Program, Result, Uniform, Value};

use super::graphs::replay;
use super::prelude::*;
use crate::vulkan::{commands, instructions, shim};

cases! {
    Backend("vulkan") => [
        sets_and_gaps_take_arguments_in_order,
        an_unused_buffer_of_an_old_module_still_counts_by_number,
        a_graph_varies_a_uniform_beside_push_constants,
        an_entry_point_with_an_image_fails_alone,
        a_define_sets_a_specialisation_constant_by_name_or_id,
    ],
}

// These come from `scattered.comp`.
const OLD: &[u8] = include_bytes!("../vulkan/scattered_old.spv");
const PAIR: &[u8] = include_bytes!("../vulkan/scattered_pair.spv");
const TILED: &[u8] = include_bytes!("../vulkan/scattered_tiled.spv");

fn words(bytes: &[u8]) -> Vec<u32> {
    ash::util::read_spv(&mut std::io::Cursor::new(bytes)).expect("it is SPIR-V")
}

fn source(words: &[u32]) -> Source {
    // SAFETY: the modules of these cases are valid.
    unsafe { Source::new().spirv(words) }
}

fn build(device: &Device, bytes: &[u8]) -> Result<Program> {
    block_on(device.build(source(&words(bytes))))
}

fn sets_and_gaps_take_arguments_in_order(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let (x, c, one) = (stream.upload(&[5u32])?, stream.upload(&[3u32])?, Grid::linear(1));
    for module in [OLD, PAIR] {
        let k = build(&device, module)?.kernel("mix_in")?;
        let (mut y, mut z) = (stream.zeros::<u32>(5)?, stream.zeros::<u32>(5)?);
        // SAFETY: the launches that are not refused have the right types and lengths.
        unsafe {
            stream.launch(&k, one, (1u32, 2u32, 3u32, 4u32, &x, &mut y))?;
            stream.launch(&k, one, (Value([1u32, 2]), Uniform(&c), &c, &x, &mut z, 4u32))?;
            let pushed = stream.launch(&k, one, (1u32, 2u32, 3u32, Uniform(&c), &x, &mut y));
            fails(pushed, InvalidInput, &["argument 3", "push constants"]);
            let float = stream.launch(&k, one, (1u32, 2f32, 3u32, 4u32, &x, &mut y));
            fails(float, InvalidInput, &["\"b\" of \"First\" at set 0, binding 0, of type u32"]);
        }
        assert_eq!([read(&stream, &y)?, read(&stream, &z)?], [[1, 2, 3, 4, 5]; 2]);
    }
    Ok(())
}

/// Before SPIR-V 1.4, every binding of a module counts towards the numbers that take a buffer.
fn an_unused_buffer_of_an_old_module_still_counts_by_number(cx: &Context) -> Outcome {
    // `OpDecorate` with its `Binding`, and `OpVariable`.
    const DECORATE: u32 = 0x0004_0047;
    const BINDING: u32 = 33;
    const VARIABLE: u32 = 0x0004_003b;
    // The kernel uses binding 0, and gets an unused twin of that at binding 2.
    let old = words(TILED);
    let twin = old[3];
    let model = instructions(&old).find_map(|it| match *it {
        [DECORATE, of, BINDING, _] => Some(of),
        _ => None,
    });
    let changed = instructions(&old).flat_map(|it| match *it {
        [DECORATE, of, what, at] if Some(of) == model => {
            [it, &[DECORATE, twin, what, if what == BINDING { 2 } else { at }]].concat()
        }
        [VARIABLE, ty, id, class] if Some(id) == model => {
            [it, &[VARIABLE, ty, twin, class]].concat()
        }
        _ => it.to_vec(),
    });
    let module = Vec::from_iter([old[0], old[1], 0, twin + 1, 0].into_iter().chain(changed));
    let (device, stream) = cx.open()?;
    let (k, one) = (block_on(device.build(source(&module)))?.kernel("tiled")?, Grid::linear(1));
    let [mut a, mut b, mut spare] = [stream.zeros::<i32>(2)?, stream.zeros(2)?, stream.zeros(2)?];
    // SAFETY: the kernel writes two elements of its first buffer.
    unsafe {
        stream.launch(&k, one, (&mut a, &b, &mut spare))?;
        stream.launch(&k, one, (&mut b,))?;
    }
    let held = [a, b, spare].map(|it| read(&stream, &it).map(|it| it[0]).ok());
    assert_eq!(held, [5, 5, 0].map(Some));
    Ok(())
}

fn a_graph_varies_a_uniform_beside_push_constants(cx: &Context) -> Outcome {
    let builder = cx.builder().graph_form(GraphForm::Native);
    let (device, stream) = shim::open_from(cx, builder, Default::default())?;
    let (k, x) = (build(&device, OLD)?.kernel("mix_in")?, stream.upload(&[5u32])?);
    let (mut graph, mut y, mut z) =
        (device.graph(), stream.zeros::<u32>(5)?, stream.zeros::<u32>(5)?);
    let n = graph.param::<u32>();
    // SAFETY: the types and the lengths are right.
    unsafe {
        graph.launch(&k, Grid::linear(1), (1u32, n, n, 4u32, &x, &mut y))?;
        graph.launch(&k, Grid::linear(1), (1u32, 2u32, 3u32, n, &x, &mut z))?;
    }
    let graph = block_on(graph.build())?;
    for n in 7..10u32 {
        replay(&stream, &graph, (n,))?;
        assert_eq!([read(&stream, &y)?, read(&stream, &z)?], [[1, n, n, 4, 5], [1, 2, 3, n, 5]]);
    }
    let seen = [&commands::RERUNS, &commands::DISPATCHES].map(|count| count.load(SeqCst));
    assert_eq!(seen, [3, 1 + 3], "only the launch whose push constants vary is recorded anew");
    Ok(())
}

fn an_entry_point_with_an_image_fails_alone(cx: &Context) -> Outcome {
    let program = build(&cx.open()?.0, PAIR)?;
    fails(program.kernel("textured"), Build, &["\"image\" at set 0, binding 0"]);
    Ok(program.kernel("mix_in").map(drop)?)
}

fn a_define_sets_a_specialisation_constant_by_name_or_id(cx: &Context) -> Outcome {
    let ((device, stream), tiled) = (cx.open()?, || source(&words(TILED)));
    let run = |source| -> Result<_> {
        let (k, mut y) =
            (block_on(device.build(source))?.kernel("tiled")?, stream.zeros::<i32>(4)?);
        // SAFETY: a block has at most three threads, and writes one element more.
        unsafe { stream.launch(&k, Grid::linear(1), (&mut y,)) }?;
        Ok((k.max_block_threads(), read(&stream, &y)?))
    };
    let bits = |real: f32| real.to_bits() as i32;
    assert_eq!(run(tiled().define("UNUSED", "a b"))?, (1, vec![5, bits(1.0), 0, 0]));
    let by_name = tiled().define("SIDE", 3).define("OFFSET", -1).define("FLIP", true);
    assert_eq!(run(by_name.define("SCALE", 0.5))?, (3, vec![1, 0, -1, bits(0.5)]));
    let by_id = tiled().define("0", 2u8).define("1", "7").define("2", 3).define("3", false);
    assert_eq!(run(by_id)?, (2, vec![7, 8, bits(3.0), 0]));

    fails(run(tiled().define("SIDE", -1)), Build, &["\"SIDE\"", "-1", "specialisation", "u32"]);
    fails(run(tiled().define("SIDE", 0)), Build, &["workgroup size"]);
    fails(run(tiled().define("SIDE", 2).define("0", 3)), Build, &["differ"]);
    let rows = device.info().max_shared / 8 + 1;
    fails(run(tiled().define("SIDE", 2).define("ROWS", rows)), Build, &["SharedMemorySize"]);
    Ok(())
}
