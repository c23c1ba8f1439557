//! The twins of the `generate` example's kernels.

use std::cell::Cell;

use super::Parameter::Pointer;
use super::kernels::{WORD, twin};
use super::{Launch, Twin};

/// The block size that the kernels are written for, and the threads that share a row.
const BLOCK: u32 = 128;
const LANES: usize = 16;
/// The tokens in a page of the KV pool.
const PAGE: usize = 16;

pub const ALL: &[Twin] = &[
    twin("embed", &[WORD, WORD, WORD, Pointer, Pointer, Pointer], embed),
    twin("layer_norm", &[WORD, WORD, Pointer, Pointer, Pointer, Pointer], layer_norm),
    twin("linear", &[WORD, WORD, Pointer, Pointer, Pointer, Pointer], linear),
    twin("append", &[WORD, WORD, WORD, Pointer, Pointer, Pointer], append),
    twin("score", &[WORD, WORD, WORD, WORD, Pointer, Pointer, Pointer, Pointer], score),
    twin("softmax", &[WORD, Pointer], softmax),
    twin("attend", &[WORD, WORD, WORD, WORD, Pointer, Pointer, Pointer, Pointer], attend),
    twin("gelu", &[WORD, Pointer], gelu),
    twin("residual", &[WORD, Pointer, Pointer], residual),
    twin("argmax", &[WORD, Pointer, Pointer], argmax),
];

/// The first `N` arguments. Every twin starts here, so the block is checked here too.
fn sizes<const N: usize>(launch: &Launch) -> [usize; N] {
    require!(launch.block == [BLOCK, 1, 1], "a block of {:?}, not of {BLOCK}", launch.block);
    std::array::from_fn(|index| launch.scalar::<u32>(index) as usize)
}

/// `len` floats of an argument, from `start` on.
fn floats(launch: &Launch, index: usize, start: usize, len: usize) -> &[Cell<f32>] {
    &launch.memory(index, start + len)[start..]
}

/// Where the page of the token at `position` starts in the pool, by the page table at `index`.
fn page_of(launch: &Launch, index: usize, position: usize) -> usize {
    launch.memory::<u32>(index, position / PAGE + 1)[position / PAGE].get() as usize
}

fn dot(a: &[Cell<f32>], b: &[Cell<f32>]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a.get() * b.get()).sum()
}

fn embed(launch: &Launch) {
    let ([width, token, position], n) = (sizes(launch), launch.threads_below(0, 0));
    let rows =
        floats(launch, 3, token * width, n).iter().zip(floats(launch, 4, position * width, n));
    floats(launch, 5, 0, n).iter().zip(rows).for_each(|(x, (a, b))| x.set(a.get() + b.get()));
}

fn layer_norm(launch: &Launch) {
    let ([width], epsilon) = (sizes(launch), launch.scalar::<f32>(1));
    let [gain, bias, x, y] = [2, 3, 4, 5].map(|index| floats(launch, index, 0, width));
    let mean = x.iter().map(Cell::get).sum::<f32>() / width as f32;
    let variance = x.iter().map(|x| (x.get() - mean).powi(2)).sum::<f32>() / width as f32;
    for (i, y) in y.iter().enumerate() {
        y.set((x[i].get() - mean) / (variance + epsilon).sqrt() * gain[i].get() + bias[i].get());
    }
}

fn linear(launch: &Launch) {
    let [rows, columns] = sizes(launch);
    require!(columns % 4 == 0, "{columns} columns, which are read four at a time");
    let rows = rows.min(launch.threads(0) / LANES);
    let (weight, x) = (floats(launch, 2, 0, rows * columns), floats(launch, 4, 0, columns));
    let [bias, y] = [3, 5].map(|index| floats(launch, index, 0, rows));
    for (row, weight) in weight.chunks(columns).enumerate() {
        y[row].set(dot(weight, x) + bias[row].get());
    }
}

fn append(launch: &Launch) {
    let [width, position, offset] = sizes(launch);
    let qkv = floats(launch, 4, 0, 3 * width);
    let layer = floats(launch, 5, page_of(launch, 3, position) + offset, 2 * PAGE * width);
    let (keys, values) = layer.split_at(PAGE * width);
    for i in 0..launch.threads_below(0, 0) {
        keys[position % PAGE * width + i].set(qkv[width + i].get());
        values[i * PAGE + position % PAGE].set(qkv[2 * width + i].get());
    }
}

fn score(launch: &Launch) {
    let [width, head_size, len, offset] = sizes(launch);
    require!(head_size % 4 == 0, "heads of {head_size}, which are read four at a time");
    for head in 0..launch.threads(1) {
        let query = floats(launch, 5, head * head_size, head_size);
        let scores = floats(launch, 7, head * len, launch.threads_below(0, 2));
        for (past, score) in scores.iter().enumerate() {
            let key = page_of(launch, 4, past) + offset + past % PAGE * width;
            require!(key.is_multiple_of(4), "a key at {key}, which is read four at a time");
            let key = floats(launch, 6, key + head * head_size, head_size);
            score.set(dot(query, key) / (head_size as f32).sqrt());
        }
    }
}

fn softmax(launch: &Launch) {
    let [len] = sizes(launch);
    for row in floats(launch, 1, 0, launch.grid[0] as usize * len).chunks(len) {
        let most = row.iter().map(Cell::get).fold(f32::MIN, f32::max);
        let sum: f32 = row.iter().map(|x| (x.get() - most).exp()).sum();
        row.iter().for_each(|x| x.update(|x| (x - most).exp() / sum));
    }
}

fn attend(launch: &Launch) {
    let [width, head_size, len, offset] = sizes(launch);
    for (row, y) in floats(launch, 7, 0, width.min(launch.threads(0) / LANES)).iter().enumerate() {
        let pages = floats(launch, 5, row / head_size * len, len).chunks(PAGE).enumerate();
        let sums = pages.map(|(page, scores)| {
            let values = page_of(launch, 4, page * PAGE) + offset + row * PAGE;
            dot(scores, floats(launch, 6, values, scores.len()))
        });
        y.set(sums.sum());
    }
}

fn gelu(launch: &Launch) {
    let [len] = sizes(launch);
    for x in floats(launch, 1, 0, len.min(launch.threads(0))) {
        x.update(|x| x * (0.5 + 0.5 * (0.797_884_6 * (x + 0.044_715 * x * x * x)).tanh()));
    }
}

fn residual(launch: &Launch) {
    let [len] = sizes(launch);
    let [change, x] = [1, 2].map(|index| floats(launch, index, 0, len.min(launch.threads(0))));
    x.iter().zip(change).for_each(|(x, change)| x.update(|x| x + change.get()));
}

fn argmax(launch: &Launch) {
    let [len] = sizes(launch);
    let x = floats(launch, 1, 0, len);
    let best = (0..len).fold(0, |best, i| if x[i].get() > x[best].get() { i } else { best });
    launch.memory(2, 1)[0].set(best as u32);
}
