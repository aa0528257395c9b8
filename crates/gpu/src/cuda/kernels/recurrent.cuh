// The recurrent ops. Each runs a branch from the state in its recurrent-state slot, and only a chain writes the state
// back.

struct Recurrent {
    // Whether a commit is replaying the kept rows of trees.
    u32 is_replay;
    View out;
};

// The row that has the inputs at a depth of a branch.
DEVICE u32 source_row(const Launch& launch, const Recurrent& op, const Branch& branch, u32 depth) {
    const u32 row = launch.tables[branch.rows_at + depth];
    return op.is_replay ? row_at(launch, row).kept : row;
}

DEVICE void put(const Launch& launch, const Recurrent& op, const Branch& branch, u32 depth, u32 column, float value) {
    if (!op.is_replay && depth + branch.fresh >= branch.len)
        floats_of(launch, op.out, launch.tables[branch.rows_at + depth])[column] = value;
}

// The biases follow, and then the taps as `[channel, tap]`.
struct ConvolveParams {
    Recurrent op;
    View input;
    u32 channels, length, has_silu;
    // The tokens of a block. Only the first block's reach back to the state.
    u32 chunk;
};

// Causal depthwise conv1d. Each thread has one channel. The slot holds past inputs as `[age, channel]`, oldest first.
DEVICE void convolve_rows(const Launch& launch, const ConvolveParams& params) {
    const u32 channel = block_x() * THREADS + thread_index(), length = params.length;
    if (channel >= params.channels) return;
    const Branch branch = branch_at(launch, own_y(launch));
    const float* biases = (const float*)launch.params + sizeof(ConvolveParams) / 4;
    const float* taps = biases + params.channels + channel * length;
    float* state = (float*)launch.state + u64(branch.slot) * length * params.channels + channel;
    // The past inputs, followed by the branch's.
    const auto input = [&](u32 index) {
        if (index < length) return state[index * params.channels];
        return floats_of(launch, params.input, source_row(launch, params.op, branch, index - length))[channel];
    };
    ROLLED
    for (u32 depth = block_z() * params.chunk; depth < least(branch.len, (block_z() + 1) * params.chunk); depth++) {
        float sum = biases[channel];
        UNROLLED_BY(4)
        for (u32 tap = 0; tap < length; tap++) sum = fmaf(input(depth + 1 + tap), taps[tap], sum);
        put(launch, params.op, branch, depth, channel, params.has_silu ? sum * sigmoid(sum) : sum);
    }
    if (branch.is_tree || block_z() > 0) return;
    ROLLED
    for (u32 age = 0; age < length; age++) state[age * params.channels] = input(branch.len + age);
}

// A `ScanHead` for each head follows.
struct ScanParams {
    Recurrent op;
    View input, dt, write;
    u32 heads, columns, state_dim, is_delta;
    float epsilon, least_dt, most_dt;
};

struct ScanHead {
    // Where its parts of the input start. The key and the query are Mamba-2's B and C.
    u32 value_at, key_at, query_at;
    float rate, dt_bias, skip;
};

// Eight lanes keep the state of one of a head's columns in their registers.
constexpr u32 SCAN_LANES = 8;
constexpr u32 SCAN_COLUMNS = THREADS / SCAN_LANES;

// All of a token that does not depend on the state.
template <u32 DEPTH>
struct alignas(16) ScanToken {
    float key[DEPTH], query[DEPTH], inputs[SCAN_COLUMNS];
    float step, decay;
    // For the delta rule: the inverse of the key's length, beta, and the query's scale.
    float unit, beta, scale;
};

// A warp prepares one token.
template <u32 DEPTH>
DEVICE void prepare(const Launch& launch, const ScanParams& params, const ScanHead& head, u32 row,
                    ScanToken<DEPTH>& token) {
    const float* input = floats_of(launch, params.input, row);
    float key_squares = 0.0f, query_squares = 0.0f;
    UNROLLED
    for (u32 first = 0; first < DEPTH; first += WARP) {
        const u32 at = first + lane_index();
        const float key = at < params.state_dim ? input[head.key_at + at] : 0.0f;
        const float query = at < params.state_dim ? input[head.query_at + at] : 0.0f;
        token.key[at] = key, token.query[at] = query;
        key_squares = fmaf(key, key, key_squares), query_squares = fmaf(query, query, query_squares);
    }
    token.inputs[lane_index()] =
        input[head.value_at + least(block_x() * SCAN_COLUMNS + lane_index(), params.columns - 1)];
    key_squares = sum_across<WARP>(key_squares), query_squares = sum_across<WARP>(query_squares);
    if (lane_index() > 0) return;
    float step = softplus(floats_of(launch, params.dt, row)[block_z()] + head.dt_bias);
    token.unit = token.beta = token.scale = 1.0f;
    if (params.is_delta) {
        token.unit = 1.0f / sqrtf(key_squares + params.epsilon);
        token.beta = sigmoid(floats_of(launch, params.write, row)[block_z()]);
        token.scale = 1.0f / sqrtf((query_squares + params.epsilon) * float(params.state_dim));
    } else {
        step = step < params.least_dt ? params.least_dt : step > params.most_dt ? params.most_dt : step;
    }
    token.step = step, token.decay = exponential(head.rate * step);
}

// Gated DeltaNet's delta rule, or the Mamba-2 scan, for a state of up to `DEPTH` dimensions. The slot holds it as
// `[head, column, dimension]`, padded to 32 dimensions.
template <u32 DEPTH>
DEVICE void scan(const Launch& launch, const ScanParams& params) {
    constexpr u32 TOKENS = THREADS / WARP, QUADS = DEPTH / WARP;
    SHARED ScanToken<DEPTH> tokens[TOKENS];
    const Branch branch = branch_at(launch, own_y(launch));
    const ScanHead head = ((const ScanHead*)(launch.params + sizeof(ScanParams) / 4))[block_z()];
    const u32 lane = thread_index() % SCAN_LANES, place = thread_index() / SCAN_LANES;
    const u32 column = block_x() * SCAN_COLUMNS + place,
              quads = column < params.columns ? ceil_div(params.state_dim, WARP) : 0;
    Quad* state = (Quad*)launch.state +
                  ((u64(branch.slot) * params.heads + block_z()) * params.columns + column) * quads * SCAN_LANES + lane;
    Quad memory[QUADS];
    UNROLLED
    for (u32 quad = 0; quad < QUADS; quad++) memory[quad] = quad < quads ? state[quad * SCAN_LANES] : Quad{};

    ROLLED
    for (u32 first = 0; first < branch.len; first += TOKENS) {
        const u32 count = least(TOKENS, branch.len - first);
        sync_block();
        if (warp_index() < count)
            prepare(launch, params, head, source_row(launch, params.op, branch, first + warp_index()),
                    tokens[warp_index()]);
        sync_block();
        if (block_x() * SCAN_COLUMNS + warp_index() * (WARP / SCAN_LANES) >= params.columns) continue;
        ROLLED
        for (u32 index = 0; index < count; index++) {
            const ScanToken<DEPTH>& token = tokens[index];
            Quad keys[QUADS];
            UNROLLED
            for (u32 quad = 0; quad < QUADS; quad++) keys[quad] = ((const Quad*)token.key)[quad * SCAN_LANES + lane];
            const float input = token.inputs[place];
            float change = token.step * input, sums[4] = {};
            const auto summed = [&] { return sum_across<SCAN_LANES>((sums[0] + sums[1]) + (sums[2] + sums[3])); };
            if (params.is_delta) {
                UNROLLED
                for (u32 i = 0; i < 4 * QUADS; i++)
                    sums[i % 4] = fmaf(factor(memory[i / 4], i % 4), factor(keys[i / 4], i % 4), sums[i % 4]);
                change = token.beta * (input - summed() * token.decay * token.unit) * token.unit;
            }
            UNROLLED
            for (u32 quad = 0; quad < QUADS; quad++) {
                const Quad query = ((const Quad*)token.query)[quad * SCAN_LANES + lane];
                UNROLLED
                for (u32 i = 0; i < 4; i++) {
                    const float cell = fmaf(factor(keys[quad], i), change, factor(memory[quad], i) * token.decay);
                    memory[quad].words[i] = as_bits(cell);
                    sums[i] = fmaf(cell, factor(query, i), quad == 0 ? 0.0f : sums[i]);
                }
            }
            const float result = fmaf(summed(), token.scale, head.skip * input);
            if (lane == 0 && quads > 0)
                put(launch, params.op, branch, first + index, block_z() * params.columns + column, result);
        }
    }
    UNROLLED
    for (u32 quad = 0; quad < QUADS; quad++) {
        if (!branch.is_tree && quad < quads) state[quad * SCAN_LANES] = memory[quad];
    }
}
