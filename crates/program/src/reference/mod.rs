//! The reference executor, in plain f32 with an f32 KV cache. The other executors are tested against it, so it is
//! written for clarity.

mod maths;
mod states;

use std::collections::HashMap;

use rayon::prelude::*;

use crate::{
    Attention, Executor, Fill, Footprint, Logits, Op, Program, Segment, Snapshot, StateId, Step, StepError, Value,
};
use maths::{apply_rope, attend, combine, convolve, delta_rule, mamba, moe, normed, project, select_blocks};
use states::States;

/// Raise this with any change that moves a bit of the cached state, so that old disk caches miss.
pub const NUMERICS_VERSION: &str = "reference, f32 cache, arithmetic 1";

type Rows = Vec<Vec<f32>>;

pub struct Reference {
    program: Program,
    states: States,
    logits: Vec<f32>,
}

fn joined(parts: &[&Rows]) -> Rows {
    (0..parts[0].len()).map(|row| parts.iter().flat_map(|part| &part[row]).copied().collect()).collect()
}

/// What the cache holds for each row.
fn entries(keys: &Rows, values: &Rows, shape: &Attention) -> Rows {
    if shape.latent_start.is_some() { keys.clone() } else { joined(&[keys, values]) }
}

impl Reference {
    pub fn new(program: Program) -> Self {
        Self { states: States::new(&program), program, logits: Vec::new() }
    }

    /// For steps of at most `rows` rows and `outputs` outputs. The scratch is an estimate.
    pub fn footprint(program: &Program, rows: usize, outputs: usize) -> Footprint {
        let state = Footprint::of_state(program, States::new(program).lens.map(|len| len * size_of::<f32>()), rows);
        let matrices = program.matrices();
        let widest = matrices.iter().map(|matrix| matrix.cols()).max().unwrap_or(0);
        let floats = 8 * rows * widest + 4 * outputs * program.shape(program.output()).width;
        Footprint { weights: matrices.iter().map(|matrix| matrix.size()).sum(), scratch: 4 * floats, ..state }
    }

    fn evaluate(&mut self, pass: Option<usize>, step: Step) -> Logits<'_> {
        let (program, states) = (pass.map_or(&self.program, |pass| &self.program.passes()[pass]), &mut self.states);
        for segment in step.segments {
            segment.fresh_state().for_each(|id| states.whole(id).fill(0.0));
        }
        // Each row's segment, and the step's rows from that segment's root to it.
        let rows: Vec<(&Segment, Vec<usize>)> = (step.placed())
            .flat_map(|(first, segment)| (0..segment.tokens.len()).map(move |row| (segment, first, segment.path(row))))
            .map(|(segment, first, path)| (segment, path.into_iter().map(|row| first + row).collect()))
            .collect();
        let (tokens, positions): (Vec<_>, Vec<_>) = step.tokens().zip(step.positions()).unzip();
        let visible = |shape: &Attention, row: usize| {
            let (segment, position) = (rows[row].0, positions[row]);
            shape.mask.visible(
                position,
                segment.start..segment.start + segment.tokens.len(),
                segment.image_end(position),
            )
        };
        let last_reader: HashMap<Value, usize> = (program.ops().iter().enumerate())
            .flat_map(|(index, op)| op.inputs().into_iter().map(move |input| (input, index)))
            .chain([(program.output(), usize::MAX)])
            .collect();
        let mut results: HashMap<Value, Rows> = HashMap::new();
        for (index, op) in program.ops().iter().enumerate() {
            let of = |value: &Value| &results[value];
            let part = states.parts[pass.map_or(0, |pass| pass + 1)][index].clone();
            let each_row = |width: usize, fill: &dyn Fn(usize, &mut [f32])| {
                let mut result = vec![vec![0.0; width]; rows.len()];
                result.iter_mut().enumerate().for_each(|(row, out)| fill(row, out));
                result
            };
            let result = match op {
                Op::InputEmbeddings(width) => each_row(*width, &|row, out| step.input_embeddings(row, out)),
                Op::Embed(table) => each_row(table.cols(), &|row, out| {
                    if !step.embed_image(row, out) {
                        table.decode_row(tokens[row] as usize, out);
                    }
                }),
                Op::Lookup(lookup) => {
                    each_row(lookup.table.cols(), &|row, out| lookup.apply(step.text_token(row), out))
                }
                Op::Norm(input, norm) => of(input).iter().map(|row| normed(row, norm)).collect(),
                Op::Linear(input, linear) => project(of(input), linear),
                Op::GatedMlp { input, gate, up, down, glu } => {
                    let (gates, ups) = (project(of(input), gate), project(of(input), up));
                    project(&combine(&ups, &gates, |up, gate| glu.apply(up, gate)), down)
                }
                Op::Rope(input, rope) => {
                    of(input).iter().zip(step.rows()).map(|(row, at)| apply_rope(row, rope, at)).collect()
                }
                Op::Experts { input, logits, experts } => moe(of(input), of(logits), experts),
                Op::Attention { queries, keys, values, shape, sinks, top_blocks } => {
                    let entries = entries(of(keys), of(values), shape);
                    states.store(&part, step, &entries);
                    let attend_row = |(row, query): (usize, &Vec<f32>)| {
                        let sparse = top_blocks
                            .and_then(|(top_blocks, indexer)| indexer.visible(positions[row], &of(&top_blocks)[row]));
                        let runs = sparse.map_or_else(|| vec![visible(shape, row)], Iterator::collect);
                        let recalled = states.recall(&part, &rows[row], &entries, runs.into_iter().flatten());
                        attend(query, &recalled, shape, sinks.as_deref())
                    };
                    of(queries).par_iter().enumerate().map(attend_row).collect()
                }
                Op::CrossAttention { queries, shape, .. } => each_row(shape.heads * shape.head_dim, &|row, out| {
                    let recalled = states.recall(&part, &rows[row], &[], visible(shape, row));
                    out.copy_from_slice(&attend(&of(queries)[row], &recalled, shape, None));
                }),
                Op::Indexer { queries, keys, indexer } => {
                    states.store(&part, step, of(keys));
                    each_row(indexer.budget, &|row, out| {
                        let keys = &states.recall(&part, &rows[row], of(keys), 0..=positions[row]);
                        out.copy_from_slice(&select_blocks(&of(queries)[row], keys, *indexer));
                    })
                }
                Op::Prefetch { .. } => Vec::new(),
                Op::Send(_) | Op::Receive(_) => unreachable!("the reference is never a part of a pipeline"),
                Op::Store { keys, values, shape } => {
                    states.store(&part, step, &entries(of(keys), of(values), shape));
                    Vec::new()
                }
                Op::Conv(input, conv) => {
                    states.scan(part, &rows, |row, window| convolve(&of(input)[row], conv, window))
                }
                Op::DynamicConv { input, tap_deltas, dynamic_conv } => {
                    each_row(program.shape(*input).width, &|row, out| {
                        dynamic_conv.apply(
                            step.ancestors(row).map(|row| &of(input)[row][..]),
                            &of(tap_deltas)[row],
                            out,
                        );
                    })
                }
                Op::TokenShift(input) => states.scan(part, &rows, |row, last| {
                    let mut swapped = of(input)[row].clone();
                    last.swap_with_slice(&mut swapped);
                    swapped
                }),
                Op::DeltaRule { qkv, dt, write, rule } => states.scan(part, &rows, |row, state| {
                    delta_rule(&of(qkv)[row], &of(dt)[row], &of(write)[row], rule, state)
                }),
                Op::MambaScan { input, dt, scan } => {
                    states.scan(part, &rows, |row, state| mamba(&of(input)[row], &of(dt)[row], scan, state))
                }
                Op::Ngrams(ngrams) => states.scan(part, &rows, |row, history| {
                    let mut out = vec![0.0; ngrams.width()];
                    ngrams.look_up(tokens[row], history, &mut out);
                    out
                }),
                Op::Apply(inputs, function) => {
                    let mut result = vec![vec![0.0; program.shape(Value(index)).width]; of(&inputs[0]).len()];
                    for (row, out) in result.iter_mut().enumerate() {
                        function.apply(&of(&inputs[0])[row], inputs.get(1).map_or(&[], |second| &of(second)[row]), out);
                    }
                    result
                }
                Op::Join(parts) => joined(&parts.iter().map(of).collect::<Vec<_>>()),
                Op::Gate { input, gate, activation } => combine(of(input), of(gate), |x, g| x * activation.apply(g)),
                Op::Add(a, b) => combine(of(a), of(b), |a, b| a + b),
                Op::SelectRows(input) => step.selected_rows().map(|row| of(input)[row].clone()).collect(),
            };
            results.retain(|value, _| last_reader.get(value).is_some_and(|&reader| reader > index));
            results.insert(Value(index), result);
        }
        self.logits = results[&program.output()].concat();
        let width = program.shape(program.output()).width;
        Logits { values: &self.logits, width, stride: width }
    }
}

impl Executor for Reference {
    fn run(&mut self, step: Step) -> Result<Logits<'_>, StepError> {
        Ok(self.evaluate(None, step))
    }

    fn run_pass(&mut self, pass: usize, step: Step) -> Result<Logits<'_>, StepError> {
        Ok(self.evaluate(Some(pass), step))
    }

    fn commit(&mut self, step: Step, last_accepted: &[usize]) -> Result<(), StepError> {
        step.with_accepted(last_accepted, |accepted| self.run(accepted).map(drop))
    }

    fn copy(&mut self, from: StateId, to: StateId) -> Result<(), StepError> {
        let values = self.states.values[&from].clone();
        self.states.values.insert(to, values);
        Ok(())
    }

    fn discard(&mut self, id: StateId) {
        self.states.values.remove(&id);
    }

    fn export(&self, id: StateId) -> Snapshot {
        Box::new(bytemuck::cast_slice::<f32, u8>(&self.states.values[&id]).to_vec())
    }

    fn import(&mut self, ids: &[StateId], fill: &Fill) -> Result<(), StepError> {
        ids.iter().enumerate().for_each(|(index, &id)| fill(index, bytemuck::cast_slice_mut(self.states.whole(id))));
        Ok(())
    }

    fn release_weights(&mut self) {
        self.program = Program::default();
    }

    fn load_weights(&mut self, program: &Program) -> Result<(), StepError> {
        self.program = program.clone();
        Ok(())
    }
}
