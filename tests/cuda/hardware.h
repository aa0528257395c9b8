// The names of `kernels/hardware.cuh` on a CPU. The MMAs follow the PTX manual's "Matrix Fragments for mma.m16n8k32".
// They hold one reading of it, which only a card can prove.

#include <immintrin.h>

#include <cmath>
#include <vector>

#include "block.h"

#define DEVICE static inline
#define NOT_INLINED static
// Blocks run one at a time.
#define SHARED static

#define KERNEL(name, threads, blocks, Params, ...)                          \
    extern "C" void kernel_##name(const void* launch, const void* params) { \
        __VA_ARGS__(*(const Launch*)launch, *(const Params*)params);        \
    }

DEVICE u32 thread_index() { return running.thread; }
DEVICE u32 block_threads() { return running.threads; }
DEVICE u32 block_x() { return running.block[0]; }
DEVICE u32 block_y() { return running.block[1]; }
DEVICE u32 block_z() { return running.block[2]; }
DEVICE Quad* dynamic_shared() { return (Quad*)running.dynamic_shared; }

DEVICE void sync_block() { wait_at(Wait::Block); }
DEVICE void sync_warp() { wait_at(Wait::Warp); }
DEVICE void fence() {}
DEVICE u32 atomic_add(u32* to, u32 value) { return (*to += value) - value; }

DEVICE u32 shuffle_xor(u32 value, u32 mask) {
    return exchange(Wait::Shuffle, {{value}})[(running.thread ^ mask) % 32].words[0];
}

DEVICE float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 as_bits(float value) { return __builtin_bit_cast(u32, value); }
// PTX's max takes +0 over -0.
DEVICE float larger(float a, float b) { return a == b ? as_float(as_bits(a) & as_bits(b)) : a > b || b != b ? a : b; }
DEVICE float from_half(u32 bits) { return _cvtsh_ss(u16(bits)); }
DEVICE u16 to_half(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }

DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
    u32 picked = 0;
    for (u32 i = 0; i < 4; i++) picked |= u32(u8((u64(high) << 32 | low) >> 8 * (selector >> 4 * i & 7))) << 8 * i;
    return picked;
}

DEVICE u32 load_constant(const u32* from) { return *from; }
DEVICE u32 load_constant(const u16* from) { return *from; }
DEVICE Quad load_constant(const Quad* from) { return *from; }

// The target is spoiled until its thread waits.
static std::vector<std::pair<Quad*, const Quad*>> copies[1024];

DEVICE void start_copy(Quad* to, const Quad* from) {
    *to = {{~0u, ~0u, ~0u, ~0u}};
    copies[running.thread].emplace_back(to, from);
}

DEVICE void wait_for_copies() {
    for (const auto& [to, from] : copies[running.thread]) *to = *from;
    copies[running.thread].clear();
}

DEVICE u32 dot4(u32 a, u32 b, u32 sum) {
    for (u32 i = 0; i < 4; i++) sum += (signed char)(a >> 8 * i) * (signed char)(b >> 8 * i);
    return sum;
}

// A row of A or a column of B lies in four consecutive lanes, eight bytes in each.
template <bool IS_UNSIGNED>
__attribute__((noinline)) static void mma(u32 (&sums)[4], Pair a0, Pair a1, Pair b) {
    const Offer* lanes =
        exchange(Wait::Mma, {{a0.words[0], a0.words[1], a1.words[0], a1.words[1], b.words[0], b.words[1]}});
    const u32 g = running.thread % 32 / 4, t = running.thread % 4;
    for (u32 i = 0; i < 4; i++) {
        __m128i total = _mm_setzero_si128();
        for (u32 lane = 0; lane < 4; lane++) {
            const __m128i row = _mm_loadl_epi64((const __m128i*)(lanes[4 * g + lane].words + i / 2 * 2));
            const __m128i column = _mm_loadl_epi64((const __m128i*)(lanes[4 * (2 * t + i % 2) + lane].words + 4));
            total = _mm_add_epi32(total, _mm_madd_epi16(IS_UNSIGNED ? _mm_cvtepu8_epi16(row) : _mm_cvtepi8_epi16(row),
                                                        _mm_cvtepi8_epi16(column)));
        }
        total = _mm_hadd_epi32(total, total);
        sums[i] += _mm_cvtsi128_si32(_mm_hadd_epi32(total, total));
    }
}

DEVICE void mma16(u32 (&sums)[4], u32 a0, u32 a1, u32 b) { mma<false>(sums, {{a0}}, {{a1}}, {{b}}); }
DEVICE void mma32(u32 (&sums)[4], Pair a0, Pair a1, Pair b) { mma<false>(sums, a0, a1, b); }
DEVICE void mma32_unsigned(u32 (&sums)[4], Pair a0, Pair a1, Pair b) { mma<true>(sums, a0, a1, b); }
