// What the matmul kernels share. A job is some rows that are multiplied by one matrix.
//
// The reduction is split-K in a fixed order: an output's blocks are cut into `PARTS` contiguous ranges, whose sums are
// then added in order. The kernels differ only in which thread takes a range, so the batch size changes no bit.

constexpr u32 PARTS = THREADS / LANES;

struct MatmulParams {
    Format format;
    u32 is_routed;
    View routes;
    u32 blocks;
    View input, out;
    u32 first_column, panels;
    // Which of the header's counts of rows applies.
    u32 count_at;
    // Only a routed product has these.
    View jobs, order;
    u32 first_expert, experts, pairs_to_a_row;
};

struct Job {
    u32 panel, first, count;
    bool is_sorted;
};

// Its count is zero if there is nothing to do.
DEVICE Job own_job(const Launch& launch, const MatmulParams& params, u32 height) {
    const u32 index = own_y(launch), rows = launch.tables[params.count_at];
    if (!params.is_routed) return {0, index * height, least(height, rows - index * height), false};
    // One token's routes all have different experts, so they need no sort.
    const bool is_sorted = rows > 1;
    const Quad* jobs = (const Quad*)words_of(launch, params.jobs, 0);
    Quad job = {};
    if (!is_sorted) {
        job = {{*words_of(launch, params.routes, index), index, 1}};
    } else if (index < jobs->words[0]) {
        job = jobs[1 + index];
    }
    const u32 expert = job.words[0] - params.first_expert;
    return {expert * params.panels, job.words[1], expert < params.experts ? job.words[2] : 0, is_sorted};
}

DEVICE u32 output_row(const Launch& launch, const MatmulParams& params, const Job& job, u32 row) {
    return job.is_sorted ? words_of(launch, params.order, 0)[job.first + row] : job.first + row;
}

// In quads of the values. Rows beyond the job's repeat its last.
DEVICE u32 input_start(const Launch& launch, const MatmulParams& params, const Job& job, u32 row) {
    u32 source = output_row(launch, params, job, least(row, job.count - 1));
    if (params.is_routed) source /= params.pairs_to_a_row;
    return (params.input.start + source * params.input.stride) / 4;
}

DEVICE const Quad* input_at(const Launch& launch, u32 quad) { return (const Quad*)launch.values + quad; }
DEVICE u32 blocks_in_a_part(const MatmulParams& params) { return ceil_div(params.blocks, PARTS); }

// Adds the exact sum of a block, or of one of its halves, to an output.
template <Terms TERMS>
DEVICE float fold(float total, u32 sum, u32 half, const Quad& weight, const Quad& input) {
    total = fmaf(sum_as_float(sum) * factor(weight, 2 * half), factor(input, 0), total);
    return TERMS == SCALED ? total
                           : fmaf(factor(weight, 2 * half + 1), factor(input, TERMS == HALVED ? 2 + half : 1), total);
}

// Adds up `sums`, which is `[row, part, output]`, for some of a job's rows and the block's panel.
DEVICE void write_sums(const Launch& launch, const MatmulParams& params, const Job& job, const float* sums, u32 first,
                       u32 rows) {
    const u32 row = thread_index() / LANES, output = thread_index() % LANES;
    if (row >= rows || first + row >= job.count) return;
    float total = 0.0f;
    UNROLLED
    for (u32 part = 0; part < PARTS; part++) total += sums[row * THREADS + part * LANES + output];
    floats_of(launch, params.out, output_row(launch, params, job, first + row))[block_x() * LANES + output] = total;
}
