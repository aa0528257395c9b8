// The sparse-attention indexer for one row: writes the top-k blocks in ascending order. Ties go to the earlier block.

struct IndexerParams {
    View queries, out, scores;
    u32 heads, dim;
    Indexer indexer;
};

DEVICE float block_score(const IndexerParams& params, const float* query, const Quad* key) {
    float total = 0.0f;
    ROLLED
    for (u32 head = 0; head < params.heads; head++, query += params.dim) {
        float sum = 0.0f;
        ROLLED
        for (u32 first = 0; first < params.dim; first += 8) {
            const Quad eight = load_constant(key + first / 8);
            UNROLLED
            for (u32 i = 0; i < 8; i++) {
                if (first + i < params.dim) sum = fmaf(query[first + i], float_in<16>(eight, i, F16), sum);
            }
        }
        total += larger(sum, 0.0f);
    }
    return total;
}

DEVICE void select_blocks(const Launch& launch, const IndexerParams& params) {
    SHARED u32 reaching[32];
    // For each thread, how many of its scores exceed the threshold, and how many equal it.
    SHARED u32 above[THREADS], level[THREADS];
    const u32 thread = thread_index(), row = own_y(launch), budget = params.indexer.budget;
    const u32 blocks = candidates(params.indexer, row_at(launch, row).position);
    float* out = floats_of(launch, params.out, row);
    if (blocks == 0) return fill<1>(out, 0, budget, THREADS, [](u32) { return 0.0f; });
    const Branch branch = branch_at(launch, row_at(launch, row).branch);
    // Scores are never negative, so their bits sort as they do.
    u32* scores = words_of(launch, params.scores, row);
    if (thread < 32) reaching[thread] = 0;
    ROLLED
    for (u32 block = thread; block < blocks; block += THREADS) {
        const u32 kv_index =
            kv_index_of(launch, branch, params.indexer.skipped + (block + 1) * params.indexer.block - 1);
        const Quad* key = (const Quad*)index_key_at(launch, kv_index, params.dim);
        scores[block] = magnitude_bits(block_score(params, floats_of(launch, params.queries, row), key));
    }
    sync_block();

    // Radix select: finds the k-th largest score, one bit at a time.
    u32 threshold = 0;
    ROLLED
    for (u32 round = 0; round < 31; round++) {
        const u32 raised = threshold | 0x40000000u >> round;
        u32 count = 0;
        for (u32 block = thread; block < blocks; block += THREADS) count += scores[block] >= raised;
        if (count > 0) atomic_add(reaching + round, count);
        sync_block();
        if (reaching[round] >= budget) threshold = raised;
    }

    const u32 begin = thread * ceil_div(blocks, THREADS), end = least(blocks, begin + ceil_div(blocks, THREADS));
    above[thread] = level[thread] = 0;
    ROLLED
    for (u32 block = begin; block < end; block++)
        above[thread] += scores[block] > threshold, level[thread] += scores[block] == threshold;
    sync_block();
    if (begin >= end) return;
    u32 above_before = 0, level_before = 0, ties = budget;
    UNROLLED_BY(4)
    for (u32 other = 0; other < THREADS; other++) {
        if (other < thread) above_before += above[other], level_before += level[other];
        ties -= above[other];
    }
    ROLLED
    for (u32 block = begin; block < end; block++) {
        const bool is_above = scores[block] > threshold, is_level = scores[block] == threshold;
        if (is_above || (is_level && level_before < ties)) out[above_before + least(level_before, ties)] = float(block);
        above_before += is_above, level_before += is_level;
    }
}
