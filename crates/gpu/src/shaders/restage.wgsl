// Requantizes one row of FFN weights for the second device: a Hadamard rotation, and then int8 with one scale. The
// staged words are the gate, up and down rows, and then their scales in that order.

const THREADS = 64u;

var<workgroup> halfway: array<f32, 32u * THREADS>;
var<workgroup> peaks: array<f32, THREADS>;

// A block's share of the rotation: its signs, and the transform within it.
fn rotate_within(panel: u32, lane: u32, block: u32, thread: u32) {
    var loaded = load_block(panel, block, lane);
    var own: array<f32, 32>;
    for (var step = 0u; step < 8u; step++) {
        let four = four_weights(&loaded, step);
        for (var i = 0u; i < 4u; i++) {
            let place = (32u * block + 4u * step + i) % GROUP;
            own[4u * step + i] = select(four[i], -four[i], (place * place + place) * SIGN_HASH >= 0x80000000u);
        }
    }
    for (var half = 1u; half < 32u; half *= 2u) {
        for (var pair = 0u; pair < 16u; pair++) {
            let at = pair / half * 2u * half + pair % half;
            let both = vec2(own[at], own[at + half]);
            own[at] = both.x + both.y;
            own[at + half] = both.x - both.y;
        }
    }
    for (var i = 0u; i < 32u; i++) { halfway[i * THREADS + thread] = own[i]; }
}

fn rotated(thread: u32, column: u32) -> f32 {
    let member = thread % (GROUP / 32u);
    var sum = 0.0;
    for (var other = 0u; other < GROUP / 32u; other++) {
        let x = halfway[column * THREADS + thread - member + other];
        sum += select(x, -x, (countOneBits(other & member) & 1u) != 0u);
    }
    return sum * inverseSqrt(f32(GROUP));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let which = params[3];
    let lead = tables[LEAD_AT];
    let channels = INNER - lead;
    // Among the rows of this bank.
    let row = params[4] + group.x + select(lead, 0u, IS_DOWN);
    if row >= params[5] { return; }
    let first = select(0u, lead / 32u, IS_DOWN);
    let start = params[1] + which * channels * HIDDEN / 4u + group.x * (row_blocks() - first) * 8u;

    // The first round finds the peak, and the second writes.
    var peak = 1e-30;
    for (var round = 0u; round < 2u; round++) {
        for (var base = first; base < row_blocks(); base += THREADS) {
            let is_live = base + thread < row_blocks();
            workgroupBarrier();
            if is_live { rotate_within(row / LANES, row % LANES, base + thread, thread); }
            workgroupBarrier();
            for (var word = 0u; word < 8u && is_live; word++) {
                var four: vec4<f32>;
                for (var i = 0u; i < 4u; i++) { four[i] = rotated(thread, 4u * word + i); }
                if round == 0u {
                    peak = max(peak, max(max(abs(four.x), abs(four.y)), max(abs(four.z), abs(four.w))));
                } else {
                    values[start + 8u * (base + thread - first) + word] = pack4x8snorm(four / peak);
                }
            }
        }
        if round == 0u { peaks[thread] = peak; }
        workgroupBarrier();
        for (var other = 0u; other < THREADS; other++) { peak = max(peak, peaks[other]); }
    }
    if thread == 0u {
        values[params[1] + 3u * channels * HIDDEN / 4u + which * channels + group.x] = bitcast<u32>(peak / 127.0);
    }
}
