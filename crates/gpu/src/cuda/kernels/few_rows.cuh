// Matmul for decoding (GEMV): a few rows times one panel, which is read once. Each thread computes one of an output's
// split-K sums, by dp4a or by FMAs.

template <u32 ROWS>
DEVICE void add_block(const Launch& launch, const Format& format, const Block& weight, u32 block,
                      const u32 (&starts)[ROWS], u32 rows, float (&totals)[ROWS]) {
    UNROLLED
    for (u32 row = 0; row < ROWS; row++) {
        if (row > 0 && row >= rows) break;
        const Block input = *(const Block*)input_at(launch, starts[row] + 3 * block);
        u32 sums[2] = {MAGIC_BITS, MAGIC_BITS};
        UNROLLED
        for (u32 word = 0; word < 8; word++) {
            sums[word % 2] =
                dot4(weight.levels[word / 4].words[word % 4], input.levels[word / 4].words[word % 4], sums[word % 2]);
        }
        float& total = totals[row];
        if (format.terms == HALVED) {
            UNROLLED
            for (u32 half = 0; half < 2; half++)
                total = fold<HALVED>(total, sums[half], half, weight.factors, input.factors);
        } else if (format.terms == BIASED) {
            total = fold<BIASED>(total, sums[0] + sums[1] - MAGIC_BITS, 0, weight.factors, input.factors);
        } else {
            total = fold<SCALED>(total, sums[0] + sums[1] - MAGIC_BITS, 0, weight.factors, input.factors);
        }
    }
}

template <u32 BITS, u32 ROWS>
DEVICE void add_float_block(const Launch& launch, const Format& format, const Quad* panel, u32 block,
                            const u32 (&starts)[ROWS], float (&totals)[ROWS]) {
    const u32 lane = thread_index() % LANES;
    const float scale = float_scale(format, panel, block, lane);
    float sums[ROWS] = {};
    ROLLED
    for (u32 first = 0; first < BITS / 4; first += 2) {
        Quad weights[2];
        UNROLLED
        for (u32 i = 0; i < 2; i++)
            weights[i] = load_constant(block_start(format, panel, block) + (first + i) * LANES + lane);
        UNROLLED
        for (u32 step = 0; step < 64 / BITS; step++) {
            float four[4];
            UNROLLED
            for (u32 i = 0; i < 4; i++) {
                four[i] = float_in<BITS>(weights[step * BITS / 32], (4 * step + i) % (128 / BITS), format.type);
            }
            UNROLLED
            for (u32 row = 0; row < ROWS; row++) {
                const Quad input = *input_at(launch, starts[row] + 8 * block + first * 32 / BITS + step);
                UNROLLED
                for (u32 i = 0; i < 4; i++) sums[row] = fmaf(four[i], factor(input, i), sums[row]);
            }
        }
    }
    UNROLLED
    for (u32 row = 0; row < ROWS; row++) totals[row] = fmaf(sums[row], scale, totals[row]);
}

// `BITS` is zero for any width. `AHEAD` blocks of integer weights are loaded before the first is used.
template <bool IS_INTEGER, u32 BITS, u32 ROWS, u32 AHEAD>
DEVICE void multiply_panel(const Launch& launch, const MatmulParams& params, const Job& job, u32 first_row) {
    SHARED float sums[ROWS * THREADS];
    const Format& format = params.format;
    const Quad* panel = panel_at(launch, format, job.panel + block_x());
    u32 starts[ROWS];
    UNROLLED
    for (u32 row = 0; row < ROWS; row++) starts[row] = input_start(launch, params, job, first_row + row);
    const u32 begin = thread_index() / LANES * blocks_in_a_part(params);
    const u32 end = least(params.blocks, begin + blocks_in_a_part(params));

    float totals[ROWS] = {};
    ROLLED
    for (u32 first = begin; first < end; first += AHEAD) {
        if constexpr (IS_INTEGER) {
            Stored stored[AHEAD];
            UNROLLED
            for (u32 i = 0; i < AHEAD; i++) {
                stored[i] = load_stored<BITS>(format, panel, least(first + i, end - 1), thread_index() % LANES);
            }
            UNROLLED
            for (u32 i = 0; i < AHEAD; i++) {
                if (first + i < end)
                    add_block(launch, format, unpack<BITS>(format, stored[i]), first + i, starts, job.count, totals);
            }
        } else if (format.bits == 8) {
            add_float_block<8>(launch, format, panel, first, starts, totals);
        } else if (format.bits == 16) {
            add_float_block<16>(launch, format, panel, first, starts, totals);
        } else {
            add_float_block<32>(launch, format, panel, first, starts, totals);
        }
    }
    UNROLLED
    for (u32 row = 0; row < ROWS; row++) sums[row * THREADS + thread_index()] = totals[row];
    sync_block();
    write_sums(launch, params, job, sums, first_row, ROWS);
}

// The row-wise ops that follow a product, as `tail.rs` lays them out. After these come each panel's slice, the blocks
// that each slice waits for, and the counters.
struct Tail {
    u32 chain_at, slices;
    // Whether the chain has a row for each job, and not one for all.
    u32 is_by_job;
};

// In a step of one row, the last block to finish a slice of the output also runs the row-wise ops on it. That saves a
// launch, and no block waits for another. The launch's argument says where the `Tail` is, if there is one.
DEVICE void run_tail(const Launch& launch, u32 panels) {
    SHARED bool is_last;
    if (launch.argument == 0 || header(launch).rows != 1 || header(launch).selected_rows != 1) return;
    const Tail tail = *(const Tail*)(launch.params + launch.argument);
    u32* slices = launch.params + launch.argument + sizeof(Tail) / 4;
    const u32 slice = slices[block_x()], row = tail.is_by_job ? own_y(launch) : 0;
    if (slice == NONE) return;
    sync_block();
    if (thread_index() == 0) {
        u32* counter = slices + panels + (1 + row) * tail.slices + slice;
        // The fences order this block's results before the count, and the others' before its reads.
        fence();
        is_last = atomic_add(counter, 1) + 1 == slices[panels + slice];
        if (is_last) *counter = 0;
        fence();
    }
    sync_block();
    if (is_last) run_chain(launch.params + tail.chain_at, launch.tables, launch.values, launch.state, row, slice);
}

template <bool IS_INTEGER, u32 BITS, u32 AHEAD>
DEVICE void single_row(const Launch& launch, const MatmulParams& params) {
    const Job job = own_job(launch, params, 1);
    if (job.count > 0) multiply_panel<IS_INTEGER, BITS, 1, AHEAD>(launch, params, job, 0);
    run_tail(launch, params.panels);
}

DEVICE void few_integer_rows(const Launch& launch, const MatmulParams& params) {
    const Job job = own_job(launch, params, 4);
    if (job.count > 0) multiply_panel<true, 0, 4, 2>(launch, params, job, 0);
}

// The launch's argument is a job's height, which blocks along z share out.
DEVICE void float_rows(const Launch& launch, const MatmulParams& params) {
    const Job job = own_job(launch, params, launch.argument);
    if (8 * block_z() < job.count) multiply_panel<false, 0, 8, 1>(launch, params, job, 8 * block_z());
}
