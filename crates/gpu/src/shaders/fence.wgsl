// Signals the completion fence, by counting a compute pass as done.

@compute @workgroup_size(1)
fn main() {
    values[0] += 1u;
}
