//! Whether a device has failed or run out of memory. All of its streams share this.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use dewar_program::StepError;

#[derive(Default)]
pub struct Health {
    /// The first failure. Nothing that the device holds can be trusted after it.
    failure: OnceLock<String>,
    has_run_out: AtomicBool,
}

pub fn failed(cause: impl ToString) -> StepError {
    StepError::Device(cause.to_string().split_whitespace().collect::<Vec<_>>().join(" "))
}

impl Health {
    pub fn check(&self) -> Result<(), StepError> {
        self.failure.get().map_or(Ok(()), |why| Err(failed(why)))
    }

    pub fn fail(&self, cause: impl ToString) -> StepError {
        failed(self.failure.get_or_init(|| cause.to_string()))
    }

    pub fn run_out(&self, size: usize) -> StepError {
        self.has_run_out.store(true, Ordering::Relaxed);
        StepError::OutOfMemory(size)
    }

    pub fn has_run_out(&self) -> bool {
        self.has_run_out.load(Ordering::Relaxed)
    }
}
