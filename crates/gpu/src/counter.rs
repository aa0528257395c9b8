//! Counts what a step would launch, read and compute, without opening a device.

use dewar_program::{Op, Program};

use crate::plan::{self, Launch, Plan, Work};
use crate::tables::Counts;
use crate::{Limits, Method, Traits, submits};

pub struct Counter {
    plan: Plan,
    traits: Traits,
    /// The longest path of ops that each need the whole result of the one before. No fusing goes below it.
    pub least_launches: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct StepCounts {
    /// With those that signal wgpu's fence.
    pub launches: usize,
    /// For experts it is the most that any routing can make.
    pub work: Work,
    /// The step's time, as one workgroup's work, on a device that runs just enough workgroups at once.
    pub span: usize,
}

impl Counter {
    pub fn new(program: &Program, traits: Traits, limits: Limits) -> Self {
        let plan = plan::compile(program, traits, limits).plans.swap_remove(0);
        Self { plan, traits, least_launches: least_launches(program) }
    }

    /// For a chain of `rows` after `depth` tokens, of which `outputs` get logits.
    pub fn step(&self, depth: usize, [rows, outputs]: [usize; 2]) -> StepCounts {
        let counts = Counts::of_chain(depth, [rows, outputs]);
        let submits = submits::cut(self.plan.dispatches.iter(), &counts, usize::MAX);
        let pieces = || submits.iter().flatten();
        let span = |piece: &submits::Piece| {
            let (Launch { work, .. }, [x, lines, z]) =
                (&self.plan.dispatches[piece.dispatch].launches[piece.launch], piece.grid);
            let heaviest = work.iter().flat_map(|work| (0..lines).map(|y| work(&counts, y).total())).max();
            (heaviest.unwrap_or(0) / (x * z)).max(piece.work.total() / self.traits.tuning.enough_workgroups.max(1))
        };
        StepCounts {
            launches: pieces().count() + if self.traits.method == Method::Cuda { 0 } else { submits.len() },
            work: pieces().fold(Work::default(), |sum, piece| sum + piece.work),
            span: pieces().map(span).sum(),
        }
    }
}

fn least_launches(program: &Program) -> usize {
    let mut depths: Vec<usize> = Vec::new();
    for op in program.ops() {
        let own = match op {
            Op::GatedMlp { .. } | Op::Experts { .. } => 2,
            Op::Linear(..)
            | Op::Attention { .. }
            | Op::CrossAttention { .. }
            | Op::Indexer { .. }
            | Op::DeltaRule { .. }
            | Op::MambaScan { .. } => 1,
            _ => 0,
        };
        depths.push(own + op.inputs().iter().map(|input| depths[input.0]).max().unwrap_or(0));
    }
    depths.into_iter().max().unwrap_or(0)
}
