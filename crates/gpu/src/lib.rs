//! The GPU executor, on wgpu. It compiles a program into dispatches, and runs a step as one submission.
//!
//! Internal to Dewar: this API may change in any release.

mod adapter;
mod check;
mod device;
mod fence;
mod layout;
mod loaded;
mod needs;
mod plan;
mod pool;
mod shader;
mod split;
mod state;
mod tables;
#[cfg(test)]
mod translation;
mod weights;

use std::sync::Arc;

use dewar_program::{Executor, Fill, Logits, Program, Segment, Snapshot, StateId, Step, StepError};

pub use adapter::Adapter;
pub use check::{check_against_reference, check_row_counts};
pub use device::{Device, Method, Traits};
pub use needs::Needs;
pub use split::{Calibration, Share, SplitOptions, SplitReport, SplitState, SplitWatch};

use loaded::Loaded;
use plan::{Compiled, Feed, Var};
use split::Split;
use state::State;
use tables::Counts;

/// Raise this with any change that moves a bit of the cached state, or its layout, so that old disk caches miss.
const NUMERICS_VERSION: u32 = 1;

/// The most rows in a step, the most of them with logits, and the most tokens in a sequence.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub rows: usize,
    pub outputs: usize,
    pub context: usize,
    /// The most channels of a feed-forward block that a second device may be given.
    pub split_channels: usize,
}

pub struct Gpu {
    device: Arc<Device>,
    limits: Limits,
    /// `None` while the weights are released.
    loaded: Option<Loaded>,
    state: State,
    split: Option<Split>,
    logits: Vec<f32>,
}

impl Gpu {
    /// Uploads the weights. Pages and slots will take no more than `cache_bytes` if the ids in use leave some of that
    /// spare.
    pub fn new(program: &Program, device: Arc<Device>, limits: Limits, cache_bytes: usize) -> Result<Self, StepError> {
        let compiled = plan::compile(program, device.traits, limits);
        let state = State::new(device.clone(), compiled.state.clone(), limits, cache_bytes)?;
        let mut this = Self { device, limits, loaded: None, state, split: None, logits: Vec::new() };
        this.load(compiled).map(|()| this)
    }

    /// Compiles every shader now, on all threads, so that no request waits for one.
    pub fn warm_up(&self) -> Result<(), StepError> {
        self.loaded.iter().for_each(|loaded| loaded.make_pipelines(&self.device));
        self.device.check()
    }

    fn load(&mut self, compiled: Compiled) -> Result<(), StepError> {
        let output_size = needs::output_size(&compiled, self.limits);
        self.loaded = Some(Loaded::new(&self.device, compiled, output_size, self.state.fence.clone())?);
        Ok(())
    }

    /// Uploads a step's tables and rows. `accepted` is empty unless it is a commit.
    fn begin(
        &mut self,
        which: usize,
        step: Step,
        accepted: &[usize],
    ) -> Result<(wgpu::CommandEncoder, Counts), StepError> {
        self.device.check()?;
        let (Self { device, state, loaded, .. }, counts) = (self, Counts::of(step));
        let loaded = loaded.as_mut().expect("the weights are loaded before a step");
        let encoder = state.prepare(step)?;
        let ropes = if accepted.is_empty() { &loaded.plans[which].ropes[..] } else { &[] };
        let tables = tables::write(step, counts, ropes, accepted, |id| state.place(id));
        loaded.begin(device, state, &tables)?;
        let plan = &loaded.plans[which];
        let has_images = step.rows().any(|(segment, row)| segment.image_embedding(row).is_some());
        for (feed, var) in plan.feeds.iter().filter(|(feed, _)| has_images || !matches!(feed, Feed::Images)) {
            let rows = fed_rows(feed, *var, step, state);
            // In a commit, this part of the buffer may already hold the kept rows of the trees.
            if accepted.is_empty() {
                device.queue.write_buffer(&loaded.values, 4 * plan.starts[var.id] as u64, bytemuck::cast_slice(&rows));
            }
        }
        Ok((encoder, counts))
    }

    /// The plan sized every block of values for steps within the limits.
    fn check_extents(&self, which: usize, step: Step) {
        let (Counts { rows, tree_rows, .. }, limits) = (Counts::of(step), self.limits);
        let kept = if which == 0 { tree_rows } else { 0 };
        assert!(rows[0] <= limits.rows && rows[1].max(kept) <= limits.outputs, "a step is within {limits:?}");
        assert!(step.positions().all(|position| position < limits.context), "a step is within {limits:?}");
    }

    fn evaluate(&mut self, which: usize, step: Step) -> Result<Logits<'_>, StepError> {
        self.check_extents(which, step);
        let (mut encoder, counts) = self.begin(which, step, &[])?;
        let Self { device, loaded, split, logits, .. } = self;
        let loaded = loaded.as_ref().expect("the step has begun");
        let (plan, list) = (&loaded.plans[which], loaded.list(which, false));
        match split.as_mut().filter(|split| which == 0 && split.takes(counts)) {
            Some(split) => encoder = split.run(device, loaded, counts, encoder)?,
            None => loaded.encode(device, &mut encoder, list, counts),
        }
        let Var { id, width, stride, rows, .. } = plan.output;
        logits.resize(rows.count(counts.rows) * stride, 0.0);
        let run = (plan.starts[id], size_of_val(&logits[..]));
        loaded.read(device, encoder, &[run], |bytes| bytemuck::cast_slice_mut(logits).copy_from_slice(bytes))?;
        Ok(Logits { values: logits, width, stride })
    }
}

/// Computes the rows that the host supplies. For a chain, an n-gram lookup also advances the slot's token history.
fn fed_rows(feed: &Feed, var: Var, step: Step, state: &mut State) -> Vec<f32> {
    let mut rows = vec![0.0; step.tokens().count() * var.stride];
    let mut outs = rows.chunks_mut(var.stride).map(|row| &mut row[..var.width]);
    match feed {
        Feed::InputEmbeddings => outs.enumerate().for_each(|(row, out)| step.input_embeddings(row, out)),
        Feed::Images => outs.enumerate().for_each(|(row, out)| _ = step.embed_image(row, out)),
        Feed::Ngrams(ngrams, start) => {
            for Segment { tokens, parents, slot, .. } in step.segments {
                let history = &mut state.history(*slot)[*start..][..ngrams.history_len()];
                let mut after: Vec<Vec<f32>> = Vec::new();
                for (row, (&token, out)) in tokens.iter().zip(&mut outs).enumerate() {
                    let parent = (row > 0).then(|| parents.map_or(row - 1, |parents| parents[row]));
                    after.push(parent.map_or(&*history, |parent| &after[parent]).to_vec());
                    ngrams.look_up(token, &mut after[row], out);
                }
                if let (None, Some(last)) = (parents, after.last()) {
                    history.copy_from_slice(last);
                }
            }
        }
    }
    rows
}

impl Executor for Gpu {
    fn run(&mut self, step: Step) -> Result<Logits<'_>, StepError> {
        self.evaluate(0, step)
    }

    fn run_pass(&mut self, pass: usize, step: Step) -> Result<Logits<'_>, StepError> {
        self.evaluate(1 + pass, step)
    }

    /// Nothing waits for it: the device works while the host makes the next step.
    fn commit(&mut self, step: Step, last_accepted: &[usize]) -> Result<(), StepError> {
        let accepted = step.accepted_rows(last_accepted);
        step.with_accepted(last_accepted, |chains| {
            let (mut encoder, counts) = self.begin(0, chains, &accepted)?;
            let loaded = self.loaded.as_ref().expect("the step has begun");
            loaded.encode(&self.device, &mut encoder, loaded.list(0, true), counts);
            self.device.submit(encoder)
        })
    }

    fn copy(&mut self, from: StateId, to: StateId) -> Result<(), StepError> {
        self.state.copy(from, to)
    }

    fn discard(&mut self, id: StateId) {
        self.state.discard(id);
    }

    fn export(&self, id: StateId) -> Snapshot {
        self.state.export(id)
    }

    fn import(&mut self, ids: &[StateId], fill: &Fill) -> Result<(), StepError> {
        self.state.import(ids, fill)
    }

    fn release_weights(&mut self) {
        (self.loaded, self.logits) = (None, Vec::new());
        // Buffers are freed when the device is next polled. If that fails, so does the next step.
        let _ = self.device.finish();
    }

    fn load_weights(&mut self, program: &Program) -> Result<(), StepError> {
        self.load(plan::compile(program, self.device.traits, self.limits))
    }
}
