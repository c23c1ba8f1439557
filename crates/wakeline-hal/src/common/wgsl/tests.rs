use naga::valid::Capabilities;

use super::{Shader, ShaderLimits, Storage, compile};
use crate::{ErrorKind, Limit, Result};

const LIMITS: ShaderLimits = ShaderLimits {
    threads: Limit { name: "maxThreads", most: 256 },
    block: Limit { name: "maxSides", most: [256, 256, 4] },
    blocks: Limit { name: "maxBlocks", most: [65_535; 3] },
    shared: Limit { name: "maxShared", most: 1024 },
    buffers: Limit { name: "maxBuffers", most: 4 },
    buffer_bytes: Limit { name: "maxRange", most: 64 },
    uniforms: Limit { name: "maxUniforms", most: 2 },
    bindings: Limit { name: "maxBindings", most: 5 },
    uniform_bytes: Limit { name: "maxUniform", most: 64 },
    value_bytes: Limit { name: "maxValue", most: 64 },
    pushed_bytes: Limit { name: "maxPushed", most: 0 },
    uniform_align: 16,
};

const SCALE: &str = "
    struct Scalars { n: u32, tint: vec3<f32>, a: f32 }
    struct Counted { count: u32, items: array<vec2<u32>> }
    @group(0) @binding(0) var<storage, read_write> x: Counted;
    @group(0) @binding(1) var<storage, read_write> y: array<f32>;
    @group(0) @binding(2) var<uniform> s: Scalars;
    override side = 32u;
    @compute @workgroup_size(side, 2) fn scale() { y[s.n] = s.a * f32(x.count); }
    @compute @workgroup_size(1) fn second() { _ = &y; }";

fn shaders(text: &str) -> Result<Vec<Shader>> {
    let all = compile(text.as_bytes(), &Default::default(), Capabilities::default(), &LIMITS)?;
    all.into_iter().map(|(_, shader)| shader).collect()
}

#[track_caller]
fn fails<T>(result: Result<T>, kind: ErrorKind, words: &[&str]) {
    let error = result.err().expect("it should fail");
    assert_eq!(error.kind(), kind, "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error} lacks {words:?}");
}

#[test]
fn each_entry_point_has_the_bindings_that_it_uses() -> Result<()> {
    let [scale, second] = &shaders(SCALE)?[..] else { panic!("there are two kernels") };
    assert_eq!(scale.layout.kernel_info().fixed_block, Some([32, 2, 1]));
    let expected = [
        Storage { written: false, least: 8, with_one: 16, measured: false },
        Storage { written: true, least: 0, with_one: 4, measured: false },
    ];
    assert_eq!(scale.layout.buffers, expected);
    let [uniform] = scale.layout.uniforms() else { panic!("there is one uniform") };
    let places = Vec::from_iter(uniform.fields.iter().map(|field| (field.offset, field.size)));
    assert_eq!((&*places, uniform.bytes), (&[(0, 4), (16, 12), (28, 4)][..], 32));
    assert_eq!(second.module.entry_points.len(), 1);
    assert!(second.layout.buffers.iter().map(|it| (it.written, it.least)).eq([(false, 0)]));
    assert!(second.layout.uniforms().is_empty());
    Ok(())
}

#[test]
fn a_huge_binding_number_is_only_a_gap() -> Result<()> {
    let text = "@group(4000000000) @binding(0) var<storage> a: u32;
        @group(0) @binding(4000000000) var<storage> b: u32;
        @compute @workgroup_size(1) fn both() { _ = a + b; }
        @compute @workgroup_size(1) fn one() { _ = b; }";
    for (shader, buffers) in shaders(text)?.iter().zip([2, 1]) {
        let bindings = shader.layout.kernel_info().bindings.expect("it is WGSL");
        assert!(bindings.numbered.is_none() && bindings.used.buffers.len() == buffers);
    }
    Ok(())
}

#[test]
fn diagnostics_show_the_line() {
    fails(shaders("fn f() {\r\n\r\n  let a = nope; }"), ErrorKind::Build, &["nope", "wgsl:3"]);
    let invalid = "@group(0) @binding(0) var<storage> x: u32;\nfn f() { x = 1u; }";
    fails(shaders(invalid), ErrorKind::Build, &["wgsl:2"]);
    fails(
        shaders("var<private> x: f64; @compute @workgroup_size(1) fn k() { _ = x; }"),
        ErrorKind::Build,
        &["f64"],
    );
}

#[test]
fn kernels_that_cannot_be_bound_or_run_are_refused() {
    let refused = |globals: &str, size: &str, body: &str, words: &[&str]| {
        let text = format!("{globals} @compute @workgroup_size({size}) fn k() {{ {body} }}");
        fails(shaders(&text), ErrorKind::Build, &[&["\"k\""], words].concat());
    };
    let at = |binding: u32, rest: &str| format!("@group(0) @binding({binding}) var{rest};");
    let many = |buffers: u32, uniforms: u32, words: &[&str]| {
        let space = |n| if n < buffers { "storage" } else { "uniform" };
        let all = 0..buffers + uniforms;
        let globals = all.clone().map(|n| at(n, &format!("<{}> a{n}: u32", space(n))));
        let body = String::from_iter(all.map(|n| format!("_ = a{n};")));
        refused(&String::from_iter(globals), "1", &body, words);
    };
    many(5, 0, &["5 buffers", "maxBuffers is 4"]);
    many(0, 3, &["3 uniforms", "maxUniforms is 2"]);
    many(4, 2, &["6 bindings", "maxBindings is 5"]);
    let a = "_ = &a;";
    refused(&at(0, " a: texture_2d<f32>"), "1", "_ = textureDimensions(a);", &["storage"]);
    refused(&at(0, "<uniform> a: array<vec4<u32>, 5>"), "1", a, &["80 bytes", "maxUniform"]);
    refused("var<workgroup> a: array<u32, 257>;", "1", "a[0] = 1u;", &["maxShared is 1024"]);
    refused("", "32, 16", "", &["512 threads", "maxThreads is 256"]);
    refused("", "1, 1, 8", "", &["maxSides"]);
    refused("override side: u32;", "side", "", &["default", "side"]);
}
