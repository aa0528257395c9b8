// Packed weights, as `layout.rs` lays them out: panels of sixteen outputs, in blocks of 32 columns.

@group(0) @binding(3) var<storage, read> weights: array<vec4<u32>>;

const LANES = 16u;

// One output's weights, or one row's inputs, for 32 columns.
struct Block {
    words: array<u32, WORDS>,
    factors: vec4<f32>,
}

// The first parameter of every shader that reads weights. It is no constant, so that all shapes share a pipeline.
fn row_blocks() -> u32 {
    return params[0];
}

fn group_start(panel: u32, block: u32) -> u32 {
    return (panel * (row_blocks() / GROUP_BLOCKS) + block / GROUP_BLOCKS) * (HEADER_QUADS + GROUP_BLOCKS * BLOCK_QUADS);
}

fn block_start(panel: u32, block: u32) -> u32 {
    return group_start(panel, block) + HEADER_QUADS + block % GROUP_BLOCKS * BLOCK_QUADS;
}

fn word_at(quad: u32, index: u32) -> u32 {
    return weights[quad + index / 4u][index % 4u];
}

fn short_at(quad: u32, index: u32) -> u32 {
    return (word_at(quad, index / 2u) >> (index % 2u * 16u)) & 0xffffu;
}

fn widened(bits: u32) -> f32 {
    if IS_BF16 { return bitcast<f32>(bits << 16u); }
    return unpack2x16float(bits).x;
}

// A quantization group starts with its scales, and then any biases.
fn factor_at(quad: u32, index: u32) -> f32 {
    if IS_F32 { return bitcast<f32>(word_at(quad, index)); }
    return widened(short_at(quad, index));
}

fn from_fp8(byte: u32) -> f32 {
    return unpack2x16float(((byte & 0x80u) << 8u) | ((byte & 0x7fu) << 7u)).x * 256.0;
}
