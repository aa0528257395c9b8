// Arithmetic whose every rounding is IEEE's, so that all cards and the build for a CPU give the same bits.

constexpr u32 WARP = 32;
constexpr u32 NONE = ~0u;
// Stands in for minus infinity, whose difference from itself would be NaN.
constexpr float LOWEST = -1e30f;
constexpr float LOG2_E = 1.44269504f;
// 1.5 * 2^23. An integer below 2^22 that is added to its bits is added to its value, and the other way round.
constexpr float MAGIC = 12582912.0f;
constexpr u32 MAGIC_BITS = 0x4b400000;

DEVICE u32 least(u32 a, u32 b) { return a < b ? a : b; }
DEVICE u32 most(u32 a, u32 b) { return a > b ? a : b; }
DEVICE u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
DEVICE u32 magnitude_bits(float value) { return as_bits(value) & 0x7fffffff; }

// An integer sum that began at `MAGIC_BITS`. Many cards convert integers far more slowly than they subtract.
DEVICE float sum_as_float(u32 sum) { return as_float(sum) - MAGIC; }

// The low byte of `value * factor`, rounded to an integer.
DEVICE u32 level_of(float value, float factor) { return as_bits(fmaf(value, factor, MAGIC)) & 255; }

DEVICE u32 joined_bytes(u32 a, u32 b, u32 c, u32 d) { return a | b << 8 | c << 16 | d << 24; }

// Within 2e-7, by Taylor's series. It is exactly 1 at 0 and 0 below -126.5, and keeps a NaN.
DEVICE float power_of_two(float x) {
    x = x < -127.0f ? -127.0f : x > 126.0f ? 126.0f : x;
    const float shifted = x + MAGIC, rest = x - (shifted - MAGIC);
    float series = fmaf(1.54035304e-4f, rest, 1.33335581e-3f);
    series = fmaf(fmaf(fmaf(series, rest, 9.61812911e-3f), rest, 5.55041087e-2f), rest, 0.240226507f);
    return fmaf(fmaf(series, rest, 0.693147181f), rest, 1.0f) * as_float((as_bits(shifted) + 127) << 23);
}

DEVICE float exponential(float x) { return power_of_two(x * LOG2_E); }
DEVICE float sigmoid(float x) { return 1.0f / (1.0f + exponential(-x)); }

// The logarithm is a series for atanh.
DEVICE float softplus(float x) {
    const float small = exponential(-as_float(magnitude_bits(x))), z = small / (2.0f + small);
    float series = 0.0f;
    UNROLLED
    for (u32 term = 0; term < 8; term++) series = fmaf(series, z * z, 1.0f / float(15 - 2 * term));
    return larger(x, 0.0f) + 2.0f * z * series;
}

DEVICE float shuffle_xor(float value, u32 mask) { return as_float(shuffle_xor(as_bits(value), mask)); }

// Over each `LANES` neighbouring lanes, which all get the same bits.
template <u32 LANES, typename T>
DEVICE T sum_across(T value) {
    UNROLLED
    for (u32 mask = 1; mask < LANES; mask *= 2) value += shuffle_xor(value, mask);
    return value;
}

template <u32 LANES>
DEVICE u32 most_across(u32 value) {
    UNROLLED
    for (u32 mask = 1; mask < LANES; mask *= 2) value = most(value, shuffle_xor(value, mask));
    return value;
}

template <u32 LANES>
DEVICE float larger_across(float value) {
    UNROLLED
    for (u32 mask = 1; mask < LANES; mask *= 2) value = larger(value, shuffle_xor(value, mask));
    return value;
}
