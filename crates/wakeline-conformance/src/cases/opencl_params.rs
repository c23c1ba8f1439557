//! A scalar is checked against the type of its OpenCL parameter, however the source names that.

use wakeline::{Arg, Kernel, Value};

use super::graphs::replay;
use super::prelude::*;
use crate::opencl::shim;

cases! {
    Backend("opencl") => [
        a_number_of_the_wrong_kind_is_refused,
        a_struct_of_the_wrong_size_is_refused,
        a_placeholder_is_checked_as_its_number_is,
        only_a_type_that_the_driver_cannot_tell_costs_a_second_build,
        a_kernel_that_takes_an_image_fails_only_when_it_is_asked_for,
    ],
}

const TYPES: &str = "
    typedef float real;
    typedef real again;
    typedef unsigned long index;
    typedef float2 point;
    typedef uchar4 colour;
    enum mode { SLOW, FAST };
    typedef enum { LOW, HIGH } level;
    typedef struct { char tag; float x; } Padded;
    typedef struct { float x; char tag; } Tailed;
    struct Long { uint words[150]; };
    typedef union { int whole; short halves[6]; } Either;";

/// A kernel for each of `types`, which copies the first byte of its parameter `given` to a buffer.
fn taking<const N: usize>(device: &Device, types: [&str; N]) -> Outcome<[Kernel; N]> {
    let kernel = |(number, &name)| {
        // rusticl 22.3's compiler crashes on a pointer into a vector of three.
        let byte = if name == "float3" { "as_uint(given.x)" } else { "*(uchar *)&given" };
        format!("kernel void k{number}({name} given, global uchar *y) {{ *y = {byte}; }}")
    };
    // The text ends in a comment, with no line's end.
    let text = format!("{TYPES}{} //", String::from_iter(types.iter().enumerate().map(kernel)));
    let program = block_on(device.build(Source::new().opencl(text)))?;
    Ok(std::array::from_fn(|number| program.kernel(&format!("k{number}")).expect("it is there")))
}

/// The first byte of `arg`, as the kernel has got it.
fn pass(kernel: &Kernel, arg: impl for<'a> Arg<'a>) -> wakeline::Result<u8> {
    let stream = kernel.device().stream()?;
    let mut y = stream.zeros::<u8>(1)?;
    // SAFETY: the kernel reads one byte of its scalar, and writes one.
    unsafe { stream.launch(kernel, Grid::new(1, 1), (arg, &mut y)) }?;
    Ok(read(&stream, &y)?[0])
}

#[track_caller]
fn is_refused(kernel: &Kernel, arg: impl for<'a> Arg<'a>, declared: &str, words: &str) {
    fails(pass(kernel, arg), InvalidInput, &["argument 0", &format!("`{declared} given`"), words]);
}

fn a_number_of_the_wrong_kind_is_refused(cx: &Context) -> Outcome {
    let (device, seven) = (cx.open()?.0, f32::from_bits(7));
    let integers = ["int", "uint", "enum mode", "level", "uchar4", "colour"];
    for (kernel, name) in taking(&device, integers)?.iter().zip(integers) {
        is_refused(kernel, 1f32, name, "an integer, not f32");
        is_refused(kernel, 1u64, name, "4 bytes, but u64 has 8");
        assert_eq!([pass(kernel, 7u32)?, pass(kernel, 7i32)?, pass(kernel, Value(seven))?], [7; 3]);
    }
    let [float, real, again, index, float2, point] =
        taking(&device, ["float", "const real", "again", "index", "float2", "point"])?;
    for (kernel, name) in [(&float, "float"), (&real, "real"), (&again, "again")] {
        is_refused(kernel, 1, name, "a float, not i32");
        is_refused(kernel, 1.0, name, "4 bytes, but f64 has 8");
        assert_eq!([pass(kernel, seven)?, pass(kernel, Value(7u32))?], [7; 2]);
    }
    is_refused(&index, 1f64, "index", "an integer, not f64");
    assert_eq!(pass(&index, 7i64)?, 7);
    for (kernel, name) in [(&float2, "float2"), (&point, "point")] {
        is_refused(kernel, 1f64, name, "a vector of floats, not f64");
        is_refused(kernel, 1u64, name, "a vector of floats, not u64");
        assert_eq!(pass(kernel, Value([seven; 2]))?, 7);
    }
    Ok(())
}

fn a_struct_of_the_wrong_size_is_refused(cx: &Context) -> Outcome {
    let [padded, tailed, long, either, float3] =
        taking(&cx.open()?.0, ["Padded", "Tailed", "struct Long", "Either", "float3"])?;
    is_refused(&padded, Value([7u8; 5]), "Padded", "8 bytes, but [u8; 5] has 5");
    is_refused(&padded, Value([7u8; 9]), "Padded", "8 bytes, but [u8; 9] has 9");
    is_refused(&long, Value([7u32; 149]), "struct Long", "600 bytes, but [u32; 149] has 596");
    is_refused(&either, 7, "Either", "12 bytes, but i32 has 4");
    is_refused(&float3, Value([7u32; 3]), "float3", "16 bytes");
    assert_eq!(pass(&padded, Value([7u8; 8]))?, 7);
    // Drivers disagree on whether the padding at the end counts.
    let sizes = [pass(&tailed, Value([7u8; 5])), pass(&tailed, Value([7u8; 8]))];
    assert_eq!(Vec::from_iter(sizes.into_iter().flatten()), [7]);
    assert_eq!(pass(&long, Value([7u32; 150]))?, 7);
    assert_eq!(pass(&either, Value([7u32; 3]))?, 7);
    assert_eq!(pass(&float3, Value([7u32; 4]))?, 7);
    Ok(())
}

fn a_placeholder_is_checked_as_its_number_is(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let ([int, padded], one) = (taking(&device, ["int", "Padded"])?, Grid::new(1, 1));
    let (mut graph, mut y) = (device.graph(), stream.zeros::<u8>(1)?);
    let (float, bits) = (graph.param::<f32>(), graph.param::<[f32; 1]>());
    // SAFETY: the kernels read one byte of their scalar, and write one.
    unsafe {
        fails(graph.launch(&int, one, (float, &mut y)), InvalidInput, &["`int given`", "not f32"]);
        fails(graph.launch(&padded, one, (bits, &mut y)), InvalidInput, &["`Padded given`", "8"]);
        graph.launch(&int, one, (bits, &mut y))?;
    }
    let graph = block_on(graph.build())?;
    replay(&stream, &graph, (Value(0f32), Value([f32::from_bits(7)])))?;
    assert_eq!(read(&stream, &y)?, [7]);
    Ok(())
}

fn only_a_type_that_the_driver_cannot_tell_costs_a_second_build(cx: &Context) -> Outcome {
    let device = shim::open(cx)?.0;
    // The source declares structs, and no kernel takes one by value.
    taking(&device, ["int", "float4", "global struct Long *"])?;
    assert_eq!(shim::BUILDS.swap(0, SeqCst), 1);
    taking(&device, ["real", "Padded", "Padded", "level"])?;
    assert_eq!(shim::BUILDS.swap(0, SeqCst), 2);
    Ok(())
}

fn a_kernel_that_takes_an_image_fails_only_when_it_is_asked_for(cx: &Context) -> Outcome {
    let text = "typedef sampler_t filter;
        kernel void plain(int given, global uchar *y) { *y = given; }
        kernel void image(global uchar *y, read_only image2d_t photo) {}
        kernel void sampler(sampler_t how) {}
        kernel void renamed(filter how) {}";
    let program = match block_on(cx.open()?.0.build(Source::new().opencl(text))) {
        Err(error) if error.to_string().contains("did not compile") => {
            return skip("the device has no images");
        }
        built => built?,
    };
    assert_eq!(pass(&program.kernel("plain")?, 7)?, 7);
    fails(program.kernel("image"), Build, &["\"image\"", "`image2d_t photo`"]);
    fails(program.kernel("sampler"), Build, &["`sampler_t how`"]);
    fails(program.kernel("renamed"), Build, &["`filter how`"]);
    Ok(())
}
