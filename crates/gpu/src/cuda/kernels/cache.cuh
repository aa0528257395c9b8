// The 8-bit paged KV cache. Queries, keys and values get a Hadamard rotation, which spreads their few large dimensions,
// and then one scale each. Their dimensions are padded to 64, 128 or 256.
//
// In a page, each head has its keys as `[token, dimension]`, its values as `[dimension, token]`, and then the scales of
// both as floats. The sparse-attention indexer has keys alone, in f16, as `[token, dimension]` padded to eight.

constexpr u32 MOST_DIM = 256;
constexpr u32 KEYS_IN_A_RUN = 64;
constexpr u32 MOST_SPLITS = 128;
// A quantized query is followed by a quad that starts with its scale. So is a KV split's result, by one that starts
// with its largest score and its sum of weights.
constexpr u32 TRAILER = 4;

// In quads.
DEVICE u32 head_start(u32 kv_index, u32 heads, u32 head, u32 dim) {
    return (kv_index / PAGE * heads + head) * (4 * dim + PAGE / 2);
}

struct Entry {
    u8* key;
    // Its bytes are `PAGE` apart.
    u8* value;
    // The value's scale is `PAGE` further on.
    float* key_scale;
};

DEVICE Entry entry_at(const Launch& launch, u32 start, u32 token, u32 dim) {
    u8* head = launch.state + 16 * u64(start);
    return {head + token * dim, head + PAGE * dim + token, (float*)(head + 2 * PAGE * dim) + token};
}

DEVICE u16* index_key_at(const Launch& launch, u32 kv_index, u32 dim) {
    return (u16*)launch.state + u64(kv_index) * ceil_div(dim, 8) * 8;
}

// The blocks that share a query's keys. A step of many rows has enough blocks without splitting.
DEVICE u32 key_splits(const Launch& launch, u32 most_splits, u32 most_rows) {
    return header(launch).rows <= most_rows ? least(header(launch).key_runs, most_splits) : 1;
}

// Merges two partial softmax sums. Every kernel uses this, so the bits do not depend on which one merged them.
DEVICE float merged(float whole, float part, float whole_share, float part_share) {
    return fmaf(whole, whole_share, part * part_share);
}

struct Indexer {
    u32 block, budget, skipped;
};

// The number of complete blocks at a position, or zero if they all fit the indexer's budget.
DEVICE u32 candidates(const Indexer& indexer, u32 position) {
    const u32 blocks = (most(position + 1, indexer.skipped) - indexer.skipped) / indexer.block;
    return blocks > indexer.budget ? blocks : 0;
}
