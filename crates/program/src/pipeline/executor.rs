//! Runs a pipeline's parts in turn, as one executor. A page or a slot is its parts' bytes, one after another.

use std::sync::LazyLock;

use rayon::prelude::*;

use super::{Offload, Pipeline, Transfer};
use crate::{Executor, Fill, Logits, Program, Shortlist, Shortlister, Snapshot, StateId, Step, StepError};

/// An executor that can stop within a step, at each `Op::Send` and `Op::Receive`. Once a step has begun, `run` and
/// `run_shortlisted` go on from where it stands.
pub trait Part: Executor {
    /// `shortlisted` is the `vocab_size` that `run_shortlisted` will be given, or zero.
    fn begin(&mut self, step: Step, shortlisted: usize) -> Result<(), StepError>;
    /// Runs up to the next `Op::Send`, and returns the rows of each of its values.
    fn send(&mut self, step: Step) -> Result<Vec<Vec<f32>>, StepError>;
    /// Runs up to the next `Op::Receive`, and gives it its rows.
    fn receive(&mut self, step: Step, rows: &[f32]) -> Result<(), StepError>;
}

struct Member {
    device: usize,
    executor: Box<dyn Part>,
    /// The bytes that it has of each kind of state.
    sizes: [usize; 3],
}

pub struct Pipelined {
    offload: Offload,
    /// The devices that have any ops.
    members: Vec<Member>,
    transfers: Vec<Transfer>,
}

impl Pipelined {
    /// `load` is given a device and its part, and also returns that part's `Footprint::sizes`.
    pub fn new<E>(
        program: &Program,
        offload: Offload,
        mut load: impl FnMut(usize, &Program) -> Result<(Box<dyn Part>, [usize; 3]), E>,
    ) -> Result<Self, E> {
        let Pipeline { parts, transfers } = Pipeline::new(program, &offload);
        let used = parts.iter().enumerate().filter(|(_, part)| !part.ops().is_empty());
        let members =
            used.map(|(device, part)| load(device, part).map(|(executor, sizes)| Member { device, executor, sizes }));
        Ok(Self { members: members.collect::<Result<_, E>>()?, offload, transfers })
    }

    fn on(&mut self, device: usize) -> &mut dyn Part {
        &mut *self.members.iter_mut().find(|member| member.device == device).expect("it has ops").executor
    }

    fn head(&mut self) -> &mut dyn Part {
        self.on(self.offload.cards.len())
    }

    /// Runs all but the head's last ops.
    fn lead_up(&mut self, step: Step, shortlisted: usize) -> Result<&mut dyn Part, StepError> {
        let head = self.offload.cards.len();
        for Member { device, executor, .. } in &mut self.members {
            executor.begin(step, if *device == head { shortlisted } else { 0 })?;
        }
        for index in 0..self.transfers.len() {
            let Transfer { from, to } = self.transfers[index];
            for rows in self.on(from).send(step)? {
                self.on(to).receive(step, &rows)?;
            }
        }
        Ok(self.head())
    }

    fn holders(&mut self, id: StateId) -> impl Iterator<Item = &mut Member> {
        self.members.iter_mut().filter(move |member| member.sizes[id.locate().0] > 0)
    }
}

struct Joined(LazyLock<Vec<u8>, Box<dyn FnOnce() -> Vec<u8> + Send>>);

impl AsRef<[u8]> for Joined {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Executor for Pipelined {
    fn run(&mut self, step: Step) -> Result<Logits<'_>, StepError> {
        self.lead_up(step, 0)?.run(step)
    }

    fn commit(&mut self, step: Step, last_accepted: &[usize]) -> Result<(), StepError> {
        // The cards go first, since nothing waits for them.
        self.members.iter_mut().rev().try_for_each(|member| member.executor.commit(step, last_accepted))
    }

    fn run_pass(&mut self, pass: usize, step: Step) -> Result<Logits<'_>, StepError> {
        self.head().run_pass(pass, step)
    }

    fn shortlister(&mut self) -> Option<&mut dyn Shortlister> {
        self.head().shortlister().is_some().then_some(self)
    }

    fn copy(&mut self, from: StateId, to: StateId) -> Result<(), StepError> {
        self.holders(from).try_for_each(|member| member.executor.copy(from, to))
    }

    fn discard(&mut self, id: StateId) {
        self.members.iter_mut().for_each(|member| member.executor.discard(id));
    }

    fn export(&self, id: StateId) -> Snapshot {
        let holders = self.members.iter().filter(|member| member.sizes[id.locate().0] > 0);
        let parts = Vec::from_iter(holders.map(|member| member.executor.export(id)));
        let join = move || Vec::from_iter(parts.iter().map(|part| (**part).as_ref())).concat();
        Box::new(Joined(LazyLock::new(Box::new(join))))
    }

    fn import(&mut self, ids: &[StateId], fill: &Fill) -> Result<(), StepError> {
        const AT_ONCE: usize = 4;
        for (first, ids) in (0..).step_by(AT_ONCE).zip(ids.chunks(AT_ONCE)) {
            let size = |id: &StateId| self.members.iter().map(|member| member.sizes[id.locate().0]).sum();
            let mut entries = Vec::from_iter(ids.iter().map(|id| vec![0; size(id)]));
            entries.par_iter_mut().enumerate().for_each(|(index, bytes)| fill(first + index, bytes));
            for (&id, bytes) in ids.iter().zip(&entries) {
                let mut rest = &bytes[..];
                for Member { executor, sizes, .. } in self.holders(id) {
                    let own = rest.split_off(..sizes[id.locate().0]).expect("an entry is its parts");
                    executor.import(&[id], &|_, out| out.copy_from_slice(own))?;
                }
            }
        }
        Ok(())
    }

    fn check_weights(&self) -> Result<(), StepError> {
        self.members.iter().try_for_each(|member| member.executor.check_weights())
    }

    fn release_weights(&mut self) {
        self.members.iter_mut().for_each(|member| member.executor.release_weights());
    }

    fn load_weights(&mut self, program: &Program) -> Result<(), StepError> {
        let parts = Pipeline::new(program, &self.offload).parts;
        self.members.iter_mut().try_for_each(|member| member.executor.load_weights(&parts[member.device]))
    }
}

impl Shortlister for Pipelined {
    fn run_shortlisted(
        &mut self,
        pass: Option<usize>,
        step: Step,
        vocab_size: usize,
    ) -> Result<Vec<Shortlist>, StepError> {
        let head = if pass.is_some() { self.head() } else { self.lead_up(step, vocab_size)? };
        head.shortlister().expect("it is offered only then").run_shortlisted(pass, step, vocab_size)
    }

    fn whole_row(&mut self, row: usize) -> Result<&[f32], StepError> {
        self.head().shortlister().expect("it is offered only then").whole_row(row)
    }
}
