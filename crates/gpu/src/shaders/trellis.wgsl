// EXL3's weights between their rotations. A block is two tiles of 16 by 16, each a circular stream of bits.

const TILE_WORDS = 2u * BLOCK_QUADS;

fn trellis_value(state: u32) -> u32 {
    let scrambled = state * MULTIPLIER + INCREMENT;
    var value: f32;
    if SUMS_BYTES {
        let factors = unpack2x16float(0xc9311eeeu);
        value = fma(f32(1024u + dot4U8Packed(scrambled, 0x01010101u)), factors.x, factors.y);
    } else {
        let pair = unpack2x16float((scrambled & 0x8fff8fffu) ^ 0x3b603b60u);
        value = pair.x + pair.y;
    }
    // Rounded to f16 by hand, since a driver's own conversion may truncate.
    let bits = bitcast<u32>(value);
    return (bits + 0xfffu + ((bits >> 13u) & 1u)) & 0xffffe000u;
}

fn load_block(panel: u32, block: u32, lane: u32) -> Block {
    let start = block_start(panel, block);
    var loaded: Block;
    for (var column = 0u; column < 32u; column++) {
        let tile = column / 16u * TILE_WORDS;
        let state = (lane % 8u * 4u + column % 8u / 2u) * 8u + lane / 8u * 4u + column / 8u % 2u * 2u + column % 2u;
        let bit = (state + 1u) * TILE_WORDS / 8u + 32u * TILE_WORDS - 16u;
        let high = word_at(start, tile + bit / 32u % TILE_WORDS);
        let low = word_at(start, tile + (bit / 32u + 1u) % TILE_WORDS);
        loaded.words[column] = trellis_value(((high << (bit % 32u)) | ((low >> 1u) >> (31u - bit % 32u))) >> 16u);
    }
    loaded.factors.x = 1.0;
    return loaded;
}
