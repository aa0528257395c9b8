// The sparse-attention indexer for one row: writes the top-k blocks in ascending order. Ties go to the earlier block.

const THREADS = 128u;

var<workgroup> queries: array<vec4<f32>, HEADS * 2u * EIGHTS>;
var<workgroup> reaching: array<atomic<u32>, 32>;
// For each thread, how many of its scores exceed the threshold, and how many equal it.
var<workgroup> counts: array<vec2<u32>, THREADS>;

fn score(kv_index: u32) -> f32 {
    var sums = array<vec4<f32>, HEADS>();
    for (var eight = 0u; eight < EIGHTS; eight++) {
        let key = key_eight(kv_index, 0u, eight);
        for (var head = 0u; head < HEADS; head++) {
            let at = (head * EIGHTS + eight) * 2u;
            sums[head] = fma(queries[at + 1u], key.high, fma(queries[at], key.low, sums[head]));
        }
    }
    var total = 0.0;
    for (var head = 0u; head < HEADS; head++) { total += max(sum_of(sums[head]), 0.0); }
    return total;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) in_piece: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let group = own_group(in_piece);
    let row = row_at(group.y);
    let out = view(2u);
    // Scores are never negative, so their bits sort as they do.
    let scores = cell(view(4u), group.y, 0u);
    let blocks = candidates(row.position);
    if blocks == 0u {
        for (var place = thread; place < BUDGET; place += THREADS) { set_float(out, group.y, place, 0.0); }
        return;
    }
    for (var index = thread; index < HEADS * 2u * EIGHTS; index += THREADS) {
        queries[index] = query_four(group.y, index / (2u * EIGHTS), index % (2u * EIGHTS) * 4u);
    }
    if thread < 32u { atomicStore(&reaching[thread], 0u); }
    workgroupBarrier();
    let branch = branch_at(row.branch);
    for (var block = thread; block < blocks; block += THREADS) {
        let kv_index = kv_index_of(branch, INDEXER_SKIPPED + (block + 1u) * BLOCK - 1u);
        values[scores + block] = bitcast<u32>(score(kv_index)) & 0x7fffffffu;
    }
    storageBarrier();

    // Radix select: finds the k-th largest score, one bit at a time.
    var threshold = 0u;
    for (var round = 0u; round < 31u; round++) {
        let raised = threshold | (0x40000000u >> round);
        var count = 0u;
        for (var block = thread; block < blocks; block += THREADS) { count += u32(values[scores + block] >= raised); }
        atomicAdd(&reaching[round], count);
        workgroupBarrier();
        if atomicLoad(&reaching[round]) >= BUDGET { threshold = raised; }
    }

    let each = ceil_div(blocks, THREADS);
    let own = vec2(thread * each, min(blocks, (thread + 1u) * each));
    var count = vec2(0u);
    for (var block = own.x; block < own.y; block++) {
        count += vec2(u32(values[scores + block] > threshold), u32(values[scores + block] == threshold));
    }
    counts[thread] = count;
    workgroupBarrier();
    var before = vec2(0u);
    var ties = BUDGET;
    for (var other = 0u; other < THREADS; other++) {
        before += select(vec2(0u), counts[other], other < thread);
        ties -= counts[other].x;
    }
    for (var block = own.x; block < own.y; block++) {
        let found = values[scores + block];
        if found > threshold || (found == threshold && before.y < ties) {
            set_float(out, group.y, before.x + min(before.y, ties), f32(block));
        }
        before += vec2(u32(found > threshold), u32(found == threshold));
    }
}
