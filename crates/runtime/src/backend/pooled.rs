//! Keeps what an executor does with rayon on the host's thread pool.

use std::sync::Arc;

use dewar_program::{Executor, Fill, Logits, Program, Shortlister, Snapshot, StateId, Step, StepError};
use rayon::ThreadPool;

pub struct Pooled<E> {
    inner: E,
    pool: Arc<ThreadPool>,
    pools_steps: bool,
}

impl<E: Executor + 'static> Pooled<E> {
    /// Steps stay on the caller's thread, since a hand-over would delay every token.
    pub fn for_loading(inner: E, pool: &Arc<ThreadPool>) -> Box<dyn Executor> {
        Box::new(Self { inner, pool: pool.clone(), pools_steps: false })
    }

    pub fn for_everything(inner: E, pool: &Arc<ThreadPool>) -> Box<dyn Executor> {
        Box::new(Self { inner, pool: pool.clone(), pools_steps: true })
    }
}

impl<E: Executor> Pooled<E> {
    fn step<'a, T: Send>(&'a mut self, work: impl FnOnce(&'a mut E) -> T + Send) -> T {
        let Self { inner, pool, pools_steps } = self;
        if *pools_steps { pool.install(move || work(inner)) } else { work(inner) }
    }
}

impl<E: Executor> Executor for Pooled<E> {
    fn run(&mut self, step: Step) -> Result<Logits<'_>, StepError> {
        self.step(|inner| inner.run(step))
    }

    fn commit(&mut self, step: Step, last_accepted: &[usize]) -> Result<(), StepError> {
        self.step(|inner| inner.commit(step, last_accepted))
    }

    fn run_pass(&mut self, pass: usize, step: Step) -> Result<Logits<'_>, StepError> {
        self.step(|inner| inner.run_pass(pass, step))
    }

    fn shortlister(&mut self) -> Option<&mut dyn Shortlister> {
        self.inner.shortlister()
    }

    fn copy(&mut self, from: StateId, to: StateId) -> Result<(), StepError> {
        self.inner.copy(from, to)
    }

    fn discard(&mut self, id: StateId) {
        self.inner.discard(id);
    }

    fn export(&self, id: StateId) -> Snapshot {
        self.inner.export(id)
    }

    fn import(&mut self, ids: &[StateId], fill: &Fill) -> Result<(), StepError> {
        self.pool.install(|| self.inner.import(ids, fill))
    }

    fn check_weights(&self) -> Result<(), StepError> {
        self.inner.check_weights()
    }

    fn release_weights(&mut self) {
        self.inner.release_weights();
    }

    fn load_weights(&mut self, program: &Program) -> Result<(), StepError> {
        self.pool.install(|| self.inner.load_weights(program))
    }
}
