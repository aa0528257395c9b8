// Matmul for prefill (GEMM): a tile of rows times some panels, staged in workgroup memory a block at a time. Each
// thread computes four rows of four outputs.

const OUTPUTS = TILE_PANELS * LANES;
const THREADS = OUTPUTS * HEIGHT / 16u;

// `[word, output]` and `[word, row]`
var<workgroup> weight_words: array<u32, WORDS * OUTPUTS>;
var<workgroup> input_words: array<u32, WORDS * HEIGHT>;
var<workgroup> weight_factors: array<vec4<f32>, OUTPUTS>;
var<workgroup> input_factors: array<vec4<f32>, HEIGHT>;

// The first threads stage an output's weights each, and the last ones a row's inputs.
fn stage(panel: u32, input: u32, block: u32, thread: u32) {
    if thread < OUTPUTS {
        var loaded = load_block(panel, block, thread % LANES);
        for (var word = 0u; word < WORDS; word++) { weight_words[word * OUTPUTS + thread] = loaded.words[word]; }
        weight_factors[thread] = loaded.factors;
    }
    if thread >= THREADS - HEIGHT {
        var loaded = load_input(input, block);
        let row = thread - (THREADS - HEIGHT);
        for (var word = 0u; word < WORDS; word++) { input_words[word * HEIGHT + row] = loaded.words[word]; }
        input_factors[row] = loaded.factors;
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) in_piece: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let group = own_group(in_piece);
    let job = job_at(group.x * OUTPUTS, group.y, thread);
    if job.count == 0u { return; }
    let panel = job.panel + min(TILE_PANELS * group.x + thread / LANES, params[PANELS_AT] - 1u);
    let input = input_start(job, thread - (THREADS - HEIGHT));
    let output = thread % (OUTPUTS / 4u) * 4u;
    let row = thread / (OUTPUTS / 4u) * 4u;

    var totals: array<vec4<f32>, 4>;
    for (var part = 0u; part < PARTS; part++) {
        var parts = array<vec4<f32>, 4>();
        for (var block = part; block < blocks_to_add(); block += PARTS) {
            workgroupBarrier();
            stage(panel, input, block, thread);
            workgroupBarrier();
            for (var half = 0u; half < SUB_BLOCKS && row < job.count; half++) {
                var sums = array<vec4<Sum>, 4>();
                for (var i = 0u; i < WORDS / SUB_BLOCKS; i++) {
                    let word = half * (WORDS / SUB_BLOCKS) + i;
                    let at = word * OUTPUTS + output;
                    let four = vec4(
                        weight_words[at], weight_words[at + 1u], weight_words[at + 2u], weight_words[at + 3u],
                    );
                    for (var r = 0u; r < 4u; r++) {
                        let x = input_words[word * HEIGHT + row + r];
                        sums[r] = vec4(
                            multiply_add(sums[r].x, four.x, x), multiply_add(sums[r].y, four.y, x),
                            multiply_add(sums[r].z, four.z, x), multiply_add(sums[r].w, four.w, x),
                        );
                    }
                }
                for (var r = 0u; r < 4u; r++) {
                    let factors = input_factors[row + r];
                    for (var o = 0u; o < 4u; o++) {
                        parts[r][o] = fold(parts[r][o], sums[r][o], half, weight_factors[output + o], factors);
                    }
                }
            }
        }
        for (var r = 0u; r < 4u; r++) { totals[r] = add_in_order(totals[r], parts[r]); }
    }
    for (var r = 0u; r < 4u; r++) { write_four(job, row + r, group.x * OUTPUTS + output, totals[r]); }
}
