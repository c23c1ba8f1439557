// WGSL has no bytes, so four pixels share a word, and a thread changes its own with atomics.

struct Size { width: u32, height: u32 }
@group(0) @binding(0) var<storage> image: array<u32>;
@group(0) @binding(1) var<storage, read_write> out: array<atomic<u32>>;
@group(0) @binding(2) var<uniform> size: Size;

// A pixel near `at`, with the border pixel repeated.
fn near(at: vec2<u32>, dx: i32, dy: i32) -> i32 {
    let last = vec2<i32>(vec2<u32>(size.width, size.height)) - 1;
    let place = vec2<u32>(clamp(vec2<i32>(at) + vec2<i32>(dx, dy), vec2<i32>(0), last));
    let index: u32 = place.y * size.width + place.x;
    return i32(extractBits(image[index / 4u], index % 4u * 8u, 8u));
}

fn row(at: vec2<u32>, dy: i32) -> i32 {
    return near(at, -1, dy) + 2 * near(at, 0, dy) + near(at, 1, dy);
}

fn column(at: vec2<u32>, dx: i32) -> i32 {
    return near(at, dx, -1) + 2 * near(at, dx, 0) + near(at, dx, 1);
}

fn store(at: vec2<u32>, pixel: i32) {
    let index: u32 = at.y * size.width + at.x;
    let shift: u32 = index % 4u * 8u;
    let old: u32 = extractBits(atomicLoad(&out[index / 4u]), shift, 8u);
    atomicXor(&out[index / 4u], (old ^ u32(pixel)) << shift);
}

@compute @workgroup_size(64, 4)
fn blur(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < size.width && id.y < size.height {
        store(id.xy, (row(id.xy, -1) + 2 * row(id.xy, 0) + row(id.xy, 1) + 8) >> 4u);
    }
}

@compute @workgroup_size(64, 4)
fn sobel(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < size.width && id.y < size.height {
        let across: i32 = abs(column(id.xy, 1) - column(id.xy, -1));
        store(id.xy, min(255, across + abs(row(id.xy, 1) - row(id.xy, -1))));
    }
}
