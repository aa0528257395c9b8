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
mod sizes;
mod stages;
mod state;
mod threads;
mod weights;

use std::sync::Arc;

use dewar_program::{
    Branch, Executor, Fill, Footprint, Logits, Part, Program, Segment, Snapshot, StateId, Step, StepError,
};

pub use arithmetic::Arithmetic;
pub use dewar_kernels::{Kernels, KvDtype, Tier};
pub use limits::Limits;
pub use parallelism::Parallelism;
pub use second::SecondCpu;
pub use sizes::Sizes;
pub use threads::Threads;
pub use weights::{ExpertCounts, Quota, Storage, Store, StoredWeights, Streaming};

use buffers::{ActivationBuffers, Var};
use plan::Plan;
use pool::Pool;
use stages::{Context, RopeTable, Scratch, Stage};
use state::State;
use weights::{Packer, Weights};

/// Raise this with any change that moves a bit of the cached state, or its layout, so that old disk caches miss.
const NUMERICS_VERSION: u32 = 4;

pub struct Cpu {
    kernels: Kernels,
    /// The plan of the program, and then those of its passes.
    plans: Vec<Plan>,
    buffers: ActivationBuffers,
    /// `None` while they are released.
    weights: Option<Weights>,
    storage: Option<Storage>,
    state: State,
    threads: Arc<Threads>,
    /// The multiply-adds of one row.
    row_work: usize,
    /// The state inputs of the last step's draft trees, stage after stage. `commit` replays the accepted rows.
    kept: Vec<f32>,
    /// The step that a pipeline has begun.
    underway: Option<Underway>,
}

/// What all of a step's stages look at, and how far they have come.
struct Underway {
    plan: usize,
    next_stage: usize,
    tokens: Vec<u32>,
    selected: Vec<usize>,
    branches: Vec<Vec<Branch>>,
    rope_tables: Vec<RopeTable>,
}

fn compile(program: &Program, kernels: Kernels, storage: Option<&Storage>) -> (Vec<Plan>, Packer) {
    match storage.and_then(|storage| storage.streaming.as_ref()) {
        Some(_) => plan::compile(&program.with_lookahead(program.layers()), kernels),
        None => plan::compile(program, kernels),
    }
}

impl Cpu {
    /// Packs the weights. Nothing refers to the model's files afterwards.
    pub fn new(program: &Program, kernels: Kernels, threads: usize) -> Result<Self, StepError> {
        Self::sharing(program, kernels, Arc::new(Threads::new(threads)), None)
    }

    /// The same, on threads that other models use too, and perhaps with the weights kept on disk.
    pub fn sharing(
        program: &Program,
        kernels: Kernels,
        threads: Arc<Threads>,
        storage: Option<Storage>,
    ) -> Result<Self, StepError> {
        let (plans, packer) = compile(program, kernels, storage.as_ref());
        Ok(Self {
            kernels,
            weights: Some(Weights::load(&packer, storage.as_ref())?),
            storage,
            buffers: ActivationBuffers::default(),
            state: State::new(plans[0].state),
            plans,
            threads,
            row_work: program.active_weights(),
            kept: Vec::new(),
            underway: None,
        })
    }

    /// Gives streamed experts the memory that the state, with the `coming` ids, and the activations leave.
    fn fit_experts(&mut self, coming: &[StateId]) -> Result<(), StepError> {
        let streaming = self.storage.as_ref().and_then(|storage| storage.streaming.as_ref());
        let (Some(Weights::Streamed(_, experts, _)), Some(streaming)) = (&mut self.weights, streaming) else {
            return Ok(());
        };
        experts.resize(streaming.room.saturating_sub(self.state.bytes_with(coming) + self.buffers.size()))
    }

    fn prepare(&mut self, plan: usize, step: Step) -> Result<Underway, StepError> {
        self.buffers.prepare(&self.plans[plan].places, step)?;
        self.state.prepare(step)?;
        self.fit_experts(&[])?;
        Ok(Underway {
            plan,
            next_stage: 0,
            tokens: step.tokens().collect(),
            selected: step.selected_rows().collect(),
            branches: step.segments.iter().map(Segment::branches).collect(),
            rope_tables: self.plans[plan].ropes.iter().map(|rope| RopeTable::new(rope, step)).collect(),
        })
    }

    /// Visits the next stages for as long as `visit` says so. The one where it stops is then the buffers' stage.
    fn each_stage(
        &mut self,
        underway: &mut Underway,
        step: Step,
        mut visit: impl FnMut(&Stage, &Context, &mut Pool<Scratch>, &mut Vec<f32>) -> bool,
    ) {
        let &mut Self {
            kernels,
            ref plans,
            ref mut weights,
            ref mut buffers,
            ref state,
            ref threads,
            row_work,
            ref mut kept,
            ..
        } = self;
        let Underway { plan, next_stage, tokens, selected, branches, rope_tables } = underway;
        let (weights, slabs) = weights.as_mut().expect("the weights are loaded before a step").for_step();
        let mut turn = threads.take(row_work.saturating_mul(tokens.len()));
        for stage in &plans[*plan].stages[*next_stage..] {
            (buffers.stage, *next_stage) = (*next_stage, *next_stage + 1);
            let context =
                Context { kernels, weights, slabs, buffers, state, step, tokens, selected, branches, rope_tables };
            if !visit(stage, &context, turn.pool(), kept) {
                break;
            }
        }
    }

    /// Runs the step that has begun up to its next transfer, whose variables it returns, or to its end.
    fn advance(&mut self, step: Step) -> Result<Vec<Var>, StepError> {
        let tree_rows: Vec<_> = step.trees().flat_map(|(first, tree)| first..first + tree.tokens.len()).collect();
        let (mut underway, mut transferred) = (self.underway.take().expect("the step has begun"), Vec::new());
        self.each_stage(&mut underway, step, |stage, context, pool, kept| {
            if let Stage::Transfer(vars) = stage {
                transferred.clone_from(vars);
            } else {
                stage.run(context, pool);
                stage.keep(context, &tree_rows, kept);
            }
            transferred.is_empty()
        });
        self.underway = Some(underway).filter(|_| !transferred.is_empty());
        self.check_weights().map(|()| transferred)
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
        Sizes::of(program, kernels, threads, rows, outputs).footprint
    }
}

impl Part for Cpu {
    fn begin(&mut self, step: Step, _: usize) -> Result<(), StepError> {
        if let Some(Weights::Streamed(_, experts, _)) = &self.weights {
            experts.age(step.tokens().count());
            self.buffers.trim(step.tokens().count());
        }
        self.kept.clear();
        self.underway = Some(self.prepare(0, step)?);
        Ok(())
    }

    fn send(&mut self, step: Step) -> Result<Vec<Vec<f32>>, StepError> {
        let (vars, buffers) = (self.advance(step)?, &self.buffers);
        // SAFETY: no task is running.
        let row = |var, row| unsafe { buffers.read_row::<f32>(var, row) };
        Ok(vars
            .into_iter()
            .map(|var| Vec::from_iter((0..buffers.rows(var)).map(|index| row(var, index))).concat())
            .collect())
    }

    fn receive(&mut self, step: Step, rows: &[f32]) -> Result<(), StepError> {
        let var = self.advance(step)?[0];
        for (row, values) in rows.chunks(self.buffers.width(var)).enumerate() {
            // SAFETY: no task is running.
            unsafe { self.buffers.write_row(var, row) }.copy_from_slice(values);
        }
        Ok(())
    }
}

impl Executor for Cpu {
    fn run(&mut self, step: Step) -> Result<Logits<'_>, StepError> {
        if self.underway.is_none() {
            self.begin(step, 0)?;
        }
        self.advance(step)?;
        Ok(self.buffers.logits(self.plans[0].output))
    }

    fn run_pass(&mut self, pass: usize, step: Step) -> Result<Logits<'_>, StepError> {
        let mut underway = self.prepare(1 + pass, step)?;
        self.each_stage(&mut underway, step, |stage, context, pool, _| {
            stage.run(context, pool);
            true
        });
        Ok(self.buffers.logits(self.plans[1 + pass].output))
    }

    fn commit(&mut self, step: Step, last_accepted: &[usize]) -> Result<(), StepError> {
        let (accepted, tree_rows) =
            (step.accepted_rows(last_accepted), step.trees().map(|(_, tree)| tree.tokens.len()).sum());
        let mut read = 0;
        step.with_accepted(last_accepted, |chains| {
            let mut underway = self.prepare(0, chains)?;
            self.each_stage(&mut underway, chains, |stage, context, pool, kept| {
                read += stage.replay(context, pool, &kept[read..], tree_rows, &accepted);
                true
            });
            Ok(())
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
        self.fit_experts(ids)?;
        self.state.import(ids, fill, self.threads.take(0).pool())
    }

    fn check_weights(&self) -> Result<(), StepError> {
        self.weights.as_ref().map_or(Ok(()), Weights::check)
    }

    fn release_weights(&mut self) {
        (self.weights, self.kept) = (None, Vec::new());
        self.buffers = ActivationBuffers::default();
    }

    fn load_weights(&mut self, program: &Program) -> Result<(), StepError> {
        let storage = self.storage.as_ref();
        self.weights = Some(Weights::load(&compile(program, self.kernels, storage).1, storage)?);
        Ok(())
    }
}
