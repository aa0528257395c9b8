// The buffer of values, a word at a time. Words, since a float's load or store need not keep an integer's bits.

@group(0) @binding(2) var<storage, read_write> values: array<u32>;

fn float_at(rows: View, row: u32, column: u32) -> f32 {
    return bitcast<f32>(values[cell(rows, row, column)]);
}

fn set_float(rows: View, row: u32, column: u32, value: f32) {
    values[cell(rows, row, column)] = bitcast<u32>(value);
}
