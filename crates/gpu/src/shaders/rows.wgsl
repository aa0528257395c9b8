// Fused row-wise ops (RMSNorm, RoPE, activations, quantization), run as a list of instructions in one dispatch. A
// workgroup has one row, or one slice of its columns.

const THREADS = 128u;

var<workgroup> partial_sums: array<f32, THREADS>;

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

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let first = group.x * params[2];
    for (var index = 0u; index < params[1]; index++) {
        let at = params[0] + 9u * index;
        let width = params[at + 1u];
        let it = Instruction(
            width, view(at + 2u), view(at + 4u), view(at + 6u), params[at + 8u],
            group.y, thread, first, min(width, first + params[2]),
        );
        let op = params[at];
        switch op {
            case NORM, GATE_SCORE: { reduce_groups(it, op == NORM); }
            case SUBTRACT_MEAN: { subtract_mean(it); }
            case QUANTIZE: { quantize(it); }
            case NARROW: { narrow(it); }
            case ROTATE: { rotate(it); }
            case ROUTE: { route(it); }
            case STORE: { store(it); }
            case COMMIT_KV: { commit_kv(it); }
            case KEEP: { keep(it); }
            default: {
                for (var column = it.first + thread; column < it.end; column += THREADS) {
                    set_float(it.out, it.row, column, element(op, it, column));
                }
            }
        }
        storageBarrier();
        workgroupBarrier();
    }
}

fn activated(x: f32, is_silu: u32) -> f32 {
    return select(1.0, x, is_silu != 0u) * sigmoid(x);
}

// The normal distribution's tail, within 1e-7, by formula 7.1.26 of Abramowitz and Stegun.
fn gelu(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.23164189 * abs(x));
    let series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    let tail = 0.5 * series * exp(max(-0.5 * x * x, -80.0));
    return x * select(tail, 1.0 - tail, x > 0.0);
}

fn subtract_mean(it: Instruction) {
    var sum = 0.0;
    for (var column = it.thread; column < it.width; column += THREADS) { sum += float_at(it.a, it.row, column); }
    partial_sums[it.thread] = sum;
    workgroupBarrier();
    sum = 0.0;
    for (var other = 0u; other < THREADS; other++) { sum += partial_sums[other]; }
    for (var column = it.thread; column < it.width; column += THREADS) {
        set_float(it.out, it.row, column, float_at(it.a, it.row, column) - sum / f32(it.width));
    }
}

fn element(op: u32, it: Instruction, column: u32) -> f32 {
    let row = it.row;
    var result = 0.0;
    switch op {
        case COPY: {
            if column < params[it.more] { result = float_at(it.a, row, column); }
        }
        case SELECT: { result = float_at(it.a, tables[tables[SELECTED_AT] + row], column); }
        case ADD: { result = float_at(it.a, row, column) + float_at(it.b, row, column); }
        case BIAS: { result = float_at(it.a, row, column) + constant(it.more + column); }
        case SCALE: { result = float_at(it.a, row, column) * constant(it.more); }
        case GATE: { result = float_at(it.a, row, column) * activated(float_at(it.b, row, column), params[it.more]); }
        case TRIM: {
            if column < tables[LEAD_AT] { result = float_at(it.a, row, column); }
        }
        case ACTIVATE: {
            let x = constant(it.more + 1u) * float_at(it.a, row, column);
            result = constant(it.more + 2u) * activated(x, params[it.more]);
        }
        case SQUARED_RELU: {
            let x = float_at(it.a, row, column);
            result = max(x, 0.0) * x;
        }
        case GELU: { result = gelu(float_at(it.a, row, column)); }
        case TANH_GELU: {
            let x = float_at(it.a, row, column);
            result = x * sigmoid(1.595769 * (x + 0.044715 * x * x * x));
        }
        case MEAN: {
            let parts = params[it.more];
            for (var part = 0u; part < parts; part++) {
                result += float_at(it.a, row, part * it.width + column) / f32(parts);
            }
        }
        case BROADCAST_MUL: {
            result = float_at(it.a, row, column % params[it.more]) * float_at(it.b, row, column / params[it.more]);
        }
        case ROPE: { result = apply_rope(it, column); }
        case DYNAMIC_CONV: { result = dynamic_conv(it, column); }
        case MERGE: { result = merged_splits(it, column); }
        case MIX: { result = mixed(it, column); }
        default: {}
    }
    return result;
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

// Sums `a * b` over each group of columns, for an RMSNorm or a gate score.
fn reduce_groups(it: Instruction, is_norm: bool) {
    let size = params[it.more];
    let groups = params[it.more + 1u];
    let team = max(THREADS / groups, 1u);
    let member = it.thread % team;
    for (var first = 0u; first < groups; first += THREADS / team) {
        let group = first + it.thread / team;
        let end = select(0u, (group + 1u) * size, group < groups);
        var sum = 0.0;
        for (var column = group * size + member; column < end; column += team) {
            sum = fma(float_at(it.a, it.row, column), float_at(it.b, it.row, column), sum);
        }
        workgroupBarrier();
        partial_sums[it.thread] = sum;
        workgroupBarrier();
        if group >= groups { continue; }
        sum = 0.0;
        for (var other = 0u; other < team; other++) { sum += partial_sums[it.thread - member + other]; }
        if is_norm {
            let scale = inverseSqrt(sum / f32(size) + constant(it.more + 2u));
            for (var column = group * size + member; column < end; column += team) {
                let norm_weight = constant(it.more + 4u + column % params[it.more + 3u]);
                set_float(it.out, it.row, column, float_at(it.a, it.row, column) * scale * norm_weight);
            }
        } else if member == 0u {
            let d = sum * inverseSqrt(f32(size));
            set_float(it.out, it.row, group, sigmoid(sqrt(max(abs(d), 1e-6)) * sign(d)));
        }
    }
}

// Each 32 values become eight words of signed bytes, their scale, their sum, and the sums of their halves.
fn quantize(it: Instruction) {
    for (var block = it.first / 32u + it.thread; block < it.end / 32u; block += THREADS) {
        // Compared as bits, so that a NaN wins and reaches the scale.
        var largest = 0u;
        for (var i = 0u; i < 32u; i++) {
            largest = max(largest, values[cell(it.a, it.row, 32u * block + i)] & 0x7fffffffu);
        }
        let inverse = 127.0 / max(bitcast<f32>(largest), 1e-30);
        var sums = vec2(0);
        for (var word = 0u; word < 8u; word++) {
            var four = 0u;
            for (var i = 0u; i < 4u; i++) {
                let level = clamp(i32(round(float_at(it.a, it.row, 32u * block + 4u * word + i) * inverse)), -127, 127);
                four |= (u32(level) & 255u) << (8u * i);
                sums += select(vec2(level, 0), vec2(0, level), word >= 4u);
            }
            values[cell(it.out, it.row, 12u * block + word)] = four;
        }
        set_float(it.out, it.row, 12u * block + 8u, bitcast<f32>(largest) * (1.0 / 127.0));
        set_float(it.out, it.row, 12u * block + 9u, f32(sums.x + sums.y));
        set_float(it.out, it.row, 12u * block + 10u, f32(sums.x));
        set_float(it.out, it.row, 12u * block + 11u, f32(sums.y));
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
    let scales = it.more + 5u + expert * ceil_div(it.width, 128u) * 64u;
    for (var column = it.first + it.thread; column < it.end; column += THREADS) {
        var sum = 0.0;
        let first = column & ~127u;
        for (var other = first; other < min(first + 128u, source_width); other++) {
            var x = float_at(it.a, source, other);
            if scales_come_first { x *= half_constant(scales, other); }
            sum += select(x, -x, (countOneBits(other & column & 127u) & 1u) != 0u);
        }
        if !scales_come_first { sum *= half_constant(scales, column) / 128.0; }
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
