//! The kernels of the `cpu` back end. Each call does the work of one block.

use std::ops::Range;

use wakeline::{CpuArgs, CpuBlock, Source};

use super::{BLOCK, LANES, PAGE};

pub fn add_to(source: Source) -> Source {
    source
        .cpu("embed", embed)
        .cpu("layer_norm", layer_norm)
        .cpu("linear", linear)
        .cpu("append", append)
        .cpu("score", score)
        .cpu("softmax", softmax)
        .cpu("attend", attend)
        .cpu("gelu", gelu)
        .cpu("residual", residual)
        .cpu("argmax", argmax)
}

/// The first `N` arguments.
fn sizes<const N: usize>(args: &CpuArgs) -> [usize; N] {
    std::array::from_fn(|index| args.scalar::<u32>(index) as usize)
}

fn span(start: usize, len: usize) -> Range<usize> {
    start..start + len
}

/// The rows of a block that has [`LANES`] threads for each.
fn rows_of(block: &CpuBlock, rows: usize) -> Range<usize> {
    let threads = block.range_within(rows * LANES);
    threads.start / LANES..threads.end / LANES
}

/// Keeps many sums apart, which lets the compiler use vector instructions.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<32>(), b.as_chunks::<32>());
    let mut sums = [0.0; 32];
    for (a, b) in a.iter().zip(b) {
        for i in 0..32 {
            sums[i] += a[i] * b[i];
        }
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

fn embed(block: &CpuBlock, args: &CpuArgs) {
    let [width, token, position] = sizes(args);
    let tokens = args.read::<f32>(3, span(token * width, width));
    let positions = args.read::<f32>(4, span(position * width, width));
    let mine = block.range_within(width);
    // SAFETY: blocks write disjoint ranges.
    let x = unsafe { args.write::<f32>(5, mine.clone()) };
    x.iter_mut().zip(mine).for_each(|(x, i)| *x = tokens[i] + positions[i]);
}

fn layer_norm(_: &CpuBlock, args: &CpuArgs) {
    let ([width], epsilon) = (sizes(args), args.scalar::<f32>(1));
    let [gain, bias, x] = [2, 3, 4].map(|index| args.read::<f32>(index, ..width));
    let mean = x.iter().sum::<f32>() / width as f32;
    let variance = x.iter().map(|x| (x - mean) * (x - mean)).sum::<f32>() / width as f32;
    let scale = (variance + epsilon).sqrt().recip();
    // SAFETY: there is one block.
    let y = unsafe { args.write::<f32>(5, ..width) };
    y.iter_mut().enumerate().for_each(|(i, y)| *y = (x[i] - mean) * scale * gain[i] + bias[i]);
}

fn linear(block: &CpuBlock, args: &CpuArgs) {
    let [rows, columns] = sizes(args);
    let [weight, bias, x] = [2, 3, 4].map(|index| args.read::<f32>(index, ..));
    let mine = rows_of(block, rows);
    // SAFETY: blocks write disjoint rows.
    for (y, row) in unsafe { args.write::<f32>(5, mine.clone()) }.iter_mut().zip(mine) {
        *y = dot(&weight[span(row * columns, columns)], &x[..columns]) + bias[row];
    }
}

fn append(block: &CpuBlock, args: &CpuArgs) {
    let ([width, position, offset], qkv) = (sizes(args), args.read::<f32>(4, ..));
    let keys = args.read::<u32>(3, ..)[position / PAGE] as usize + offset;
    let (values, place) = (keys + PAGE * width, position % PAGE);
    for i in block.range_within(width) {
        // SAFETY: each `i` belongs to one block, and has its own element of the key and of the value.
        unsafe {
            args.write(5, span(keys + place * width + i, 1))[0] = qkv[width + i];
            args.write(5, span(values + i * PAGE + place, 1))[0] = qkv[2 * width + i];
        }
    }
}

fn score(block: &CpuBlock, args: &CpuArgs) {
    let ([width, head_size, len, offset], head) = (sizes(args), block.index()[1]);
    let (table, mine) = (args.read::<u32>(4, ..), block.range_within(len));
    let query = args.read(5, span(head * head_size, head_size));
    // SAFETY: blocks write disjoint ranges of their heads' rows.
    let scores = unsafe { args.write::<f32>(7, span(head * len + mine.start, mine.len())) };
    for (score, past) in scores.iter_mut().zip(mine) {
        let key = table[past / PAGE] as usize + offset + past % PAGE * width;
        // An untracked buffer counts as written, so `write` is the way to read it.
        // SAFETY: only this block uses this head of this key.
        let key = unsafe { args.write(6, span(key + head * head_size, head_size)) };
        *score = dot(query, key) / (head_size as f32).sqrt();
    }
}

fn softmax(block: &CpuBlock, args: &CpuArgs) {
    let [len] = sizes(args);
    // SAFETY: each block has its own row.
    let row = unsafe { args.write::<f32>(1, span(block.index()[0] * len, len)) };
    let most = row.iter().copied().fold(f32::MIN, f32::max);
    row.iter_mut().for_each(|x| *x = (*x - most).exp());
    let sum: f32 = row.iter().sum();
    row.iter_mut().for_each(|x| *x /= sum);
}

fn attend(block: &CpuBlock, args: &CpuArgs) {
    let [width, head_size, len, offset] = sizes(args);
    let (table, scores) = (args.read::<u32>(4, ..), args.read::<f32>(5, ..));
    let mine = rows_of(block, width);
    // Each row has a sum for each place in a page, which lets the compiler use vector instructions.
    let mut sums = [[0.0; PAGE]; BLOCK / LANES];
    for (page, first) in table.iter().zip((0..len).step_by(PAGE)) {
        let start = *page as usize + offset + mine.start * PAGE;
        // SAFETY: only this block uses these rows of the page's values.
        let values = unsafe { args.write::<f32>(6, span(start, mine.len() * PAGE)) };
        for ((sums, values), row) in sums.iter_mut().zip(values.chunks(PAGE)).zip(mine.clone()) {
            let scores = &scores[span(row / head_size * len + first, PAGE.min(len - first))];
            sums.iter_mut().zip(scores).zip(values).for_each(|((sum, a), b)| *sum += a * b);
        }
    }
    // SAFETY: blocks write disjoint rows.
    let y = unsafe { args.write::<f32>(7, mine) };
    y.iter_mut().zip(sums).for_each(|(y, sums)| *y = sums.iter().sum());
}

fn gelu(block: &CpuBlock, args: &CpuArgs) {
    let [len] = sizes(args);
    // SAFETY: blocks write disjoint ranges.
    for x in unsafe { args.write::<f32>(1, block.range_within(len)) } {
        *x *= 0.5 + 0.5 * (0.797_884_6 * (*x + 0.044_715 * x.powi(3))).tanh();
    }
}

fn residual(block: &CpuBlock, args: &CpuArgs) {
    let [len] = sizes(args);
    let change = args.read::<f32>(1, block.range_within(len));
    // SAFETY: blocks write disjoint ranges.
    let x = unsafe { args.write::<f32>(2, block.range_within(len)) };
    x.iter_mut().zip(change).for_each(|(x, change)| *x += change);
}

fn argmax(_: &CpuBlock, args: &CpuArgs) {
    let [len] = sizes(args);
    let x = args.read::<f32>(1, ..len);
    let larger = |best: (u32, f32), (i, x): (u32, &f32)| if *x > best.1 { (i, *x) } else { best };
    let (best, _) = (0..).zip(x).fold((0, x[0]), larger);
    // SAFETY: there is one block.
    unsafe { args.write::<u32>(2, ..1)[0] = best };
}
