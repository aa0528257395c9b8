// Unpacks weights from `layout.rs`'s panels of sixteen outputs, in blocks of 32 columns.

constexpr u32 LANES = 16;

// The terms that a block adds to an output.
enum Terms : u32 { SCALED, BIASED, HALVED };
enum FloatType : u32 { F32, F16, BF16 };
enum SubScales : u32 { NO_SUB_SCALES, WHOLE, HALVES, FP8_HALVES, NIBBLE_HALVES };

// As `Layout::for_cuda` writes it.
struct Format {
    // Floats of 8 bits are FP8.
    u32 is_integer, bits;
    // Of float weights, or else of the scales.
    FloatType type;
    Terms terms;
    SubScales sub_scales;
    u32 has_biases;
    // The code whose level is zero.
    u32 zero;
    u32 has_table, table[4];
    u32 header_quads, block_quads, group_quads, panel_quads;
    // 2^24 over a group's blocks, rounded up.
    u32 group_reciprocal;
};

// One output's block as it lies in memory. The words that fill no quad come from index 4 on.
struct Stored {
    u32 words[8];
    u32 scale, bias, sub_scales;
};

// Signed bytes for 32 columns. Words 2t and 2t + 1 are word t of each half, so one load gives a lane its part of an
// MMA. A weight's factors are each half's scale and bias. An input's are its scale, and that times the sum of its
// levels, of their first half, and of their second.
struct Block {
    Quad levels[2];
    Quad factors;
};

DEVICE u32 place_of_word(u32 word) { return word % 4 * 2 + word / 4; }
DEVICE float factor(const Quad& factors, u32 index) { return as_float(factors.words[index]); }

DEVICE float widened(u32 bits, FloatType type) {
    return type == F16 ? from_half(bits) : as_float(type == BF16 ? bits << 16 : bits);
}

DEVICE float from_fp8(u32 byte) { return from_half((byte & 0x80) << 8 | (byte & 0x7f) << 7) * 256.0f; }

DEVICE const Quad* panel_at(const Launch& launch, const Format& format, u32 panel) {
    return launch.weights + u64(panel) * format.panel_quads;
}

DEVICE u32 group_of(const Format& format, u32 block) { return u32(u64(block) * format.group_reciprocal >> 24); }

DEVICE const Quad* block_start(const Format& format, const Quad* panel, u32 block) {
    return panel + ((group_of(format, block) + 1) * format.header_quads + block * format.block_quads);
}

// A quantization group starts with its scales, and then any biases.
DEVICE u32 group_factor(const Format& format, const Quad* panel, u32 block, u32 index) {
    const Quad* group = panel + group_of(format, block) * format.group_quads;
    return format.type == F32 ? load_constant((const u32*)group + index) : load_constant((const u16*)group + index);
}

// It only loads, so that several blocks can be on their way at once. `BITS` is zero if the format must be asked.
template <u32 BITS>
DEVICE Stored load_stored(const Format& format, const Quad* panel, u32 block, u32 lane) {
    const u32 bits = BITS ? BITS : format.bits;
    const Quad* start = block_start(format, panel, block);
    Stored stored = {};
    UNROLLED
    for (u32 quad = 0; quad < 2; quad++) {
        if (quad < bits / 4) {
            const Quad four = load_constant(start + quad * LANES + lane);
            UNROLLED
            for (u32 i = 0; i < 4; i++) stored.words[4 * quad + i] = four.words[i];
        }
    }
    UNROLLED
    for (u32 i = 0; i < 3; i++) {
        const u32 word = bits / 4 * 4 + i;
        if (word < bits) stored.words[4 + i] = load_constant((const u32*)start + word * LANES + lane);
    }
    stored.scale = group_factor(format, panel, block, lane);
    if (format.has_biases) stored.bias = group_factor(format, panel, block, LANES + lane);
    if (format.sub_scales) stored.sub_scales = load_constant((const u16*)(start + bits * LANES / 4) + lane);
    return stored;
}

// Codes of 3, 5 and 6 bits keep their low bits as 2-bit or 4-bit codes do, and the rest in further words.
template <u32 BITS>
DEVICE void unpack_codes(const Stored& stored, u32 (&codes)[8]) {
    constexpr u32 LOW = BITS == 8 ? 8 : BITS >= 4 ? 4 : 2, HIGH = BITS - LOW, FIRST = BITS < 4 ? 4 : 0;
    UNROLLED
    for (u32 word = 0; word < 8; word++) {
        codes[word] = stored.words[FIRST + word * LOW / 8] >> word * LOW % 8 & 0x01010101u * ((1 << LOW) - 1);
        if constexpr (HIGH > 0) {
            const u32 high = stored.words[FIRST + LOW + word * HIGH / 8] >> word * HIGH % 8;
            codes[word] |= (high & 0x01010101u * ((1 << HIGH) - 1)) << LOW;
        }
    }
}

DEVICE u32 look_up(const Format& format, u32 codes) {
    const u32 selector = pick_bytes(codes | codes >> 4, 0, 0x4420);
    const u32 low = pick_bytes(format.table[0], format.table[1], selector & 0x7777);
    const u32 high = pick_bytes(format.table[2], format.table[3], selector & 0x7777);
    return pick_bytes(low, high, 0x3210 | (selector & 0x8888) >> 1);
}

DEVICE Quad unpack_factors(const Format& format, const Stored& stored) {
    const float scale = widened(stored.scale, format.type), bias = widened(stored.bias, format.type);
    float factors[4] = {scale, bias, scale, bias};
    const u32 pair = stored.sub_scales;
    const float first = float((signed char)pair), second = float((signed char)(pair >> 8));
    if (format.sub_scales == NO_SUB_SCALES) {
        // Whole bytes are loaded less 128, which a bias makes good.
        if (format.has_biases) factors[1] = factors[3] = fmaf(scale, float(format.zero), bias);
    } else if (format.sub_scales == WHOLE) {
        factors[0] = factors[2] = scale * first;
        factors[1] = factors[3] = bias * second;
    } else if (format.sub_scales == HALVES) {
        factors[0] *= first, factors[2] *= second;
    } else if (format.sub_scales == FP8_HALVES) {
        factors[0] *= from_fp8(pair), factors[2] *= from_fp8(pair >> 8);
    } else {
        UNROLLED
        for (u32 i = 0; i < 4; i++) factors[i] *= float(pair >> 4 * i & 15) * (i % 2 ? -1.0f : 1.0f);
    }
    return {{as_bits(factors[0]), as_bits(factors[1]), as_bits(factors[2]), as_bits(factors[3])}};
}

template <u32 BITS>
DEVICE Block unpack(const Format& format, const Stored& stored) {
    u32 codes[8];
    switch (BITS ? BITS : format.bits) {
        case 2: unpack_codes<2>(stored, codes); break;
        case 3: unpack_codes<3>(stored, codes); break;
        case 4: unpack_codes<4>(stored, codes); break;
        case 5: unpack_codes<5>(stored, codes); break;
        case 6: unpack_codes<6>(stored, codes); break;
        default: unpack_codes<8>(stored, codes);
    }
    if (format.has_table) {
        UNROLLED
        for (u32& four : codes) four = look_up(format, four);
    } else {
        // Subtracts the zero from each byte, with no borrow between them.
        UNROLLED
        for (u32& four : codes) four = (four + (128 - format.zero) * 0x01010101u) ^ 0x80808080u;
    }
    Block block;
    UNROLLED
    for (u32 word = 0; word < 8; word++) {
        block.levels[place_of_word(word) / 4].words[place_of_word(word) % 4] = codes[word];
    }
    block.factors = unpack_factors(format, stored);
    return block;
}

// One of the float weights in a quad.
template <u32 BITS>
DEVICE float float_in(const Quad& quad, u32 index, FloatType type) {
    const u32 bits = quad.words[index * BITS / 32] >> index * BITS % 32;
    return BITS == 8 ? from_fp8(bits) : BITS == 16 ? widened(bits, type) : as_float(bits);
}

DEVICE float float_scale(const Format& format, const Quad* panel, u32 block, u32 lane) {
    return format.bits == 8 ? widened(group_factor(format, panel, block, lane), format.type) : 1.0f;
}
