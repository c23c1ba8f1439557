use std::sync::Arc;

use naga::valid::Capabilities;

use super::{Binding, Layout, Limit, Shader, ShaderLimits, compile};
use crate::{Argument, Backing, ErrorKind, Memory, Number, Parameter, Region, Result, Type};

const LIMITS: ShaderLimits = ShaderLimits {
    threads: Limit { name: "maxThreads", most: 256 },
    block: Limit { name: "maxSides", most: [256, 256, 4] },
    blocks: Limit { name: "maxBlocks", most: [65_535; 3] },
    shared: Limit { name: "maxShared", most: 1024 },
    buffers: Limit { name: "maxBuffers", most: 4 },
    buffer_bytes: Limit { name: "maxRange", most: 64 },
    scalar_bytes: Limit { name: "maxUniform", most: 64 },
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
    compile(text.as_bytes(), Capabilities::default(), &LIMITS)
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
    let Layout { block, buffers, scalars, scalar_bytes, .. } = &scale.layout;
    assert_eq!((*block, scale.info.fixed_block), ([32, 2, 1], Some([32, 2, 1])));
    let expected = [
        Binding { written: false, least: 8, with_one: 16, measured: false },
        Binding { written: true, least: 0, with_one: 4, measured: false },
    ];
    assert_eq!(buffers, &expected);
    let places: Vec<_> = scalars.iter().map(|member| (member.offset, member.size)).collect();
    assert_eq!((&*places, *scalar_bytes), (&[(0, 4), (16, 12), (28, 4)][..], 32));
    assert_eq!(second.module.entry_points.len(), 1);
    assert!(second.layout.buffers.iter().map(|it| (it.written, it.least)).eq([(false, 0); 2]));
    assert_eq!(second.layout.scalar_bytes, 0);
    Ok(())
}

/// The runtime's tests check arguments against this same list.
#[test]
fn the_parameters_are_the_buffers_and_then_the_scalars() -> Result<()> {
    let buffer = |written, least| Parameter::Binding {
        written,
        least,
        empty: least == 0,
        most: 64,
        limit: "maxRange",
    };
    let member = |size, number| Parameter::Member { size, number, whole: 32 };
    let expected = [
        buffer(false, 8),
        buffer(true, 0),
        member(4, Some(Number::Integer)),
        member(12, None),
        member(4, Some(Number::Float)),
    ];
    assert_eq!(shaders(SCALE)?.remove(0).info.params, Some(expected.into()));
    Ok(())
}

#[test]
fn scalars_are_packed_wherever_they_stand() -> Result<()> {
    struct Unallocated;
    impl Backing for Unallocated {
        fn memory(&self) -> Result<&dyn Memory> {
            unreachable!("packing reads no memory")
        }
    }
    fn scalar<T: bytemuck::Pod>(value: T) -> Argument {
        Argument::Scalar { bytes: bytemuck::bytes_of(&value).into(), of: Type::of::<T>() }
    }
    let buffer = |region| Argument::Buffer { region, element: Type::of::<u32>(), written: true };
    let x = || buffer(Some(Region { block: Arc::new(Unallocated), offset: 0, bytes: 8 }));
    let (scale, y, tint) = (shaders(SCALE)?.remove(0), || buffer(None), [1f32, 2., 3.]);
    let expected = [7, 0, 0, 0, 0x3f80_0000, 0x4000_0000, 0x4040_0000, 0x3f00_0000u32];
    let check = |args: &[Argument]| {
        let mut packed = [0u32; 8];
        scale.layout.pack(args, bytemuck::cast_slice_mut(&mut packed));
        assert_eq!(packed, expected);
        let sizes = Layout::regions(args).map(|region| region.map(|region| region.bytes));
        assert_eq!(Vec::from_iter(sizes), [Some(8), None]);
    };
    check(&[scalar(7u32), scalar(tint), scalar(0.5f32), x(), y()]);
    check(&[x(), scalar(7u32), y(), scalar(tint), scalar(0.5f32)]);
    check(&[x(), y(), scalar(expected)]);
    Ok(())
}

#[test]
fn diagnostics_show_the_line() {
    fails(shaders("fn f() {\r\n\r\n  let a = nope; }"), ErrorKind::Build, &["nope", "wgsl:3"]);
    let invalid = "@group(0) @binding(0) var<storage> x: u32;\nfn f() { x = 1u; }";
    fails(shaders(invalid), ErrorKind::Build, &["wgsl:2"]);
    fails(shaders("var<private> x: f64;"), ErrorKind::Build, &["f64"]);
}

#[test]
fn kernels_that_cannot_be_bound_or_run_are_refused() {
    let refused = |globals: &str, size: &str, body: &str, words: &[&str]| {
        let text = format!("{globals} @compute @workgroup_size({size}) fn k() {{ {body} }}");
        fails(shaders(&text), ErrorKind::Build, &[&["\"k\""], words].concat());
    };
    let at = |binding: u32, rest: &str| format!("@group(0) @binding({binding}) var{rest};");
    let (a, both) = ("_ = &a;", "_ = &a; _ = &b;");
    refused("@group(1) @binding(0) var<storage> a: u32;", "1", a, &["\"a\"", "@group(0)"]);
    refused(&(at(0, "<uniform> a: u32") + &at(1, "<uniform> b: u32")), "1", both, &["second"]);
    refused(&(at(0, "<uniform> a: u32") + &at(1, "<storage> b: u32")), "1", both, &["after"]);
    refused(&at(0, " a: texture_2d<f32>"), "1", "_ = textureDimensions(a);", &["storage"]);
    refused(&at(4, "<storage> a: u32"), "1", a, &["5 buffers", "maxBuffers is 4"]);
    refused(&at(4_000_000_000, "<storage> a: u32"), "1", a, &["limit"]);
    refused(&at(0, "<uniform> a: array<vec4<u32>, 5>"), "1", a, &["80 bytes", "maxUniform"]);
    refused("var<workgroup> a: array<u32, 257>;", "1", "a[0] = 1u;", &["maxShared is 1024"]);
    refused("", "32, 16", "", &["512 threads", "maxThreads is 256"]);
    refused("", "1, 1, 8", "", &["maxSides"]);
    refused("override side: u32;", "side", "", &["default", "side"]);
}
