// One of a chain's row-wise instructions, as a block of threads sees it. The block has one row, or one slice of its
// columns.

constexpr u32 MOST_EXPERTS = 2048;
constexpr u32 MOST_ROUTES = 128;
constexpr u32 SCRATCH_WORDS = MOST_EXPERTS + 2 * MOST_ROUTES;

struct Instruction {
    Launch launch;
    u32 width;
    View out, a, b;
    // Its further parameters.
    const u32* more;
    u32 row;
    // The block's columns.
    u32 first, end;
    // `SCRATCH_WORDS` of shared memory.
    u32* scratch;
};

DEVICE float* out_row(const Instruction& it) { return floats_of(it.launch, it.out, it.row); }
DEVICE const float* a_row(const Instruction& it) { return floats_of(it.launch, it.a, it.row); }
DEVICE const float* b_row(const Instruction& it) { return floats_of(it.launch, it.b, it.row); }
DEVICE float constant(const Instruction& it, u32 index) { return as_float(it.more[index]); }

// Writes `value(column)` for some columns, which `threads` threads share. Each computes `BATCH` of them before it
// writes any, so that their loads overlap.
template <u32 BATCH, typename Value>
DEVICE void fill(float* out, u32 begin, u32 end, u32 threads, Value value) {
    ROLLED
    for (u32 first = begin + thread_index() % threads; first < end; first += BATCH * threads) {
        float results[BATCH];
        UNROLLED
        for (u32 i = 0; i < BATCH; i++) {
            if (first + i * threads < end) results[i] = value(first + i * threads);
        }
        UNROLLED
        for (u32 i = 0; i < BATCH; i++) {
            if (first + i * threads < end) out[first + i * threads] = results[i];
        }
    }
}

// For an instruction that most layers run on a whole row, give a `BATCH`.
template <u32 BATCH = 1, typename Value>
DEVICE void by_column(const Instruction& it, Value value) {
    fill<BATCH>(out_row(it), it.first, it.end, THREADS, value);
}

// The sum of `term(column)` over some columns, by a warp or by the whole block.
template <typename Term>
DEVICE float team_sum(const Instruction& it, u32 begin, u32 end, u32 threads, Term term) {
    float sum = 0.0f;
    UNROLLED_BY(8)
    for (u32 column = begin + thread_index() % threads; column < end; column += threads) sum += term(column);
    sum = sum_across<WARP>(sum);
    if (threads == WARP) return sum;
    sync_block();
    if (lane_index() == 0) it.scratch[warp_index()] = as_bits(sum);
    sync_block();
    sum = 0.0f;
    UNROLLED
    for (u32 warp = 0; warp < THREADS / WARP; warp++) sum += as_float(it.scratch[warp]);
    return sum;
}
