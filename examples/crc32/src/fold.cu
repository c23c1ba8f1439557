#define RUN 128u

// Each thread folds RUN words into one by Horner's rule. The first run is the short one.
extern "C" __global__ void fold(unsigned count, unsigned level, const unsigned *tables,
                                const unsigned *words, unsigned *folded) {
    unsigned id = blockIdx.x * blockDim.x + threadIdx.x, runs = (count + RUN - 1) / RUN;
    if (id < runs) {
        const unsigned *table = tables + level * 1024;
        unsigned end = count - (runs - 1 - id) * RUN, sum = 0;
        for (unsigned at = end < RUN ? 0 : end - RUN; at < end; at++) {
            sum = words[at] ^ table[sum & 255] ^ table[256 + (sum >> 8 & 255)] ^
                  table[512 + (sum >> 16 & 255)] ^ table[768 + (sum >> 24)];
        }
        folded[id] = sum;
    }
}
