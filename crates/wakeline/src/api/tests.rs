//! Typed arguments against a kernel that counts its buffers and its scalars apart, as WGSL does.

use wakeline_hal::{KernelInfo, Number, Parameter};

use crate::{ArgList, Args, Device, ErrorKind, Result, Value};

/// Reads one buffer, writes another, and has the scalars `u32`, `vec3<f32>` and `f32`.
fn scale() -> KernelInfo {
    let buffer = |written, least| Parameter::Binding {
        written,
        least,
        empty: least == 0,
        most: 64,
        limit: "maxRange",
    };
    let member = |size, number| Parameter::Member { size, number, whole: 32 };
    KernelInfo {
        name: "scale".into(),
        params: Some(vec![
            buffer(false, 8),
            buffer(true, 0),
            member(4, Some(Number::Integer)),
            member(12, None),
            member(4, Some(Number::Float)),
        ]),
        declarations: Vec::new(),
        max_threads: 1,
        max_block: [1; 3],
        max_blocks: [1; 3],
        max_blocks_name: None,
        max_grid_threads: 1,
        linear_block: 1,
        fixed_block: None,
        shared: wakeline_hal::SharedMemory::up_to(0),
    }
}

#[test]
fn scalars_stand_anywhere_or_come_as_one_struct() -> Result<()> {
    let (scale, stream) = (scale(), Device::open("cpu")?.stream()?);
    let (x, mut y, tint) = (stream.zeros::<u32>(2)?, stream.zeros::<f32>(0)?, Value([0f32; 3]));
    (7u32, tint, 0.5f32, &x, &mut y).into_list().0.check_params(&scale)?;
    (&x, 7u32, &mut y, tint, 0.5f32).into_list().0.check_params(&scale)?;
    (&x, &mut y, Value([0u32; 8])).into_list().0.check_params(&scale)
}

#[test]
fn wrong_arguments_are_named() -> Result<()> {
    let (scale, stream) = (scale(), Device::open("cpu")?.stream()?);
    let (x, mut y) = (stream.zeros::<u32>(2)?, stream.zeros::<f32>(1)?);
    let (short, mut long) = (stream.zeros::<u32>(1)?, stream.zeros::<u8>(65)?);
    let tint = Value([0f32; 3]);
    let refused = |list: ArgList<'_>, words: &[&str]| {
        let error = list.0.check_params(&scale).expect_err("it should fail");
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
        assert!(
            words.iter().all(|word| error.to_string().contains(word)),
            "{error} lacks {words:?}"
        );
    };
    refused((1u32, &x, &mut y).into_list(), &["takes 5 arguments, not 3"]);
    refused((Value([0u32; 7]), &x, &mut y).into_list(), &["takes 5 arguments, not 3"]);
    refused((1u32, tint, 1f32, &x, &y).into_list(), &["argument 4", "&mut"]);
    refused((1u64, tint, 1f32, &x, &mut y).into_list(), &["argument 0", "4 bytes"]);
    refused((1u32, tint, 1, &x, &mut y).into_list(), &["argument 2", "float", "i32"]);
    refused((1f32, tint, 1f32, &x, &mut y).into_list(), &["argument 0", "integer", "f32"]);
    refused((1u32, tint, 1f32, &x, 1u32).into_list(), &["argument 4", "must be a buffer"]);
    refused((1u32, tint, &x, &mut y, &x).into_list(), &["argument 4", "must be a scalar"]);
    refused((1u32, tint, 1f32, &short, &mut y).into_list(), &["argument 3", "at least 8"]);
    refused((1u32, tint, 1f32, &long, &mut y).into_list(), &["65 bytes", "maxRange is 64"]);
    refused((1u32, tint, 1f32, &x, long.slice_mut(..7)?).into_list(), &["argument 4", "word"]);
    (1u32, tint, 1f32, long.slice(..9)?, &mut y).into_list().0.check_params(&scale)
}
