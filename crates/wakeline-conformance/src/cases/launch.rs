//! Kernels get their grids and arguments.

use wakeline::{ArgList, Value};

use super::prelude::*;

cases! {
    EachMode => [a_linear_grid_covers_every_element, threads_share_a_kernel_without_mixing_arguments],
    Once => [
        grids_of_one_to_three_dimensions_run_each_thread_once,
        structs_and_scalars_arrive_from_a_tuple_or_a_list,
        a_block_shares_memory,
    ],
}

fn a_linear_grid_covers_every_element(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let kernels = Kernels::build(&device)?;
    for len in [1, 255, 1024, 1025, 10_007] {
        let (x, mut y) = (stream.upload(&Vec::from_iter(0..len))?, stream.zeros(len as usize)?);
        kernels.add(&stream, 5, &x, &mut y)?;
        assert!(read(&stream, &y)?.into_iter().eq(5..len + 5), "with {len} elements");
    }
    Ok(())
}

fn threads_share_a_kernel_without_mixing_arguments(cx: &Context) -> Outcome {
    let (device, shared) = cx.open()?;
    let (kernels, x) = (Kernels::build(&device)?, shared.zeros(8)?);
    on_threads(4, |id| {
        let own = device.stream()?;
        for a in id * 1000..id * 1000 + 50 {
            let stream = if a % 2 == 0 { &own } else { &shared };
            let mut y = stream.zeros(8)?;
            kernels.add(stream, a, &x, &mut y)?;
            assert_eq!(read(stream, &y)?, [a; 8]);
        }
        Ok(())
    })
}

fn grids_of_one_to_three_dimensions_run_each_thread_once(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let kernels = Kernels::build(&device)?;
    for (grid, blocks, block) in [
        (Grid::new(5, 4), [5, 1, 1], [4, 1, 1]),
        (Grid::new([3, 2], [4, 1]), [3, 2, 1], [4, 1, 1]),
        (Grid::new((3, 2, 4), (2, 3, 2)), [3, 2, 4], [2, 3, 2]),
    ] {
        let [width, height, depth] = [0, 1, 2].map(|side| blocks[side] * block[side]);
        let mut y = stream.zeros::<u32>(width * height * depth)?;
        let own_kernel = kernels.are_wgsl() && block == [2, 3, 2];
        let locate = kernels.get(if own_kernel { "locate_2_3_2" } else { "locate" });
        // SAFETY: the buffer has an element for each thread.
        unsafe { stream.launch(&locate, grid, (&mut y,)) }?;
        let expected = (0..y.len()).map(|i| {
            let (x, y, z) = (i % width, i / width % height, i / width / height);
            (1 + x / block[0] + 10 * (y / block[1]) + 100 * (z / block[2])) as u32
        });
        assert_eq!(read(&stream, &y)?, Vec::from_iter(expected), "{grid:?}");
    }
    Ok(())
}

fn structs_and_scalars_arrive_from_a_tuple_or_a_list(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let kernels = Kernels::build(&device)?;
    let (unpack, one, long) = (kernels.get("unpack"), Grid::new(1, 1), 6u64 << 32);
    let (mut a, mut b) = (stream.zeros::<u32>(7)?, stream.zeros::<u32>(7)?);
    let triple = Value([1u32, 2, 3]);
    let mut list = ArgList::new();
    // SAFETY: the types match, and one thread writes seven elements.
    unsafe {
        if kernels.are_wgsl() {
            stream.launch(&unpack, one, (triple, 4u32, -5i32, long, 0.5f32, &mut a))?;
            list.push(triple).push(4u32).push(-5i32);
        } else {
            stream.launch(&unpack, one, (triple, 4u8, -5i16, long, 0.5f32, &mut a))?;
            list.push(triple).push(4u8).push(-5i16);
        }
        list.push(long).push(0.5f32).push(&mut b);
        stream.launch(&unpack, one, list)?;
    }
    let expected = [1, 2, 3, 4, -5i32 as u32, 6, 0.5f32.to_bits()];
    assert_eq!([read(&stream, &a)?, read(&stream, &b)?], [expected; 2]);
    Ok(())
}

fn a_block_shares_memory(cx: &Context) -> Outcome {
    let (device, stream) = cx.open()?;
    let mirror = Kernels::build(&device)?.get("mirror");
    let mut y = stream.upload(&Vec::from_iter(0..48u32))?;
    // SAFETY: each thread has an element and a word of shared memory.
    unsafe { stream.launch(&mirror, Grid::new(3, 16).shared(64), (&mut y,)) }?;
    assert_eq!(read(&stream, &y)?, Vec::from_iter((0..48).map(|i| i ^ 15)));
    Ok(())
}
