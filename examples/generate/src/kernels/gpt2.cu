// For CUDA and HIP alike. mod.rs says what each kernel computes.

#define BLOCK 128
#define LANES 16
#define PAGE 16

__device__ unsigned thread() { return blockIdx.x * BLOCK + threadIdx.x; }

// The sum, or the largest, of the values of each `group` neighbouring threads.
__device__ float reduce(float value, unsigned group, bool largest) {
    __shared__ float partial[BLOCK];
    unsigned me = threadIdx.x, lane = me % group;
    __syncthreads();
    partial[me] = value;
    for (unsigned step = group / 2; step > 0; step /= 2) {
        __syncthreads();
        if (lane < step) {
            float other = partial[me + step];
            partial[me] = largest ? fmaxf(partial[me], other) : partial[me] + other;
        }
    }
    __syncthreads();
    return partial[me - lane];
}

__device__ float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

extern "C" __global__ void embed(unsigned width, unsigned token, unsigned position,
                                 const float *tokens, const float *positions, float *x) {
    unsigned i = thread();
    if (i < width) x[i] = tokens[token * width + i] + positions[position * width + i];
}

extern "C" __global__ void layer_norm(unsigned width, float epsilon,
                                      const float *gain, const float *bias, const float *x, float *y) {
    float sum = 0, squares = 0;
    for (unsigned i = threadIdx.x; i < width; i += BLOCK) sum += x[i];
    float mean = reduce(sum, BLOCK, false) / width;
    for (unsigned i = threadIdx.x; i < width; i += BLOCK) squares += (x[i] - mean) * (x[i] - mean);
    float scale = rsqrtf(reduce(squares, BLOCK, false) / width + epsilon);
    for (unsigned i = threadIdx.x; i < width; i += BLOCK) y[i] = (x[i] - mean) * scale * gain[i] + bias[i];
}

extern "C" __global__ void linear(unsigned rows, unsigned columns,
                                  const float4 *weight, const float *bias, const float4 *x, float *y) {
    unsigned row = thread() / LANES, lane = thread() % LANES, quads = columns / 4;
    float sum = 0;
    if (row < rows) {
        for (unsigned i = lane; i < quads; i += LANES) sum += dot(weight[row * quads + i], x[i]);
    }
    sum = reduce(sum, LANES, false);
    if (row < rows && lane == 0) y[row] = sum + bias[row];
}

extern "C" __global__ void append(unsigned width, unsigned position, unsigned offset,
                                  const unsigned *table, const float *qkv, float *pool) {
    unsigned i = thread(), keys = table[position / PAGE] + offset, values = keys + PAGE * width;
    if (i < width) {
        pool[keys + position % PAGE * width + i] = qkv[width + i];
        pool[values + i * PAGE + position % PAGE] = qkv[2 * width + i];
    }
}

extern "C" __global__ void score(unsigned width, unsigned head_size, unsigned len, unsigned offset,
                                 const unsigned *table, const float4 *query, const float4 *pool, float *scores) {
    unsigned past = thread(), head = blockIdx.y, quads = head_size / 4;
    if (past < len) {
        unsigned key = (table[past / PAGE] + offset + past % PAGE * width) / 4;
        float sum = 0;
        for (unsigned i = head * quads; i < (head + 1) * quads; i++) sum += dot(query[i], pool[key + i]);
        scores[head * len + past] = sum * rsqrtf((float)head_size);
    }
}

extern "C" __global__ void softmax(unsigned len, float *scores) {
    float *row = scores + blockIdx.x * len, most = -3.4e38f, sum = 0;
    for (unsigned i = threadIdx.x; i < len; i += BLOCK) most = fmaxf(most, row[i]);
    most = reduce(most, BLOCK, true);
    for (unsigned i = threadIdx.x; i < len; i += BLOCK) sum += row[i] = expf(row[i] - most);
    sum = reduce(sum, BLOCK, false);
    for (unsigned i = threadIdx.x; i < len; i += BLOCK) row[i] /= sum;
}

extern "C" __global__ void attend(unsigned width, unsigned head_size, unsigned len, unsigned offset,
                                  const unsigned *table, const float *scores, const float *pool, float *y) {
    unsigned row = thread() / LANES, lane = thread() % LANES, head = row / head_size;
    float sum = 0;
    if (row < width) {
        for (unsigned i = lane; i < len; i += LANES) {
            sum += scores[head * len + i] * pool[table[i / PAGE] + offset + row * PAGE + i % PAGE];
        }
    }
    sum = reduce(sum, LANES, false);
    if (row < width && lane == 0) y[row] = sum;
}

extern "C" __global__ void gelu(unsigned len, float *x) {
    unsigned i = thread();
    if (i < len) x[i] *= 0.5f + 0.5f * tanhf(0.7978846f * (x[i] + 0.044715f * x[i] * x[i] * x[i]));
}

extern "C" __global__ void residual(unsigned len, const float *change, float *x) {
    unsigned i = thread();
    if (i < len) x[i] += change[i];
}

extern "C" __global__ void argmax(unsigned len, const float *x, unsigned *index) {
    __shared__ unsigned leaders[BLOCK];
    unsigned best = 0;
    float most = x[0];
    for (unsigned i = threadIdx.x; i < len; i += BLOCK) {
        if (x[i] > most) best = i, most = x[i];
    }
    leaders[threadIdx.x] = best;
    __syncthreads();
    if (threadIdx.x == 0) {
        for (unsigned i = 1; i < BLOCK; i++) {
            unsigned other = leaders[i];
            if (x[other] > x[best] || (x[other] == x[best] && other < best)) best = other;
        }
        *index = best;
    }
}
