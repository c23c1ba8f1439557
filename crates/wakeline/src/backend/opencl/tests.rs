//! The path that only a device with a coarse alignment takes.

use std::cell::Cell;

use crate::{Device, Grid, Pipeline, Result, SLICE_ALIGN, Source, block_on};

thread_local! {
    /// A device that this thread opens aligns its sub-buffers to at least this.
    pub static LEAST_ALIGN: Cell<usize> = const { Cell::new(1) };
}

const STEP: usize = SLICE_ALIGN / size_of::<u32>();
const ADD: &str = "kernel void add(global const uint *x, global uint *y) {
    y[get_global_id(0)] += x[get_global_id(0)]; }";

/// A pipeline's burst holds commands back, which must not reorder the copies around a launch.
#[test]
fn a_slice_where_no_sub_buffer_can_start_is_copied_in_and_out() -> Result<()> {
    LEAST_ALIGN.set(4 * SLICE_ALIGN);
    let Ok(device) = Device::open("opencl") else {
        eprintln!("skipped: there is no OpenCL device");
        return Ok(());
    };
    let add = block_on(device.build(Source::new().opencl(ADD)))?.kernel("add")?;
    let data = Vec::from_iter(0..6 * STEP as u32);
    let starts = [(1, 0), (0, 1), (3, 2), (4, 3), (1, 4)].map(|(x, y)| (x * STEP, y * STEP));
    let results =
        Pipeline::new(&device).map(futures::stream::iter(starts), move |lane, (from, to)| {
            let (add, data) = (add.clone(), data.clone());
            async move {
                let stream = lane.stream();
                let (x, mut y) = (stream.upload(&data)?, stream.upload(&data)?);
                let args = (x.slice(from..from + 8)?, y.slice_mut(to..to + 9)?);
                // SAFETY: both slices have an element for each thread.
                unsafe { stream.launch(&add, Grid::new(1, 8), args) }?;
                let mut expected = data.clone();
                (0..8).for_each(|at| expected[to + at] += data[from + at]);
                Result::<_>::Ok((stream.download(&y).await?, expected))
            }
        });
    let results: Vec<_> = block_on(futures::TryStreamExt::try_collect(results))?;
    assert_eq!(results.len(), starts.len());
    results.into_iter().for_each(|(got, expected)| assert_eq!(got, expected));
    Ok(())
}
