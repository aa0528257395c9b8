// Finds a row's likeliest tokens, so that its logits need not all be read back. Tokens go round-robin to buckets.
// A thread writes one bucket's three largest logits, each after its token. A logit that is not finite makes the third
// one infinite.

struct ShortlistParams {
    View logits, out;
    u32 buckets;
};

DEVICE void shortlist_rows(const Launch& launch, const ShortlistParams& params) {
    constexpr u32 INFINITE = 0x7f800000;
    const u32 bucket = block_x() * THREADS + thread_index(), end = header(launch).shortlisted;
    if (bucket >= params.buckets) return;
    const float* logits = floats_of(launch, params.logits, block_y());
    float best[3] = {-as_float(INFINITE), -as_float(INFINITE), -as_float(INFINITE)};
    u32 tokens[3] = {}, largest = 0;
    UNROLLED_BY(16)
    for (u32 token = bucket; token < end; token += params.buckets) {
        const float logit = logits[token];
        largest = most(largest, magnitude_bits(logit));
        // An insertion: each place that it beats takes it, or else the place before.
        UNROLLED
        for (u32 place = 2; place > 0; place--) {
            const bool beats = logit > best[place], moves = logit > best[place - 1];
            tokens[place] = moves ? tokens[place - 1] : beats ? token : tokens[place];
            best[place] = moves ? best[place - 1] : beats ? logit : best[place];
        }
        if (logit > best[0]) tokens[0] = token, best[0] = logit;
    }
    if (largest >= INFINITE) best[2] = as_float(INFINITE);
    Pair* out = (Pair*)words_of(launch, params.out, block_y()) + 3 * bucket;
    UNROLLED
    for (u32 place = 0; place < 3; place++) out[place] = {{tokens[place], as_bits(best[place])}};
}
