// The token embedding lookup, for tokens whose rows are in this bank. Each thread dequantizes one block.

struct EmbedParams {
    Format format;
    u32 blocks;
    View out;
    u32 first_token, tokens;
};

template <u32 BITS>
DEVICE void embed_floats(const Format& format, const Quad* panel, u32 block, u32 lane, float* out) {
    const float scale = float_scale(format, panel, block, lane);
    ROLLED
    for (u32 quad = 0; quad < BITS / 4; quad++) {
        const Quad four = load_constant(block_start(format, panel, block) + quad * LANES + lane);
        UNROLLED
        for (u32 i = 0; i < 128 / BITS; i++) *out++ = float_in<BITS>(four, i, format.type) * scale;
    }
}

DEVICE void embed_rows(const Launch& launch, const EmbedParams& params) {
    const u32 block = block_x() * THREADS + thread_index();
    const u32 token = row_at(launch, block_y()).token - params.first_token, lane = token % LANES;
    if (block >= params.blocks || token >= params.tokens) return;
    const Format& format = params.format;
    const Quad* panel = panel_at(launch, format, token / LANES);
    float* out = floats_of(launch, params.out, block_y()) + 32 * block;
    if (format.is_integer) {
        const Block weights = unpack<0>(format, load_stored<0>(format, panel, block, lane));
        UNROLLED
        for (u32 column = 0; column < 32; column++) {
            const u32 place = place_of_word(column / 4), half = column / 16;
            const float level = float((signed char)(weights.levels[place / 4].words[place % 4] >> column % 4 * 8));
            out[column] = fmaf(level, factor(weights.factors, 2 * half), factor(weights.factors, 2 * half + 1));
        }
    } else if (format.bits == 8) {
        embed_floats<8>(format, panel, block, lane, out);
    } else if (format.bits == 16) {
        embed_floats<16>(format, panel, block, lane, out);
    } else {
        embed_floats<32>(format, panel, block, lane, out);
    }
}
