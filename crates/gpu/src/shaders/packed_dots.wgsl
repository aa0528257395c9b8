// Integer sums by packed dot products (DP4A). A block's words are four signed bytes each.

const WORDS = 8u;
const INPUT_QUADS = 3u;

alias Sum = i32;

fn set_levels(block: ptr<function, Block>, step: u32, four: u32) {
    (*block).words[step] = four;
}

fn levels_at(block: ptr<function, Block>, step: u32) -> vec4<f32> {
    return vec4<f32>(unpack4xI8((*block).words[step]));
}

fn multiply_add(sum: Sum, weight: u32, input: u32) -> Sum {
    return sum + dot4I8Packed(weight, input);
}
