// Unpacks block-quantized weights to small integers. A block's factors are each half's scale and bias.

const SUB_BLOCKS = select(1u, 2u, SUB_SCALES >= HALVES);
// Codes of 3, 5 and 6 bits keep their low bits as 2-bit or 4-bit codes do, and the rest in further words.
const LOW_BITS = select(select(2u, 4u, BITS >= 4u), 8u, BITS == 8u);
const HIGH_BITS = BITS - LOW_BITS;

fn level_of(code: u32) -> u32 {
    let is_odd = (code & 4u) != 0u;
    let four = select(select(TABLE.x, TABLE.y, is_odd), select(TABLE.z, TABLE.w, is_odd), code >= 8u);
    return (four >> (code % 4u * 8u)) & 255u;
}

fn signed_byte(word: u32, index: u32) -> f32 {
    return f32(extractBits(bitcast<i32>(word), 8u * index, 8u));
}

fn load_block(panel: u32, block: u32, lane: u32) -> Block {
    let start = block_start(panel, block);
    var stored: array<u32, 8>;
    for (var quad = 0u; quad < BITS / 4u; quad++) {
        let four = weights[start + quad * LANES + lane];
        for (var i = 0u; i < 4u; i++) { stored[4u * quad + i] = four[i]; }
    }
    for (var word = BITS / 4u * 4u; word < BITS; word++) { stored[word] = word_at(start, word * LANES + lane); }

    var loaded: Block;
    for (var word = 0u; word < 8u; word++) {
        var four = (stored[word * LOW_BITS / 8u] >> (word * LOW_BITS % 8u)) & (0x01010101u * ((1u << LOW_BITS) - 1u));
        if HIGH_BITS > 0u {
            let high = stored[LOW_BITS % 8u + word * HIGH_BITS / 8u] >> (word * HIGH_BITS % 8u);
            four |= (high & (0x01010101u * ((1u << HIGH_BITS) - 1u))) << LOW_BITS;
        }
        if BITS == 8u { four ^= 0x80808080u; }
        if HAS_TABLE {
            four = level_of(four & 15u) | (level_of((four >> 8u) & 15u) << 8u)
                | (level_of((four >> 16u) & 15u) << 16u) | (level_of(four >> 24u) << 24u);
        }
        set_levels(&loaded, word, four);
    }

    var outer = vec2(factor_at(group_start(panel, block), lane), 0.0);
    if HAS_BIASES { outer.y = factor_at(group_start(panel, block), LANES + lane); }
    var inner = vec4(1.0);
    if SUB_SCALES != 0u {
        let pair = short_at(start + BITS * LANES / 4u, lane);
        let bytes = vec2(signed_byte(pair, 0u), signed_byte(pair, 1u));
        switch SUB_SCALES {
            case WHOLE: { inner = bytes.xyxy; }
            case HALVES: { inner = vec4(bytes.x, 1.0, bytes.y, 1.0); }
            case FP8_HALVES: { inner = vec4(from_fp8(pair), 1.0, from_fp8(pair >> 8u), 1.0); }
            default: {
                inner = vec4<f32>((vec4(pair) >> vec4(0u, 4u, 8u, 12u)) & vec4(15u)) * vec4(1.0, -1.0, 1.0, -1.0);
            }
        }
    }
    loaded.factors = outer.xyxy * inner;
    return loaded;
}

// Adds a sub-block's exact sum to an output. `input` has the scale, the sum of the levels, and the sums of their
// halves. A float sum passes through an integer, so that no compiler folds the scale into it.
fn fold(total: f32, sum: Sum, sub_block: u32, weight: vec4<f32>, input: vec4<f32>) -> f32 {
    let levels = select(input.y, select(input.z, input.w, sub_block == 1u), SUB_BLOCKS == 2u);
    let factors = select(weight.xy, weight.zw, sub_block == 1u);
    var part = fma(-ZERO, levels, f32(i32(sum))) * factors.x;
    if HAS_BIASES { part = fma(factors.y, levels, part); }
    return fma(part, input.x, total);
}

// The four weights at a step of a block.
fn four_weights(block: ptr<function, Block>, step: u32) -> vec4<f32> {
    let factors = select((*block).factors.xy, (*block).factors.zw, step >= 4u);
    return fma(levels_at(block, step) - ZERO, vec4(factors.x), vec4(factors.y));
}
