// Flash attention (online softmax) over the paged KV cache, for a tile of queries that share a KV head (GQA).
//
// Keys come in runs of 64, fixed by absolute position. The runs go round-robin to `MOST_SPLITS` KV splits, which are
// merged in order. With few rows each split has its own workgroup, as in flash-decoding. With many, one workgroup loops
// over the splits. Both give the same bits.

const KEYS = 64u;
const QUERIES = TILE_ROWS * TILE_HEADS;
// For the scores, a team of threads has one key each, and some of the queries.
const TEAMS = max(min(4u, QUERIES), (EIGHTS + KEYS - 1u) / KEYS);
const THREADS = TEAMS * KEYS;
const SCORED = (QUERIES + TEAMS - 1u) / TEAMS;
// For the values, a thread has eight dimensions of some of the queries.
const HOLDERS = min(THREADS / EIGHTS, QUERIES);
const HELD = (QUERIES + HOLDERS - 1u) / HOLDERS;
// Queries that would overfill the workgroup's memory are staged some dimensions at a time.
const STAGED_EIGHTS = min(EIGHTS, 384u / QUERIES);
// Padded against bank conflicts.
const SCORES_STRIDE = KEYS + 1u;
// After the views of the queries, the output and the top-k blocks.
const MOST_SPLIT_ROWS_AT = 6u;
// The numbers of `Reach`.
const SEGMENT = 1u;
const IMAGE = 2u;
const BEFORE_SEGMENT = 3u;

var<workgroup> queries: array<vec4<f32>, QUERIES * 2u * STAGED_EIGHTS>;
var<workgroup> scores: array<f32, QUERIES * SCORES_STRIDE>;
var<workgroup> value_starts: array<u32, KEYS>;
var<workgroup> tops: array<f32, QUERIES>;
var<workgroup> shares: array<vec2<f32>, QUERIES>;

struct Tile {
    branch: Branch,
    // Its first row and that row's position.
    row: u32,
    position: u32,
    rows: u32,
    first_head: u32,
    // The keys that any of its queries attends to.
    keys: vec2<u32>,
}

// The range of keys that a row's queries attend to, as `Mask::visible`. With sparse attention it counts only the
// selected keys.
fn visible(branch: Branch, row: u32, position: u32) -> vec2<u32> {
    if IS_SPARSE && candidates(position) > 0u {
        return vec2(0u, position + 1u - INDEXER_SKIPPED - (candidates(position) - BUDGET) * BLOCK);
    }
    var window_end = position + 1u;
    var end = position + 1u;
    if REACH == SEGMENT { end = min(branch.start + branch.len, position + WINDOW); }
    if REACH == IMAGE { end = min(branch.start + branch.len, row_at(row).image_end); }
    if REACH == BEFORE_SEGMENT {
        window_end = branch.start;
        end = branch.start;
    }
    return vec2(max(max(window_end, WINDOW) - WINDOW, SKIPPED), end);
}

fn key_position(row: u32, position: u32, key: u32) -> u32 {
    if !IS_SPARSE || candidates(position) == 0u { return key; }
    var block = candidates(position);
    if key / BLOCK < BUDGET { block = u32(float_at(view(4u), row, key / BLOCK)); }
    return INDEXER_SKIPPED + block * BLOCK + key % BLOCK;
}

fn stage_queries(tile: Tile, first_eight: u32, thread: u32) {
    for (var index = thread; index < QUERIES * 2u * STAGED_EIGHTS; index += THREADS) {
        let query = index / (2u * STAGED_EIGHTS);
        let row = tile.row + min(query / TILE_HEADS, tile.rows - 1u);
        let first = 8u * first_eight + index % (2u * STAGED_EIGHTS) * 4u;
        queries[index] = query_four(row, tile.first_head + query % TILE_HEADS, first) * SCALE;
    }
}

fn score_run(tile: Tile, run: u32, thread: u32) {
    let key = run * KEYS + thread % KEYS;
    let first_query = thread / KEYS * SCORED;
    let head = tile.first_head / (HEADS / KV_HEADS);
    // A key that none of them sees borrows the address of one that is.
    let seen = clamp(key, tile.keys.x, tile.keys.y - 1u);
    let kv_index = kv_index_of(tile.branch, key_position(tile.row, tile.position, seen));
    let value_start = select(kv_index % PAGE, (PAGE + kv_index % PAGE) * EIGHTS, HAS_VALUES);
    if thread < KEYS { value_starts[thread] = head_start(kv_index, head) + value_start; }

    var sums = array<vec4<f32>, SCORED>();
    for (var first = 0u; first < EIGHTS; first += STAGED_EIGHTS) {
        if STAGED_EIGHTS < EIGHTS {
            workgroupBarrier();
            stage_queries(tile, first, thread);
            workgroupBarrier();
        }
        if first_query < tile.rows * TILE_HEADS {
            for (var eight = 0u; eight < min(STAGED_EIGHTS, EIGHTS - first); eight++) {
                let part = key_eight(kv_index, head, first + eight);
                for (var own = 0u; own < SCORED; own++) {
                    let at = (min(first_query + own, QUERIES - 1u) * STAGED_EIGHTS + eight) * 2u;
                    sums[own] = fma(queries[at + 1u], part.high, fma(queries[at], part.low, sums[own]));
                }
            }
        }
    }
    for (var own = 0u; own < SCORED; own++) {
        let query = first_query + own;
        let row = tile.row + min(query / TILE_HEADS, tile.rows - 1u);
        let range = visible(tile.branch, row, tile.position + query / TILE_HEADS);
        let is_visible = key >= range.x && key < min(range.y, tile.keys.y);
        let score = select(LOWEST, sum_of(sums[own]), is_visible);
        if query < QUERIES { scores[query * SCORES_STRIDE + key % KEYS] = score; }
    }
}

// A latent cache has its keys for values. Earlier tokens multiply a value by zero, so a NaN stays in the key alone.
fn value_eight(start: u32, eight: u32) -> Eight {
    if HAS_VALUES { return unpacked(state[start + eight]); }
    let four = state[start + eight * PAGE];
    return unpacked(select(four, vec4(0u), four == vec4(0x7e007e00u)));
}

// One step of the online softmax: the scores become weights. The first `QUERIES` threads each keep one query's
// largest score and sum, which this returns.
fn weigh_run(before: vec2<f32>, thread: u32) -> vec2<f32> {
    var after = before;
    if thread < QUERIES {
        for (var key = 0u; key < KEYS; key++) { after.x = max(after.x, scores[thread * SCORES_STRIDE + key]); }
        shares[thread] = vec2(rescale(before.x, after.x), 1.0);
        tops[thread] = after.x;
    }
    workgroupBarrier();
    for (var query = thread / KEYS; query < QUERIES; query += TEAMS) {
        let at = query * SCORES_STRIDE + thread % KEYS;
        let score = scores[at];
        scores[at] = select(exp(score - tops[query]), 0.0, score == LOWEST);
    }
    workgroupBarrier();
    if thread < QUERIES {
        var sum = 0.0;
        for (var key = 0u; key < KEYS; key++) { sum += scores[thread * SCORES_STRIDE + key]; }
        after.y = fma(before.y, shares[thread].x, sum);
    }
    return after;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) in_piece: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let group = own_group(in_piece);
    let row = row_at(group.y);
    let branch = branch_at(row.branch);
    let left = branch.start + branch.len - row.position;
    if (branch.fresh - left) % TILE_ROWS != 0u { return; }
    let rows = min(left, TILE_ROWS);
    let last = visible(branch, group.y + rows - 1u, row.position + rows - 1u);
    let keys = vec2(visible(branch, group.y, row.position).x, last.y);
    let tile = Tile(branch, group.y, row.position, rows, group.x * TILE_HEADS, keys);
    let runs = select(vec2(0u), vec2(keys.x / KEYS, ceil_div(keys.y, KEYS)), keys.x < keys.y);
    if STAGED_EIGHTS == EIGHTS { stage_queries(tile, 0u, thread); }

    let eight = thread % EIGHTS;
    let first_query = thread / EIGHTS * HELD;
    // The low and the high four dimensions of each of its queries.
    var whole = array<vec4<f32>, 2u * HELD>();
    var whole_softmax = vec2(LOWEST, 0.0);
    let splits = key_splits(params[MOST_SPLIT_ROWS_AT]);
    for (var split = group.z; split < min(MOST_SPLITS, runs.y); split += splits) {
        var part = array<vec4<f32>, 2u * HELD>();
        var softmax = vec2(LOWEST, 0.0);
        for (var run = runs.x + (split - runs.x) % MOST_SPLITS; run < runs.y; run += MOST_SPLITS) {
            workgroupBarrier();
            score_run(tile, run, thread);
            workgroupBarrier();
            softmax = weigh_run(softmax, thread);
            if first_query < rows * TILE_HEADS {
                for (var at = 0u; at < 2u * HELD; at++) {
                    part[at] *= shares[min(first_query + at / 2u, QUERIES - 1u)].x;
                }
                for (var key = 0u; key < min(KEYS, keys.y - run * KEYS); key++) {
                    let value = value_eight(value_starts[key], eight);
                    for (var own = 0u; own < HELD; own++) {
                        let weight = vec4(scores[min(first_query + own, QUERIES - 1u) * SCORES_STRIDE + key]);
                        part[2u * own] = fma(weight, value.low, part[2u * own]);
                        part[2u * own + 1u] = fma(weight, value.high, part[2u * own + 1u]);
                    }
                }
            }
        }
        workgroupBarrier();
        if thread < QUERIES {
            let highest = max(whole_softmax.x, softmax.x);
            shares[thread] = vec2(rescale(whole_softmax.x, highest), rescale(softmax.x, highest));
            whole_softmax = vec2(highest, merged(whole_softmax.y, softmax.y, shares[thread]));
        }
        workgroupBarrier();
        for (var at = 0u; at < 2u * HELD; at++) {
            let both = shares[min(first_query + at / 2u, QUERIES - 1u)];
            for (var i = 0u; i < 4u; i++) { whole[at][i] = merged(whole[at][i], part[at][i], both); }
        }
    }

    let parts = View(params[2], DIM + 2u);
    for (var at = 0u; at < 2u * HELD; at++) {
        let query = first_query + at / 2u;
        for (var i = 0u; i < 4u; i++) {
            let column = 8u * eight + at % 2u * 4u + i;
            if query < rows * TILE_HEADS && column < DIM {
                let sum = select(0.0, whole[at][i], column >= LATENT_START);
                set_float(parts, query_number(tile, query) * splits + group.z, column, sum);
            }
        }
    }
    if thread < rows * TILE_HEADS {
        set_float(parts, query_number(tile, thread) * splits + group.z, DIM, whole_softmax.x);
        set_float(parts, query_number(tile, thread) * splits + group.z, DIM + 1u, whole_softmax.y);
    }
}

// A query's number among all of the step's rows and heads.
fn query_number(tile: Tile, query: u32) -> u32 {
    return (tile.row + query / TILE_HEADS) * HEADS + tile.first_head + query % TILE_HEADS;
}
