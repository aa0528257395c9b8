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

use dewar_program::{Executor, Logits, Program, Step, StepError};

pub use dewar_kernels::{Kernels, Tier};
pub use limits::Limits;

use frame::Frame;
use memory::Memory;
use plan::Plan;
use pool::Pool;
use stages::{Context, Scratch, Turns};
use state::State;

pub struct Cpu {
    kernels: Kernels,
    plan: Plan,
    weights: Memory,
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
            weights: weights.pack()?,
            frame: Frame::new(plan.places.clone()),
            state: State::new(plan.page_len, plan.slot_len),
            plan,
            pool: Pool::new(threads),
        })
    }
}

impl Executor for Cpu {
    fn run(&mut self, step: Step) -> Result<Logits<'_>, StepError> {
        let Self { kernels, plan, weights, frame, state, pool } = self;
        let (tokens, selected): (Vec<_>, Vec<_>) = (step.tokens().collect(), step.selected_rows().collect());
        frame.resize(tokens.len(), selected.len())?;
        state.prepare(step)?;
        let turns: Vec<_> = plan.ropes.iter().map(|rope| Turns::new(rope, step)).collect();
        let context = Context {
            kernels: *kernels,
            weights: weights.all(),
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
}
