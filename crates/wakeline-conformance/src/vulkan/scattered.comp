// Kernels whose bindings are scattered, and whose sizes are specialisation constants. The three modules
// beside this file come from:
//   build() { glslangValidator --target-env $1 -DKERNEL_$2 -e $2 --source-entrypoint main -o $3 scattered.comp; }
//   build vulkan1.0 mix_in scattered_old.spv
//   build vulkan1.2 mix_in mix_in.spv && build vulkan1.2 textured textured.spv
//   spirv-link --target-env vulkan1.2 -o scattered_pair.spv mix_in.spv textured.spv
//   build vulkan1.1 tiled scattered_tiled.spv
#version 450

#if defined(KERNEL_mix_in)
layout(local_size_x = 1) in;
layout(set = 0, binding = 0) uniform First { uint a; uint b; };
layout(set = 0, binding = 3) buffer Spare { uint spare[]; };
layout(set = 0, binding = 7) readonly buffer From { uint x[]; };
layout(set = 2, binding = 1) buffer To { uint y[]; };
layout(set = 1, binding = 5) uniform Second { uint c; } second;
layout(push_constant) uniform Last { uint d; };

uint from_a_function() { return x[0]; }

void main() { y[0] = a; y[1] = b; y[2] = second.c; y[3] = d; y[4] = from_a_function(); }
#elif defined(KERNEL_tiled)
layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint SIDE = 1;
layout(constant_id = 1) const int OFFSET = 5;
layout(constant_id = 2) const float SCALE = 1.0;
layout(constant_id = 3) const bool FLIP = false;
layout(constant_id = 4) const uint ROWS = 1;
layout(binding = 0) buffer Whole { int whole[]; };
layout(binding = 0) buffer Real { float real[]; };
shared int tile[gl_WorkGroupSize.x * ROWS];

void main() {
    uint i = gl_LocalInvocationID.x;
    tile[i] = int(i) + OFFSET;
    barrier();
    whole[i] = tile[FLIP ? SIDE - 1 - i : i];
    if (i == 0) real[SIDE] = SCALE;
}
#else
layout(local_size_x = 1) in;
layout(binding = 0, r32ui) uniform uimage2D image;

void main() { imageStore(image, ivec2(0), uvec4(1)); }
#endif
