// The token embedding lookup, for tokens whose rows are in this bank. Each thread dequantizes one block.

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let token = row_at(id.y).token - params[3];
    if id.x >= row_blocks() || token >= params[4] { return; }
    var block = load_block(token / LANES, id.x, token % LANES);
    for (var step = 0u; step < 8u; step++) {
        let four = four_weights(&block, step);
        for (var i = 0u; i < 4u; i++) { set_float(view(1u), id.y, 32u * id.x + 4u * step + i, four[i]); }
    }
}
