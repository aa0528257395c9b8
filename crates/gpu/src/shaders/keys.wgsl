// Reads the paged KV cache that `rows_attention.wgsl` writes.

@group(0) @binding(4) var<storage, read_write> state: array<vec4<u32>>;

const EIGHTS = (DIM + 7u) / 8u;

fn head_start(kv_index: u32, head: u32) -> u32 {
    return (kv_index / PAGE * KV_HEADS + head) * PAGE * EIGHTS * select(1u, 2u, HAS_VALUES);
}

struct Eight {
    low: vec4<f32>,
    high: vec4<f32>,
}

fn unpacked(four: vec4<u32>) -> Eight {
    return Eight(
        vec4(unpack2x16float(four.x), unpack2x16float(four.y)), vec4(unpack2x16float(four.z), unpack2x16float(four.w)),
    );
}

fn key_eight(kv_index: u32, head: u32, eight: u32) -> Eight {
    return unpacked(state[head_start(kv_index, head) + eight * PAGE + kv_index % PAGE]);
}

fn sum_of(four: vec4<f32>) -> f32 {
    return (four.x + four.y) + (four.z + four.w);
}

// Four dimensions of a head of a query, with zeros for padding.
fn query_four(row: u32, head: u32, first: u32) -> vec4<f32> {
    var four = vec4(0.0);
    for (var i = 0u; i < 4u; i++) {
        if first + i < DIM { four[i] = float_at(view(0u), row, head * DIM + first + i); }
    }
    return four;
}

// The number of complete blocks at a position, or zero if they all fit the indexer's budget.
fn candidates(position: u32) -> u32 {
    let blocks = (max(position + 1u, INDEXER_SKIPPED) - INDEXER_SKIPPED) / BLOCK;
    return select(0u, blocks, blocks > BUDGET);
}
