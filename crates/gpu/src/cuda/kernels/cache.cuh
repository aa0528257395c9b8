// The 8-bit paged KV cache. Queries, keys and values get a Hadamard rotation, which spreads their few large dimensions,
// and then one scale each. Their dimensions are padded to 64, 128, 256 or 512.
//
// In a page, each head has its keys as `[token, dimension]`, its values as `[dimension, token]`, and then the scales of
// both as floats. The sparse-attention indexer has keys alone, in f16, as `[token, dimension]` padded to eight.
//
// A latent cache (MLA) has no values. Its latent stands as the key, and its rotary part, as `[token, dimension]` and
// with a scale of its own, in the place of the value.

constexpr u32 MOST_DIM = 512;
constexpr u32 ROTARY_DIM = 64;
constexpr u32 KEYS_IN_A_RUN = 64;
constexpr u32 MOST_SPLITS = 128;
// A quantized query is followed by a quad that starts with its scale. So is a KV split's result, by one that starts
// with its largest score and its sum of weights.
constexpr u32 TRAILER = 4;

struct Paging {
    // Padded.
    u32 dim;
    bool is_latent;
};

DEVICE u32 value_bytes(Paging paging) { return paging.is_latent ? ROTARY_DIM : paging.dim; }

// In words. A latent's query has its rotary part last, and that part's scale second in its trailer.
DEVICE u32 query_words(Paging paging) { return paging.dim / 4 + TRAILER + (paging.is_latent ? ROTARY_DIM / 4 : 0); }

// In quads.
DEVICE u32 head_start(u32 kv_index, u32 heads, u32 head, Paging paging) {
    return (kv_index / PAGE * heads + head) * (2 * (paging.dim + value_bytes(paging)) + PAGE / 2);
}

struct Entry {
    u8* key;
    u8* value;
    // Between the value's bytes.
    u32 value_stride;
    // The value's scale is `PAGE` further on.
    float* key_scale;
};

DEVICE Entry entry_at(const Launch& launch, u32 start, u32 token, Paging paging) {
    u8 *keys = launch.state + 16 * u64(start), *values = keys + PAGE * paging.dim;
    return {keys + token * paging.dim, values + token * (paging.is_latent ? ROTARY_DIM : 1),
            paging.is_latent ? 1 : PAGE, (float*)(values + PAGE * value_bytes(paging)) + token};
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
