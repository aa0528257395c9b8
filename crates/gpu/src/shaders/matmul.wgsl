// What the matmul shaders share. A job is up to `HEIGHT` rows that are multiplied by one matrix.
//
// The reduction is split-K in a fixed order: an output's blocks go round-robin to `PARTS` partial sums, which are then
// added in order. The shader for few rows gives each sum a thread, and the one for many rows loops over them, so the
// batch size changes no bit.

@group(0) @binding(2) var<storage, read_write> values: array<vec4<u32>>;

// The parameters, after the views of the input and the output.
const FIRST_COLUMN_AT = 5u;
const PANELS_AT = 6u;
const COUNT_AT = 7u;
const JOBS_AT = 8u;
const ORDER_AT = 10u;
const FIRST_EXPERT_AT = 12u;
const EXPERTS_AT = 13u;
const PAIRS_TO_A_ROW_AT = 14u;

struct Job {
    panel: u32,
    first: u32,
    count: u32,
}

var<workgroup> routed_job: vec4<u32>;

fn blocks_to_add() -> u32 {
    return select(row_blocks(), min(row_blocks(), tables[LEAD_AT] / 32u), CUTS_INPUTS);
}

// For the workgroup whose outputs start at `column`.
fn job_at(column: u32, index: u32, thread: u32) -> Job {
    if CUTS_OUTPUTS && (params[FIRST_COLUMN_AT] + column) % CHANNELS >= tables[LEAD_AT] { return Job(); }
    if !IS_ROUTED { return Job(0u, index * HEIGHT, min(HEIGHT, tables[params[COUNT_AT]] - index * HEIGHT)); }
    if thread == 0u {
        let jobs = params[JOBS_AT] / 4u;
        routed_job = select(vec4(0u), values[jobs + 1u + index], index < values[jobs].x);
    }
    let job = workgroupUniformLoad(&routed_job);
    let expert = job.x - params[FIRST_EXPERT_AT];
    return Job(expert * params[PANELS_AT], job.y, select(0u, job.z, expert < params[EXPERTS_AT]));
}

// Metal's fast math may reassociate additions. An XOR with a zero that is loaded from memory prevents that.
fn add_in_order(sum: vec4<f32>, term: vec4<f32>) -> vec4<f32> {
    return bitcast<vec4<f32>>(bitcast<vec4<u32>>(sum + term) ^ vec4(row_blocks() >> 31u));
}

fn output_row(job: Job, row: u32) -> u32 {
    if !IS_ROUTED { return job.first + row; }
    let at = params[ORDER_AT] + job.first + row;
    return values[at / 4u][at % 4u];
}

// In quads. Rows beyond the job's repeat its last.
fn input_start(job: Job, row: u32) -> u32 {
    var source = output_row(job, min(row, job.count - 1u));
    if IS_ROUTED { source /= params[PAIRS_TO_A_ROW_AT]; }
    return cell(view(1u), source, 0u) / 4u;
}

fn load_input(start: u32, block: u32) -> Block {
    let at = start + block * INPUT_QUADS;
    var loaded: Block;
    for (var quad = 0u; quad < WORDS / 4u; quad++) {
        let four = values[at + quad];
        for (var i = 0u; i < 4u; i++) { loaded.words[4u * quad + i] = four[i]; }
    }
    if INPUT_QUADS > WORDS / 4u { loaded.factors = bitcast<vec4<f32>>(values[at + WORDS / 4u]); }
    return loaded;
}

fn write_four(job: Job, row: u32, column: u32, sums: vec4<f32>) {
    if row >= job.count || column >= params[PANELS_AT] * LANES { return; }
    values[cell(view(3u), output_row(job, row), column) / 4u] = bitcast<vec4<u32>>(sums);
}
