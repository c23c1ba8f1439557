// For CUDA and HIP alike.

struct Image {
    const unsigned char *pixels;
    long long width, height, x, y;

    __device__ Image(const unsigned char *pixels, unsigned width, unsigned height)
        : pixels(pixels), width(width), height(height),
          x((long long)blockIdx.x * blockDim.x + threadIdx.x),
          y((long long)blockIdx.y * blockDim.y + threadIdx.y) {}

    __device__ bool has_pixel() const { return x < width && y < height; }

    // A pixel near this thread's, with the border pixel repeated.
    __device__ int at(int dx, int dy) const {
        long long column = x + dx < 0 || x + dx == width ? x : x + dx;
        long long row = y + dy < 0 || y + dy == height ? y : y + dy;
        return pixels[row * width + column];
    }

    __device__ int row(int dy) const { return at(-1, dy) + 2 * at(0, dy) + at(1, dy); }
    __device__ int column(int dx) const { return at(dx, -1) + 2 * at(dx, 0) + at(dx, 1); }
};

__device__ int distance(int a, int b) { return a < b ? b - a : a - b; }

extern "C" __global__ void blur(unsigned width, unsigned height, const unsigned char *in, unsigned char *out) {
    Image image(in, width, height);
    if (image.has_pixel()) {
        out[image.y * width + image.x] = (image.row(-1) + 2 * image.row(0) + image.row(1) + 8) >> 4;
    }
}

extern "C" __global__ void sobel(unsigned width, unsigned height, const unsigned char *in, unsigned char *out) {
    Image image(in, width, height);
    if (image.has_pixel()) {
        int sum = distance(image.column(1), image.column(-1)) + distance(image.row(1), image.row(-1));
        out[image.y * width + image.x] = sum < 255 ? sum : 255;
    }
}
