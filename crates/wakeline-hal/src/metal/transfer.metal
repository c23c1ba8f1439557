// Copies what the blit encoder cannot. A tile counts in elements, and a grid of any size covers it.
#include <metal_stdlib>

struct Tile {
    ulong from, to, from_pitch, to_pitch, width, rows;
};

template <typename T>
static void copy_tile(device const T *from, device T *to, constant Tile &tile, uint2 at, uint2 grid) {
    for (ulong row = at.y; row < tile.rows; row += grid.y) {
        for (ulong x = at.x; x < tile.width; x += grid.x) {
            to[tile.to + row * tile.to_pitch + x] = from[tile.from + row * tile.from_pitch + x];
        }
    }
}

kernel void copy_bytes(device const uchar *from [[buffer(0)]], device uchar *to [[buffer(1)]],
                       constant Tile &tile [[buffer(2)]],
                       uint2 at [[thread_position_in_grid]], uint2 grid [[threads_per_grid]]) {
    copy_tile<uchar>(from, to, tile, at, grid);
}

kernel void copy_words(device const uint *from [[buffer(0)]], device uint *to [[buffer(1)]],
                       constant Tile &tile [[buffer(2)]],
                       uint2 at [[thread_position_in_grid]], uint2 grid [[threads_per_grid]]) {
    copy_tile<uint>(from, to, tile, at, grid);
}
