// Matmul by int8 MMA. A panel's block is a tile of A, and eight rows' blocks are a tile of B.

// Unpacked blocks in shared memory. The levels lie apart from the factors, so that a tile's are contiguous.
template <u32 BLOCKS>
struct Staged {
    Quad levels[BLOCKS][2];
    Quad factors[BLOCKS];
};

// A lane's part of a tile of sixteen outputs, and of one of eight rows.
struct WeightTile {
    Pair levels[2];
    Quad factors[2];
};

struct InputTile {
    Pair levels;
    Quad factors[2];
};

template <u32 BLOCKS>
DEVICE void stage(Staged<BLOCKS>& staged, u32 index, const Block& block) {
    staged.levels[index][0] = block.levels[0], staged.levels[index][1] = block.levels[1];
    staged.factors[index] = block.factors;
}

DEVICE Pair own_pair(const Quad* levels) { return ((const Pair*)levels)[lane_index() % 4]; }

template <u32 BLOCKS>
DEVICE WeightTile weight_tile(const Staged<BLOCKS>& staged, u32 first) {
    const u32 own = first + lane_index() / 4;
    return {{own_pair(staged.levels[own]), own_pair(staged.levels[own + 8])},
            {staged.factors[own], staged.factors[own + 8]}};
}

template <Terms TERMS>
DEVICE void multiply_tiles(const WeightTile& weight, const InputTile& input, float (&totals)[4]) {
    UNROLLED
    for (u32 half = 0; half < (TERMS == HALVED ? 2 : 1); half++) {
        u32 sums[4] = {MAGIC_BITS, MAGIC_BITS, MAGIC_BITS, MAGIC_BITS};
        if constexpr (TERMS == HALVED) {
            mma16(sums, weight.levels[0].words[half], weight.levels[1].words[half], input.levels.words[half]);
        } else {
            mma32(sums, weight.levels[0], weight.levels[1], input.levels);
        }
        UNROLLED
        for (u32 i = 0; i < 4; i++) {
            totals[i] = fold<TERMS>(totals[i], sums[i], half, weight.factors[i / 2], input.factors[i % 2]);
        }
    }
}

// Up to 32 rows times one panel, for draft trees and experts. As for few rows, all split-K sums run at once, so even a
// narrow matrix fills the card. Each warp has two of them.
template <Terms TERMS>
DEVICE void some_rows(const Launch& launch, const MatmulParams& params) {
    constexpr u32 TILES = 4;
    SHARED Staged<THREADS> staged;
    SHARED float sums[8 * THREADS];
    SHARED u32 starts[8 * TILES];
    const Job job = own_job(launch, params, 8 * TILES);
    if (job.count == 0) return;
    const u32 thread = thread_index(), g = lane_index() / 4, t = lane_index() % 4;
    if (thread < 8 * TILES) starts[thread] = input_start(launch, params, job, thread);
    const Quad* panel = panel_at(launch, params.format, job.panel + block_x());
    const u32 steps = blocks_in_a_part(params), last = params.blocks - 1, own = thread / LANES * steps;
    Stored stored = load_stored<0>(params.format, panel, least(own, last), thread % LANES);
    sync_block();

    float totals[2][TILES][4] = {};
    ROLLED
    for (u32 step = 0; step < steps && 2 * warp_index() * steps + step <= last; step++) {
        stage(staged, thread, unpack<0>(params.format, stored));
        if (step + 1 < steps)
            stored = load_stored<0>(params.format, panel, least(own + step + 1, last), thread % LANES);
        sync_warp();
        UNROLLED
        for (u32 side = 0; side < 2; side++) {
            const u32 part = 2 * warp_index() + side, block = part * steps + step;
            if (block > last) break;
            const WeightTile weight = weight_tile(staged, part * LANES);
            UNROLLED
            for (u32 tile = 0; tile < TILES; tile++) {
                if (8 * tile >= job.count) break;
                const auto row = [&](u32 row) { return input_at(launch, starts[8 * tile + row] + 3 * block); };
                multiply_tiles<TERMS>(weight, {own_pair(row(g)), {row(2 * t)[2], row(2 * t + 1)[2]}},
                                      totals[side][tile]);
            }
        }
        sync_warp();
    }

    UNROLLED
    for (u32 tile = 0; tile < TILES; tile++) {
        if (8 * tile >= job.count) break;
        if (tile > 0) sync_block();
        UNROLLED
        for (u32 i = 0; i < 8; i++) {
            sums[(2 * t + i % 2) * THREADS + WARP * warp_index() + i / 2 * 8 + g] = totals[i / 4][tile][i % 4];
        }
        sync_block();
        write_sums(launch, params, job, sums, 8 * tile, 8);
    }
}

// Matmul for prefill (GEMM): `ROWS` rows times eight panels. A warp has half of the rows and two of the panels, and
// takes the split-K sums in turn. The next stage of four blocks is loaded while this one is multiplied.
template <Terms TERMS, u32 ROWS>
DEVICE void many_rows(const Launch& launch, const MatmulParams& params) {
    constexpr u32 OUTPUTS = 128, DEPTH = 4, TILES = ROWS / 16, OWN_INPUTS = ROWS * DEPTH / THREADS;
    auto& weights = *(Staged<DEPTH * OUTPUTS>*)dynamic_shared();
    // Stages take turns at two of these.
    const auto inputs_of = [&](u32 first) { return (Staged<DEPTH * ROWS>*)(&weights + 1) + first / DEPTH % 2; };
    const Job job = own_job(launch, params, ROWS);
    if (job.count == 0) return;
    const u32 thread = thread_index(), g = lane_index() / 4, t = lane_index() % 4, last = params.blocks - 1;
    const u32 first_output = warp_index() % 4 * 32, first_row = warp_index() / 4 * (ROWS / 2);
    const u32 own_panel = least((block_x() * OUTPUTS + thread % OUTPUTS) / LANES, params.panels - 1);
    const Quad* panel = panel_at(launch, params.format, job.panel + own_panel);
    const u32 input = input_start(launch, params, job, thread % ROWS);

    Stored stored[2];
    const auto load = [&](u32 first) {
        UNROLLED
        for (u32 i = 0; i < 2; i++) {
            stored[i] = load_stored<0>(params.format, panel, least(first + (i * THREADS + thread) / OUTPUTS, last),
                                       thread % LANES);
        }
        UNROLLED
        for (u32 i = 0; i < OWN_INPUTS; i++) {
            const u32 index = i * THREADS + thread;
            const Quad* from = input_at(launch, input + 3 * least(first + index / ROWS, last));
            UNROLLED
            for (u32 half = 0; half < 2; half++) start_copy(&inputs_of(first)->levels[index][half], from + half);
            start_copy(&inputs_of(first)->factors[index], from + 2);
        }
    };

    float totals[TILES][2][4] = {}, parts[TILES][2][4] = {};
    u32 left_in_part = blocks_in_a_part(params);
    load(0);
    ROLLED
    for (u32 first = 0; first <= last; first += DEPTH) {
        sync_block();
        UNROLLED
        for (u32 i = 0; i < 2; i++) stage(weights, i * THREADS + thread, unpack<0>(params.format, stored[i]));
        wait_for_copies();
        sync_block();
        if (first + DEPTH <= last) load(first + DEPTH);
        if (first_row >= job.count) continue;
        const auto& inputs = *inputs_of(first);
        ROLLED
        for (u32 block = 0; block < DEPTH && first + block <= last; block++) {
            const WeightTile weight[2] = {
                weight_tile(weights, block * OUTPUTS + first_output),
                weight_tile(weights, block * OUTPUTS + first_output + LANES),
            };
            UNROLLED
            for (u32 tile = 0; tile < TILES; tile++) {
                const u32 at = block * ROWS + first_row + 8 * tile;
                const InputTile rows = {own_pair(inputs.levels[at + g]),
                                        {inputs.factors[at + 2 * t], inputs.factors[at + 2 * t + 1]}};
                UNROLLED
                for (u32 side = 0; side < 2; side++) multiply_tiles<TERMS>(weight[side], rows, parts[tile][side]);
            }
            if (--left_in_part > 0 && first + block < last) continue;
            left_in_part = blocks_in_a_part(params);
            UNROLLED
            for (u32 i = 0; i < 8 * TILES; i++) {
                totals[i / 8][i / 4 % 2][i % 4] += parts[i / 8][i / 4 % 2][i % 4];
                parts[i / 8][i / 4 % 2][i % 4] = 0.0f;
            }
        }
    }

    UNROLLED
    for (u32 i = 0; i < 2 * TILES; i++) {
        const u32 row = first_row + i / 2 * 8 + 2 * t + i % 2;
        if (row >= job.count) break;
        float* out = floats_of(launch, params.out, output_row(launch, params, job, row));
        UNROLLED
        for (u32 eight = 0; eight < 4; eight++) {
            const u32 column = block_x() * OUTPUTS + first_output + 8 * eight + g;
            if (column < params.panels * LANES) out[column] = totals[i / 2][eight / 2][eight % 2 * 2 + i % 2];
        }
    }
}
