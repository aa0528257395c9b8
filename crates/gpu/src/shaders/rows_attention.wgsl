// Attention's row-wise instructions: KV cache writes, and the merge of KV splits. In a page, each head has its keys as
// `[eight dimensions, token]` and then its values as `[token, eight dimensions]`, in f16.

@group(0) @binding(4) var<storage, read_write> state: array<u32>;

struct Paging {
    heads: u32,
    dim: u32,
    // The words in a key, and in a key with its value. The sparse-attention indexer and a latent have no values.
    key_words: u32,
    words: u32,
}

fn paging(it: Instruction) -> Paging {
    let key_words = ceil_div(params[it.more + 1u], 8u) * 4u;
    return Paging(params[it.more], params[it.more + 1u], key_words, key_words * params[it.more + 2u]);
}

fn word_in_pages(shape: Paging, kv_index: u32, head: u32, word: u32) -> u32 {
    let start = (kv_index / PAGE * shape.heads + head) * PAGE * shape.words;
    if word < shape.key_words { return start + (word / 4u * PAGE + kv_index % PAGE) * 4u + word % 4u; }
    return start + (PAGE - 1u + kv_index % PAGE) * shape.key_words + word;
}

fn pair_of(rows: View, row: u32, shape: Paging, head: u32, word: u32) -> vec2<f32> {
    var pair = vec2(0.0);
    if 2u * word < shape.dim { pair.x = float_at(rows, row, head * shape.dim + 2u * word); }
    if 2u * word + 1u < shape.dim { pair.y = float_at(rows, row, head * shape.dim + 2u * word + 1u); }
    return pair;
}

fn is_finite(pair: vec2<f32>) -> bool {
    return all((bitcast<vec2<u32>>(pair) & vec2(0x7f800000u)) != vec2(0x7f800000u));
}

fn narrowed(pair: vec2<f32>) -> u32 {
    return pack2x16float(clamp(pair, vec2(-65504.0), vec2(65504.0)));
}

fn store(it: Instruction) {
    let shape = paging(it);
    let kv_index = row_at(it.row).kv_index;
    let words = vec2(it.first, it.end) / shape.dim * shape.key_words;
    for (var index = words.x + it.thread; index < words.y; index += THREADS) {
        let head = index / shape.key_words;
        let word = index % shape.key_words;
        let key = pair_of(it.a, it.row, shape, head, word);
        let value = pair_of(it.b, it.row, shape, head, word);
        // Earlier tokens multiply this value by zero, so it must be finite. A NaN moves to the key, which they mask.
        let is_sound = is_finite(key) && is_finite(value);
        state[word_in_pages(shape, kv_index, head, word)] = select(0x7e007e00u, narrowed(key), is_sound);
        if shape.words > shape.key_words {
            state[word_in_pages(shape, kv_index, head, shape.key_words + word)] = select(0u, narrowed(value), is_sound);
        }
    }
}

// Copies an accepted draft token's keys and values from the reserved pages to its sequence's page.
fn commit_kv(it: Instruction) {
    let shape = paging(it);
    let row = row_at(it.row);
    let words = vec2(it.first, it.end) / shape.dim * shape.words;
    for (var index = words.x + it.thread; index < words.y; index += THREADS) {
        let head = index / shape.words;
        let word = index % shape.words;
        state[word_in_pages(shape, row.kv_index, head, word)] = state[word_in_pages(shape, row.kept, head, word)];
    }
}

// Merges the KV splits in order with online softmax, and then adds the head's attention sink.
fn merged_splits(it: Instruction, column: u32) -> f32 {
    let dim = params[it.more];
    let splits = key_splits(params[it.more + 1u]);
    let head = column / dim;
    let parts = View(it.a.start + (it.row * (it.width / dim) + head) * splits * (dim + 2u), dim + 2u);
    var top = LOWEST;
    var total = 0.0;
    var sum = 0.0;
    for (var split = 0u; split < splits; split++) {
        let part_top = float_at(parts, split, dim);
        let highest = max(top, part_top);
        let shares = vec2(rescale(top, highest), rescale(part_top, highest));
        total = merged(total, float_at(parts, split, dim + 1u), shares);
        sum = merged(sum, float_at(parts, split, column % dim), shares);
        top = highest;
    }
    let sink = constant(it.more + 2u + head);
    let highest = max(top, sink);
    let share = rescale(top, highest);
    return sum * share / (total * share + rescale(sink, highest));
}
