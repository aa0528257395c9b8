// Gated DeltaNet's delta rule, or the Mamba-2 scan. Each thread keeps the state of one of a head's columns in
// registers.

const THREADS = 64u;
const QUADS = (STATE_DIM + 3u) / 4u;
// After the views of the input, dt and beta come dt's limits, and then six words for each head.
const LIMITS_AT = 9u;
const HEADS_AT = 11u;

// The key and then the query, or Mamba-2's B and then C.
var<workgroup> vectors: array<vec4<f32>, 2u * QUADS>;

// By a series, since a GPU's logarithm is coarse near one.
fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    let z = small / (2.0 + small);
    var series = 0.0;
    for (var term = 0u; term < 8u; term++) { series = fma(series, z * z, 1.0 / f32(15u - 2u * term)); }
    return max(x, 0.0) + 2.0 * z * series;
}

fn sum_of(four: vec4<f32>) -> f32 {
    return (four.x + four.y) + (four.z + four.w);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let branch = branch_at(group.y);
    let head = group.z;
    let about = HEADS_AT + 6u * head;
    let is_live = group.x * THREADS + thread < COLUMNS;
    let column = min(group.x * THREADS + thread, COLUMNS - 1u);
    let start = (branch.slot * HEADS + head) * 4u * QUADS * COLUMNS + column;
    var memory: array<vec4<f32>, QUADS>;
    for (var quad = 0u; quad < QUADS && is_live; quad++) {
        let at = start + 4u * quad * COLUMNS;
        memory[quad] = vec4(state[at], state[at + COLUMNS], state[at + 2u * COLUMNS], state[at + 3u * COLUMNS]);
    }

    for (var depth = 0u; depth < branch.len; depth++) {
        let row = source_row(branch, depth);
        workgroupBarrier();
        for (var index = thread; index < 2u * QUADS; index += THREADS) {
            var four = vec4(0.0);
            for (var i = 0u; i < 4u; i++) {
                let within = index % QUADS * 4u + i;
                if within < STATE_DIM {
                    four[i] = float_at(view(3u), row, params[about + 1u + index / QUADS] + within);
                }
            }
            vectors[index] = four;
        }
        workgroupBarrier();

        let own = float_at(view(3u), row, params[about] + column);
        var step = softplus(float_at(view(5u), row, head) + constant(about + 4u));
        if !IS_DELTA { step = clamp(step, constant(LIMITS_AT), constant(LIMITS_AT + 1u)); }
        let decay = exp(constant(about + 3u) * step);
        var change = step * own;
        var scale = 1.0;
        if IS_DELTA {
            var recalled = vec4(0.0);
            var key_squares = vec4(0.0);
            var query_squares = vec4(0.0);
            for (var quad = 0u; quad < QUADS; quad++) {
                recalled = fma(memory[quad], vectors[quad], recalled);
                key_squares = fma(vectors[quad], vectors[quad], key_squares);
                query_squares = fma(vectors[QUADS + quad], vectors[QUADS + quad], query_squares);
            }
            let unit = inverseSqrt(sum_of(key_squares) + EPSILON);
            change = sigmoid(float_at(view(7u), row, head)) * (own - sum_of(recalled) * decay * unit) * unit;
            scale = inverseSqrt((sum_of(query_squares) + EPSILON) * f32(STATE_DIM));
        }
        var sums = vec4(0.0);
        for (var quad = 0u; quad < QUADS; quad++) {
            memory[quad] = fma(vectors[quad], vec4(change), memory[quad] * decay);
            sums = fma(memory[quad], vectors[QUADS + quad], sums);
        }
        if is_live {
            put(branch, depth, head * COLUMNS + column, fma(sum_of(sums), scale, constant(about + 5u) * own));
        }
    }

    if branch.is_tree || !is_live { return; }
    for (var quad = 0u; quad < QUADS; quad++) {
        for (var i = 0u; i < 4u; i++) { state[start + (4u * quad + i) * COLUMNS] = memory[quad][i]; }
    }
}
