//! The CPU executor. It compiles a program into stages, each one parallel pass over packed weights and paged state.
//!
//! Internal to Dewar: this API may change in any release.

mod frame;
mod limits;
mod memory;
mod plan;
mod pool;
mod stages;
mod state;
mod weights;

use dewar_program::{Executor, Fill, Footprint, Logits, Program, Snapshot, StateId, Step, StepError};

pub use dewar_kernels::{Kernels, Tier};
pub use limits::Limits;

use frame::Frame;
use memory::Memory;
use plan::Plan;
use pool::Pool;
use stages::{Context, Scratch, Turns};
use state::State;

/// Raise this with any change that moves a bit of the cached state, or its layout, so that old disk caches miss.
const ARITHMETIC: u32 = 1;

pub struct Cpu {
    kernels: Kernels,
    plan: Plan,
    /// `None` while they are released.
    weights: Option<Memory>,
    frame: Frame,
    state: State,
    pool: Pool<Scratch>,
}

impl Cpu {
    /// Packs the weights. Nothing refers to the model's files afterwards.
    pub fn new(program: &Program, kernels: Kernels, threads: usize) -> Result<Self, StepError> {
        let (plan, weights) = plan::compile(program, kernels);
        Ok(Self {
            kernels,
            weights: Some(weights.pack()?),
            frame: Frame::new(plan.places.clone()),
            state: State::new(plan.page_len, plan.slot_len),
            plan,
            pool: Pool::new(threads),
        })
    }

    /// Names all that decides the bits of cached state, besides the program.
    pub fn arithmetic(kernels: Kernels) -> String {
        format!("cpu ({}), f16 cache, arithmetic {ARITHMETIC}", kernels.tier().name())
    }

    /// For steps of at most `rows` rows and `outputs` outputs.
    pub fn footprint(program: &Program, kernels: Kernels, threads: usize, rows: usize, outputs: usize) -> Footprint {
        // A thread's stack and scratch.
        const THREAD_BYTES: usize = 1 << 19;
        let (plan, weights) = plan::compile(program, kernels);
        let [page, slot] = State::new(plan.page_len, plan.slot_len).sizes();
        let buffers: usize = frame::buffer_sizes(&plan.places, [rows, outputs]).iter().sum();
        Footprint { weights: weights.size(), scratch: buffers + threads * THREAD_BYTES, page, slot }
    }
}

impl Executor for Cpu {
    fn run(&mut self, step: Step) -> Result<Logits<'_>, StepError> {
        let Self { kernels, plan, weights, frame, state, pool } = self;
        let (tokens, selected): (Vec<_>, Vec<_>) = (step.tokens().collect(), step.selected_rows().collect());
        frame.prepare(step)?;
        state.prepare(step)?;
        let turns: Vec<_> = plan.ropes.iter().map(|rope| Turns::new(rope, step)).collect();
        let context = Context {
            kernels: *kernels,
            weights: weights.as_mut().expect("the weights are loaded before a step").all(),
            frame,
            state,
            step,
            tokens: &tokens,
            selected: &selected,
            turns: &turns,
        };
        for stage in &plan.stages {
            stage.run(&context, pool);
        }
        Ok(frame.logits(plan.output))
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
        self.state.import(ids, fill, &mut self.pool)
    }

    fn release_weights(&mut self) {
        self.weights = None;
        self.frame = Frame::new(self.plan.places.clone());
    }

    fn load_weights(&mut self, program: &Program) -> Result<(), StepError> {
        self.weights = Some(plan::compile(program, self.kernels).1.pack()?);
        Ok(())
    }
}
