// mod.rs says what each kernel computes.

#define BLOCK 128
#define LANES 16
#define PAGE 16

// The sum, or the largest, of the block's values.
float reduce(local float *partial, float value, bool largest) {
    uint me = get_local_id(0);
    barrier(CLK_LOCAL_MEM_FENCE);
    partial[me] = value;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (me == 0) {
        for (uint i = 1; i < BLOCK; i++) value = largest ? fmax(value, partial[i]) : value + partial[i];
        partial[0] = value;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return partial[0];
}

float total(float4 parts) { return (parts.x + parts.y) + (parts.z + parts.w); }

kernel void embed(uint width, uint token, uint position,
                  global const float *tokens, global const float *positions, global float *x) {
    uint i = get_global_id(0);
    if (i < width) x[i] = tokens[token * width + i] + positions[position * width + i];
}

kernel void layer_norm(uint width, float epsilon,
                       global const float *gain, global const float *bias, global const float *x, global float *y) {
    local float partial[BLOCK];
    uint me = get_local_id(0);
    float sum = 0, squares = 0;
    for (uint i = me; i < width; i += BLOCK) sum += x[i];
    float mean = reduce(partial, sum, false) / width;
    for (uint i = me; i < width; i += BLOCK) squares += (x[i] - mean) * (x[i] - mean);
    float scale = rsqrt(reduce(partial, squares, false) / width + epsilon);
    for (uint i = me; i < width; i += BLOCK) y[i] = (x[i] - mean) * scale * gain[i] + bias[i];
}

kernel void linear(uint rows, uint columns,
                   global const float4 *weight, global const float *bias, global const float4 *x, global float *y) {
    local float4 partial[BLOCK];
    size_t me = get_local_id(0), row = get_global_id(0) / LANES, lane = me % LANES, quads = columns / 4;
    float4 sum = 0;
    if (row < rows) {
        // Each thread takes one stretch of the row. A driver on the CPU runs the threads in turn,
        // and so reads the weights in order.
        global const float4 *w = weight + row * quads;
        size_t i = lane * quads / LANES, end = (lane + 1) * quads / LANES;
        for (; i + 4 <= end; i += 4) {
            sum += (w[i] * x[i] + w[i + 1] * x[i + 1]) + (w[i + 2] * x[i + 2] + w[i + 3] * x[i + 3]);
        }
        for (; i < end; i++) sum += w[i] * x[i];
    }
    partial[me] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (row < rows && lane == 0) {
        float4 all = 0;
        for (uint i = 0; i < LANES; i++) all += partial[me + i];
        y[row] = total(all) + bias[row];
    }
}

kernel void append(uint width, uint position, uint offset,
                   global const uint *table, global const float *qkv, global float *pool) {
    uint i = get_global_id(0), keys = table[position / PAGE] + offset, values = keys + PAGE * width;
    if (i < width) {
        pool[keys + position % PAGE * width + i] = qkv[width + i];
        pool[values + i * PAGE + position % PAGE] = qkv[2 * width + i];
    }
}

kernel void score(uint width, uint head_size, uint len, uint offset,
                  global const uint *table, global const float4 *query, global const float4 *pool, global float *scores) {
    uint past = get_global_id(0), head = get_group_id(1), quads = head_size / 4;
    if (past < len) {
        uint key = (table[past / PAGE] + offset + past % PAGE * width) / 4;
        float4 sum = 0;
        for (uint i = head * quads; i < (head + 1) * quads; i++) sum += query[i] * pool[key + i];
        scores[head * len + past] = total(sum) * rsqrt((float)head_size);
    }
}

kernel void softmax(uint len, global float *scores) {
    local float partial[BLOCK];
    uint me = get_local_id(0);
    global float *row = scores + get_group_id(0) * len;
    float most = -FLT_MAX, sum = 0;
    for (uint i = me; i < len; i += BLOCK) most = fmax(most, row[i]);
    most = reduce(partial, most, true);
    for (uint i = me; i < len; i += BLOCK) sum += row[i] = exp(row[i] - most);
    sum = reduce(partial, sum, false);
    for (uint i = me; i < len; i += BLOCK) row[i] /= sum;
}

kernel void attend(uint width, uint head_size, uint len, uint offset,
                   global const uint *table, global const float *scores, global const float *pool, global float *y) {
    local float partial[BLOCK];
    uint me = get_local_id(0), row = get_global_id(0) / LANES, lane = me % LANES, head = row / head_size;
    float sum = 0;
    if (row < width) {
        for (uint i = lane; i < len; i += LANES) {
            sum += scores[head * len + i] * pool[table[i / PAGE] + offset + row * PAGE + i % PAGE];
        }
    }
    partial[me] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (row < width && lane == 0) {
        float all = 0;
        for (uint i = 0; i < LANES; i++) all += partial[me + i];
        y[row] = all;
    }
}

kernel void gelu(uint len, global float *x) {
    uint i = get_global_id(0);
    if (i < len) x[i] *= 0.5f + 0.5f * tanh(0.7978846f * (x[i] + 0.044715f * x[i] * x[i] * x[i]));
}

kernel void residual(uint len, global const float *change, global float *x) {
    uint i = get_global_id(0);
    if (i < len) x[i] += change[i];
}

kernel void argmax(uint len, global const float *x, global uint *index) {
    local uint leaders[BLOCK];
    uint me = get_local_id(0), best = 0;
    float most = x[0];
    for (uint i = me; i < len; i += BLOCK) {
        if (x[i] > most) best = i, most = x[i];
    }
    leaders[me] = best;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (me == 0) {
        for (uint i = 1; i < BLOCK; i++) {
            uint other = leaders[i];
            if (x[other] > x[best] || (x[other] == x[best] && other < best)) best = other;
        }
        *index = best;
    }
}
