// A pixel near (x, y), with the border pixel repeated.
int near(global const uchar *image, uint width, uint height, int dx, int dy) {
    long x = clamp((long)get_global_id(0) + dx, 0L, (long)width - 1);
    long y = clamp((long)get_global_id(1) + dy, 0L, (long)height - 1);
    return image[y * width + x];
}

#define AT(dx, dy) near(in, width, height, dx, dy)
#define ROW(dy) (AT(-1, dy) + 2 * AT(0, dy) + AT(1, dy))
#define COLUMN(dx) (AT(dx, -1) + 2 * AT(dx, 0) + AT(dx, 1))

kernel void blur(uint width, uint height, global const uchar *in, global uchar *out) {
    size_t x = get_global_id(0), y = get_global_id(1);
    if (x < width && y < height) {
        out[y * width + x] = (ROW(-1) + 2 * ROW(0) + ROW(1) + 8) >> 4;
    }
}

kernel void sobel(uint width, uint height, global const uchar *in, global uchar *out) {
    size_t x = get_global_id(0), y = get_global_id(1);
    if (x < width && y < height) {
        out[y * width + x] = min(255u, abs(COLUMN(1) - COLUMN(-1)) + abs(ROW(1) - ROW(-1)));
    }
}
