// Sorts a step's MoE routes by expert for the grouped matmul, and cuts each expert's share into jobs of `HEIGHT` rows.
// One workgroup does it all.

const THREADS = 128u;
const OWN = (EXPERTS + THREADS - 1u) / THREADS;

// The routes and the jobs of each thread's experts.
var<workgroup> counts: array<vec2<u32>, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    let routes = view(0u);
    let jobs = params[2];
    let order = params[4];
    let pairs = tables[params[6]] * TOP_K;
    let experts = vec2(thread * OWN, min(EXPERTS, (thread + 1u) * OWN));

    var own = vec2(0u);
    for (var expert = experts.x; expert < experts.y; expert++) {
        var count = 0u;
        for (var pair = 0u; pair < pairs; pair++) { count += u32(values[cell(routes, pair, 0u)] == expert); }
        own += vec2(count, ceil_div(count, HEIGHT));
    }
    counts[thread] = own;
    workgroupBarrier();
    var next = vec2(0u);
    for (var other = 0u; other < thread; other++) { next += counts[other]; }

    for (var expert = experts.x; expert < experts.y && own.x > 0u; expert++) {
        let first = next.x;
        for (var pair = 0u; pair < pairs; pair++) {
            if values[cell(routes, pair, 0u)] == expert {
                values[order + next.x] = pair;
                next.x++;
            }
        }
        for (var start = first; start < next.x; start += HEIGHT) {
            next.y++;
            values[jobs + 4u * next.y] = expert;
            values[jobs + 4u * next.y + 1u] = start;
            values[jobs + 4u * next.y + 2u] = min(HEIGHT, next.x - start);
        }
    }
    // The first entry counts the others.
    if thread == THREADS - 1u { values[jobs] = next.y; }
}
