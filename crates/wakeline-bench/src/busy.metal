#include <metal_stdlib>

// Keeps one thread busy for `ticks` steps of a chain that the compiler cannot shorten.
static ulong busy(ulong ticks) {
    ulong x = ticks;
    for (ulong step = 0; step < ticks; step++) x = (x ^ (x >> 29)) * 0x9e3779b97f4a7c15UL + 1;
    return x;
}

#define KERNEL(name) \
    kernel void name(constant ulong &ticks [[buffer(0)]], constant uint &slot [[buffer(1)]], \
                     device ulong *stamps [[buffer(2)]], uint id [[thread_position_in_grid]]) { \
        if (id == 0) stamps[slot] = busy(ticks); \
    }
