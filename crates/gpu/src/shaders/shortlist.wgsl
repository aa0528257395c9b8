// Finds a row's likeliest tokens, so that its logits need not all be read back. Tokens go round-robin to buckets.
// A thread writes one bucket's three largest logits, each after its token. A logit that is not finite makes the third
// one infinite.

const BUCKETS_AT = 4u;
const INFINITY = 0x7f800000u;

// Integers that sort as floats do. It is its own inverse.
fn ordered(bits: i32) -> i32 {
    return select(bits, bits ^ 0x7fffffff, bits < 0);
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= params[BUCKETS_AT] { return; }
    var best = vec3(ordered(bitcast<i32>(INFINITY | 0x80000000u)));
    var tokens = vec3(0u);
    var is_finite = true;
    for (var token = id.x; token < tables[SHORTLISTED_AT]; token += params[BUCKETS_AT]) {
        let bits = values[cell(view(0u), id.y, token)];
        is_finite = is_finite && (bits & INFINITY) != INFINITY;
        let logit = ordered(bitcast<i32>(bits));
        // An insertion: each place that it beats takes it, or else the place before.
        let beats = vec3(logit) > best;
        let moves = vec3(false, beats.xy);
        best = select(best, select(vec3(logit), best.xxy, moves), beats);
        tokens = select(tokens, select(vec3(token), tokens.xxy, moves), beats);
    }
    if !is_finite { best.z = bitcast<i32>(INFINITY); }
    for (var place = 0u; place < 3u; place++) {
        let at = cell(view(2u), id.y, 6u * id.x + 2u * place);
        values[at] = tokens[place];
        values[at + 1u] = bitcast<u32>(ordered(best[place]));
    }
}
