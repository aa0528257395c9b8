// All that the kernels ask of the GPU. `tests/cuda/hardware.h` gives the same names on a CPU.
// Every lane of a warp must take part in each shuffle, MMA and warp barrier.

#define DEVICE static __device__ __forceinline__
#define NOT_INLINED static __device__ __noinline__
#define SHARED __shared__

// `blocks` of them must fit an SM together, which bounds the registers.
#define KERNEL(name, threads, blocks, Params, ...)                                                                 \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const Launch launch, const Params params) { \
        __VA_ARGS__(launch, params);                                                                               \
    }

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 block_threads() { return blockDim.x; }
DEVICE u32 block_x() { return blockIdx.x; }
DEVICE u32 block_y() { return blockIdx.y; }
DEVICE u32 block_z() { return blockIdx.z; }

DEVICE Quad* dynamic_shared() {
    extern __shared__ Quad memory[];
    return memory;
}

DEVICE void sync_block() { __syncthreads(); }
DEVICE void sync_warp() { __syncwarp(); }
DEVICE void fence() { __threadfence(); }
DEVICE u32 atomic_add(u32* to, u32 value) { return atomicAdd(to, value); }
DEVICE u32 shuffle_xor(u32 value, u32 mask) { return __shfl_xor_sync(~0u, value, mask); }

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float value) { return __float_as_uint(value); }
// It ignores a NaN.
DEVICE float larger(float a, float b) { return fmaxf(a, b); }

// Of the low 16 bits.
DEVICE float from_half(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
    return value;
}

DEVICE u16 to_half(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// The low three bits of each of the selector's four nibbles pick one of the eight bytes.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) { return __byte_perm(low, high, selector); }

// For memory that no running kernel writes.
DEVICE u32 load_constant(const u32* from) { return __ldg(from); }
DEVICE u32 load_constant(const u16* from) { return __ldg(from); }
DEVICE Quad load_constant(const Quad* from) {
    const uint4 four = __ldg((const uint4*)from);
    return {{four.x, four.y, four.z, four.w}};
}

// From global to shared memory, by way of no register. It has arrived once this thread has waited.
DEVICE void start_copy(Quad* to, const Quad* from) {
    asm volatile(
        "{ .reg .u64 to, from; cvta.to.shared.u64 to, %0; cvta.to.global.u64 from, %1;"
        " cp.async.ca.shared.global [to], [from], 16; }" ::"l"(to),
        "l"(from)
        : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Adds the products of four pairs of signed bytes.
DEVICE u32 dot4(u32 a, u32 b, u32 sum) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
    return sum;
}

// The int8 MMAs add to a tile of 16 by 8 sums. With g = lane / 4 and t = lane % 4, a lane has rows g and g + 8 of A in
// `a0` and `a1`, column g of B, and the sums (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1). Its words hold
// bytes 4t to 4t + 3 of the first 16, and for a depth of 32 then of the second.
DEVICE void mma16(u32 (&sums)[4], u32 a0, u32 a1, u32 b) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
                 : "r"(a0), "r"(a1), "r"(b));
}

#define MMA32(types)                                                                                        \
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32." types                                             \
                 ".s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
                 : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])                               \
                 : "r"(a0.words[0]), "r"(a1.words[0]), "r"(a0.words[1]), "r"(a1.words[1]), "r"(b.words[0]), \
                   "r"(b.words[1]))

DEVICE void mma32(u32 (&sums)[4], Pair a0, Pair a1, Pair b) { MMA32("s8.s8"); }
// The bytes of A are unsigned.
DEVICE void mma32_unsigned(u32 (&sums)[4], Pair a0, Pair a1, Pair b) { MMA32("u8.s8"); }
