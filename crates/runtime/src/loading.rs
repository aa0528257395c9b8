//! How far the load of a model has come, for whoever waits for it.

use std::sync::atomic::Ordering;
use std::sync::{Mutex, MutexGuard, PoisonError};

use dewar_formats::{Matrix, Source};
use dewar_program::Program;

/// One pass over a program's weights.
struct Pass {
    what: String,
    sources: Vec<Source>,
    /// What had been consumed of them before, and what the pass will.
    before: usize,
    total: usize,
}

fn consumed(sources: &[Source]) -> usize {
    sources.iter().map(|source| source.consumed().load(Ordering::Relaxed)).sum()
}

#[derive(Default)]
pub struct Loading(Mutex<Option<Pass>>);

impl Loading {
    fn lock(&self) -> MutexGuard<'_, Option<Pass>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `work` reads the program's weights once, or not at all. `what` says so, as in "loading smol".
    pub(crate) fn during<T>(&self, what: String, program: &Program, work: impl FnOnce() -> T) -> T {
        let (sources, total) = (program.sources(), program.matrices().into_iter().map(Matrix::stored_size).sum());
        *self.lock() = Some(Pass { what, before: consumed(&sources), sources, total });
        let result = work();
        *self.lock() = None;
        result
    }

    /// Such as "loading smol, 40%". `None` while nothing loads.
    pub fn describe(&self) -> Option<String> {
        self.lock().as_ref().map(|Pass { what, sources, before, total }| match consumed(sources) - before {
            0 => what.clone(),
            done => format!("{what}, {}%", (100 * done / total.max(&1)).min(100)),
        })
    }
}

#[cfg(test)]
mod tests {
    use crate::Device;
    use crate::testing::{host, llama};

    #[test]
    fn it_follows_the_bytes_that_a_pass_has_read() {
        let host = host(Device::Cpu);
        let (program, loading) = (llama(&host).0.model.program, &host.loading);
        host.install(|| program.fingerprint());
        let said = loading.during("reading it".into(), &program, || {
            let before = loading.describe();
            host.install(|| program.fingerprint());
            [before, loading.describe()].map(Option::unwrap)
        });
        assert!(said == ["reading it", "reading it, 100%"] && loading.describe().is_none(), "{said:?}");
    }
}
