// Finds how wide this device makes a subgroup.

@compute @workgroup_size(128)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(subgroup_size) width: u32) {
    if thread == 0u { values[0] = width; }
}
