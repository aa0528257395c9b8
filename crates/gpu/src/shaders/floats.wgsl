// Float weights of 8, 16 or 32 bits. Those of 8 have scales.

fn load_block(panel: u32, block: u32, lane: u32) -> Block {
    var loaded: Block;
    for (var quad = 0u; quad < BITS / 4u; quad++) {
        let four = weights[block_start(panel, block) + quad * LANES + lane];
        for (var i = 0u; i < 128u / BITS; i++) {
            var bits = four[i * BITS / 32u] >> (i * BITS % 32u);
            if BITS == 8u { bits = bitcast<u32>(from_fp8(bits)); }
            if BITS == 16u { bits = bitcast<u32>(widened(bits)); }
            loaded.words[quad * (128u / BITS) + i] = bits;
        }
    }
    loaded.factors.x = 1.0;
    if BITS == 8u { loaded.factors.x = factor_at(group_start(panel, block), lane); }
    return loaded;
}
