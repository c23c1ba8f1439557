// Keeps one thread busy for `ticks`, and then notes the time.
void busy(ulong ticks, global ulong *stamp) {
#ifdef SHARED_CLOCK
    ulong start = __builtin_readcyclecounter(), now = start;
    while (now - start < ticks) now = __builtin_readcyclecounter();
    *stamp = now;
#else
    // With no clock, a tick is one step of a chain that the compiler cannot shorten.
    ulong x = ticks;
    for (ulong step = 0; step < ticks; step++) x = (x ^ (x >> 29)) * 0x9e3779b97f4a7c15UL + 1;
    *stamp = x;
#endif
}

// The last thread works, so that on a device with one core no other runs after it.
#define KERNEL(name) \
    kernel void name(ulong ticks, uint slot, global ulong *stamps) { \
        if (get_global_id(0) + 1 == get_global_size(0)) busy(ticks, stamps + slot); \
    }
