//! The CPU executor. It compiles a program into stages, each one parallel loop over packed weights and paged state.
//!
//! Internal to Dewar: this API may change in any release.

mod arithmetic;
mod buffers;
mod limits;
mod memory;
mod parallelism;
mod plan;
mod pool;
mod second;
mod stages;
mod state;
mod threads;
mod weights;

use std::sync::Arc;

use dewar_program::{
    Executor, Fill, Footprint, Logits, PASS_OUTPUTS, Program, Segment, Snapshot, StateId, Step, StepError,
};

pub use arithmetic::Arithmetic;
pub use dewar_kernels::{Kernels, KvDtype, Tier};
pub use limits::Limits;
pub use parallelism::Parallelism;
pub use second::SecondCpu;
pub use threads::Threads;

use buffers::ActivationBuffers;
use memory::Memory;
use plan::Plan;
use pool::Pool;
use stages::{Context, RopeTable, Scratch, Stage};
use state::State;

/// Raise this with any change that moves a bit of the cached state, or its layout, so that old disk caches miss.
const NUMERICS_VERSION: u32 = 4;

pub struct Cpu {
    kernels: Kernels,
    /// The plan of the program, and then those of its passes.
    plans: Vec<Plan>,
    buffers: ActivationBuffers,
    /// `None` while they are released.
    weights: Option<Memory>,
    state: State,
    threads: Arc<Threads>,
    /// The multiply-adds of one row.
    row_work: usize,
    /// The state inputs of the last step's draft trees, stage after stage. `commit` replays the accepted rows.
    kept: Vec<f32>,
}

impl Cpu {
    /// Packs the weights. Nothing refers to the model's files afterwards.
    pub fn new(program: &Program, kernels: Kernels, threads: usize) -> Result<Self, StepError> {
        Self::sharing(program, kernels, Arc::new(Threads::new(threads)))
    }

    /// The same, on threads that other models use too.
    pub fn sharing(program: &Program, kernels: Kernels, threads: Arc<Threads>) -> Result<Self, StepError> {
        let (plans, weights) = plan::compile(program, kernels);
        Ok(Self {
            kernels,
            weights: Some(weights.pack()?),
            buffers: ActivationBuffers::default(),
            state: State::new(plans[0].state),
            plans,
            threads,
            row_work: program.active_weights(),
            kept: Vec::new(),
        })
    }

    fn each_stage(
        &mut self,
        which: usize,
        step: Step,
        mut visit: impl FnMut(&Stage, &Context, &mut Pool<Scratch>, &mut Vec<f32>),
    ) -> Result<(), StepError> {
        let Self { kernels, plans, weights, buffers, state, threads, row_work, kept } = self;
        let plan = &plans[which];
        buffers.prepare(&plan.places, step)?;
        state.prepare(step)?;
        let weights = weights.as_mut().expect("the weights are loaded before a step").all();
        let (tokens, selected) = (&Vec::from_iter(step.tokens()), &Vec::from_iter(step.selected_rows()));
        let branches = &Vec::from_iter(step.segments.iter().map(Segment::branches));
        let rope_tables = &Vec::from_iter(plan.ropes.iter().map(|rope| RopeTable::new(rope, step)));
        let mut turn = threads.take(row_work.saturating_mul(tokens.len()));
        for (index, stage) in plan.stages.iter().enumerate() {
            buffers.stage = index;
            let context =
                Context { kernels: *kernels, weights, buffers, state, step, tokens, selected, branches, rope_tables };
            visit(stage, &context, turn.pool(), kept);
        }
        Ok(())
    }

    /// Names all that decides the bits of cached state, besides the program.
    pub fn numerics_version(kernels: Kernels) -> String {
        let kv_dtype = if kernels.kv_dtype == KvDtype::F16 { "f16" } else { "8-bit" };
        format!("cpu ({}), {kv_dtype} cache, arithmetic {NUMERICS_VERSION}", kernels.tier().name())
    }

    /// How the plan divides the decoding of a token that sees `keys` keys.
    pub fn parallelism(program: &Program, kernels: Kernels, threads: usize, keys: usize) -> Parallelism {
        Parallelism::of(&plan::compile(program, kernels).0[0], keys, threads)
    }

    /// For steps of at most `rows` rows and `outputs` outputs.
    pub fn footprint(program: &Program, kernels: Kernels, threads: usize, rows: usize, outputs: usize) -> Footprint {
        // A thread's stack and scratch.
        const THREAD_BYTES: usize = 1 << 19;
        let (plans, weights) = plan::compile(program, kernels);
        let plan = &plans[0];
        let sizes = |(which, plan): (usize, &Plan)| {
            buffers::buffer_sizes(&plan.places, [rows, if which == 0 { outputs } else { PASS_OUTPUTS }])
        };
        let sizes: Vec<_> = plans.iter().enumerate().map(sizes).collect();
        let buffers: usize = (0..).map_while(|buffer| sizes.iter().filter_map(|plan| plan.get(buffer)).max()).sum();
        // Every row of a tree is an output.
        let kept: usize = plan.stages.iter().flat_map(Stage::state_inputs).map(|var| plan.places[var.0].width).sum();
        let attention = |stage: &Stage| {
            if let Stage::Attend(stage) = stage { stage.picked_size() + stage.partials_size() } else { 0 }
        };
        let attention = plan.stages.iter().map(attention).max().unwrap_or(0);
        Footprint {
            weights: weights.size(),
            scratch: buffers
                + outputs * kept * size_of::<f32>()
                + threads * (THREAD_BYTES + weights.scratch_size(rows) + attention),
            ..Footprint::of_state(program, State::new(plan.state).sizes(), rows)
        }
    }
}

impl Executor for Cpu {
    fn run(&mut self, step: Step) -> Result<Logits<'_>, StepError> {
        let tree_rows: Vec<_> = step.trees().flat_map(|(first, tree)| first..first + tree.tokens.len()).collect();
        self.kept.clear();
        self.each_stage(0, step, |stage, context, pool, kept| {
            stage.run(context, pool);
            stage.keep(context, &tree_rows, kept);
        })?;
        Ok(self.buffers.logits(self.plans[0].output))
    }

    fn run_pass(&mut self, pass: usize, step: Step) -> Result<Logits<'_>, StepError> {
        self.each_stage(1 + pass, step, |stage, context, pool, _| stage.run(context, pool))?;
        Ok(self.buffers.logits(self.plans[1 + pass].output))
    }

    fn commit(&mut self, step: Step, last_accepted: &[usize]) -> Result<(), StepError> {
        let (accepted, tree_rows) =
            (step.accepted_rows(last_accepted), step.trees().map(|(_, tree)| tree.tokens.len()).sum());
        let mut read = 0;
        step.with_accepted(last_accepted, |chains| {
            self.each_stage(0, chains, |stage, context, pool, kept| {
                read += stage.replay(context, pool, &kept[read..], tree_rows, &accepted);
            })
        })
    }

    fn copy(&mut self, from: StateId, to: StateId) -> Result<(), StepError> {
        let source = self.state.export(from);
        self.import(&[to], &|_, bytes| bytes.copy_from_slice((*source).as_ref()))
    }

    fn discard(&mut self, id: StateId) {
        self.state.discard(id);
    }

    fn export(&self, id: StateId) -> Snapshot {
        self.state.export(id)
    }

    fn import(&mut self, ids: &[StateId], fill: &Fill) -> Result<(), StepError> {
        self.state.import(ids, fill, self.threads.take(0).pool())
    }

    fn release_weights(&mut self) {
        (self.weights, self.kept) = (None, Vec::new());
        self.buffers = ActivationBuffers::default();
    }

    fn load_weights(&mut self, program: &Program) -> Result<(), StepError> {
        self.weights = Some(plan::compile(program, self.kernels).1.pack()?);
        Ok(())
    }
}
