//! The card's memory, and the pinned memory through which it is written and read.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdeviceptr, CUresult};
use dewar_program::StepError;

use super::card::{Raw, written};
use super::queue::Queue;
use crate::stream::Span;

const UPLOAD_BYTES: usize = 8 << 20;

fn refusal(queue: &Queue, size: usize, error: CUresult) -> StepError {
    if error == CUresult::CUDA_ERROR_OUT_OF_MEMORY { queue.health.run_out(size) } else { queue.fail(error) }
}

pub struct Allocation {
    queue: Arc<Queue>,
    pub start: CUdeviceptr,
}

impl Allocation {
    /// It is not cleared. The size must not be zero.
    pub fn new(queue: &Arc<Queue>, size: usize) -> Result<Self, StepError> {
        // SAFETY: the pointer is to a live value.
        let start = written(0, |out| queue.attempt(|| unsafe { sys::cuMemAlloc_v2(out, size) }));
        Ok(Self { start: start.map_err(|error| refusal(queue, size, error))?, queue: queue.clone() })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let _ = self.queue.wait();
        // SAFETY: only its queue used it, and that is idle.
        self.queue.attempt(|| unsafe { sys::cuMemFree_v2(self.start) });
    }
}

pub fn address(span: Span) -> CUdeviceptr {
    span.buffer.get::<Allocation>().start + span.offset as u64
}

/// Only copies to and from page-locked memory are sure to be asynchronous.
pub struct Pinned {
    queue: Arc<Queue>,
    start: Raw<u8>,
    pub size: usize,
}

impl Pinned {
    pub fn new(queue: &Arc<Queue>, size: usize) -> Result<Self, StepError> {
        // SAFETY: the pointer is to a live value.
        let start = written(null_mut(), |out| queue.attempt(|| unsafe { sys::cuMemAllocHost_v2(out, size.max(1)) }));
        Ok(Self { start: Raw(start.map_err(|error| refusal(queue, size, error))?.cast()), queue: queue.clone(), size })
    }

    /// Waits for the spans' bytes, one after another.
    pub fn download(&mut self, spans: &[Span]) -> Result<&[u8], StepError> {
        let mut filled = 0;
        for &span in spans.iter().filter(|span| span.size > 0) {
            assert!(filled + span.size <= self.size, "the spans fit");
            // SAFETY: both ranges lie within their memory, which is freed only after a wait.
            self.queue.enqueue(|stream| unsafe {
                sys::cuMemcpyDtoHAsync_v2(self.start.0.add(filled).cast(), address(span), span.size, stream)
            });
            filled += span.size;
        }
        self.queue.wait()?;
        // SAFETY: the copies have written these bytes, and no other can start while they are borrowed.
        Ok(unsafe { std::slice::from_raw_parts(self.start.0, filled) })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _ = self.queue.wait();
        // SAFETY: only its queue used it, and that is idle.
        self.queue.attempt(|| unsafe { sys::cuMemFreeHost(self.start.0.cast()) });
    }
}

/// Writes fill a pinned buffer from its start. It waits for the queue only when that is full.
pub struct Uploader {
    pinned: Pinned,
    used: usize,
}

impl Uploader {
    pub fn new(queue: &Arc<Queue>) -> Result<Self, StepError> {
        Ok(Self { pinned: Pinned::new(queue, UPLOAD_BYTES)?, used: 0 })
    }

    pub fn write(&mut self, to: Span, bytes: &[u8]) {
        assert_eq!(to.size, bytes.len(), "the bytes fill their span");
        for (at, chunk) in (address(to)..).step_by(UPLOAD_BYTES).zip(bytes.chunks(UPLOAD_BYTES)) {
            if self.used + chunk.len() > UPLOAD_BYTES {
                let Ok(()) = self.pinned.queue.wait() else { return };
                self.used = 0;
            }
            // SAFETY: no copy in flight reads beyond `used`, and both ranges lie within their memory.
            self.pinned.queue.enqueue(|stream| unsafe {
                let staged = self.pinned.start.0.add(self.used);
                staged.copy_from_nonoverlapping(chunk.as_ptr(), chunk.len());
                sys::cuMemcpyHtoDAsync_v2(at, staged.cast(), chunk.len(), stream)
            });
            self.used += chunk.len();
        }
    }
}
