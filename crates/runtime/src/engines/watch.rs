//! Sees that nothing is computed from a file that has changed, and knows whether released weights could come back.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dewar_formats::{Source, Stamp};
use dewar_program::{Executor, Fill, Logits, Program, Shortlist, Shortlister, Snapshot, StateId, Step, StepError};

pub fn check(sources: &[Source]) -> Result<(), StepError> {
    sources.iter().try_for_each(Source::check).map_err(|cause| StepError::File(cause.to_string()))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What a load from some files came to, for as long as their stamps stay.
#[derive(Default)]
struct Verdict {
    stamps: Vec<(PathBuf, Option<Stamp>)>,
    fault: Option<String>,
}

#[derive(Default)]
pub struct Watch {
    /// The files that steps read. `None` while the weights are released.
    in_use: Mutex<Option<Vec<Source>>>,
    verdict: Mutex<Verdict>,
}

impl Watch {
    /// For a program that has just been loaded from `path`.
    pub fn start(&self, program: &Program, path: &Path) {
        let files = program.sources().into_iter().map(|source| source.path().to_owned());
        let stamps = files.chain([path.join("config.json")]).map(|file| (file.clone(), Stamp::at(&file))).collect();
        *lock(&self.verdict) = Verdict { stamps, fault: None };
    }

    /// Why a request would fail. If files have changed since the weights were released, `reload` finds out, once.
    pub fn fault(&self, reload: impl FnOnce() -> anyhow::Result<()>) -> Option<String> {
        if let Some(sources) = lock(&self.in_use).clone() {
            return check(&sources).err().map(|cause| cause.to_string());
        }
        let mut verdict = lock(&self.verdict);
        let stamps: Vec<_> = verdict.stamps.iter().map(|(file, _)| (file.clone(), Stamp::at(file))).collect();
        if stamps != verdict.stamps {
            let fault = reload().err().map(|cause| format!("the weights cannot be loaded again: {cause:#}"));
            *verdict = Verdict { stamps, fault };
        }
        verdict.fault.clone()
    }
}

/// Reads the same program again.
pub type Reload = Box<dyn Fn() -> anyhow::Result<Program> + Send>;

/// An executor whose loads and steps fail if a file that they read has changed. Packed weights that have been damaged are
/// made again before the next step.
pub struct Watched {
    inner: Box<dyn Executor>,
    watch: Arc<Watch>,
    /// Whether it reads all weights from their files, and not only the tables that are looked up.
    maps_weights: bool,
    in_use: Vec<Source>,
    reload: Option<Reload>,
    /// Set from when the weights are given up until they have been made again.
    is_broken: bool,
}

impl Watched {
    /// `inner` has just loaded `program`.
    pub fn new(
        inner: Box<dyn Executor>,
        program: &Program,
        maps_weights: bool,
        watch: Arc<Watch>,
    ) -> Result<Self, StepError> {
        let mut watched = Self { inner, watch, maps_weights, in_use: Vec::new(), reload: None, is_broken: false };
        watched.accept(program).map(|()| watched)
    }

    pub fn repairing_by(self, reload: Option<Reload>) -> Self {
        Self { reload, ..self }
    }

    fn repair(&mut self) -> Result<(), StepError> {
        if let Err(StepError::Packed(fault)) = self.inner.check_weights() {
            tracing::warn!("{fault}; the weights are packed again");
            self.inner.release_weights();
            self.is_broken = true;
        }
        let Some(reload) = self.reload.as_ref().filter(|_| self.is_broken) else { return Ok(()) };
        let program =
            reload().map_err(|cause| StepError::File(format!("the weights cannot be packed again: {cause:#}")))?;
        self.load_weights(&program)
    }

    fn accept(&mut self, program: &Program) -> Result<(), StepError> {
        let sources = program.sources();
        check(&sources)?;
        self.in_use = if self.maps_weights { sources } else { program.looked_up_sources() };
        *lock(&self.watch.in_use) = Some(self.in_use.clone());
        Ok(())
    }
}

impl Executor for Watched {
    fn run(&mut self, step: Step) -> Result<Logits<'_>, StepError> {
        self.repair()?;
        let logits = self.inner.run(step);
        check(&self.in_use).and(logits)
    }

    fn commit(&mut self, step: Step, last_accepted: &[usize]) -> Result<(), StepError> {
        self.inner.commit(step, last_accepted).and_then(|()| check(&self.in_use))
    }

    /// A wrong draft token changes nothing, so a drafter's pass needs no check.
    fn run_pass(&mut self, pass: usize, step: Step) -> Result<Logits<'_>, StepError> {
        self.repair()?;
        self.inner.run_pass(pass, step)
    }

    fn shortlister(&mut self) -> Option<&mut dyn Shortlister> {
        self.inner.shortlister().is_some().then_some(self)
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
        self.inner.import(ids, fill)
    }

    fn release_weights(&mut self) {
        self.inner.release_weights();
        (self.in_use, *lock(&self.watch.in_use)) = (Vec::new(), None);
    }

    fn load_weights(&mut self, program: &Program) -> Result<(), StepError> {
        let loaded = self.inner.load_weights(program).and_then(|()| self.accept(program));
        loaded.inspect(|()| self.is_broken = false).inspect_err(|_| self.inner.release_weights())
    }
}

impl Shortlister for Watched {
    fn run_shortlisted(
        &mut self,
        pass: Option<usize>,
        step: Step,
        vocab_size: usize,
    ) -> Result<Vec<Shortlist>, StepError> {
        self.repair()?;
        let rows = self.inner.shortlister().expect("it is offered only then").run_shortlisted(pass, step, vocab_size);
        if pass.is_some() { rows } else { check(&self.in_use).and(rows) }
    }

    fn whole_row(&mut self, row: usize) -> Result<&[f32], StepError> {
        self.inner.shortlister().expect("it is offered only then").whole_row(row)
    }
}
