// How weights that are not integers are multiplied. A block's words are f32, and its first factor is their scale.

const WORDS = 32u;
const INPUT_QUADS = 8u;
const SUB_BLOCKS = 1u;

alias Sum = f32;

fn multiply_add(sum: Sum, weight: u32, input: u32) -> Sum {
    return fma(bitcast<f32>(weight), bitcast<f32>(input), sum);
}

fn fold(total: f32, sum: Sum, sub_block: u32, weight: vec4<f32>, input: vec4<f32>) -> f32 {
    return fma(sum, weight.x, total);
}

fn four_weights(block: ptr<function, Block>, step: u32) -> vec4<f32> {
    var four: vec4<f32>;
    for (var i = 0u; i < 4u; i++) { four[i] = bitcast<f32>((*block).words[4u * step + i]); }
    return four * (*block).factors.x;
}
