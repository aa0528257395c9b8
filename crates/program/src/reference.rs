//! The plain f32 executor, with an f32 cache. It is the yardstick for the others, so it is written to be read.

use std::collections::HashMap;

use dewar_formats::Matrix;
use rayon::prelude::*;

use crate::{
    Activation, Attention, Conv, DeltaRule, Executor, Linear, Logits, Norm, Op, PAGE_TOKENS, PageId, Program, Rope,
    Segment, SlotId, Step, StepError, Value,
};

type Rows = Vec<Vec<f32>>;

pub struct Reference {
    program: Program,
    /// A token's keys and values, by op, page and place in the page.
    cache: HashMap<(usize, PageId, usize), [Vec<f32>; 2]>,
    /// Recurrent state, by op and slot.
    states: HashMap<(usize, SlotId), Vec<f32>>,
    logits: Vec<f32>,
}

impl Reference {
    pub fn new(program: Program) -> Self {
        Self { program, cache: HashMap::new(), states: HashMap::new(), logits: Vec::new() }
    }
}

impl Executor for Reference {
    fn run(&mut self, step: Step) -> Result<Logits<'_>, StepError> {
        let Self { program, cache, states, .. } = self;
        for segment in step.segments.iter().filter(|segment| segment.start == 0) {
            states.retain(|&(_, slot), _| slot != segment.slot);
        }
        let rows: Vec<(&Segment, usize)> = step
            .segments
            .iter()
            .flat_map(|segment| (segment.start..segment.end()).map(move |at| (segment, at)))
            .collect();
        let last_reader: HashMap<Value, usize> = (program.ops().iter().enumerate())
            .flat_map(|(index, op)| op.inputs().into_iter().map(move |input| (input, index)))
            .collect();
        let mut results: HashMap<Value, Rows> = HashMap::new();
        for (index, op) in program.ops().iter().enumerate() {
            let of = |value: &Value| &results[value];
            let place = |segment: &Segment, at: usize| (index, segment.pages[at / PAGE_TOKENS], at % PAGE_TOKENS);
            let result = match op {
                Op::Embed(table) => step.tokens().map(|token| decoded_row(table, token as usize)).collect(),
                Op::Norm(input, norm) => of(input).iter().map(|row| normed(row, norm)).collect(),
                Op::Linear(input, linear) => project(of(input), linear),
                Op::GatedMlp { input, gate, up, down } => {
                    let (gates, ups) = (project(of(input), gate), project(of(input), up));
                    project(&combine(&ups, &gates, |up, gate| up * Activation::Silu.apply(gate)), down)
                }
                Op::Rope(input, rope) => {
                    of(input).iter().zip(step.positions()).map(|(row, at)| rotated(row, rope, at)).collect()
                }
                Op::Attention { queries, keys, values, shape } => {
                    for (row, &(segment, at)) in rows.iter().enumerate() {
                        cache.insert(place(segment, at), [of(keys)[row].clone(), of(values)[row].clone()]);
                    }
                    let attend_row = |(query, &(segment, at)): (&Vec<f32>, &(&Segment, usize))| {
                        let seen: Vec<_> = (0..=at).map(|earlier| &cache[&place(segment, earlier)]).collect();
                        attend(query, &seen, shape)
                    };
                    of(queries).par_iter().zip(&rows).map(attend_row).collect()
                }
                Op::Conv(input, conv) => (of(input).iter().zip(&rows))
                    .map(|(row, (segment, _))| convolve(row, conv, states.entry((index, segment.slot)).or_default()))
                    .collect(),
                Op::DeltaRule { qkv, step, write, rule } => (rows.iter().enumerate())
                    .map(|(row, (segment, _))| {
                        let state = states.entry((index, segment.slot)).or_default();
                        delta_rule(&of(qkv)[row], &of(step)[row], &of(write)[row], rule, state)
                    })
                    .collect(),
                Op::Gate { input, gate, activation } => combine(of(input), of(gate), |x, g| x * activation.apply(g)),
                Op::Add(a, b) => combine(of(a), of(b), |a, b| a + b),
                Op::SelectRows(input) => step.selected_rows().map(|row| of(input)[row].clone()).collect(),
            };
            results.retain(|value, _| last_reader.get(value).is_some_and(|&reader| reader > index));
            results.insert(Value(index), result);
        }
        self.logits = results[&program.output()].concat();
        let width = program.shape(program.output()).width;
        Ok(Logits { values: &self.logits, width, stride: width })
    }
}

/// Sixteen running sums, which the compiler can vectorize.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_tail), (b, b_tail)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut sums = [0.0; 16];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..16 {
            sums[lane] += a[lane] * b[lane];
        }
    }
    sums.iter().sum::<f32>() + a_tail.iter().zip(b_tail).map(|(a, b)| a * b).sum::<f32>()
}

fn decoded_row(matrix: &Matrix, row: usize) -> Vec<f32> {
    let mut weights = vec![0.0; matrix.cols()];
    matrix.decode_row(row, &mut weights);
    weights
}

fn combine(a: &Rows, b: &Rows, pair: impl Fn(f32, f32) -> f32) -> Rows {
    a.iter().zip(b).map(|(a, b)| a.iter().zip(b).map(|(&a, &b)| pair(a, b)).collect()).collect()
}

fn project(rows: &Rows, linear: &Linear) -> Rows {
    if rows.is_empty() {
        return Vec::new();
    }
    let column = |output: usize| {
        let weights = decoded_row(&linear.weight, output);
        let bias = linear.bias.as_ref().map_or(0.0, |bias| bias[output]);
        rows.iter().map(|row| dot(row, &weights) + bias).collect()
    };
    let columns: Rows = (0..linear.weight.rows()).into_par_iter().map(column).collect();
    (0..rows.len()).map(|row| columns.iter().map(|column| column[row]).collect()).collect()
}

fn normed(row: &[f32], norm: &Norm) -> Vec<f32> {
    let mut out = Vec::with_capacity(row.len());
    for group in row.chunks(norm.gain.len()) {
        let rms = (dot(group, group) / group.len() as f32 + norm.epsilon).sqrt();
        out.extend(group.iter().zip(&norm.gain).map(|(x, gain)| x / rms * gain));
    }
    out
}

fn rotated(row: &[f32], rope: &Rope, position: usize) -> Vec<f32> {
    let mut out = row.to_vec();
    let half = rope.frequencies.len();
    for (i, (sin, cos)) in rope.turns(position).enumerate() {
        for head in out.chunks_mut(rope.head_dim) {
            (head[i], head[i + half]) = (head[i] * cos - head[i + half] * sin, head[i + half] * cos + head[i] * sin);
        }
    }
    out
}

fn attend(queries: &[f32], seen: &[&[Vec<f32>; 2]], shape: &Attention) -> Vec<f32> {
    let dim = shape.head_dim;
    let mut out = vec![0.0; queries.len()];
    for (head, (query, out)) in queries.chunks(dim).zip(out.chunks_mut(dim)).enumerate() {
        let first = head / (shape.heads / shape.kv_heads) * dim;
        let scores: Vec<f32> = seen.iter().map(|[k, _]| dot(query, &k[first..][..dim]) / (dim as f32).sqrt()).collect();
        let top = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let weights: Vec<f32> = scores.iter().map(|score| (score - top).exp()).collect();
        let total: f32 = weights.iter().sum();
        for (weight, [_, values]) in weights.iter().zip(seen) {
            out.iter_mut().zip(&values[first..]).for_each(|(out, value)| *out += weight / total * value);
        }
    }
    out
}

/// `window` holds each channel's latest inputs, oldest first.
fn convolve(row: &[f32], conv: &Conv, window: &mut Vec<f32>) -> Vec<f32> {
    window.resize(conv.taps.len(), 0.0);
    let channels = row.iter().zip(window.chunks_mut(conv.length)).zip(conv.taps.chunks(conv.length));
    channels
        .map(|((&input, window), taps)| {
            window.rotate_left(1);
            window[conv.length - 1] = input;
            Activation::Silu.apply(dot(window, taps))
        })
        .collect()
}

/// `state` is `[head, value column, key column]`.
fn delta_rule(qkv: &[f32], step: &[f32], write: &[f32], rule: &DeltaRule, state: &mut Vec<f32>) -> Vec<f32> {
    state.resize(rule.value_heads * rule.value_dim * rule.key_dim, 0.0);
    let unit = |first: usize| -> Vec<f32> {
        let vector = &qkv[first..][..rule.key_dim];
        let length = (dot(vector, vector) + DeltaRule::EPSILON).sqrt();
        vector.iter().map(|x| x / length).collect()
    };
    let mut out = Vec::new();
    for (head, state) in state.chunks_mut(rule.value_dim * rule.key_dim).enumerate() {
        let [query_at, key_at, value_at] = rule.columns(head);
        let (query, key) = (unit(query_at), unit(key_at));
        let (decay, strength) = (rule.decay(head, step[head]), Activation::Sigmoid.apply(write[head]));
        for (memory, value) in state.chunks_mut(rule.key_dim).zip(&qkv[value_at..]) {
            memory.iter_mut().for_each(|cell| *cell *= decay);
            let change = strength * (value - dot(memory, &key));
            memory.iter_mut().zip(&key).for_each(|(cell, key)| *cell += key * change);
            out.push(dot(memory, &query) / (rule.key_dim as f32).sqrt());
        }
    }
    out
}
