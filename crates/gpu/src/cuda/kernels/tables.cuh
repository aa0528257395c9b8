// The step's tables, as `tables.rs` lays them out, and views of the buffer of values.

// Of every kernel but attention.
constexpr u32 THREADS = 256;
constexpr u32 PAGE = 32;

struct Header {
    u32 rows, selected_rows;
    u32 key_runs;
    u32 selected_at, branches_at, rope_at;
    u32 split_lead;
    u32 shortlisted;
};

struct Row {
    u32 token, position, branch;
    // The index of its token in the KV cache.
    u32 kv_index;
    u32 parent;
    // Its number among the rows of trees.
    u32 kept;
    // The position after it, or after the image that it is part of.
    u32 image_end;
};

// A path of `len` rows from a segment's root. The last `fresh` are consecutive, and on no earlier branch.
struct Branch {
    u32 slot, is_tree, rows_at, len, fresh, start, pages_at;
};

// Rows of words in the buffer of values.
struct View {
    u32 start, stride;
};

DEVICE const Header& header(const Launch& launch) { return *(const Header*)launch.tables; }
DEVICE const Row& row_at(const Launch& launch, u32 row) { return ((const Row*)(&header(launch) + 1))[row]; }

DEVICE Branch branch_at(const Launch& launch, u32 index) {
    return ((const Branch*)(launch.tables + header(launch).branches_at))[index];
}

DEVICE u32 kv_index_of(const Launch& launch, const Branch& branch, u32 position) {
    if (branch.is_tree && position >= branch.start) {
        return row_at(launch, launch.tables[branch.rows_at + position - branch.start]).kv_index;
    }
    return launch.tables[branch.pages_at + position / PAGE] * PAGE + position % PAGE;
}

DEVICE u32* words_of(const Launch& launch, View view, u32 row) {
    return launch.values + (view.start + row * view.stride);
}
DEVICE float* floats_of(const Launch& launch, View view, u32 row) { return (float*)words_of(launch, view, row); }

DEVICE u32 own_y(const Launch& launch) { return launch.first_y + block_y(); }
DEVICE u32 lane_index() { return thread_index() % WARP; }
DEVICE u32 warp_index() { return thread_index() / WARP; }
