kernel void nothing() {}

kernel void add(uint n, uint a, global const uint *x, global uint *y) {
    size_t i = get_global_id(0);
    if (i < n) y[i] = x[i] + a;
}

kernel void bump(uint n, global uint *y) {
    size_t i = get_global_id(0);
    if (i < n) y[i] += 1;
}

typedef struct { uint a, b, c; } Triple;

kernel void unpack(Triple t, uchar a, short b, ulong c, float d, global uint *y) {
    y[0] = t.a; y[1] = t.b; y[2] = t.c;
    y[3] = a; y[4] = (uint)(int)b; y[5] = (uint)(c >> 32); y[6] = as_uint(d);
}

kernel void locate(global uint *y) {
    size_t row = get_global_id(2) * get_global_size(1) + get_global_id(1);
    y[row * get_global_size(0) + get_global_id(0)] +=
        1 + get_group_id(0) + 10 * get_group_id(1) + 100 * get_group_id(2);
}

kernel void mirror(global uint *y, local uint *tile) {
    tile[get_local_id(0)] = y[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    y[get_global_id(0)] = tile[get_local_size(0) - 1 - get_local_id(0)];
}
