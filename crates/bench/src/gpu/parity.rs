//! The parity stage: a GPU is close to the reference, and nothing about how a sequence is run changes a bit.

use anyhow::{Result, ensure};
use dewar_program::reference::Reference;
use dewar_program::{Executor, Op, PAGE_TOKENS, Program, Segment, StateId, Step, Value};
use serde_json::json;

use super::item::Item;
use super::sequence::{Rows, SLOT, Sequence, tokens};
use crate::shapes::Shape;

type Start<'a> = &'a dyn Fn(&Program) -> Result<Box<dyn Executor>>;
type Check = fn(&mut Sequence) -> Result<()>;

/// On both sides of each change of kernel.
const CHUNKS: [usize; 10] = [1, 2, 4, 5, 16, 17, 32, 33, 256, 34];
const CHECKS: [(&str, Check); 5] = [
    ("row counts", row_counts),
    ("trees", trees),
    ("restores", restores),
    ("repeats", repeats),
    ("shortlists", shortlists),
];

fn same(a: &[Vec<f32>], b: &[Vec<f32>]) -> Result<()> {
    let differs = |(a, b): (&Vec<f32>, &Vec<f32>)| a != b;
    ensure!(a.len() == b.len(), "{} rows came in place of {}", a.len(), b.len());
    a.iter().zip(b).position(differs).map_or(Ok(()), |row| Err(anyhow::anyhow!("row {row} differs")))
}

fn row_counts(sequence: &mut Sequence) -> Result<()> {
    same(&sequence.chunks(&CHUNKS)?, &sequence.chunks(&[CHUNKS.iter().sum()])?)
}

/// The tree's rows 0, 2 and 3 are the usual tokens. They are committed, and one more follows.
fn trees(sequence: &mut Sequence) -> Result<()> {
    let (expected, usual) = (sequence.chunks(&[4])?, tokens(4));
    sequence.rewind()?;
    let drafts = [usual[0], 7, usual[1], usual[2], 9];
    let segments = [Segment::tree(&drafts, &[0, 0, 0, 2, 2], sequence.depth, &sequence.pages, SLOT)];
    let rows: Vec<_> = sequence.executor.run(Step { segments: &segments })?.rows().collect();
    let mut found: Rows = [0, 2, 3].map(|row| rows[row].to_vec()).into();
    sequence.executor.commit(Step { segments: &segments }, &[3])?;
    found.extend(sequence.chain(3, &usual[3..], 1)?);
    same(&found, &expected)
}

/// The state is exported, spoiled by other tokens, and imported.
fn restores(sequence: &mut Sequence) -> Result<()> {
    let expected = sequence.chunks(&[5, 3])?;
    sequence.chunks(&[5])?;
    let ids = [StateId::Page(sequence.pages[sequence.depth / PAGE_TOKENS]), StateId::Slot(SLOT)];
    let kept = ids.map(|id| (*sequence.executor.export(id)).as_ref().to_vec());
    sequence.chain(0, &[1; 5], 0)?;
    sequence.executor.import(&ids, &|index, bytes| bytes.copy_from_slice(&kept[index]))?;
    same(&sequence.chain(5, &tokens(8)[5..], 3)?, &expected[5..])
}

/// A race between threads would show here.
fn repeats(sequence: &mut Sequence) -> Result<()> {
    let first = sequence.chunks(&[1, 24])?;
    (1..20).try_for_each(|_| same(&sequence.chunks(&[1, 24])?, &first))
}

fn shortlists(sequence: &mut Sequence) -> Result<()> {
    let (expected, tokens) = (sequence.chunks(&[3])?, tokens(3));
    sequence.rewind()?;
    let segments = [Segment::chain(&tokens, sequence.depth, &sequence.pages, SLOT, 3)];
    let Some(shortlister) = sequence.executor.shortlister() else { return Ok(()) };
    let found = shortlister.run_shortlisted(None, Step { segments: &segments }, usize::MAX)?;
    for (row, (mut found, logits)) in found.into_iter().zip(expected).enumerate() {
        found.tokens.sort_by_key(|&(token, _)| token);
        let above: Vec<_> = (0..).zip(logits).filter(|&(_, logit)| logit > found.floor).collect();
        ensure!(!above.is_empty() && found.tokens == above, "row {row} differs");
    }
    Ok(())
}

/// A token whose route is nearly a tie may take another expert, so the median row is judged.
fn is_close(program: &Program, executor: &mut dyn Executor) -> Result<()> {
    let run = |executor: &mut dyn Executor| {
        Sequence { executor, pages: vec![dewar_program::PageId(0)], depth: 0 }.chain(0, &tokens(20), 20)
    };
    let error = |(found, expected): (Vec<f32>, Vec<f32>)| {
        let squares: f32 = found.iter().zip(&expected).map(|(a, b)| (a - b) * (a - b)).sum();
        (squares / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
    };
    let mut errors: Vec<_> =
        run(executor)?.into_iter().zip(run(&mut Reference::new(program.clone()))?).map(error).collect();
    errors.sort_by(f32::total_cmp);
    let median = errors[errors.len() / 2];
    ensure!(median < 0.05 && errors.iter().all(|error| error.is_finite()), "it is {:.0}% off", 100.0 * median);
    Ok(())
}

/// Bisects for the shortest start of a program that fails, and names its last op.
fn first_bad_op(program: &Program, fails: impl Fn(&Program) -> bool) -> String {
    let passes = |&last: &usize| {
        let mut start = Program::default();
        program.ops()[..=last].iter().for_each(|op| _ = start.push(op.clone()));
        if !start.shape(Value(last)).selected {
            start.push(Op::SelectRows(Value(last)));
        }
        !fails(&start)
    };
    let index = Vec::from_iter(0..program.ops().len() - 1).partition_point(passes);
    let kind = match program.ops()[index] {
        Op::Embed(_) => "the embedding",
        Op::Norm(..) => "a norm",
        Op::Rope(..) => "RoPE",
        Op::Linear(..) => "a linear layer",
        Op::GatedMlp { .. } => "an MLP",
        Op::Experts { .. } => "the experts",
        Op::Attention { .. } => "attention",
        Op::Conv(..) => "a convolution",
        Op::DeltaRule { .. } => "the delta rule",
        _ => "a row-wise op",
    };
    format!("op {index}, {kind}")
}

/// Calls `report` with each check's name, and how it failed if it did.
fn check_all(
    program: &Program,
    start: Start,
    depths: &[usize],
    mut report: impl FnMut(String, Option<String>) -> Result<()>,
) -> Result<()> {
    let mut executor = start(program)?;
    let mut judge = |name: String, check: &dyn Fn(&Program, &mut dyn Executor) -> Result<()>| {
        let fails = |program: &Program| start(program).and_then(|mut executor| check(program, &mut *executor)).is_err();
        let cause = check(program, &mut *executor).err();
        report(name, cause.map(|cause| format!("{cause:#}, from {}", first_bad_op(program, fails))))
    };
    judge("the reference".into(), &is_close)?;
    for (&depth, (name, check)) in depths.iter().flat_map(|depth| CHECKS.map(|check| (depth, check))) {
        judge(format!("{name} after {depth} tokens"), &|_, executor| check(&mut Sequence::new(executor, depth)?))?;
    }
    Ok(())
}

pub fn run(item: &mut Item, shape: Shape) -> Result<()> {
    let (program, gpu) = (shape.sample().model(item.folder())?.0.program, item.gpu.clone());
    let depths: &[usize] = if item.is_toy { &[33, 2049] } else { &[33, 2049, 32_769] };
    let limits = super::item::limits(CHUNKS.iter().sum());
    let start = |program: &Program| dewar_runtime::Backend::executor(&gpu, program, limits, 1 << 30);
    check_all(&program, &start, depths, |name, fault| {
        let summary = format!("{name}: {}", fault.as_deref().unwrap_or("passed"));
        item.record(summary, json!({"check": name, "failed": fault.is_some()}))
    })
}

#[cfg(test)]
mod tests {
    use dewar_cpu::{Cpu, Kernels};
    use dewar_program::{Fill, Logits, Snapshot, StepError};

    use super::*;
    use crate::shapes::TOY;

    /// Adds more to its results at every step.
    struct Drifting(Cpu, f32, Vec<f32>);

    impl Executor for Drifting {
        fn run(&mut self, step: Step) -> Result<Logits<'_>, StepError> {
            let logits = self.0.run(step)?;
            self.1 += 1.0;
            self.2 = logits.values.iter().map(|value| value + self.1).collect();
            Ok(Logits { values: &self.2, width: logits.width, stride: logits.stride })
        }

        fn commit(&mut self, step: Step, last_accepted: &[usize]) -> Result<(), StepError> {
            self.0.commit(step, last_accepted)
        }

        fn run_pass(&mut self, pass: usize, step: Step) -> Result<Logits<'_>, StepError> {
            self.0.run_pass(pass, step)
        }

        fn copy(&mut self, from: StateId, to: StateId) -> Result<(), StepError> {
            self.0.copy(from, to)
        }

        fn discard(&mut self, id: StateId) {
            self.0.discard(id);
        }

        fn export(&self, id: StateId) -> Snapshot {
            self.0.export(id)
        }

        fn import(&mut self, ids: &[StateId], fill: &Fill) -> Result<(), StepError> {
            self.0.import(ids, fill)
        }

        fn release_weights(&mut self) {
            self.0.release_weights();
        }

        fn load_weights(&mut self, program: &Program) -> Result<(), StepError> {
            self.0.load_weights(program)
        }
    }

    #[test]
    fn a_sound_executor_passes_and_one_that_drifts_from_an_op_on_is_traced_to_it() {
        let folder = tempfile::tempdir().unwrap();
        let program = TOY[1].model(folder.path()).unwrap().0.program;
        let is_attention = |op: &Op| matches!(op, Op::Attention { .. });
        let faults = |drifts: bool| {
            let start = |program: &Program| -> Result<Box<dyn Executor>> {
                let cpu = Cpu::new(program, Kernels::best(), 1)?;
                let drifts = drifts && program.ops().iter().any(is_attention);
                Ok(if drifts { Box::new(Drifting(cpu, 0.0, Vec::new())) } else { Box::new(cpu) })
            };
            let mut faults = Vec::new();
            check_all(&program, &start, &[33], |_, fault| {
                faults.extend(fault);
                Ok(())
            })
            .unwrap();
            faults
        };
        assert_eq!(faults(false), Vec::<String>::new());
        let (found, end) =
            (faults(true), format!("op {}, attention", program.ops().iter().position(is_attention).unwrap()));
        // The CPU makes no shortlists.
        assert!(found.len() == 5 && found.iter().all(|fault| fault.ends_with(&end)), "{found:?}");
    }
}
