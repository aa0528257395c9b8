// Fused row-wise ops (RMSNorm, RoPE, activations, quantization), run as a chain of instructions.

// Those of `Opcode` in `plan/rows.rs`, in its order.
enum class Opcode : u32 {
    Activate,
    Add,
    Bias,
    BroadcastMul,
    Clamp,
    ClampedGate,
    Copy,
    DynamicConv,
    ExpertBias,
    Gate,
    Gelu,
    GeluGate,
    Mean,
    Merge,
    Mix,
    Multiply,
    Rope,
    Scale,
    Select,
    SoftCap,
    Softplus,
    SquaredRelu,
    TanhGelu,
    Trim,
    CommitKv,
    GateScore,
    Keep,
    Narrow,
    Norm,
    Quantize,
    Rotate,
    Route,
    Store,
    SubtractMean,
    CommitIndexKey,
    QuantizeQueries,
    StoreIndexKey
};

constexpr u32 MANY_ROWS = 32;
constexpr u32 SLICES_OF_MANY_ROWS = 8;

struct StoredInstruction {
    u32 width;
    View out, a, b;
    u32 more_at;
    Opcode code;
};

struct Chain {
    u32 instructions_at, slice, instructions;
};

DEVICE float activated(float x, u32 is_silu) { return (is_silu ? x : 1.0f) / (1.0f + exponential(-x)); }

// The normal distribution's tail, within 1e-7, by formula 7.1.26 of Abramowitz and Stegun.
DEVICE float gelu(float x) {
    const float t = 1.0f / (1.0f + 0.23164189f * as_float(magnitude_bits(x)));
    const float series =
        t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    const float tail = 0.5f * series * exponential(-0.5f * x * x);
    return x * (x > 0.0f ? 1.0f - tail : tail);
}

DEVICE float tanh_gelu(float x) { return x * sigmoid(1.595769f * (x + 0.044715f * x * x * x)); }

// The comparisons keep a NaN.
DEVICE float clamped(float x, float low, float high) { return x > high ? high : x < low ? low : x; }

DEVICE float clamped_gate(float up, float gate, float alpha, float limit) {
    gate = gate > limit ? limit : gate;
    return (clamped(up, -limit, limit) + 1.0f) * gate * sigmoid(alpha * gate);
}

DEVICE float soft_cap(float x, float cap) { return cap * (2.0f * sigmoid(2.0f * x / cap) - 1.0f); }

DEVICE float mean(const Instruction& it, u32 column) {
    float sum = 0.0f;
    ROLLED
    for (u32 part = 0; part < it.more[0]; part++) sum += a_row(it)[part * it.width + column] / float(it.more[0]);
    return sum;
}

// NeoX-style RoPE, with the host's sines and cosines.
DEVICE float rope(const Instruction& it, u32 column) {
    const u32 within = column % it.more[0], pairs = it.more[1];
    const float* row = a_row(it);
    if (within >= 2 * pairs) return row[column];
    const bool is_first = within < pairs;
    const u32* table = it.launch.tables + header(it.launch).rope_at + it.more[2] * header(it.launch).rows;
    const u32* angle = table + 2 * (it.row * pairs + (is_first ? within : within - pairs));
    const float other = is_first ? -row[column + pairs] : row[column - pairs];
    return row[column] * as_float(angle[1]) + other * as_float(angle[0]);
}

DEVICE float dynamic_conv(const Instruction& it, u32 column) {
    const u32 groups = it.more[1];
    float sum = 0.0f;
    ROLLED
    for (u32 tap = 0, source = it.row; tap < it.more[0] && source != NONE; tap++) {
        const float delta = b_row(it)[tap * groups + column / (it.width / groups)];
        sum += (constant(it, 2 + tap * it.width + column) + delta) * floats_of(it.launch, it.a, source)[column];
        source = row_at(it.launch, source).parent;
    }
    return sum;
}

// A small group has a warp, and a large one the whole block.
DEVICE void norm(const Instruction& it) {
    const u32 size = it.more[0], weights = it.more[3], threads = size <= THREADS ? WARP : THREADS;
    const float* row = a_row(it);
    ROLLED
    for (u32 first = it.first + thread_index() / threads * size; first < it.end; first += THREADS / threads * size) {
        const float squares = team_sum(it, first, first + size, threads, [&](u32 at) { return row[at] * row[at]; });
        const float scale = 1.0f / sqrtf(squares / float(size) + constant(it, 2));
        const u32 weights_at = 4 + first % weights - first;
        fill<8>(out_row(it), first, first + size, threads,
                [&](u32 at) { return row[at] * scale * constant(it, weights_at + at); });
    }
}

DEVICE void gate_score(const Instruction& it) {
    const u32 size = it.more[0];
    ROLLED
    for (u32 part = warp_index(); part < it.width; part += THREADS / WARP) {
        const auto term = [&](u32 at) { return a_row(it)[at] * b_row(it)[at]; };
        const float d = team_sum(it, part * size, (part + 1) * size, WARP, term) / sqrtf(float(size));
        const float root = sqrtf(larger(as_float(magnitude_bits(d)), 1e-6f));
        if (lane_index() == 0) out_row(it)[part] = sigmoid(d > 0.0f ? root : d < 0.0f ? -root : d);
    }
}

// Each 32 values become a `Block`. A thread has four of them, in each of `BATCH` blocks.
DEVICE void quantize(const Instruction& it) {
    constexpr u32 BATCH = 2;
    const u32 word = thread_index() % 8;
    ROLLED
    for (u32 first = it.first + 4 * WARP * warp_index(); first < it.end; first += BATCH * 4 * THREADS) {
        float fours[BATCH][4];
        UNROLLED
        for (u32 i = 0; i < 4 * BATCH; i++) {
            fours[i / 4][i % 4] = a_row(it)[least(first + i / 4 * 4 * THREADS + 4 * lane_index(), it.end - 4) + i % 4];
        }
        UNROLLED
        for (u32 turn = 0; turn < BATCH; turn++) {
            const u32 start = first + turn * 4 * THREADS, column = start + 4 * lane_index();
            if (start >= it.end) break;
            // Compared as bits, so that a NaN wins and reaches the scale.
            u32 largest = 0, levels = 0;
            UNROLLED
            for (float value : fours[turn]) largest = most(largest, magnitude_bits(value));
            const float peak = as_float(most_across<8>(largest)), inverse = 127.0f / larger(peak, 1e-30f);
            UNROLLED
            for (u32 i = 0; i < 4; i++) levels |= level_of(fours[turn][i], inverse) << 8 * i;
            const int low = int(sum_across<4>(dot4(levels, 0x01010101, 0))), high = int(shuffle_xor(u32(low), 4));
            if (column >= it.end) continue;
            Block* block = (Block*)out_row(it) + column / 32;
            ((u32*)block->levels)[place_of_word(word)] = levels;
            const float scale = peak * (1.0f / 127.0f);
            if (word > 0) continue;
            block->factors = {{as_bits(scale), as_bits(scale * float(low + high)), as_bits(scale * float(low)),
                               as_bits(scale * float(high))}};
        }
    }
}

DEVICE void keep(const Instruction& it) {
    const u32 kept = row_at(it.launch, it.row).kept;
    if (kept != NONE)
        fill<1>(floats_of(it.launch, it.out, kept), it.first, it.end, THREADS, [&](u32 at) { return a_row(it)[at]; });
}

DEVICE void run_instruction(const Instruction& it, Opcode code) {
    const float *a = a_row(it), *b = b_row(it);
    switch (code) {
        case Opcode::Activate:
            return by_column(it,
                             [&](u32 at) { return constant(it, 2) * activated(constant(it, 1) * a[at], it.more[0]); });
        case Opcode::Add: return by_column<8>(it, [&](u32 at) { return a[at] + b[at]; });
        case Opcode::Bias: return by_column(it, [&](u32 at) { return a[at] + constant(it, at); });
        case Opcode::BroadcastMul:
            return by_column<4>(it, [&](u32 at) { return a[at % it.more[0]] * b[at / it.more[0]]; });
        case Opcode::Clamp:
            return by_column(it, [&](u32 at) { return clamped(a[at], constant(it, 0), constant(it, 1)); });
        case Opcode::ClampedGate:
            return by_column(it, [&](u32 at) { return clamped_gate(a[at], b[at], constant(it, 0), constant(it, 1)); });
        case Opcode::Copy: return by_column<4>(it, [&](u32 at) { return at < it.more[0] ? a[at] : 0.0f; });
        case Opcode::DynamicConv: return by_column(it, [&](u32 at) { return dynamic_conv(it, at); });
        case Opcode::ExpertBias:
            return by_column(it, [&](u32 at) { return a[at] + constant(it, as_bits(b[0]) * it.width + at); });
        case Opcode::Gate: return by_column<4>(it, [&](u32 at) { return a[at] * activated(b[at], it.more[0]); });
        case Opcode::Gelu: return by_column(it, [&](u32 at) { return gelu(a[at]); });
        case Opcode::GeluGate: return by_column<4>(it, [&](u32 at) { return a[at] * tanh_gelu(b[at]); });
        case Opcode::Mean: return by_column(it, [&](u32 at) { return mean(it, at); });
        case Opcode::Mix: return by_column(it, [&](u32 at) { return mixed(it, at); });
        case Opcode::Multiply: return by_column(it, [&](u32 at) { return a[at] * b[at / it.more[0]]; });
        case Opcode::Rope: return by_column<2>(it, [&](u32 at) { return rope(it, at); });
        case Opcode::Scale: return by_column<4>(it, [&](u32 at) { return a[at] * constant(it, 0); });
        case Opcode::Select:
            a = floats_of(it.launch, it.a, it.launch.tables[header(it.launch).selected_at + it.row]);
            return by_column<4>(it, [&](u32 at) { return a[at]; });
        case Opcode::SoftCap: return by_column(it, [&](u32 at) { return soft_cap(a[at], constant(it, 0)); });
        case Opcode::Softplus: return by_column(it, [&](u32 at) { return softplus(a[at]); });
        case Opcode::SquaredRelu: return by_column(it, [&](u32 at) { return larger(a[at], 0.0f) * a[at]; });
        case Opcode::TanhGelu: return by_column(it, [&](u32 at) { return tanh_gelu(a[at]); });
        case Opcode::SubtractMean: {
            const float average = team_sum(it, 0, it.width, THREADS, [&](u32 at) { return a[at]; }) / float(it.width);
            return by_column(it, [&](u32 at) { return a[at] - average; });
        }
        case Opcode::CommitIndexKey:
        case Opcode::StoreIndexKey: return store_index_key(it, code == Opcode::CommitIndexKey);
        case Opcode::CommitKv: return commit_kv(it);
        case Opcode::GateScore: return gate_score(it);
        case Opcode::Keep: return keep(it);
        case Opcode::Merge: return merge_splits(it);
        case Opcode::Norm: return norm(it);
        case Opcode::Quantize: return quantize(it);
        case Opcode::QuantizeQueries: return quantize_queries(it);
        case Opcode::Route: return route(it);
        case Opcode::Store: return store(it);
        // The planner gives these only to WGSL.
        case Opcode::Narrow:
        case Opcode::Rotate:
        case Opcode::Trim: return;
    }
}

// Several kernels share this one copy of all the instructions.
NOT_INLINED void run_chain(u32* params, const u32* tables, u32* values, u8* state, u32 row, u32 slice) {
    SHARED u32 scratch[SCRATCH_WORDS];
    Chain chain = *(const Chain*)params;
    // Many rows fill the card anyway, and longer slices give a thread more loads to overlap.
    if (((const Header*)tables)->rows >= MANY_ROWS) chain.slice *= SLICES_OF_MANY_ROWS;
    const StoredInstruction* list = (const StoredInstruction*)(params + chain.instructions_at);
    ROLLED
    for (u32 index = 0; index < chain.instructions; index++) {
        const StoredInstruction stored = list[index];
        const u32 first = slice * chain.slice, end = least(stored.width, first + chain.slice);
        if (first >= end) continue;
        sync_block();
        const Launch launch = {params, tables, values, nullptr, state, 0, 0};
        run_instruction(
            {launch, stored.width, stored.out, stored.a, stored.b, params + stored.more_at, row, first, end, scratch},
            stored.code);
    }
}

// The launch's argument says where the chain is.
DEVICE void row_chain(const Launch& launch, u32) {
    run_chain(launch.params + launch.argument, launch.tables, launch.values, launch.state, block_y(), block_x());
}
