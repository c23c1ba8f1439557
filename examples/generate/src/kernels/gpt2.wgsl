// For Vulkan and Metal. mod.rs says what each kernel computes.
// A kernel's arguments are the bindings that it uses, so the numbers start again for each.

const BLOCK = 128u;
const LANES = 16u;
const PAGE = 16u;

var<workgroup> partial: array<f32, BLOCK>;

// The sum, or the largest, of the values of each `group` neighbouring threads.
fn reduce(me: u32, value: f32, group: u32, largest: bool) -> f32 {
    workgroupBarrier();
    partial[me] = value;
    workgroupBarrier();
    if me % group == 0u {
        var all = value;
        for (var i = me + 1u; i < me + group; i++) { all = select(all + partial[i], max(all, partial[i]), largest); }
        partial[me] = all;
    }
    workgroupBarrier();
    return partial[me - me % group];
}

struct Embed { width: u32, token: u32, position: u32 }
@group(0) @binding(0) var<storage> tokens: array<f32>;
@group(0) @binding(1) var<storage> positions: array<f32>;
@group(0) @binding(2) var<storage, read_write> embedded: array<f32>;
@group(0) @binding(3) var<uniform> e: Embed;

@compute @workgroup_size(BLOCK)
fn embed(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < e.width { embedded[id.x] = tokens[e.token * e.width + id.x] + positions[e.position * e.width + id.x]; }
}

struct Norm { width: u32, epsilon: f32 }
@group(0) @binding(0) var<storage> gain: array<f32>;
@group(0) @binding(1) var<storage> bias: array<f32>;
@group(0) @binding(2) var<storage> x: array<f32>;
@group(0) @binding(3) var<storage, read_write> y: array<f32>;
@group(0) @binding(4) var<uniform> n: Norm;

@compute @workgroup_size(BLOCK)
fn layer_norm(@builtin(local_invocation_index) me: u32) {
    var sum = 0.0;
    for (var i = me; i < n.width; i += BLOCK) { sum += x[i]; }
    let mean = reduce(me, sum, BLOCK, false) / f32(n.width);
    var squares = 0.0;
    for (var i = me; i < n.width; i += BLOCK) { squares += (x[i] - mean) * (x[i] - mean); }
    let scale = inverseSqrt(reduce(me, squares, BLOCK, false) / f32(n.width) + n.epsilon);
    for (var i = me; i < n.width; i += BLOCK) { y[i] = (x[i] - mean) * scale * gain[i] + bias[i]; }
}

// `bias` and `y` are as above.
struct Linear { rows: u32, columns: u32 }
@group(0) @binding(0) var<storage> weight: array<vec4<f32>>;
@group(0) @binding(2) var<storage> x4: array<vec4<f32>>;
@group(0) @binding(4) var<uniform> l: Linear;

@compute @workgroup_size(BLOCK)
fn linear(@builtin(global_invocation_id) id: vec3<u32>) {
    let row = id.x / LANES;
    let quads = l.columns / 4u;
    var sum = 0.0;
    if row < l.rows {
        for (var i = id.x % LANES; i < quads; i += LANES) { sum += dot(weight[row * quads + i], x4[i]); }
    }
    sum = reduce(id.x % BLOCK, sum, LANES, false);
    if row < l.rows && id.x % LANES == 0u { y[row] = sum + bias[row]; }
}

// For the three paged kernels.
@group(0) @binding(0) var<storage> table: array<u32>;

struct Append { width: u32, position: u32, offset: u32 }
@group(0) @binding(1) var<storage> qkv: array<f32>;
@group(0) @binding(2) var<storage, read_write> pool: array<f32>;
@group(0) @binding(3) var<uniform> p: Append;

@compute @workgroup_size(BLOCK)
fn append(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < p.width {
        let page = table[p.position / PAGE] + p.offset;
        pool[page + p.position % PAGE * p.width + id.x] = qkv[p.width + id.x];
        pool[page + (p.width + id.x) * PAGE + p.position % PAGE] = qkv[2u * p.width + id.x];
    }
}

struct Attention { width: u32, head_size: u32, len: u32, offset: u32 }
@group(0) @binding(1) var<storage> query: array<vec4<f32>>;
@group(0) @binding(2) var<storage> keys: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read_write> new_scores: array<f32>;
@group(0) @binding(4) var<uniform> a: Attention;

@compute @workgroup_size(BLOCK)
fn score(@builtin(global_invocation_id) id: vec3<u32>) {
    let quads = a.head_size / 4u;
    if id.x < a.len {
        let key = (table[id.x / PAGE] + a.offset + id.x % PAGE * a.width) / 4u;
        var sum = 0.0;
        for (var i = id.y * quads; i < (id.y + 1u) * quads; i++) { sum += dot(query[i], keys[key + i]); }
        new_scores[id.y * a.len + id.x] = sum * inverseSqrt(f32(a.head_size));
    }
}

// For the two kernels that work in place.
@group(0) @binding(0) var<storage, read_write> data: array<f32>;
@group(0) @binding(1) var<uniform> data_len: u32;

@compute @workgroup_size(BLOCK)
fn softmax(@builtin(workgroup_id) head: vec3<u32>, @builtin(local_invocation_index) me: u32) {
    let first = head.x * data_len + me;
    let end = (head.x + 1u) * data_len;
    var most = -3.4e38;
    for (var i = first; i < end; i += BLOCK) { most = max(most, data[i]); }
    most = reduce(me, most, BLOCK, true);
    var sum = 0.0;
    for (var i = first; i < end; i += BLOCK) { sum += exp(data[i] - most); }
    sum = reduce(me, sum, BLOCK, false);
    for (var i = first; i < end; i += BLOCK) { data[i] = exp(data[i] - most) / sum; }
}

@compute @workgroup_size(BLOCK)
fn gelu(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < data_len {
        let v = data[id.x];
        // Some drivers' tanh overflows on a large number.
        data[id.x] = v * (0.5 + 0.5 * tanh(clamp(0.7978846 * (v + 0.044715 * v * v * v), -10.0, 10.0)));
    }
}

// `table` and `a` are as for `score`.
@group(0) @binding(1) var<storage> scores: array<f32>;
@group(0) @binding(2) var<storage> values: array<f32>;
@group(0) @binding(3) var<storage, read_write> attended: array<f32>;

@compute @workgroup_size(BLOCK)
fn attend(@builtin(global_invocation_id) id: vec3<u32>) {
    let row = id.x / LANES;
    let head = row / a.head_size;
    var sum = 0.0;
    if row < a.width {
        for (var i = id.x % LANES; i < a.len; i += LANES) {
            sum += scores[head * a.len + i] * values[table[i / PAGE] + a.offset + row * PAGE + i % PAGE];
        }
    }
    sum = reduce(id.x % BLOCK, sum, LANES, false);
    if row < a.width && id.x % LANES == 0u { attended[row] = sum; }
}

// For `residual` and `argmax`.
@group(0) @binding(0) var<storage> input: array<f32>;
@group(0) @binding(1) var<storage, read_write> total: array<f32>;
@group(0) @binding(1) var<storage, read_write> index: u32;
@group(0) @binding(2) var<uniform> input_len: u32;

@compute @workgroup_size(BLOCK)
fn residual(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < input_len { total[id.x] += input[id.x]; }
}

var<workgroup> leaders: array<u32, BLOCK>;

@compute @workgroup_size(BLOCK)
fn argmax(@builtin(local_invocation_index) me: u32) {
    var best = 0u;
    for (var i = me; i < input_len; i += BLOCK) {
        if input[i] > input[best] { best = i; }
    }
    leaders[me] = best;
    workgroupBarrier();
    if me == 0u {
        for (var i = 1u; i < BLOCK; i++) {
            let other = leaders[i];
            if input[other] > input[best] || (input[other] == input[best] && other < best) { best = other; }
        }
        index = best;
    }
}
