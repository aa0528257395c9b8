//! The GPU executor, on CUDA or wgpu. It compiles a program into dispatches, and runs a step with one wait.
//!
//! Internal to Dewar: this API may change in any release.

mod adapter;
mod check;
mod counter;
mod cuda;
mod device;
mod health;
mod kernel;
mod layout;
mod loaded;
mod needs;
mod part;
mod plan;
mod pool;
mod profile;
mod shader;
mod split;
mod state;
mod stream;
mod submits;
mod tables;
mod traits;
#[cfg(test)]
mod translation;
mod tuning;
mod webgpu;
mod weights;

use std::sync::Arc;

use dewar_program::{
    Executor, Fill, Footprint, Logits, PAGE_TOKENS, PAGES, Program, Segment, Shortlist, Shortlister, Snapshot, StateId,
    Step, StepError, WINDOW_PAGES, first_window_page,
};

pub use adapter::Adapter;
pub use check::{check_against_reference, check_row_counts};
pub use counter::{Counter, StepCounts};
pub use device::Device;
pub use needs::{Needs, check_support};
pub use plan::Work;
pub use profile::LaunchTime;
pub use split::{Calibration, Share, SplitOptions, SplitReport, SplitState, SplitWatch};
pub use traits::{Memory, Method, Traits};
pub use tuning::{Knob, Tuning};

use loaded::Loaded;
use part::Underway;
use plan::{Feed, Plan, Var};
use split::Split;
use state::State;
use stream::Stream;
use tables::Counts;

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
    stream: Arc<dyn Stream>,
    traits: Traits,
    limits: Limits,
    /// `None` while the weights are released.
    loaded: Option<Loaded>,
    state: State,
    /// As `Program::window`.
    window: usize,
    split: Option<Split>,
    logits: Vec<f32>,
    /// The plan that ran last.
    latest: usize,
    /// The pages and slots whose memory is held while the weights are.
    reserved: Option<[usize; 3]>,
    /// The step that a pipeline has begun.
    underway: Option<Underway>,
}

impl Gpu {
    /// Uploads the weights. Pages and slots will take no more than `cache_bytes` if the ids in use leave some of that
    /// spare.
    pub fn new(program: &Program, device: Arc<Device>, limits: Limits, cache_bytes: usize) -> Result<Self, StepError> {
        let tuning = device.traits.tuning;
        Self::tuned(program, device, tuning, limits, cache_bytes)
    }

    /// The same, with another tuning than the device's.
    pub fn tuned(
        program: &Program,
        device: Arc<Device>,
        tuning: Tuning,
        limits: Limits,
        cache_bytes: usize,
    ) -> Result<Self, StepError> {
        let traits = Traits { tuning, ..device.traits };
        check_support(program, traits.method).map_err(|why| StepError::Device(why.into()))?;
        let compiled = plan::compile(program, traits, limits);
        let stream = device.stream()?;
        let state = State::new(device.clone(), stream.clone(), compiled.state.clone(), limits, cache_bytes)?;
        let loaded = Some(Loaded::new(device.clone(), stream.clone(), compiled)?);
        let (logits, window) = (Vec::new(), program.window());
        Ok(Self {
            device,
            stream,
            traits,
            limits,
            loaded,
            state,
            window,
            split: None,
            logits,
            latest: 0,
            reserved: None,
            underway: None,
        })
    }

    /// Compiles every kernel now, on all threads, so that no request waits for one.
    pub fn warm_up(&self) -> Result<(), StepError> {
        self.loaded.iter().for_each(Loaded::compile_kernels);
        self.device.check()
    }

    /// Takes the memory for so many of each kind of state now and keeps it, so that another program cannot.
    pub fn reserve(&mut self, entries: [usize; 3]) -> Result<(), StepError> {
        self.state.reserve(*self.reserved.insert(entries))
    }

    /// As `Footprint::window_pages`.
    pub fn window_pages(&self, context: usize) -> usize {
        let (window_page, window, rows) = (self.state.size(WINDOW_PAGES), self.window, self.limits.rows);
        Footprint { window_page, window, rows, ..Footprint::default() }.window_pages(context)
    }

    fn loaded(&self) -> &Loaded {
        self.loaded.as_ref().expect("the weights are loaded before a step")
    }

    /// Uploads a step's tables and rows. `accepted` is empty unless it is a commit.
    fn upload(
        &mut self,
        which: usize,
        step: Step,
        accepted: &[usize],
        shortlisted: usize,
    ) -> Result<Counts, StepError> {
        // The kernel reads so many values of each row, and CUDA has no bounds checks.
        let counts = Counts { shortlisted: shortlisted.min(self.plan(which).output.width), ..Counts::of(step) };
        self.check_extents(which, &counts);
        self.device.check()?;
        let Self { state, loaded, window, .. } = self;
        let loaded = loaded.as_mut().expect("the weights are loaded before a step");
        state.prepare(step)?;
        let ropes = if accepted.is_empty() { &loaded.plans[which].ropes[..] } else { &[] };
        let tables = |kind| {
            let place = |segment: &Segment, position: usize| {
                // A page before the window may be gone. No kernel reads it, so the first that is left stands in.
                let first = if kind == WINDOW_PAGES { first_window_page(segment.start, *window) } else { 0 };
                state.place(segment.page_at(kind, position.max(first * PAGE_TOKENS)))
            };
            tables::write(step, &counts, ropes, accepted, place, |segment| state.place(StateId::Slot(segment.slot)))
        };
        loaded.begin(state, &tables(PAGES), (*window > 0).then(|| tables(WINDOW_PAGES)).as_deref())?;
        let plan = &loaded.plans[which];
        let has_images = step.rows().any(|(segment, row)| segment.image_embedding(row).is_some());
        for (feed, var) in plan.feeds.iter().filter(|(feed, _)| has_images || !matches!(feed, Feed::Images)) {
            let rows = fed_rows(feed, *var, step, state);
            // In a commit, this part of the buffer may already hold the kept rows of the trees.
            if accepted.is_empty() {
                loaded.write(plan.starts[var.id], &rows);
            }
        }
        Ok(counts)
    }

    /// The plan sized every block of values for steps within the limits.
    fn check_extents(&self, which: usize, Counts { rows, tree_rows, spans, .. }: &Counts) {
        let (kept, limits) = (if which == 0 { *tree_rows } else { 0 }, self.limits);
        assert!(rows[0] <= limits.rows && rows[1].max(kept) <= limits.outputs, "a step is within {limits:?}");
        assert!(spans.iter().all(|span| span.position < limits.context), "a step is within {limits:?}");
    }

    fn plan(&self, which: usize) -> &Plan {
        &self.loaded().plans[which]
    }

    /// Runs a step, and gives `take` some ranges of the values, as `Loaded::read` does.
    fn evaluate<T>(
        &mut self,
        (which, step, shortlisted): (usize, Step, usize),
        runs: &[(usize, usize)],
        take: impl FnMut(&[u8]) -> T,
    ) -> Result<T, StepError> {
        let mut underway = match self.underway.take().filter(|_| which == 0) {
            Some(underway) => underway,
            None => Underway::new(self.upload(which, step, &[], shortlisted)?),
        };
        let Self { device, loaded, split, latest, .. } = self;
        let loaded = loaded.as_ref().expect("the step has begun");
        match split.as_mut().filter(|split| which == 0 && split.takes(&underway.counts)) {
            Some(split) => split.run(loaded, &underway.counts)?,
            None => underway.launch(loaded, which),
        }
        *latest = which;
        loaded.read(runs, take).inspect(|_| underway.has_waited(device))
    }

    fn whole_output(&mut self, which: usize, step: Step) -> Result<Logits<'_>, StepError> {
        let Var { id, width, stride, rows, .. } = self.plan(which).output;
        let mut logits = std::mem::take(&mut self.logits);
        logits.resize(rows.count([step.tokens().count(), step.selected_rows().count()]) * stride, 0.0);
        let run = (self.plan(which).starts[id], size_of_val(&logits[..]));
        self.evaluate((which, step, 0), &[run], |bytes| bytemuck::cast_slice_mut(&mut logits).copy_from_slice(bytes))?;
        self.logits = logits;
        Ok(Logits { values: &self.logits, width, stride })
    }
}

impl Shortlister for Gpu {
    fn run_shortlisted(
        &mut self,
        pass: Option<usize>,
        step: Step,
        vocab_size: usize,
    ) -> Result<Vec<Shortlist>, StepError> {
        let which = pass.map_or(0, |pass| 1 + pass);
        let &Plan { output, shortlist, ref starts, .. } = self.plan(which);
        let rows = output.rows.count([step.tokens().count(), step.selected_rows().count()]);
        let vocab_size = vocab_size.min(output.width);
        let extra = output.width - vocab_size;
        let extras = (0..rows).map(|row| (starts[output.id] + row * output.stride + vocab_size, 4 * extra));
        let runs: Vec<_> = [(starts[shortlist.id], 4 * rows * shortlist.stride)].into_iter().chain(extras).collect();
        self.evaluate((which, step, vocab_size), &runs, |bytes| {
            let (buckets, extras) = bytes.split_at(runs[0].1);
            let row = |row: usize| {
                let buckets =
                    bytemuck::pod_collect_to_vec(&buckets[4 * row * shortlist.stride..][..4 * shortlist.width]);
                plan::read_shortlist(&buckets, bytemuck::pod_collect_to_vec(&extras[4 * row * extra..][..4 * extra]))
            };
            (0..rows).map(row).collect()
        })
    }

    fn whole_row(&mut self, row: usize) -> Result<&[f32], StepError> {
        let &Plan { output, ref starts, .. } = self.plan(self.latest);
        let run = (starts[output.id] + row * output.stride, 4 * output.width);
        self.logits = self.loaded().read(&[run], bytemuck::pod_collect_to_vec)?;
        Ok(&self.logits)
    }
}

/// Computes the rows that the host supplies. For a chain, an n-gram lookup also advances the slot's token history.
fn fed_rows(feed: &Feed, var: Var, step: Step, state: &mut State) -> Vec<f32> {
    let mut rows = vec![0.0; step.tokens().count() * var.stride];
    let mut outs = rows.chunks_mut(var.stride).map(|row| &mut row[..var.width]);
    match feed {
        Feed::InputEmbeddings => outs.enumerate().for_each(|(row, out)| step.input_embeddings(row, out)),
        Feed::Images => outs.enumerate().for_each(|(row, out)| _ = step.embed_image(row, out)),
        Feed::Lookup(lookup) => outs.enumerate().for_each(|(row, out)| lookup.apply(step.text_token(row), out)),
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
        self.whole_output(0, step)
    }

    fn run_pass(&mut self, pass: usize, step: Step) -> Result<Logits<'_>, StepError> {
        self.whole_output(1 + pass, step)
    }

    fn shortlister(&mut self) -> Option<&mut dyn Shortlister> {
        Some(self)
    }

    /// Nothing waits for it: the device works while the host makes the next step.
    fn commit(&mut self, step: Step, last_accepted: &[usize]) -> Result<(), StepError> {
        let accepted = step.accepted_rows(last_accepted);
        step.with_accepted(last_accepted, |chains| {
            let counts = self.upload(0, chains, &accepted, 0)?;
            self.loaded().launch(self.loaded().list(0, true), &counts);
            self.stream.submit()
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
        self.stream.release_staging();
        // Buffers are freed when the device is next polled. If that fails, so does the next step.
        let _ = self.reserved.map_or(Ok(()), |_| self.state.reserve([0; 3])).and_then(|()| self.stream.finish());
    }

    fn load_weights(&mut self, program: &Program) -> Result<(), StepError> {
        let compiled = plan::compile(program, self.traits, self.limits);
        self.loaded = Some(Loaded::new(self.device.clone(), self.stream.clone(), compiled)?);
        self.reserved.map_or(Ok(()), |entries| self.state.reserve(entries))
    }
}
