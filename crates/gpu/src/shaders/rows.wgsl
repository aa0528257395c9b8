// Fused row-wise ops (RMSNorm, RoPE, activations, quantization). A workgroup has one row, or one slice of its columns.
// The planner writes `chain`, which calls a dispatch's instructions in turn. One that takes a column gives its value.

// A reduction has this many partial sums, however many threads there are.
const SUMS = 128u;

var<workgroup> partial_sums: array<f32, THREADS>;
var<workgroup> scales: array<f32, THREADS>;
var<workgroup> magnitudes: array<u32, THREADS>;
var<workgroup> level_sums: array<i32, THREADS>;

struct Instruction {
    width: u32,
    out: View,
    a: View,
    b: View,
    // Where its further parameters start.
    more: u32,
    row: u32,
    thread: u32,
    // The workgroup's columns.
    first: u32,
    end: u32,
}

fn instruction(index: u32, group: vec3<u32>, thread: u32) -> Instruction {
    let at = params[0] + 9u * index;
    let first = group.x * params[1];
    return Instruction(
        params[at], view(at + 1u), view(at + 3u), view(at + 5u), params[at + 7u],
        group.y, thread, first, min(params[at], first + params[1]),
    );
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    chain(group, thread);
}

// A thread computes `BATCH` columns before it writes any, so that their loads overlap. Those past the end repeat the
// last.
fn batched_column(it: Instruction, first: u32, index: u32) -> u32 {
    return min(first + index * THREADS, it.end - 1u);
}

fn write_batch(it: Instruction, first: u32, results: ptr<function, array<f32, BATCH>>) {
    for (var index = 0u; index < BATCH; index++) {
        let column = first + index * THREADS;
        if column < it.end { set_float(it.out, it.row, column, (*results)[index]); }
    }
}

fn activated(x: f32, is_silu: u32) -> f32 {
    return select(1.0, x, is_silu != 0u) * sigmoid(x);
}

// The normal distribution's tail, within 1e-7, by formula 7.1.26 of Abramowitz and Stegun.
fn gelu(it: Instruction, column: u32) -> f32 {
    let x = float_at(it.a, it.row, column);
    let t = 1.0 / (1.0 + 0.23164189 * abs(x));
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * series * exp(max(-0.5 * x * x, -80.0));
    return x * select(tail, 1.0 - tail, x > 0.0);
}

fn gelu_by_tanh(x: f32) -> f32 {
    return x * sigmoid(1.595769 * (x + 0.044715 * x * x * x));
}

fn tanh_gelu(it: Instruction, column: u32) -> f32 {
    return gelu_by_tanh(float_at(it.a, it.row, column));
}

fn gelu_gate(it: Instruction, column: u32) -> f32 {
    return float_at(it.a, it.row, column) * gelu_by_tanh(float_at(it.b, it.row, column));
}

fn clamped_gate(it: Instruction, column: u32) -> f32 {
    let limit = constant(it.more + 1u);
    let capped = min(float_at(it.b, it.row, column), limit);
    return (clamp(float_at(it.a, it.row, column), -limit, limit) + 1.0) * capped * sigmoid(constant(it.more) * capped);
}

fn clamped(it: Instruction, column: u32) -> f32 {
    return clamp(float_at(it.a, it.row, column), constant(it.more), constant(it.more + 1u));
}

fn soft_cap(it: Instruction, column: u32) -> f32 {
    let cap = constant(it.more);
    return cap * (2.0 * sigmoid(2.0 * float_at(it.a, it.row, column) / cap) - 1.0);
}

fn apply_softplus(it: Instruction, column: u32) -> f32 {
    return softplus(float_at(it.a, it.row, column));
}

fn multiply(it: Instruction, column: u32) -> f32 {
    return float_at(it.a, it.row, column) * float_at(it.b, it.row, column / params[it.more]);
}

fn activate(it: Instruction, column: u32) -> f32 {
    let x = constant(it.more + 1u) * float_at(it.a, it.row, column);
    return constant(it.more + 2u) * activated(x, params[it.more]);
}

fn gate(it: Instruction, column: u32) -> f32 {
    return float_at(it.a, it.row, column) * activated(float_at(it.b, it.row, column), params[it.more]);
}

fn squared_relu(it: Instruction, column: u32) -> f32 {
    let x = float_at(it.a, it.row, column);
    return max(x, 0.0) * x;
}

fn copy(it: Instruction, column: u32) -> f32 {
    if column < params[it.more] { return float_at(it.a, it.row, column); }
    return 0.0;
}

fn trim(it: Instruction, column: u32) -> f32 {
    if column < tables[LEAD_AT] { return float_at(it.a, it.row, column); }
    return 0.0;
}

fn select_row(it: Instruction, column: u32) -> f32 {
    return float_at(it.a, tables[tables[SELECTED_AT] + it.row], column);
}

fn add(it: Instruction, column: u32) -> f32 {
    return float_at(it.a, it.row, column) + float_at(it.b, it.row, column);
}

fn add_bias(it: Instruction, column: u32) -> f32 {
    return float_at(it.a, it.row, column) + constant(it.more + column);
}

fn scaled(it: Instruction, column: u32) -> f32 {
    return float_at(it.a, it.row, column) * constant(it.more);
}

fn broadcast_mul(it: Instruction, column: u32) -> f32 {
    return float_at(it.a, it.row, column % params[it.more]) * float_at(it.b, it.row, column / params[it.more]);
}

fn mean(it: Instruction, column: u32) -> f32 {
    let parts = params[it.more];
    var sum = 0.0;
    for (var part = 0u; part < parts; part++) { sum += float_at(it.a, it.row, part * it.width + column) / f32(parts); }
    return sum;
}

fn subtract_mean(it: Instruction) {
    var sum = 0.0;
    if it.thread < SUMS {
        for (var column = it.thread; column < it.width; column += SUMS) { sum += float_at(it.a, it.row, column); }
        partial_sums[it.thread] = sum;
    }
    workgroupBarrier();
    sum = 0.0;
    for (var other = 0u; other < SUMS; other++) { sum += partial_sums[other]; }
    for (var column = it.thread; column < it.width; column += THREADS) {
        set_float(it.out, it.row, column, float_at(it.a, it.row, column) - sum / f32(it.width));
    }
}

// NeoX-style RoPE. The sines and cosines come from the host, since a GPU's are inaccurate for large angles.
fn apply_rope(it: Instruction, column: u32) -> f32 {
    let within = column % params[it.more];
    let pairs = params[it.more + 1u];
    let x = float_at(it.a, it.row, column);
    if within >= 2u * pairs { return x; }
    let at = tables[ROPE_AT] + params[it.more + 2u] * tables[0] + 2u * (it.row * pairs + within % pairs);
    let sine = bitcast<f32>(tables[at]);
    let cosine = bitcast<f32>(tables[at + 1u]);
    if within < pairs { return x * cosine - float_at(it.a, it.row, column + pairs) * sine; }
    return x * cosine + float_at(it.a, it.row, column - pairs) * sine;
}

fn dynamic_conv(it: Instruction, column: u32) -> f32 {
    let groups = params[it.more + 1u];
    var sum = 0.0;
    var source = it.row;
    for (var tap = 0u; tap < params[it.more] && source != NONE; tap++) {
        let term = float_at(it.b, it.row, tap * groups + column / (it.width / groups));
        sum += (constant(it.more + 2u + tap * it.width + column) + term) * float_at(it.a, source, column);
        source = row_at(source).parent;
    }
    return sum;
}

// The threads that share the sum over a group of columns.
fn team_size(it: Instruction) -> u32 {
    return max(SUMS / params[it.more + 1u], 1u);
}

// Sums `a * b` over each of some groups of columns. A team's first thread gets its group's sum.
fn group_sum(it: Instruction, groups: vec2<u32>) -> f32 {
    let size = params[it.more];
    let team = team_size(it);
    let group = groups.x + it.thread / team;
    let end = select(0u, (group + 1u) * size, group < groups.y);
    var sum = 0.0;
    for (var first = group * size + it.thread % team; first < end; first += 8u * team) {
        var pairs: array<vec2<f32>, 8>;
        for (var i = 0u; i < 8u; i++) {
            let column = min(first + i * team, end - 1u);
            pairs[i] = vec2(float_at(it.a, it.row, column), float_at(it.b, it.row, column));
        }
        for (var i = 0u; i < 8u; i++) { sum = select(sum, fma(pairs[i].x, pairs[i].y, sum), first + i * team < end); }
    }
    workgroupBarrier();
    partial_sums[it.thread] = sum;
    workgroupBarrier();
    sum = 0.0;
    if it.thread % team == 0u && group < groups.y {
        for (var other = 0u; other < team; other++) { sum += partial_sums[it.thread + other]; }
    }
    return sum;
}

fn norm(it: Instruction) {
    let size = params[it.more];
    let team = team_size(it);
    for (var group = it.first / size; group < it.end / size; group += THREADS / team) {
        var part = it;
        part.end = min(it.end, (group + THREADS / team) * size);
        let sum = group_sum(it, vec2(group, part.end / size));
        if it.thread % team == 0u { scales[it.thread / team] = inverseSqrt(sum / f32(size) + constant(it.more + 2u)); }
        workgroupBarrier();
        for (var first = group * size + it.thread; first < part.end; first += BATCH * THREADS) {
            var results: array<f32, BATCH>;
            for (var index = 0u; index < BATCH; index++) {
                let column = batched_column(part, first, index);
                let norm_weight = constant(it.more + 4u + column % params[it.more + 3u]);
                results[index] = float_at(it.a, it.row, column) * scales[column / size - group] * norm_weight;
            }
            write_batch(part, first, &results);
        }
    }
}

fn gate_score(it: Instruction) {
    let team = team_size(it);
    for (var first = 0u; first < it.width; first += THREADS / team) {
        let groups = vec2(first, min(it.width, first + THREADS / team));
        let d = group_sum(it, groups) * inverseSqrt(f32(params[it.more]));
        if it.thread % team == 0u && first + it.thread / team < groups.y {
            set_float(it.out, it.row, first + it.thread / team, sigmoid(sqrt(max(abs(d), 1e-6)) * sign(d)));
        }
    }
}

// Each 32 values become levels of 8 bits, their scale, their sum, and the sums of their halves. The levels are eight
// words of signed bytes, or floats. A thread has four values.
fn quantize(it: Instruction) {
    let level_words = params[it.more];
    let leader = it.thread & ~7u;
    for (var first = it.first; first < it.end; first += 4u * THREADS) {
        let column = first + 4u * it.thread;
        let at = cell(it.a, it.row, min(column, it.end - 4u));
        let bits = vec4(values[at], values[at + 1u], values[at + 2u], values[at + 3u]);
        // Compared as bits, so that a NaN wins and reaches the scale.
        let sizes = bits & vec4(0x7fffffffu);
        magnitudes[it.thread] = max(max(sizes.x, sizes.y), max(sizes.z, sizes.w));
        workgroupBarrier();
        var largest = 0u;
        for (var other = 0u; other < 8u; other++) { largest = max(largest, magnitudes[leader + other]); }
        let inverse = 127.0 / max(bitcast<f32>(largest), 1e-30);
        let levels = clamp(vec4<i32>(round(bitcast<vec4<f32>>(bits) * inverse)), vec4(-127), vec4(127));
        level_sums[it.thread] = levels.x + levels.y + levels.z + levels.w;
        workgroupBarrier();

        let block = column / 32u * (level_words + 4u);
        if column < it.end && level_words == 8u {
            values[cell(it.out, it.row, block + it.thread % 8u)] = pack4xI8(levels);
        } else if column < it.end {
            for (var i = 0u; i < 4u; i++) { set_float(it.out, it.row, block + column % 32u + i, f32(levels[i])); }
        }
        if column < it.end && it.thread == leader {
            var sums = vec2(0);
            for (var other = 0u; other < 4u; other++) {
                sums += vec2(level_sums[leader + other], level_sums[leader + 4u + other]);
            }
            set_float(it.out, it.row, block + level_words, bitcast<f32>(largest) * (1.0 / 127.0));
            set_float(it.out, it.row, block + level_words + 1u, f32(sums.x + sums.y));
            set_float(it.out, it.row, block + level_words + 2u, f32(sums.x));
            set_float(it.out, it.row, block + level_words + 3u, f32(sums.y));
        }
    }
}

// A row becomes pairs of f16, times a power of two that brings it into their range, and then that power's inverse.
fn narrow(it: Instruction) {
    let width = params[it.more];
    var largest = 0.0;
    for (var column = it.thread; column < width; column += THREADS) {
        largest = max(largest, abs(float_at(it.a, it.row, column)));
    }
    partial_sums[it.thread] = largest;
    workgroupBarrier();
    for (var other = 0u; other < THREADS; other++) { largest = max(largest, partial_sums[other]); }
    let exponent = clamp(bitcast<u32>(largest) >> 23u, 15u, 254u) - 14u;
    let words = it.width - 4u;
    for (var word = it.thread; word < words; word += THREADS) {
        var pair = vec2(0.0);
        if 2u * word < width { pair.x = float_at(it.a, it.row, 2u * word); }
        if 2u * word + 1u < width { pair.y = float_at(it.a, it.row, 2u * word + 1u); }
        values[cell(it.out, it.row, word)] = pack2x16float(pair * bitcast<f32>((254u - exponent) << 23u));
    }
    if it.thread == 0u { values[cell(it.out, it.row, words)] = exponent << 23u; }
}

fn half_constant(start: u32, index: u32) -> f32 {
    return unpack2x16float(params[start + index / 2u])[index % 2u];
}

// EXL3's Hadamard rotation, with f16 scales before it or after. In a MoE, `b` holds the row's expert.
fn rotate(it: Instruction) {
    let source_width = params[it.more];
    let scales_come_first = params[it.more + 1u] != 0u;
    let experts = params[it.more + 4u];
    var expert = 0u;
    if experts > 0u {
        expert = values[cell(it.b, it.row, 0u)] - params[it.more + 3u];
        if expert >= experts { return; }
    }
    let source = it.row / params[it.more + 2u];
    let scales_at = it.more + 5u + expert * ceil_div(it.width, 128u) * 64u;
    for (var column = it.first + it.thread; column < it.end; column += THREADS) {
        var sum = 0.0;
        let first = column & ~127u;
        for (var other = first; other < min(first + 128u, source_width); other++) {
            var x = float_at(it.a, source, other);
            if scales_come_first { x *= half_constant(scales_at, other); }
            sum += select(x, -x, (countOneBits(other & column & 127u) & 1u) != 0u);
        }
        if !scales_come_first { sum *= half_constant(scales_at, column) / 128.0; }
        set_float(it.out, it.row, column, sum);
    }
}

fn keep(it: Instruction) {
    let kept = row_at(it.row).kept;
    if kept == NONE { return; }
    for (var column = it.first + it.thread; column < it.end; column += THREADS) {
        set_float(it.out, kept, column, float_at(it.a, it.row, column));
    }
}
