//! Defines as WGSL's overrides, and entry points that cannot be run.

use wakeline::{Program, Result};

use super::prelude::*;
use crate::vulkan::shim;

cases! {
    Backend("vulkan") => [
        a_define_sets_an_override_by_name_or_id,
        a_define_that_does_not_fit_is_refused,
        an_entry_point_that_cannot_run_fails_only_when_asked_for,
        a_missing_feature_fails_only_the_entry_points_that_need_it,
        line_ends_and_a_byte_order_mark_change_nothing,
    ],
    Backend("metal") => [
        a_define_sets_an_override_by_name_or_id,
        a_define_that_does_not_fit_is_refused,
        an_entry_point_that_cannot_run_fails_only_when_asked_for,
        line_ends_and_a_byte_order_mark_change_nothing,
    ],
}

/// Each thread writes its index, or its mirror image's, times `scale` plus `offset`.
const TILED: &str = "
    override side: u32;
    override last = side - 1u;
    @id(7) override offset: i32 = 0;
    override scale = 1.0;
    override flip = false;
    var<workgroup> tile: array<i32, side>;
    @group(0) @binding(0) var<storage, read_write> y: array<i32>;
    @compute @workgroup_size(side) fn k(@builtin(local_invocation_index) i: u32) {
        tile[i] = i32(f32(i) * scale) + offset;
        workgroupBarrier();
        y[i] = tile[select(i, last - i, flip)];
    }";

fn build(device: &Device, source: Source) -> Result<Program> {
    block_on(device.build(source))
}

/// What one block of the kernel `k` leaves in four elements.
fn run(stream: &Stream, source: Source) -> Result<Vec<i32>> {
    let (k, mut y) = (build(stream.device(), source)?.kernel("k")?, stream.upload(&[99; 4])?);
    // SAFETY: WGSL checks its bounds.
    unsafe { stream.launch(&k, Grid::linear(1), (&mut y,)) }?;
    read(stream, &y)
}

fn a_define_sets_an_override_by_name_or_id(cx: &Context) -> Outcome {
    let (stream, tiled) = (cx.open()?.1, || Source::new().wgsl(TILED));
    assert_eq!(run(&stream, tiled().define("side", 2).define("UNUSED", "a b"))?, [0, 1, 99, 99]);
    let by_name = tiled().define("side", 3usize).define("offset", -5).define("flip", true);
    assert_eq!(run(&stream, by_name.define("scale", 2.5))?, [0, -3, -5, 99]);
    let by_id = tiled().define("side", 4).define("7", 10).define("scale", 2);
    assert_eq!(run(&stream, by_id)?, [10, 12, 14, 16]);
    let texts =
        [("side", " 0x3U "), ("7", "-1"), ("offset", "-1"), ("scale", "2.0f"), ("flip", "1")];
    let from_text = texts.iter().fold(tiled(), |source, (name, text)| source.define(*name, *text));
    assert_eq!(run(&stream, from_text)?, [3, 1, -1, 99]);
    Ok(())
}

fn a_define_that_does_not_fit_is_refused(cx: &Context) -> Outcome {
    let (stream, tiled) = (cx.open()?.1, || Source::new().wgsl(TILED).define("side", 2));
    let refused = |source, words: &[&str]| fails(run(&stream, source), Build, words);
    refused(tiled().define("side", -1), &["\"side\"", "-1", "u32"]);
    refused(tiled().define("side", 1u64 << 32), &["4294967296", "u32"]);
    refused(tiled().define("side", 2.5), &["2.5", "u32"]);
    refused(tiled().define("side", true), &["true", "u32"]);
    refused(tiled().define("side", "2 * 2"), &["\"2 * 2\"", "u32"]);
    refused(tiled().define("7", u32::MAX), &["\"7\"", "i32"]);
    refused(tiled().define("scale", 1e300), &["\"scale\"", "f32"]);
    refused(tiled().define("scale", f32::NAN), &["NaN", "f32"]);
    refused(tiled().define("flip", 2), &["\"flip\"", "bool"]);
    refused(tiled().define("7", 1).define("offset", 2), &["\"7\"", "\"offset\"", "differ"]);
    refused(tiled().define("side", 0), &["\"k\"", "overrides' values"]);
    refused(tiled().define("side", 5000), &["\"k\"", "5000 threads"]);
    Ok(())
}

fn an_entry_point_that_cannot_run_fails_only_when_asked_for(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let source = Source::new().wgsl(
        "@group(0) @binding(0) var<storage, read_write> y: array<i32>;
        @group(0) @binding(1) var image: texture_2d<f32>;
        @id(3) override needed: i32;
        @compute @workgroup_size(1) fn unset() { y[0] = needed; }
        @compute @workgroup_size(1) fn textured() { y[0] = i32(textureDimensions(image).x); }
        @compute @workgroup_size(128, 128) fn wide() {}
        @fragment fn draw() -> @location(0) vec4<f32> { return vec4<f32>(); }
        @compute @workgroup_size(1) fn k() { y[0] = 1; }",
    );
    assert_eq!(run(&stream, source.clone())?, [1, 99, 99, 99]);
    let program = build(&device, source)?;
    fails(program.kernel("unset"), Build, &["\"unset\"", "no value", ".define(\"needed\""]);
    fails(program.kernel("textured"), Build, &["\"image\" at @group(0) @binding(1)"]);
    fails(program.kernel("wide"), Build, &["16384 threads"]);
    Ok(())
}

fn a_missing_feature_fails_only_the_entry_points_that_need_it(cx: &Context) -> Outcome {
    let (plain, stream) = shim::open(cx)?;
    let source = Source::new().wgsl(
        "enable f16;
        @group(0) @binding(0) var<storage, read_write> y: array<i32>;
        @group(0) @binding(1) var<storage, read_write> halves: array<f16>;
        @compute @workgroup_size(1) fn narrow() { halves[0] = 1h; }
        @compute @workgroup_size(1) fn k() { y[0] = 1; }",
    );
    assert_eq!(run(&stream, source.clone())?, [1, 99, 99, 99]);
    fails(build(&plain, source)?.kernel("narrow"), Build, &["f16"]);
    Ok(())
}

fn line_ends_and_a_byte_order_mark_change_nothing(cx: &Context) -> Outcome {
    let stream = cx.open()?.1;
    let saved = |text: &str| format!("\u{feff}{}", text.replace('\n', " // note\r\n"));
    let run = |text: &str| run(&stream, Source::new().wgsl(text).define("side", 2));
    assert_eq!(run(&saved(TILED))?, [0, 1, 99, 99]);
    // One mistake for the parser, and one for the validator.
    for (good, bad) in [("+ offset", "+ nothing"), ("storage, read_write", "storage")] {
        let text = TILED.replace(good, bad);
        let [clean, saved] = [text.replace('\n', " // note\n"), saved(&text)]
            .map(|text| run(&text).expect_err("it has a mistake").to_string());
        assert!(clean.contains("wgsl:") && clean == saved, "{clean}\n{saved:?}");
    }
    Ok(())
}
