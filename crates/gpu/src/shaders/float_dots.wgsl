// The same integer sums by f32 FMAs, for GPUs without packed dot products. A block's words are its levels as floats.
// Its sum is below 2^24, and so exact in any order.

const WORDS = 32u;
const INPUT_QUADS = 9u;

alias Sum = f32;

// Masks the bytes where they lie, since a shift costs such a GPU four FMAs.
fn set_levels(block: ptr<function, Block>, step: u32, four: u32) {
    let bytes = vec4<f32>(vec4(four ^ 0x80808080u) & vec4(0xffu, 0xff00u, 0xff0000u, 0xff000000u));
    let levels = fma(bytes, vec4(0x1p0f, 0x1p-8f, 0x1p-16f, 0x1p-24f), vec4(-128.0));
    for (var i = 0u; i < 4u; i++) { (*block).words[4u * step + i] = bitcast<u32>(levels[i]); }
}

fn levels_at(block: ptr<function, Block>, step: u32) -> vec4<f32> {
    var levels: vec4<f32>;
    for (var i = 0u; i < 4u; i++) { levels[i] = bitcast<f32>((*block).words[4u * step + i]); }
    return levels;
}

fn multiply_add(sum: Sum, weight: u32, input: u32) -> Sum {
    return fma(bitcast<f32>(weight), bitcast<f32>(input), sum);
}
