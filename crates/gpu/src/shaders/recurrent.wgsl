// What the recurrent shaders share. Each runs a branch from the state in its recurrent-state slot, and only a chain
// writes the state back. The parameters start with whether kept rows are being replayed, and then the output's view.

@group(0) @binding(4) var<storage, read_write> state: array<f32>;

// The row that has the inputs at a depth of a branch.
fn source_row(branch: Branch, depth: u32) -> u32 {
    let row = tables[branch.rows_at + depth];
    return select(row, row_at(row).kept, params[0] != 0u);
}

fn put(branch: Branch, depth: u32, column: u32, value: f32) {
    if params[0] == 0u && depth + branch.fresh >= branch.len {
        set_float(view(1u), tables[branch.rows_at + depth], column, value);
    }
}
