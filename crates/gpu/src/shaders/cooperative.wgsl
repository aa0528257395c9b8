// Matmul on 8 by 8 cooperative matrices (tensor cores, simdgroup matrices), in f16 with f32 accumulators. Small batches
// are padded to a whole tile.
//
// Each of four subgroups takes a panel, or for few rows one of a panel's four split-K sums. Further subgroups only
// repeat their work.

const IS_FEW = HEIGHT == 8u;
const OUTPUTS = select(4u * LANES, LANES, IS_FEW);
const QUADS = HEIGHT * OUTPUTS / 4u;
const OWN_QUADS = (QUADS + THREADS - 1u) / THREADS;

alias Inputs = coop_mat8x8<f16, A>;
alias Weights = coop_mat8x8<f16, B>;
alias Sums = coop_mat8x8<f32, C>;

// `[team, column, output]`
var<workgroup> staged: array<f16, 2048>;
// `[row, column]`. Few rows come once for each team.
var<workgroup> inputs: array<f16, 1024>;
// `[team, row, output]`
var<workgroup> sums: array<f32, 2048>;
// Metal does not promise that a new matrix is zeros.
var<workgroup> zeros: array<f32, 64>;

fn stage(job: Job, first_panel: u32, first_block: u32, thread: u32) {
    for (var index = thread; index < 4u * LANES; index += THREADS) {
        let team = index / LANES;
        let block = first_block + select(0u, team, IS_FEW);
        let panel = job.panel + min(first_panel + select(team, 0u, IS_FEW), params[PANELS_AT] - 1u);
        var loaded = Block();
        if block < blocks_to_add() { loaded = load_block(panel, block, index % LANES); }
        for (var step = 0u; step < 8u; step++) {
            let four = four_weights(&loaded, step);
            for (var i = 0u; i < 4u; i++) {
                staged[(team * 32u + 4u * step + i) * LANES + index % LANES] = f16(four[i]);
            }
        }
    }
    for (var index = thread; index < 128u; index += THREADS) {
        let block = first_block + select(0u, index / 32u, IS_FEW);
        var eight = vec4(0u);
        if block < blocks_to_add() { eight = values[input_start(job, index / 4u % HEIGHT) + 4u * block + index % 4u]; }
        for (var i = 0u; i < 4u; i++) {
            let pair = unpack2x16float(eight[i]);
            inputs[8u * index + 2u * i] = f16(pair.x);
            inputs[8u * index + 2u * i + 1u] = f16(pair.y);
        }
    }
}

fn four_sums(at: u32) -> vec4<f32> {
    return vec4(sums[at], sums[at + 1u], sums[at + 2u], sums[at + 3u]);
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) in_piece: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    let group = own_group(in_piece);
    let job = job_at(group.x * OUTPUTS, group.y, thread);
    // In place of an early return, which naga cannot tell is taken by all.
    let parts = select(select(4u, 1u, IS_FEW), 0u, job.count == 0u);
    let own = subgroup % 4u * 512u;
    let own_inputs = select(0u, own / 2u, IS_FEW);

    for (var index = thread; index < 64u; index += THREADS) { zeros[index] = 0.0; }
    workgroupBarrier();
    var totals: array<vec4<f32>, OWN_QUADS>;
    for (var part = 0u; part < parts; part++) {
        let none = coopLoadT<Sums>(&zeros[0], 8u);
        // For each eight rows, the panel's two halves. Matrices cannot be put in arrays.
        var a0 = none; var a1 = none; var b0 = none; var b1 = none;
        var c0 = none; var c1 = none; var d0 = none; var d1 = none;
        for (var block = part; block < blocks_to_add(); block += 4u) {
            workgroupBarrier();
            stage(job, group.x * OUTPUTS / LANES, block, thread);
            workgroupBarrier();
            for (var column = 0u; column < 32u; column += 8u) {
                let left = coopLoadT<Weights>(&staged[own + column * LANES], LANES);
                let right = coopLoadT<Weights>(&staged[own + column * LANES + 8u], LANES);
                let a = coopLoadT<Inputs>(&inputs[own_inputs + column], 32u);
                a0 = coopMultiplyAdd(a, left, a0); a1 = coopMultiplyAdd(a, right, a1);
                if !IS_FEW {
                    let b = coopLoadT<Inputs>(&inputs[256u + column], 32u);
                    b0 = coopMultiplyAdd(b, left, b0); b1 = coopMultiplyAdd(b, right, b1);
                    let c = coopLoadT<Inputs>(&inputs[512u + column], 32u);
                    c0 = coopMultiplyAdd(c, left, c0); c1 = coopMultiplyAdd(c, right, c1);
                    let d = coopLoadT<Inputs>(&inputs[768u + column], 32u);
                    d0 = coopMultiplyAdd(d, left, d0); d1 = coopMultiplyAdd(d, right, d1);
                }
            }
        }
        workgroupBarrier();
        coopStoreT(a0, &sums[own], LANES); coopStoreT(a1, &sums[own + 8u], LANES);
        if !IS_FEW {
            coopStoreT(b0, &sums[own + 128u], LANES); coopStoreT(b1, &sums[own + 136u], LANES);
            coopStoreT(c0, &sums[own + 256u], LANES); coopStoreT(c1, &sums[own + 264u], LANES);
            coopStoreT(d0, &sums[own + 384u], LANES); coopStoreT(d1, &sums[own + 392u], LANES);
        }
        workgroupBarrier();
        for (var i = 0u; i < OWN_QUADS; i++) {
            let quad = min(thread + i * THREADS, QUADS - 1u);
            for (var team = 0u; team < select(1u, 4u, IS_FEW); team++) {
                totals[i] = add_in_order(totals[i], four_sums(team * 512u + 4u * quad));
            }
        }
    }
    for (var i = 0u; i < OWN_QUADS; i++) {
        let quad = thread + i * THREADS;
        let column = group.x * OUTPUTS + quad / 128u * LANES + quad % 4u * 4u;
        let row = quad % 128u / 4u;
        if quad < QUADS && row < job.count {
            write_four(job, row, column, totals[i] * bitcast<f32>(values[input_start(job, row) + 4u * row_blocks()].x));
        }
    }
}
