// Keeps one thread busy for `ticks` steps of a chain that the compiler cannot shorten.
extern "C" __global__ void busy0(unsigned long long ticks, unsigned slot, unsigned long long *stamps) {
    if (blockIdx.x > 0) return;
    unsigned long long x = ticks;
    for (unsigned long long step = 0; step < ticks; step++) x = (x ^ (x >> 29)) * 0x9e3779b97f4a7c15ULL + 1;
    stamps[slot] = x;
}
