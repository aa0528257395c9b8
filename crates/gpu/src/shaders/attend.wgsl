// Flash attention (online softmax) over the paged KV cache, for a tile of queries that share a KV head (GQA).
//
// Keys come in runs of 64, fixed by absolute position. The runs go round-robin to `MOST_SPLITS` KV splits, which are
// merged in order. With few rows each split has its own workgroup, as in flash-decoding. With many, one workgroup loops
// over the splits. Both give the same bits.

const KEYS = 64u;
const QUERIES = TILE_ROWS * TILE_HEADS;
const OWN_PAIRS = (4u * EIGHTS + KEYS - 1u) / KEYS;

var<workgroup> queries: array<vec4<f32>, QUERIES * 2u * EIGHTS>;
var<workgroup> scores: array<f32, QUERIES * KEYS>;
var<workgroup> value_starts: array<u32, KEYS>;
var<workgroup> tops: array<f32, QUERIES>;
var<workgroup> shares: array<vec2<f32>, QUERIES>;

// The range of keys that a query attends to. With sparse attention it counts only the selected keys.
fn visible(branch: Branch, position: u32) -> vec2<u32> {
    if IS_SPARSE && candidates(position) > 0u {
        return vec2(0u, position + 1u - INDEXER_SKIPPED - (candidates(position) - BUDGET) * BLOCK);
    }
    let end = select(position + 1u, min(branch.start + branch.len, position + WINDOW), NON_CAUSAL);
    return vec2(max(max(position + 1u, WINDOW) - WINDOW, SKIPPED), end);
}

fn key_position(row: u32, position: u32, key: u32) -> u32 {
    if !IS_SPARSE || candidates(position) == 0u { return key; }
    var block = candidates(position);
    if key / BLOCK < BUDGET { block = u32(float_at(view(4u), row, key / BLOCK)); }
    return INDEXER_SKIPPED + block * BLOCK + key % BLOCK;
}

fn score_key(branch: Branch, row: u32, head: u32, key: u32, key_range: vec2<u32>, thread: u32) {
    let position = row_at(row).position;
    var sums = array<vec4<f32>, QUERIES>();
    // A key that none of them sees borrows the address of one that is.
    let kv_index = kv_index_of(branch, key_position(row, position, clamp(key, key_range.x, key_range.y - 1u)));
    value_starts[thread] = head_start(kv_index, head) + (PAGE + kv_index % PAGE) * EIGHTS;
    for (var eight = 0u; eight < EIGHTS; eight++) {
        let part = key_eight(kv_index, head, eight);
        for (var query = 0u; query < QUERIES; query++) {
            let at = (query * EIGHTS + eight) * 2u;
            sums[query] = fma(queries[at + 1u], part.high, fma(queries[at], part.low, sums[query]));
        }
    }
    for (var query = 0u; query < QUERIES; query++) {
        let own = visible(branch, position + query / TILE_HEADS);
        let is_visible = key >= own.x && key < min(own.y, key_range.y);
        scores[query * KEYS + thread] = select(LOWEST, sum_of(sums[query]), is_visible);
    }
}

@compute @workgroup_size(KEYS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = row_at(group.y);
    let branch = branch_at(row.branch);
    let left = branch.start + branch.len - row.position;
    if (branch.fresh - left) % TILE_ROWS != 0u { return; }
    let rows = min(left, TILE_ROWS);
    let first_head = group.x * TILE_HEADS;
    let head = first_head / (HEADS / KV_HEADS);
    let key_range = vec2(visible(branch, row.position).x, visible(branch, row.position + rows - 1u).y);
    let runs = select(vec2(0u), vec2(key_range.x / KEYS, ceil_div(key_range.y, KEYS)), key_range.x < key_range.y);

    for (var index = thread; index < QUERIES * 2u * EIGHTS; index += KEYS) {
        let query = index / (2u * EIGHTS);
        let source = group.y + min(query / TILE_HEADS, rows - 1u);
        queries[index] = query_four(source, first_head + query % TILE_HEADS, index % (2u * EIGHTS) * 4u) * SCALE;
    }

    // Each thread accumulates pairs of dimensions for every query. The first `QUERIES` threads also keep one query's
    // largest score and softmax sum.
    var whole: array<vec2<f32>, QUERIES * OWN_PAIRS>;
    var whole_top = LOWEST;
    var whole_total = 0.0;
    let splits = tables[SPLITS_AT];
    for (var split = group.z; split < min(MOST_SPLITS, runs.y); split += splits) {
        var part = array<vec2<f32>, QUERIES * OWN_PAIRS>();
        var top = LOWEST;
        var total = 0.0;
        for (var run = runs.x + (split - runs.x) % MOST_SPLITS; run < runs.y; run += MOST_SPLITS) {
            workgroupBarrier();
            score_key(branch, group.y, head, run * KEYS + thread, key_range, thread);
            workgroupBarrier();
            if thread < QUERIES {
                var highest = top;
                for (var key = 0u; key < KEYS; key++) { highest = max(highest, scores[thread * KEYS + key]); }
                shares[thread] = vec2(rescale(top, highest), 1.0);
                top = highest;
                tops[thread] = top;
            }
            workgroupBarrier();
            for (var query = 0u; query < QUERIES; query++) {
                let score = scores[query * KEYS + thread];
                scores[query * KEYS + thread] = select(exp(score - tops[query]), 0.0, score == LOWEST);
            }
            workgroupBarrier();
            if thread < QUERIES {
                var sum = 0.0;
                for (var key = 0u; key < KEYS; key++) { sum += scores[thread * KEYS + key]; }
                total = fma(total, shares[thread].x, sum);
            }
            for (var own = 0u; own < OWN_PAIRS; own++) {
                let pair = thread + own * KEYS;
                if pair >= 4u * EIGHTS { break; }
                for (var query = 0u; query < QUERIES; query++) { part[own * QUERIES + query] *= shares[query].x; }
                for (var key = 0u; key < min(KEYS, key_range.y - run * KEYS); key++) {
                    let value = unpack2x16float(state[value_starts[key] + pair / 4u][pair % 4u]);
                    for (var query = 0u; query < QUERIES; query++) {
                        let at = own * QUERIES + query;
                        part[at] = fma(vec2(scores[query * KEYS + key]), value, part[at]);
                    }
                }
            }
        }
        workgroupBarrier();
        if thread < QUERIES {
            let highest = max(whole_top, top);
            shares[thread] = vec2(rescale(whole_top, highest), rescale(top, highest));
            whole_total = merged(whole_total, total, shares[thread]);
            whole_top = highest;
        }
        workgroupBarrier();
        for (var at = 0u; at < QUERIES * OWN_PAIRS; at++) {
            let both = shares[at % QUERIES];
            whole[at] = vec2(merged(whole[at].x, part[at].x, both), merged(whole[at].y, part[at].y, both));
        }
    }

    let parts = View(params[2], DIM + 2u);
    for (var query = 0u; query < QUERIES; query++) {
        if query / TILE_HEADS >= rows { break; }
        let at = ((group.y + query / TILE_HEADS) * HEADS + first_head + query % TILE_HEADS) * splits + group.z;
        for (var own = 0u; own < OWN_PAIRS; own++) {
            let column = 2u * (thread + own * KEYS);
            if column < DIM { set_float(parts, at, column, whole[own * QUERIES + query].x); }
            if column + 1u < DIM { set_float(parts, at, column + 1u, whole[own * QUERIES + query].y); }
        }
        if thread == query {
            set_float(parts, at, DIM, whole_top);
            set_float(parts, at, DIM + 1u, whole_total);
        }
    }
}
