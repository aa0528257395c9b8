// Flash attention (online softmax) over the 8-bit paged KV cache, by int8 MMA. Each warp has up to sixteen queries that
// share a KV head (GQA), and loads its keys and values straight into MMA fragments.
//
// Keys come in runs of 64, fixed by absolute position. The runs go round-robin to `most_splits` KV splits, which are
// merged in order. With few rows each split has its own block, as in flash-decoding. With many, one block loops over
// the splits. Both give the same bits.
//
// Values of over 256 dimensions are cut into slices. Each has a block of its own, which computes the scores again.

constexpr u32 MOST_ATTENTION_WARPS = 4;
constexpr u32 SLICE_DIM = 256;

// Those of `Reach` in `op/attention.rs`.
enum class Reach : u32 { Causal, Segment, Image, BeforeSegment };

struct AttendParams {
    View queries, parts, top_blocks;
    u32 heads, kv_heads, tile_heads, tile_rows;
    u32 most_splits, most_split_rows;
    u32 skipped, window;
    Reach reach;
    u32 is_sparse;
    Indexer indexer;
};

struct KeyRange {
    u32 begin, end;
};

struct QueryTile {
    Branch branch;
    // Its first row and that row's position.
    u32 row, position;
    u32 rows, kv_head;
    // The keys that any of its queries attends to.
    KeyRange keys;
    // The indexer's candidates, if only some blocks are attended to.
    u32 sparse_blocks;
};

// Where a run's keys lie, and their scales.
struct alignas(16) Run {
    u32 starts[KEYS_IN_A_RUN], tokens[KEYS_IN_A_RUN];
    float key_scales[KEYS_IN_A_RUN], value_scales[KEYS_IN_A_RUN], rotary_scales[KEYS_IN_A_RUN];
};

// One of a lane's two queries. Four lanes share it, each with sixteen of a run's keys.
struct alignas(16) Query {
    // Among all of the step's rows and heads. `NONE` if the tile has fewer queries.
    u32 number;
    // In words of the values.
    u32 start;
    KeyRange keys;
    // The online softmax: the largest score, and this lane's part of the sum of weights.
    float top, total;
    // The same for the KV splits that have been merged, and for all four lanes.
    float whole_top, whole_total;
};

// For the tile's row with this index, as `Mask::visible`. With sparse attention it counts only the selected keys.
DEVICE KeyRange visible(const Launch& launch, const AttendParams& params, const QueryTile& tile, u32 row) {
    const u32 position = tile.position + row, branch_end = tile.branch.start + tile.branch.len;
    const Indexer& indexer = params.indexer;
    if (tile.sparse_blocks)
        return {0, position + 1 - indexer.skipped - (tile.sparse_blocks - indexer.budget) * indexer.block};
    const u32 window_end = params.reach == Reach::BeforeSegment ? tile.branch.start : position + 1;
    const u32 end = params.reach == Reach::Segment ? least(branch_end, position + params.window)
                    : params.reach == Reach::Image ? least(branch_end, row_at(launch, tile.row + row).image_end)
                                                   : window_end;
    return {most(most(window_end, params.window) - params.window, params.skipped), end};
}

// Blocks along y take each branch's new rows in turn. The tile has no rows if the warp has nothing to do.
DEVICE QueryTile own_tile(const Launch& launch, const AttendParams& params, u32 first_head) {
    const u32 height = params.tile_rows * (block_threads() / WARP);
    QueryTile tile = {branch_at(launch, 0)};
    u32 index = own_y(launch);
    for (u32 next = 1; index * height >= tile.branch.fresh; next++) {
        index -= ceil_div(tile.branch.fresh, height), tile.row += tile.branch.fresh;
        tile.branch = branch_at(launch, next);
    }
    const u32 before = index * height + warp_index() * params.tile_rows;
    if (before >= tile.branch.fresh) return tile;
    tile.row += before;
    tile.position = tile.branch.start + tile.branch.len - tile.branch.fresh + before;
    tile.rows = least(params.tile_rows, tile.branch.fresh - before);
    tile.kv_head = first_head / (params.heads / params.kv_heads);
    tile.sparse_blocks = params.is_sparse ? candidates(params.indexer, tile.position) : 0;
    tile.keys = {visible(launch, params, tile, 0).begin, visible(launch, params, tile, tile.rows - 1).end};
    return tile;
}

DEVICE void locate(const Launch& launch, const AttendParams& params, const QueryTile& tile, Paging paging, u32 first,
                   Run& run) {
    UNROLLED
    for (u32 key = lane_index(); key < KEYS_IN_A_RUN; key += WARP) {
        // A key that no query sees borrows the address of one that is seen.
        u32 position = least(most(first + key, tile.keys.begin), tile.keys.end - 1);
        if (tile.sparse_blocks) {
            const u32 size = params.indexer.block, chosen = position / size;
            const u32 block = chosen < params.indexer.budget
                                  ? u32(floats_of(launch, params.top_blocks, tile.row)[chosen])
                                  : tile.sparse_blocks;
            position = params.indexer.skipped + block * size + position % size;
        }
        const u32 kv_index = kv_index_of(launch, tile.branch, position);
        run.starts[key] = head_start(kv_index, params.kv_heads, tile.kv_head, paging), run.tokens[key] = kv_index % PAGE;
        const float* scales = entry_at(launch, run.starts[key], run.tokens[key], paging).key_scale;
        const float value_scale = scales[paging.is_latent ? 0 : PAGE];
        // Earlier tokens multiply a value by zero, so its scale must be finite. A NaN moves to the key, which they
        // mask.
        const bool is_finite = magnitude_bits(value_scale) < 0x7f800000u;
        run.key_scales[key] = is_finite ? scales[0] : as_float(NONE);
        run.value_scales[key] = is_finite ? value_scale : 0.0f;
        if (paging.is_latent) run.rotary_scales[key] = scales[PAGE];
    }
}

DEVICE Pair half_of(const Quad& quad, u32 half) { return {{quad.words[2 * half], quad.words[2 * half + 1]}}; }

// An integer sum may take its terms in any order. So a lane takes sixteen consecutive dimensions for two MMAs, and the
// tiles' columns are those keys that leave it with the scores of sixteen consecutive ones.
// For a rotary part, `AFTER` is the size of the latent before it.
template <u32 DIM, u32 AFTER = 0>
DEVICE void score_run(const Launch& launch, const Query (&queries)[2], const Run& run, u32 (&sums)[8][4]) {
    const u32 g = lane_index() / 4, t = lane_index() % 4;
    u32 keys[8];
    UNROLLED
    for (u32 tile = 0; tile < 8; tile++) {
        const u32 key = g / 2 * 16 + 2 * tile + g % 2;
        keys[tile] = run.starts[key] + PAGE * AFTER / 16 + run.tokens[key] * (DIM / 16) + t;
        UNROLLED
        for (u32& sum : sums[tile]) sum = DIM > SLICE_DIM ? 0 : MAGIC_BITS;
    }
    ROLLED
    for (u32 quad = 0; quad < DIM / 16; quad += 4) {
        Quad own[2], loaded[8];
        UNROLLED
        for (u32 side = 0; side < 2; side++)
            own[side] = ((const Quad*)(launch.values + queries[side].start))[(AFTER ? AFTER / 16 + 1 : 0) + quad + t];
        UNROLLED
        for (u32 tile = 0; tile < 8; tile++)
            loaded[tile] = load_constant((const Quad*)launch.state + (keys[tile] + quad));
        UNROLLED
        for (u32 i = 0; i < 16; i++)
            mma32(sums[i % 8], half_of(own[0], i / 8), half_of(own[1], i / 8), half_of(loaded[i % 8], i / 8));
    }
}

// The product of one of a lane's queries with one of its keys. A wide one may be too large for `sum_as_float`.
template <u32 DIM>
DEVICE float product_of(const u32 (&sums)[8][4], u32 side, u32 key) {
    const u32 sum = sums[key / 2][2 * side + key % 2];
    return DIM > SLICE_DIM ? float(int(sum)) : sum_as_float(sum);
}

// A lane's sixteen weights of values, as unsigned bytes.
struct Weights {
    Quad levels;
    float scale;
    // What the sums so far must be multiplied by.
    float rescale;
};

// One step of the online softmax. If the query sees none of the run, no bit of its sums changes.
template <typename Score>
DEVICE Weights weigh(Query& query, const Run& run, u32 first, Score score) {
    const u32 own = 16 * (lane_index() % 4);
    const auto is_seen = [&](u32 i) { return first + own + i >= query.keys.begin && first + own + i < query.keys.end; };
    float scores[16], top = query.top, peak = 0.0f;
    UNROLLED
    for (u32 i = 0; i < 16; i++) {
        scores[i] = is_seen(i) ? score(i) : LOWEST;
        top = larger(top, scores[i]);
    }
    top = larger_across<4>(top);
    const float rescale = power_of_two(query.top - top);
    query.top = top, query.total *= rescale;
    // While no key has been seen, the masked ones must still weigh nothing.
    const float reference = top == LOWEST ? 0.0f : top;
    UNROLLED
    for (u32 i = 0; i < 16; i++) {
        const float weight = power_of_two(scores[i] - reference);
        query.total += weight;
        scores[i] = weight * run.value_scales[own + i];
        peak = larger(peak, scores[i]);
    }
    peak = larger_across<4>(peak);
    const float inverse = 255.0f / larger(peak, 1e-30f);
    Weights weights = {{}, peak * (1.0f / 255.0f), rescale};
    UNROLLED
    for (u32 i = 0; i < 16; i++) weights.levels.words[i / 4] |= level_of(scores[i], inverse) << i % 4 * 8;
    return weights;
}

// A loop that is not unrolled cannot index registers.
DEVICE void shift_in(Quad& quad, u32 word) { quad = {{quad.words[1], quad.words[2], quad.words[3], word}}; }

// For every eighth of 64 dimensions, a lane's sixteen keys' bytes. They lie together unless the run has a tree's rows
// or chosen blocks.
template <u32 DIM>
DEVICE void load_values(const Launch& launch, const Run& run, bool is_scattered, u32 first, Quad (&values)[8]) {
    const u32 dimension = first + lane_index() / 4, own = 16 * (lane_index() % 4);
    if (!is_scattered) {
        const Quad* start = (const Quad*)entry_at(launch, run.starts[own], own % PAGE, {DIM, false}).value;
        UNROLLED
        for (u32 tile = 0; tile < 8; tile++) values[tile] = load_constant(start + (dimension + 8 * tile) * (PAGE / 16));
        return;
    }
    UNROLLED
    for (Quad& quad : values) quad = {};
    ROLLED
    for (u32 key = own; key < own + 16; key += 4) {
        const u8* four[4];
        UNROLLED
        for (u32 i = 0; i < 4; i++)
            four[i] = entry_at(launch, run.starts[key + i], run.tokens[key + i], {DIM, false}).value + dimension * PAGE;
        UNROLLED
        for (u32 tile = 0; tile < 8; tile++) {
            const u32 at = 8 * tile * PAGE, word = joined_bytes(four[0][at], four[1][at], four[2][at], four[3][at]);
            shift_in(values[tile], word);
        }
    }
}

// The same from a latent cache, whose keys are transposed here. A lane has eight consecutive dimensions instead.
template <u32 DIM>
DEVICE void load_latents(const Launch& launch, const Run& run, u32 first, Quad (&values)[8]) {
    const u32 dimension = first + lane_index() / 4 * 8, own = 16 * (lane_index() % 4);
    UNROLLED
    for (Quad& quad : values) quad = {};
    ROLLED
    for (u32 key = own; key < own + 16; key += 4) {
        Pair four[4];
        UNROLLED
        for (u32 i = 0; i < 4; i++) {
            const Entry entry = entry_at(launch, run.starts[key + i], run.tokens[key + i], {DIM, true});
            four[i] = *(const Pair*)(entry.key + dimension);
        }
        UNROLLED
        for (u32 tile = 0; tile < 8; tile += 2) {
            const u32 half = tile / 4, selector = tile % 4 ? 0x7362 : 0x5140;
            const u32 low = pick_bytes(four[0].words[half], four[1].words[half], selector);
            const u32 high = pick_bytes(four[2].words[half], four[3].words[half], selector);
            shift_in(values[tile], pick_bytes(low, high, 0x5410));
            shift_in(values[tile + 1], pick_bytes(low, high, 0x7632));
        }
    }
}

// For the `SLICE` dimensions from `start` on.
template <u32 DIM, u32 SLICE, bool IS_LATENT>
DEVICE void add_values(const Launch& launch, const Run& run, bool is_scattered, u32 start, const Weights (&weights)[2],
                       float (&totals)[SLICE / 8][4]) {
    UNROLLED
    for (u32 first = 0; first < SLICE; first += 64) {
        Quad values[8];
        if (IS_LATENT) {
            load_latents<DIM>(launch, run, start + first, values);
        } else {
            load_values<DIM>(launch, run, is_scattered, start + first, values);
        }
        UNROLLED
        for (u32 tile = 0; tile < 8; tile++) {
            u32 sums[4] = {MAGIC_BITS, MAGIC_BITS, MAGIC_BITS, MAGIC_BITS};
            UNROLLED
            for (u32 half = 0; half < 2; half++) {
                mma32_unsigned(sums, half_of(weights[0].levels, half), half_of(weights[1].levels, half),
                               half_of(values[tile], half));
            }
            UNROLLED
            for (u32 i = 0; i < 4; i++) {
                float& total = totals[first / 8 + tile][i];
                total = fmaf(sum_as_float(sums[i]), weights[i / 2].scale, total * weights[i / 2].rescale);
            }
        }
    }
}

template <u32 DIM, bool IS_LATENT = false>
DEVICE void attend(const Launch& launch, const AttendParams& params) {
    constexpr u32 SLICE = DIM < SLICE_DIM ? DIM : SLICE_DIM;
    constexpr Paging PAGING = {DIM, IS_LATENT};
    const u32 first_head = block_x() / (DIM / SLICE) * params.tile_heads, slice = block_x() % (DIM / SLICE) * SLICE;
    SHARED Run runs[MOST_ATTENTION_WARPS];
    // The sums leave no registers for these.
    SHARED QueryTile tiles[MOST_ATTENTION_WARPS];
    SHARED Query all_queries[MOST_ATTENTION_WARPS * WARP][2];
    SHARED float rotary_scores[IS_LATENT ? 32 : 1][IS_LATENT ? MOST_ATTENTION_WARPS * WARP : 1];
    const u32 splits = key_splits(launch, params.most_splits, params.most_split_rows);
    if (lane_index() == 0) tiles[warp_index()] = own_tile(launch, params, first_head);
    sync_warp();
    const QueryTile& tile = tiles[warp_index()];
    if (tile.rows == 0 || block_z() >= splits) return;
    Query(&queries)[2] = all_queries[thread_index()];
    UNROLLED
    for (u32 side = 0; side < 2; side++) {
        const u32 index = lane_index() / 4 + 8 * side, row = least(index / params.tile_heads, tile.rows - 1);
        const u32 head = first_head + index % params.tile_heads;
        queries[side].number = index < tile.rows * params.tile_heads ? (tile.row + row) * params.heads + head : NONE;
        queries[side].start = params.queries.start + (tile.row + row) * params.queries.stride + head * query_words(PAGING);
        queries[side].keys = visible(launch, params, tile, row);
        queries[side].whole_top = LOWEST, queries[side].whole_total = 0.0f;
    }
    const u32 first_run = tile.keys.begin / KEYS_IN_A_RUN;
    const u32 end_run = tile.keys.begin < tile.keys.end ? ceil_div(tile.keys.end, KEYS_IN_A_RUN) : 0;
    const u32 end_split = splits > 1 ? block_z() + 1 : most(least(params.most_splits, end_run), 1);

    // The merged splits so far. Only a launch that does not split has the shared memory, and only it needs any.
    Quad* whole = dynamic_shared() + warp_index() * (SLICE / 8 * WARP) + lane_index();
    float totals[SLICE / 8][4];
    ROLLED
    for (u32 split = block_z(); split < end_split; split++) {
        UNROLLED
        for (u32 i = 0; i < SLICE / 2; i++) totals[i / 4][i % 4] = 0.0f;
        UNROLLED
        for (Query& query : queries) query.top = LOWEST, query.total = 0.0f;
        // `most_splits` is a power of two.
        ROLLED
        for (u32 index = first_run + ((split - first_run) & (params.most_splits - 1)); index < end_run;
             index += params.most_splits) {
            const u32 first = index * KEYS_IN_A_RUN;
            Run& run = runs[warp_index()];
            sync_warp();
            locate(launch, params, tile, PAGING, first, run);
            sync_warp();
            u32 sums[8][4];
            const u32 own = 16 * (lane_index() % 4);
            const auto query_scale = [&](u32 side, u32 part) {
                return as_float(launch.values[queries[side].start + DIM / 4 + part]);
            };
            if constexpr (IS_LATENT) {
                score_run<ROTARY_DIM, DIM>(launch, queries, run, sums);
                UNROLLED
                for (u32 i = 0; i < 32; i++) {
                    rotary_scores[i][thread_index()] = product_of<ROTARY_DIM>(sums, i / 16, i % 16) *
                                                       run.rotary_scales[own + i % 16] * query_scale(i / 16, 1);
                }
            }
            score_run<DIM>(launch, queries, run, sums);
            Weights weights[2];
            UNROLLED
            for (u32 side = 0; side < 2; side++) {
                const float scale = query_scale(side, 0);
                weights[side] = weigh(queries[side], run, first, [&](u32 key) {
                    const float score = product_of<DIM>(sums, side, key) * run.key_scales[own + key] * scale;
                    return IS_LATENT ? score + rotary_scores[16 * side + key][thread_index()] : score;
                });
            }
            const bool is_scattered =
                tile.sparse_blocks || (tile.branch.is_tree && first + KEYS_IN_A_RUN > tile.branch.start);
            add_values<DIM, SLICE, IS_LATENT>(launch, run, is_scattered, slice, weights, totals);
        }
        float shares[2][2];
        UNROLLED
        for (u32 side = 0; side < 2; side++) {
            const float highest = larger(queries[side].whole_top, queries[side].top);
            shares[side][0] = power_of_two(queries[side].whole_top - highest),
            shares[side][1] = power_of_two(queries[side].top - highest);
            queries[side].whole_total =
                merged(queries[side].whole_total, sum_across<4>(queries[side].total), shares[side][0], shares[side][1]);
            queries[side].whole_top = highest;
        }
        UNROLLED
        for (u32 at = 0; at < SLICE / 8; at++) {
            Quad four = split > block_z() ? whole[at * WARP] : Quad{};
            UNROLLED
            for (u32 i = 0; i < 4; i++) {
                totals[at][i] = merged(as_float(four.words[i]), totals[at][i], shares[i / 2][0], shares[i / 2][1]);
                four.words[i] = as_bits(totals[at][i]);
            }
            if (split + 1 < end_split) whole[at * WARP] = four;
        }
    }

    UNROLLED
    for (u32 side = 0; side < 2; side++) {
        if (queries[side].number == NONE) continue;
        Pair* out =
            (Pair*)words_of(launch, {params.parts.start, DIM + TRAILER}, queries[side].number * splits + block_z());
        UNROLLED
        for (u32 at = 0; at < SLICE / 8; at++) {
            const Pair sums = {{as_bits(totals[at][2 * side]), as_bits(totals[at][2 * side + 1])}};
            if (IS_LATENT) {
                u32* first = (u32*)out + slice + at / 8 * 64 + 16 * (lane_index() % 4) + at % 8;
                first[0] = sums.words[0], first[8] = sums.words[1];
            } else {
                out[slice / 2 + 4 * at + lane_index() % 4] = sums;
            }
        }
        if (lane_index() % 4 == 0 && slice == 0)
            out[DIM / 2] = {{as_bits(queries[side].whole_top), as_bits(queries[side].whole_total)}};
    }
}
