// Matmul for decoding (GEMV): up to sixteen rows times one panel, which is read once. Each thread computes one of an
// output's split-K sums.

const THREADS = LANES * PARTS;
// The rows whose sums are added at once.
const BATCH = min(HEIGHT, 4u);

var<workgroup> sums: array<f32, BATCH * THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) in_piece: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let group = own_group(in_piece);
    let job = job_at(group.x * LANES, group.y, thread);
    if job.count == 0u { return; }
    var starts: array<u32, HEIGHT>;
    for (var row = 0u; row < HEIGHT; row++) { starts[row] = input_start(job, row); }

    var totals: array<f32, HEIGHT>;
    for (var block = thread / LANES; block < blocks_to_add(); block += PARTS) {
        var weight = load_block(job.panel + group.x, block, thread % LANES);
        for (var row = 0u; row < HEIGHT; row++) {
            if row >= job.count { break; }
            var input = load_input(starts[row], block);
            for (var half = 0u; half < SUB_BLOCKS; half++) {
                var sum = Sum();
                for (var i = 0u; i < WORDS / SUB_BLOCKS; i++) {
                    let word = half * (WORDS / SUB_BLOCKS) + i;
                    sum = multiply_add(sum, weight.words[word], input.words[word]);
                }
                totals[row] = fold(totals[row], sum, half, weight.factors, input.factors);
            }
        }
    }

    for (var first = 0u; first < HEIGHT; first += BATCH) {
        if first >= job.count { break; }
        if first > 0u { workgroupBarrier(); }
        for (var row = 0u; row < BATCH; row++) { sums[row * THREADS + thread] = totals[first + row]; }
        workgroupBarrier();
        if thread < 4u * BATCH {
            var four = vec4(0.0);
            for (var part = 0u; part < PARTS; part++) {
                let at = thread / 4u * THREADS + part * LANES + thread % 4u * 4u;
                four = add_in_order(four, vec4(sums[at], sums[at + 1u], sums[at + 2u], sums[at + 3u]));
            }
            write_four(job, first + thread / 4u, group.x * LANES + thread % 4u * 4u, four);
        }
    }
}
