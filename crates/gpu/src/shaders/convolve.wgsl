// Causal depthwise conv1d. Each thread has one channel. The recurrent-state slot holds past inputs as `[age, channel]`.

const BIASES_AT = 5u;
const TAPS_AT = BIASES_AT + CHANNELS;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= CHANNELS { return; }
    let branch = branch_at(first_y + id.y);
    let start = branch.slot * LENGTH * CHANNELS + id.x;
    var window: array<f32, LENGTH>;
    var taps: array<f32, LENGTH>;
    for (var tap = 0u; tap < LENGTH; tap++) {
        window[tap] = state[start + tap * CHANNELS];
        taps[tap] = constant(TAPS_AT + id.x * LENGTH + tap);
    }
    for (var depth = 0u; depth < branch.len; depth++) {
        for (var tap = 1u; tap < LENGTH; tap++) { window[tap - 1u] = window[tap]; }
        window[LENGTH - 1u] = float_at(view(3u), source_row(branch, depth), id.x);
        var sum = constant(BIASES_AT + id.x);
        for (var tap = 0u; tap < LENGTH; tap++) { sum = fma(window[tap], taps[tap], sum); }
        if HAS_SILU { sum *= sigmoid(sum); }
        put(branch, depth, id.x, sum);
    }
    if branch.is_tree { return; }
    for (var tap = 0u; tap < LENGTH; tap++) { state[start + tap * CHANNELS] = window[tap]; }
}
