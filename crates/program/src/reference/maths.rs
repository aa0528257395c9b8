//! The reference maths of each op in plain f32: matmul, RMSNorm, RoPE, attention, conv1d, DeltaNet, Mamba-2 and MoE.

use dewar_formats::{HADAMARD_SIZE, Matrix};
use rayon::prelude::*;

use super::Rows;
use crate::{Activation, Attention, Conv, DeltaRule, Experts, Indexer, Linear, MambaScan, Norm, Rope, Segment};

/// Sixteen running sums, which the compiler can vectorize.
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_tail), (b, b_tail)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut sums = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..16 {
            sums[lane] += a[lane] * b[lane];
        }
    }
    sums.iter().sum::<f32>() + a_tail.iter().zip(b_tail).map(|(a, b)| a * b).sum::<f32>()
}

pub fn combine(a: &Rows, b: &Rows, pair: impl Fn(f32, f32) -> f32) -> Rows {
    a.iter().zip(b).map(|(a, b)| a.iter().zip(b).map(|(&a, &b)| pair(a, b)).collect()).collect()
}

pub fn project(rows: &Rows, linear: &Linear) -> Rows {
    if rows.is_empty() {
        return Vec::new();
    }
    let outputs = linear.weight.rows();
    let column = |(output, weights): (usize, Vec<f32>)| {
        let bias = linear.bias.as_ref().map_or(0.0, |bias| bias[output]);
        rows.iter().map(|row| dot(row, &weights) + bias).collect()
    };
    let group =
        |first: usize| (first..).zip(linear.weight.decode_rows(first..outputs.min(first + HADAMARD_SIZE))).map(column);
    let columns: Rows = (0..outputs).into_par_iter().step_by(HADAMARD_SIZE).flat_map_iter(group).collect();
    (0..rows.len()).map(|row| columns.iter().map(|column| column[row]).collect()).collect()
}

pub fn normed(row: &[f32], norm: &Norm) -> Vec<f32> {
    let mut out = Vec::with_capacity(row.len());
    for (group, weight) in row.chunks(norm.group).zip(norm.weight.chunks(norm.group).cycle()) {
        let rms = (dot(group, group) / group.len() as f32 + norm.epsilon).sqrt();
        out.extend(group.iter().zip(weight).map(|(x, weight)| x / rms * weight));
    }
    out
}

pub fn apply_rope(row: &[f32], rope: &Rope, (segment, index): (&Segment, usize)) -> Vec<f32> {
    let mut out = row.to_vec();
    let half = rope.frequencies.len();
    for (i, (sin, cos)) in rope.sin_cos(segment, index).enumerate() {
        for head in out.chunks_mut(rope.head_dim) {
            (head[i], head[i + half]) = (head[i] * cos - head[i + half] * sin, head[i + half] * cos + head[i] * sin);
        }
    }
    out
}

/// `entries` are the cache's, for the keys that the queries see.
pub fn attend(queries: &[f32], entries: &[&[f32]], shape: &Attention, sinks: Option<&[f32]>) -> Vec<f32> {
    let (dim, values_start) = (shape.head_dim, shape.cached_width() - shape.kv_heads * shape.head_dim);
    let visible = Vec::from_iter(entries.iter().map(|&entry| (entry, &entry[values_start..])));
    let mut out = vec![0.0; queries.len()];
    for (head, (query, out)) in queries.chunks(dim).zip(out.chunks_mut(dim)).enumerate() {
        let first = head / (shape.heads / shape.kv_heads) * dim;
        let scores: Vec<f32> =
            visible.iter().map(|(k, _)| dot(query, &k[first..][..dim]) / (dim as f32).sqrt()).collect();
        let sink = sinks.map_or(f32::NEG_INFINITY, |sinks| sinks[head]);
        let top = scores.iter().copied().fold(sink, f32::max);
        let weights: Vec<f32> = scores.iter().map(|score| libm::expf(score - top)).collect();
        let total = weights.iter().sum::<f32>() + libm::expf(sink - top);
        for (weight, (_, values)) in weights.iter().zip(&visible) {
            out.iter_mut().zip(&values[first..]).for_each(|(out, value)| *out += weight / total * value);
        }
        out[..shape.latent_start.unwrap_or(0)].fill(0.0);
    }
    out
}

/// `window` holds each channel's latest inputs, oldest first.
pub fn convolve(row: &[f32], conv: &Conv, window: &mut [f32]) -> Vec<f32> {
    let channels = row.iter().zip(window.chunks_mut(conv.length)).zip(conv.taps.chunks(conv.length));
    channels
        .enumerate()
        .map(|(channel, ((&input, window), taps))| {
            window.rotate_left(1);
            window[conv.length - 1] = input;
            let sum = dot(window, taps);
            let sum = conv.bias.as_ref().map_or(sum, |bias| sum + bias[channel]);
            if conv.silu { Activation::Silu.apply(sum) } else { sum }
        })
        .collect()
}

/// `state` is `[head, value column, key column]`.
pub fn delta_rule(qkv: &[f32], dt: &[f32], write: &[f32], rule: &DeltaRule, state: &mut [f32]) -> Vec<f32> {
    let unit = |first: usize| -> Vec<f32> {
        let vector = &qkv[first..][..rule.key_dim];
        let length = (dot(vector, vector) + DeltaRule::EPSILON).sqrt();
        vector.iter().map(|x| x / length).collect()
    };
    let mut out = Vec::new();
    for (head, state) in state.chunks_mut(rule.value_dim * rule.key_dim).enumerate() {
        let [query_at, key_at, value_at] = rule.columns(head);
        let (query, key) = (unit(query_at), unit(key_at));
        let (decay, beta) = (rule.decay(head, dt[head]), Activation::Sigmoid.apply(write[head]));
        for (memory, value) in state.chunks_mut(rule.key_dim).zip(&qkv[value_at..]) {
            memory.iter_mut().for_each(|cell| *cell *= decay);
            let change = beta * (value - dot(memory, &key));
            memory.iter_mut().zip(&key).for_each(|(cell, key)| *cell += key * change);
            out.push(dot(memory, &query) / (rule.key_dim as f32).sqrt());
        }
    }
    out
}

/// `state` is `[head, column, state column]`.
pub fn mamba(input: &[f32], dts: &[f32], scan: &MambaScan, state: &mut [f32]) -> Vec<f32> {
    let mut out = Vec::new();
    for (head, state) in state.chunks_mut(scan.head_dim * scan.state_dim).enumerate() {
        let [own, write, read] = scan.columns(head).map(|start| &input[start..]);
        let (dt, decay) = scan.discretize(head, dts[head]);
        for (memory, x) in state.chunks_mut(scan.state_dim).zip(own) {
            memory.iter_mut().zip(write).for_each(|(cell, write)| *cell = *cell * decay + dt * x * write);
            out.push(dot(memory, &read[..scan.state_dim]) + scan.skip[head] * x);
        }
    }
    out
}

/// `keys` has one for each position up to the query's.
pub fn select_blocks(query: &[f32], keys: &[&[f32]], indexer: Indexer) -> Vec<f32> {
    let mut top_blocks = vec![0.0; indexer.budget];
    if let Some(blocks) = indexer.candidates(keys.len() - 1) {
        let key = |block: usize| keys[indexer.positions(block).end - 1];
        let score = |block| query.chunks(indexer.dim).map(|head| dot(head, key(block)).max(0.0)).sum();
        indexer.select_blocks(&(0..blocks).map(score).collect::<Vec<_>>(), &mut top_blocks);
    }
    top_blocks
}

pub fn moe(rows: &Rows, logits: &Rows, experts: &Experts) -> Rows {
    let routes: Vec<_> = logits.iter().map(|logits| experts.routing.route(logits)).collect();
    let mut mixed: Rows = rows.iter().map(|row| vec![0.0; row.len()]).collect();
    for expert in 0..experts.ups.len() {
        let weight = |row: usize| Some((row, routes[row].iter().find(|route| route.0 == expert)?.1));
        let users: Vec<(usize, f32)> = (0..rows.len()).filter_map(weight).collect();
        let inputs: Rows = users.iter().map(|&(row, _)| rows[row].clone()).collect();
        let [gate_bias, up_bias, down_bias] = experts.biases_of(expert);
        let through = |rows: &Rows, all: &[Matrix], bias| project(rows, &Linear { weight: all[expert].clone(), bias });
        let ups = through(&inputs, &experts.ups, up_bias);
        let inner = match &experts.gates {
            Some(gates) => combine(&ups, &through(&inputs, gates, gate_bias), |up, gate| experts.glu.apply(up, gate)),
            None => combine(&ups, &ups, |up, _| up.max(0.0) * up),
        };
        for (&(row, weight), output) in users.iter().zip(through(&inner, &experts.downs, down_bias)) {
            mixed[row].iter_mut().zip(output).for_each(|(sum, value)| *sum += weight * value);
        }
    }
    mixed
}
