// Attention's row-wise instructions: quantizing queries, KV cache writes, and the merge of KV splits.
// Their parameters start with the heads, their dimensions, those padded, and where a latent starts, or else zero.

DEVICE Paging paging_of(const Instruction& it) { return {it.more[2], it.more[3] > 0}; }

// A warp's head. A lane has every 32nd dimension.
struct Head {
    float values[MOST_DIM / WARP];
};

DEVICE u32 dimension_at(u32 index) { return index * WARP + lane_index(); }

// Without random signs, the rotation would gather a constant offset into one dimension.
DEVICE float with_random_sign(float value, u32 dimension) {
    return as_float(as_bits(value) ^ ((dimension * dimension + dimension) * 0x9e3779b1u & 0x80000000u));
}

// Twice, it multiplies by `padded`.
DEVICE void hadamard(Head& head, u32 padded) {
    ROLLED
    for (u32 mask = 1; mask < WARP; mask *= 2) {
        UNROLLED
        for (u32 i = 0; i < MOST_DIM / WARP; i++) {
            if (i * WARP >= padded) break;
            const float own = head.values[i], other = shuffle_xor(own, mask);
            head.values[i] = lane_index() & mask ? other - own : other + own;
        }
    }
    UNROLLED
    for (u32 reach = 1; reach < MOST_DIM / WARP; reach *= 2) {
        if (reach * WARP >= padded) break;
        UNROLLED
        for (u32 i = 0; i < MOST_DIM / WARP; i++) {
            if (i & reach) continue;
            const float low = head.values[i], high = head.values[i + reach];
            head.values[i] = low + high, head.values[i + reach] = low - high;
        }
    }
}

// Writes a head's levels `stride` bytes apart, and returns their scale. That is not finite if any dimension is not.
DEVICE float quantize_head(const float* from, u32 dim, u32 padded, u8* to, u32 stride) {
    Head head;
    UNROLLED
    for (u32 i = 0; i < MOST_DIM / WARP; i++) {
        head.values[i] = dimension_at(i) < dim ? with_random_sign(from[dimension_at(i)], dimension_at(i)) : 0.0f;
    }
    hadamard(head, padded);
    u32 largest = 0;
    UNROLLED
    for (float value : head.values) largest = most(largest, magnitude_bits(value));
    const float peak = as_float(most_across<WARP>(largest)), inverse = 127.0f / larger(peak, 1e-30f);
    UNROLLED
    for (u32 i = 0; i < MOST_DIM / WARP; i++) {
        if (i * WARP < padded) to[dimension_at(i) * stride] = level_of(head.values[i], inverse);
    }
    return peak * (1.0f / 127.0f);
}

// A latent or a whole head, or else the rotary part before a latent.
struct HeadPart {
    u32 start, dim, padded;
};

DEVICE HeadPart head_part(const Instruction& it, bool is_rotary) {
    return is_rotary ? HeadPart{0, it.more[3], ROTARY_DIM} : HeadPart{it.more[3], it.more[1] - it.more[3], it.more[2]};
}

// The scale also turns a product with a key into a score in base 2. A warp takes a head, or one of its two parts.
DEVICE void quantize_queries(const Instruction& it) {
    const Paging paging = paging_of(it);
    const u32 dim = it.more[1], shift = paging.is_latent;
    ROLLED
    for (u32 job = (it.first / dim << shift) + warp_index(); job < it.end / dim << shift; job += THREADS / WARP) {
        const u32 head = job >> shift, is_rotary = job & shift;
        const HeadPart part = head_part(it, is_rotary);
        float *out = out_row(it) + head * query_words(paging), *trailer = out + paging.dim / 4;
        const float scale = quantize_head(a_row(it) + head * dim + part.start, part.dim, part.padded,
                                          (u8*)(is_rotary ? trailer + TRAILER : out), 1);
        if (lane_index() == 0) trailer[is_rotary] = scale * (LOG2_E / (float(part.padded) * sqrtf(float(dim))));
    }
}

// `a` has the keys, and `b` the values. A warp takes one or the other.
DEVICE void store(const Instruction& it) {
    const Paging paging = paging_of(it);
    const u32 heads = it.more[0], dim = it.more[1], kv_index = row_at(it.launch, it.row).kv_index;
    ROLLED
    for (u32 job = 2 * (it.first / dim) + warp_index(); job < 2 * (it.end / dim); job += THREADS / WARP) {
        const u32 head = job / 2, is_value = job % 2;
        const HeadPart part = head_part(it, is_value && paging.is_latent);
        const Entry entry = entry_at(it.launch, head_start(kv_index, heads, head, paging), kv_index % PAGE, paging);
        const float* from = (is_value ? b_row(it) : a_row(it)) + head * dim + part.start;
        const float scale = quantize_head(from, part.dim, part.padded, is_value ? entry.value : entry.key,
                                          is_value ? entry.value_stride : 1);
        if (lane_index() == 0) entry.key_scale[is_value * PAGE] = scale;
    }
}

// Copies an accepted draft token's keys and values from the reserved pages to its sequence's page.
DEVICE void commit_kv(const Instruction& it) {
    const Paging paging = paging_of(it);
    const u32 heads = it.more[0], dim = it.more[1], padded = paging.dim;
    const Row row = row_at(it.launch, it.row);
    ROLLED
    for (u32 index = it.first / dim * padded + thread_index(); index < it.end / dim * padded; index += THREADS) {
        const auto entry = [&](u32 at) {
            return entry_at(it.launch, head_start(at, heads, index / padded, paging), at % PAGE, paging);
        };
        const Entry from = entry(row.kept), to = entry(row.kv_index);
        const u32 i = index % padded;
        to.key[i] = from.key[i];
        if (i < value_bytes(paging)) to.value[i * to.value_stride] = from.value[i * to.value_stride];
        if (i < 2) to.key_scale[i * PAGE] = from.key_scale[i * PAGE];
    }
}

// It writes the padding too, since the reserved pages are never cleared.
DEVICE void store_index_key(const Instruction& it, bool is_commit) {
    const Row row = row_at(it.launch, it.row);
    u16* to = index_key_at(it.launch, row.kv_index, it.width);
    ROLLED
    for (u32 i = it.first + thread_index(); i < ceil_div(it.end, 8) * 8; i += THREADS) {
        if (is_commit) {
            to[i] = index_key_at(it.launch, row.kept, it.width)[i];
        } else {
            const float key = i < it.width ? a_row(it)[i] : 0.0f;
            to[i] = to_half(key > 65504.0f ? 65504.0f : key < -65504.0f ? -65504.0f : key);
        }
    }
}

// Merges the KV splits in order with online softmax, adds the head's attention sink, and undoes the values' rotation.
// A team of threads has a head. The parameters go on with those of `key_splits`, and then the sinks.
DEVICE void merge_splits(const Instruction& it) {
    const u32 heads = it.more[0], dim = it.more[1], padded = it.more[2], latent_start = it.more[3];
    const u32 splits = key_splits(it.launch, it.more[4], it.more[5]), stride = padded + TRAILER;
    const u32 threads = least(padded, THREADS), team = thread_index() / threads, thread = thread_index() % threads;
    float* rotated = (float*)it.scratch + team * padded;
    float* tops = (float*)it.scratch + most(padded, THREADS) + team * 4 * MOST_SPLITS;
    float *totals = tops + MOST_SPLITS, *whole_shares = totals + MOST_SPLITS, *part_shares = whole_shares + MOST_SPLITS;
    ROLLED
    for (u32 first = it.first / dim; first < it.end / dim; first += THREADS / threads) {
        const u32 head = least(first + team, it.end / dim - 1);
        const float* parts = floats_of(it.launch, it.a, 0) + (it.row * heads + head) * splits * stride;
        ROLLED
        for (u32 split = thread; split < splits; split += threads) {
            tops[split] = parts[split * stride + padded], totals[split] = parts[split * stride + padded + 1];
        }
        sync_block();
        ROLLED
        for (u32 split = thread; split < splits; split += threads) {
            float top = LOWEST;
            for (u32 earlier = 0; earlier < split; earlier++) top = larger(top, tops[earlier]);
            const float highest = larger(top, tops[split]);
            whole_shares[split] = power_of_two(top - highest), part_shares[split] = power_of_two(tops[split] - highest);
        }
        sync_block();
        ROLLED
        for (u32 column = thread; column < padded; column += threads) {
            float top = LOWEST, total = 0.0f, sum = 0.0f;
            UNROLLED_BY(8)
            for (u32 split = 0; split < splits; split++) {
                top = larger(top, tops[split]);
                total = merged(total, totals[split], whole_shares[split], part_shares[split]);
                sum = merged(sum, parts[split * stride + column], whole_shares[split], part_shares[split]);
            }
            const float sink = larger(constant(it, 6 + head) * LOG2_E, LOWEST), highest = larger(top, sink);
            const float share = power_of_two(top - highest);
            rotated[column] = sum * share / ((total * share + power_of_two(sink - highest)) * float(padded));
        }
        sync_block();
        if (thread >= WARP || first + team != head) continue;
        Head result;
        UNROLLED
        for (u32 i = 0; i < MOST_DIM / WARP; i++)
            result.values[i] = i * WARP < padded ? rotated[dimension_at(i)] : 0.0f;
        hadamard(result, padded);
        UNROLLED
        for (u32 i = 0; i < MOST_DIM / WARP; i++) {
            const u32 at = dimension_at(i);
            if (at < latent_start) out_row(it)[head * dim + at] = 0.0f;
            if (latent_start + at < dim)
                out_row(it)[head * dim + latent_start + at] = with_random_sign(result.values[i], at);
        }
    }
}
