//! A CUDA stream's handle. Memory and graphs hold it, so that they can wait for its work before they go.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUresult, CUstream};
use dewar_program::StepError;

use super::card::{Module, Raw, checked, describe, written};
use crate::health::Health;

pub struct Queue {
    pub module: Arc<Module>,
    pub health: Arc<Health>,
    handle: Raw<sys::CUstream_st>,
}

impl Queue {
    pub fn new(module: Arc<Module>, health: Arc<Health>) -> Result<Self, StepError> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointer is to a live value.
        let handle = written(null_mut(), |out| module.context.call(|| unsafe { sys::cuStreamCreate(out, flags) }));
        Ok(Self { handle: Raw(handle.map_err(|error| health.fail(describe(error)))?), module, health })
    }

    /// For a call whose error the caller judges.
    pub fn attempt(&self, call: impl FnOnce() -> CUresult) -> CUresult {
        self.module.context.call(call)
    }

    pub fn fail(&self, error: CUresult) -> StepError {
        self.health.fail(describe(error))
    }

    /// Any error is the device's failure, after which no more work is given to it.
    pub fn enqueue(&self, call: impl FnOnce(CUstream) -> CUresult) {
        if self.health.check().is_ok() {
            let _ = checked(self.attempt(|| call(self.handle.0))).map_err(|error| self.fail(error));
        }
    }

    /// It waits even after a failure, since earlier work may still be using memory.
    pub fn wait(&self) -> Result<(), StepError> {
        // SAFETY: the stream lives as long as `self`.
        let result = self.attempt(|| unsafe { sys::cuStreamSynchronize(self.handle.0) });
        checked(result).map_err(|error| self.fail(error)).and_then(|()| self.health.check())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let _ = self.wait();
        // SAFETY: nothing else has the stream.
        self.attempt(|| unsafe { sys::cuStreamDestroy_v2(self.handle.0) });
    }
}
