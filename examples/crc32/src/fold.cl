#define RUN 128u

// Each thread folds RUN words into one by Horner's rule. The first run is the short one.
kernel void fold(uint count, uint level, global const uint *tables, global const uint *words,
                 global uint *folded) {
    uint id = get_global_id(0), runs = (count + RUN - 1) / RUN;
    if (id < runs) {
        global const uint *table = tables + level * 1024;
        uint end = count - (runs - 1 - id) * RUN, sum = 0;
        for (uint at = max(end, RUN) - RUN; at < end; at++) {
            sum = words[at] ^ table[sum & 255] ^ table[256 + (sum >> 8 & 255)] ^
                  table[512 + (sum >> 16 & 255)] ^ table[768 + (sum >> 24)];
        }
        folded[id] = sum;
    }
}
