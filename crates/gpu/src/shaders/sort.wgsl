// A counting sort of a step's MoE routes by expert, for the grouped matmul. It also cuts each expert's share into jobs
// of `HEIGHT` rows. The order within an expert varies from run to run, and no row's result depends on it.

const THREADS = 256u;
const OWN = (EXPERTS + THREADS - 1u) / THREADS;

// Each expert's routes, and later the next free place among them.
var<workgroup> tallies: array<atomic<u32>, OWN * THREADS>;
// The routes and the jobs of each thread's experts, and later of all up to them.
var<workgroup> counts: array<vec2<u32>, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    let routes = view(0u);
    let jobs = params[2];
    let order = params[4];
    let pairs = tables[params[6]] * TOP_K;
    let experts = vec2(thread, thread + 1u) * OWN;

    for (var expert = experts.x; expert < experts.y; expert++) { atomicStore(&tallies[expert], 0u); }
    workgroupBarrier();
    for (var pair = thread; pair < pairs; pair += THREADS) { atomicAdd(&tallies[values[cell(routes, pair, 0u)]], 1u); }
    workgroupBarrier();

    var own = vec2(0u);
    for (var expert = experts.x; expert < experts.y; expert++) {
        let count = atomicLoad(&tallies[expert]);
        own += vec2(count, ceil_div(count, HEIGHT));
    }
    // A prefix sum, by Hillis and Steele's doubling.
    var through = own;
    for (var reach = 1u; reach < THREADS; reach *= 2u) {
        counts[thread] = through;
        workgroupBarrier();
        if thread >= reach { through += counts[thread - reach]; }
        workgroupBarrier();
    }

    var next = through - own;
    for (var expert = experts.x; expert < experts.y; expert++) {
        let end = next.x + atomicExchange(&tallies[expert], next.x);
        for (var start = next.x; start < end; start += HEIGHT) {
            next.y++;
            values[jobs + 4u * next.y] = expert;
            values[jobs + 4u * next.y + 1u] = start;
            values[jobs + 4u * next.y + 2u] = min(HEIGHT, end - start);
        }
        next.x = end;
    }
    // The first entry counts the others.
    if thread == THREADS - 1u { values[jobs] = next.y; }
    workgroupBarrier();
    for (var pair = thread; pair < pairs; pair += THREADS) {
        values[order + atomicAdd(&tallies[values[cell(routes, pair, 0u)]], 1u)] = pair;
    }
}
