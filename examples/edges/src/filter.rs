//! Finds edges on a device: a 3×3 binomial blur, then Sobel.

use image::GrayImage;
use wakeline::{CpuArgs, CpuBlock, Device, Grid, Kernel, Result, Source, Stream};

/// The WGSL fixes this size too. It shrinks for a device that allows less.
const BLOCK: [u32; 2] = [64, 4];

/// The two kernels, built for one device.
pub struct Filter {
    blur: Kernel,
    sobel: Kernel,
    block: [u32; 2],
}

impl Filter {
    /// Builds the kernels in the language that the device speaks.
    pub async fn build(device: &Device) -> Result<Self> {
        let source = Source::new()
            .cuda(include_str!("edges.cu"))
            .hip(include_str!("edges.cu"))
            .opencl(include_str!("edges.cl"))
            .wgsl(include_str!("edges.wgsl"))
            .cpu("blur", |block, args| {
                stencil(block, args, |rows| (weigh(rows.map(weigh)) + 8) >> 4);
            })
            .cpu("sobel", |block, args| {
                stencil(block, args, |rows| {
                    let gx = weigh(rows.map(|row| row[2] - row[0]));
                    let gy = weigh(rows[2]) - weigh(rows[0]);
                    (gx.abs() + gy.abs()).min(255)
                });
            });
        let program = device.build(source).await?;
        let (blur, sobel) = (program.kernel("blur")?, program.kernel("sobel")?);
        let block = block_within(blur.max_block_threads().min(sobel.max_block_threads()));
        Ok(Self { blur, sobel, block })
    }

    /// Uploads the image, runs both kernels and downloads the edges.
    pub async fn apply(&self, stream: &Stream, image: &GrayImage) -> Result<GrayImage> {
        let (width, height) = image.dimensions();
        let [across, down] = self.block;
        let grid = Grid::new([width.div_ceil(across), height.div_ceil(down)], self.block);
        let mut pixels = stream.upload(image.as_raw())?;
        let mut blurred = stream.zeros::<u8>(pixels.len())?;
        // SAFETY: both kernels take these types, and each thread writes its own pixel or none.
        unsafe {
            stream.launch(&self.blur, grid, (width, height, &pixels, &mut blurred))?;
            stream.launch(&self.sobel, grid, (width, height, &blurred, &mut pixels))?;
        }
        let edges = stream.download(&pixels).await?;
        Ok(GrayImage::from_raw(width, height, edges).expect("the size has not changed"))
    }
}

/// The shape of a block of at most `threads`. It loses rows before it loses width, as a row's
/// pixels lie side by side in memory.
pub fn block_within(threads: usize) -> [u32; 2] {
    let threads = threads.clamp(1, (BLOCK[0] * BLOCK[1]) as usize) as u32;
    let across = threads.min(BLOCK[0]);
    [across, threads / across]
}

fn weigh([a, b, c]: [i32; 3]) -> i32 {
    a + 2 * b + c
}

/// Sets each pixel of the block from the three rows of three around it, repeating the border.
fn stencil(block: &CpuBlock, args: &CpuArgs, pixel: impl Fn([[i32; 3]; 3]) -> i32) {
    let [width, height] = [0, 1].map(|index| args.scalar::<u32>(index) as usize);
    let around = |at: usize, len: usize| [at.saturating_sub(1), at, (at + 1).min(len - 1)];
    let (xs, [_, ys, _]) = (block.range_within(width), block.ranges());
    for y in ys.take_while(|y| *y < height) {
        let rows = around(y, height).map(|y| args.read::<u8>(2, y * width..(y + 1) * width));
        // SAFETY: each block writes only its own part of each row.
        let out = unsafe { args.write::<u8>(3, y * width + xs.start..y * width + xs.end) };
        for (x, out) in xs.clone().zip(out) {
            *out = pixel(rows.map(|row| around(x, width).map(|x| row[x].into()))) as u8;
        }
    }
}
