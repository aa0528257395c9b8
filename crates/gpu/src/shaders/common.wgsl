// What every shader starts with: its own parameters, and the step's tables as `tables.rs` lays them out.

@group(0) @binding(0) var<storage, read> params: array<u32>;
@group(0) @binding(1) var<storage, read> tables: array<u32>;

const NONE = 0xffffffffu;
const PAGE = 32u;
const MOST_SPLITS = 32u;
// Stands in for minus infinity, which a driver may assume away.
const LOWEST = -1e30f;

// The header. Its first two words count all rows and the selected ones.
const KEY_RUNS_AT = 2u;
const SELECTED_AT = 3u;
const BRANCHES_AT = 4u;
const ROPE_AT = 5u;
// The channels of a feed-forward block that a split leaves to this device.
const LEAD_AT = 6u;
// The columns of the output from which a shortlist is made.
const SHORTLISTED_AT = 7u;
const HEADER = 8u;

// A long launch is cut into pieces along y, and a piece's workgroups count from zero.
var<immediate> first_y: u32;

fn own_group(in_piece: vec3<u32>) -> vec3<u32> {
    return in_piece + vec3(0u, first_y, 0u);
}

// The workgroups that share a query's keys. A step of many rows has enough workgroups without splitting.
fn key_splits(most_rows: u32) -> u32 {
    return select(1u, min(tables[KEY_RUNS_AT], MOST_SPLITS), tables[0] <= most_rows);
}

struct Row {
    token: u32,
    position: u32,
    branch: u32,
    // The index of its token in the KV cache, like an entry of vLLM's slot mapping.
    kv_index: u32,
    parent: u32,
    // Its number among the rows of trees.
    kept: u32,
    // The position after it, or after the image that it is part of.
    image_end: u32,
}

fn row_at(index: u32) -> Row {
    let at = HEADER + 7u * index;
    return Row(
        tables[at], tables[at + 1u], tables[at + 2u], tables[at + 3u],
        tables[at + 4u], tables[at + 5u], tables[at + 6u],
    );
}

// A path of `len` rows from a segment's root. The last `fresh` are consecutive, and on no earlier branch.
struct Branch {
    slot: u32,
    is_tree: bool,
    rows_at: u32,
    len: u32,
    fresh: u32,
    start: u32,
    pages_at: u32,
}

fn branch_at(index: u32) -> Branch {
    let at = tables[BRANCHES_AT] + 7u * index;
    return Branch(
        tables[at], tables[at + 1u] != 0u, tables[at + 2u], tables[at + 3u],
        tables[at + 4u], tables[at + 5u], tables[at + 6u],
    );
}

fn kv_index_of(branch: Branch, position: u32) -> u32 {
    if branch.is_tree && position >= branch.start {
        return row_at(tables[branch.rows_at + position - branch.start]).kv_index;
    }
    return tables[branch.pages_at + position / PAGE] * PAGE + position % PAGE;
}

// Rows of words in the buffer of values.
struct View {
    start: u32,
    stride: u32,
}

fn view(at: u32) -> View {
    return View(params[at], params[at + 1u]);
}

fn cell(rows: View, row: u32, column: u32) -> u32 {
    return rows.start + row * rows.stride + column;
}

fn constant(at: u32) -> f32 {
    return bitcast<f32>(params[at]);
}

fn ceil_div(a: u32, b: u32) -> u32 {
    return (a + b - 1u) / b;
}

fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(min(-x, 80.0)));
}

// By a series, since a GPU's logarithm is coarse near one.
fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    let z = small / (2.0 + small);
    var series = 0.0;
    for (var term = 0u; term < 8u; term++) { series = fma(series, z * z, 1.0 / f32(15u - 2u * term)); }
    return max(x, 0.0) + 2.0 * z * series;
}

// Online softmax: the factor that rescales the running sums when the largest score rises to `highest`.
fn rescale(top: f32, highest: f32) -> f32 {
    return select(exp(max(top - highest, -200.0)), 1.0, top == highest);
}

// Merges two partial softmax sums. Every shader uses this, so the bits do not depend on which one merged them.
fn merged(whole: f32, part: f32, shares: vec2<f32>) -> f32 {
    return fma(whole, shares.x, part * shares.y);
}
