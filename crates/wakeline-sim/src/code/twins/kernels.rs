//! One twin for each kernel that the crates ship. Each does what the launched threads would, so a
//! grid that is too small leaves the rest untouched.

use std::cell::Cell;
use std::hint::black_box;
use std::thread::sleep;
use std::time::Duration;

use super::Parameter::{Bytes, Pointer};
use super::{Launch, Parameter, Twin};

pub const WORD: Parameter = Bytes(4);

pub const ALL: &[Twin] = &[
    // The conformance suite.
    twin("nothing", &[], |_| ()),
    twin("add", &[WORD, WORD, Pointer, Pointer], add),
    twin("bump", &[WORD, Pointer], bump),
    twin("unpack", &[Bytes(12), Bytes(1), Bytes(2), Bytes(8), WORD, Pointer], unpack),
    twin("locate", &[Pointer], locate),
    twin("mirror", &[Pointer], mirror),
    twin("weave", &[WORD, Pointer], weave),
    // The examples.
    twin("blur", &[WORD, WORD, Pointer, Pointer], blur),
    twin("sobel", &[WORD, WORD, Pointer, Pointer], sobel),
    twin("scale", &[WORD, WORD, Pointer, Pointer], scale),
    twin("fold", &[WORD, WORD, Pointer, Pointer, Pointer], fold),
    // The benchmark.
    twin("busy", &[Bytes(8), WORD, Pointer], busy),
    // The simulator's own tests: it takes this many microseconds, and no CPU.
    twin("nap", &[WORD], |launch| sleep(Duration::from_micros(launch.scalar::<u32>(0).into()))),
];

pub const fn twin(name: &'static str, parameters: &'static [Parameter], run: fn(&Launch)) -> Twin {
    Twin { name, parameters, run }
}

fn add(launch: &Launch) {
    let (n, a) = (launch.threads_below(0, 0), launch.scalar::<u32>(1));
    let pairs = launch.memory::<u32>(2, n).iter().zip(launch.memory(3, n));
    pairs.for_each(|(x, y)| y.set(x.get().wrapping_add(a)));
}

fn bump(launch: &Launch) {
    let y = launch.memory::<u32>(1, launch.threads_below(0, 0));
    y.iter().for_each(|y| y.update(|y| y.wrapping_add(1)));
}

fn unpack(launch: &Launch) {
    let [a, b, c] = launch.scalar::<[u32; 3]>(0);
    let (byte, short) = (launch.scalar::<u8>(1).into(), launch.scalar::<i16>(2) as u32);
    let words = [a, b, c, byte, short, launch.scalar::<[u32; 2]>(3)[1], launch.scalar(4)];
    launch.memory(5, 7).iter().zip(words).for_each(|(y, word)| y.set(word));
}

fn locate(launch: &Launch) {
    let [width, height, depth] = [0, 1, 2].map(|side| launch.threads(side));
    for (index, cell) in launch.memory::<u32>(0, width * height * depth).iter().enumerate() {
        let thread = [index % width, index / width % height, index / width / height];
        let [x, y, z] = [0, 1, 2].map(|side| thread[side] as u32 / launch.block[side]);
        cell.update(|cell| cell.wrapping_add(1 + x + 10 * y + 100 * z));
    }
}

fn mirror(launch: &Launch) {
    let (block, shared) = (launch.block[0], launch.shared);
    require!(shared >= block * 4, "{shared} bytes of shared memory for {block} threads");
    for tile in launch.memory::<u32>(0, launch.threads(0)).chunks(block as usize) {
        tile.iter().zip(tile.iter().rev()).take(tile.len() / 2).for_each(|(a, b)| a.swap(b));
    }
}

fn weave(launch: &Launch) {
    let (block, shared, a) = (launch.block[0], launch.shared, launch.scalar::<u32>(0));
    require!(shared >= block * 12, "{shared} bytes of shared memory for {block} threads");
    for tile in launch.memory::<u32>(1, launch.threads(0)).chunks(block as usize) {
        let left = Vec::from_iter(tile.iter().zip(0..).map(|(y, own)| y.get() + a + own));
        tile.iter().zip(left.into_iter().rev()).for_each(|(y, sum)| y.set(sum));
    }
}

fn blur(launch: &Launch) {
    stencil(launch, |weigh| (weigh([[1, 2, 1], [2, 4, 2], [1, 2, 1]]) + 8) / 16);
}

fn sobel(launch: &Launch) {
    stencil(launch, |weigh| {
        let across = weigh([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]]);
        let down = weigh([[-1, -2, -1], [0, 0, 0], [1, 2, 1]]);
        (across.abs() + down.abs()).min(255)
    });
}

type Weights = [[i32; 3]; 3];

/// Sets each pixel from weighted sums of those around it, repeating the border.
fn stencil(launch: &Launch, pixel: fn(&dyn Fn(Weights) -> i32) -> i32) {
    let [width, height] = [0, 1].map(|index| launch.scalar::<u32>(index) as usize);
    let [input, output] = [2, 3].map(|index| launch.memory::<u8>(index, width * height));
    for y in 0..launch.threads_below(1, 1) {
        for x in 0..launch.threads_below(0, 0) {
            let term = |weights: Weights, (row, column): (usize, usize)| {
                let at = (y + row).clamp(1, height) * width + (x + column).clamp(1, width);
                weights[row][column] * i32::from(input[at - width - 1].get())
            };
            let weigh = |weights| (0..9).map(|cell| term(weights, (cell / 3, cell % 3))).sum();
            output[y * width + x].set(pixel(&weigh) as u8);
        }
    }
}

fn scale(launch: &Launch) {
    let (n, a) = (launch.threads_below(0, 0), launch.scalar::<f32>(1));
    let pairs = launch.memory::<f32>(2, n).iter().zip(launch.memory(3, n));
    pairs.for_each(|(x, y)| y.set(a * x.get()));
}

fn fold(launch: &Launch) {
    const RUN: usize = 128;
    let [count, level] = [0, 1].map(|index| launch.scalar::<u32>(index) as usize);
    let table = &launch.memory::<u32>(2, (level + 1) * 1024)[level * 1024..];
    let step = |sum: u32, word: &Cell<u32>| {
        let parts = table.chunks(256).zip(sum.to_le_bytes());
        parts.fold(word.get(), |sum, (part, byte)| sum ^ part[usize::from(byte)].get())
    };
    // The first run is the short one.
    let runs = launch.memory::<u32>(3, count).rchunks(RUN).rev();
    let folded = launch.memory(4, runs.len().min(launch.threads(0)));
    folded.iter().zip(runs).for_each(|(sum, run)| sum.set(run.iter().fold(0, step)));
}

fn busy(launch: &Launch) {
    let (ticks, slot) = (launch.scalar::<u64>(0), launch.scalar::<u32>(1) as usize);
    let step = |x: u64, _| (x ^ (x >> 29)).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(1);
    launch.memory(2, slot + 1)[slot].set(black_box((0..ticks).fold(ticks, step)));
}
