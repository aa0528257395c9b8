//! A stream on CUDA.

use std::ptr::null_mut;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys;
use dewar_program::StepError;

use super::call::{self, Bound, Function};
use super::card::{Module, Raw};
use super::graphs::Graphs;
use super::memory::{Allocation, Pinned, Uploader, address};
use super::queue::Queue;
use crate::health::Health;
use crate::kernel::Kernel;
use crate::stream::{Bindings, Buffer, Call, Handle, PendingRead, Span, Stream};

pub struct CudaStream {
    queue: Arc<Queue>,
    uploader: Mutex<Uploader>,
    staging: Mutex<Option<Pinned>>,
    graphs: Mutex<Graphs>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl CudaStream {
    pub fn new(module: Arc<Module>, health: Arc<Health>) -> Result<Self, StepError> {
        let queue = Arc::new(Queue::new(module, health)?);
        Ok(Self { uploader: Uploader::new(&queue)?.into(), staging: Mutex::default(), graphs: Mutex::default(), queue })
    }
}

impl Stream for CudaStream {
    fn allocate(&self, size: usize) -> Result<Buffer, StepError> {
        let size = size.max(1).next_multiple_of(16);
        let buffer = Buffer { handle: Handle::new(Allocation::new(&self.queue, size)?), size };
        self.clear(buffer.span(0, size));
        self.submit().map(|()| buffer)
    }

    fn free(&self, buffer: Buffer) {
        drop(buffer);
    }

    fn write(&self, to: Span, bytes: &[u8]) {
        lock(&self.uploader).write(to, bytes);
    }

    fn clear(&self, span: Span) {
        // SAFETY: a span lies within its memory, which is freed only after a wait.
        self.queue.enqueue(|stream| unsafe { sys::cuMemsetD8Async(address(span), 0, span.size, stream) });
    }

    fn copy(&self, from: Span, to: Span) {
        assert_eq!(from.size, to.size, "a copy fills its target");
        if from.size > 0 {
            // SAFETY: as for `clear`. They are of two buffers, so they do not overlap.
            self.queue
                .enqueue(|stream| unsafe { sys::cuMemcpyDtoDAsync_v2(address(to), address(from), to.size, stream) });
        }
    }

    fn compile(&self, kernel: &Kernel) -> Handle {
        let &Kernel::Cuda(kernel) = kernel else { unreachable!("a plan is for its device's method") };
        // After a failure nothing is launched, so the handle is not needed.
        let handle = self.queue.module.function(kernel.name).map_err(|error| self.queue.fail(error));
        let handle = handle.unwrap_or(null_mut());
        // Beyond 48 KiB, static memory included, it must be asked for. A kernel that has any dynamic memory always has
        // the same, so no other plan lowers it again.
        if kernel.shared_bytes > 0 {
            let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function is of the queue's module.
            self.queue.enqueue(|_| unsafe { sys::cuFuncSetAttribute(handle, attribute, kernel.shared_bytes as i32) });
        }
        Handle::new(Function { handle: Raw(handle), kernel })
    }

    fn bind(&self, buffers: Bindings, params: &[u32]) -> Handle {
        Handle::new(Bound::new(buffers, params))
    }

    fn launch(&self, calls: &[Call]) {
        if self.submit().is_ok() {
            lock(&self.graphs).launch(&self.queue, calls);
        }
    }

    /// An event stands before, between and after the calls.
    fn time(&self, calls: &[Call]) -> Result<Option<Vec<f64>>, StepError> {
        let (queue, mut events) = (&self.queue, vec![null_mut(); calls.len() + 1]);
        for event in &mut events {
            // SAFETY: the pointer is to a live value.
            queue.enqueue(|_| unsafe { sys::cuEventCreate(event, sys::CUevent_flags::CU_EVENT_DEFAULT as u32) });
        }
        for (index, &event) in events.iter().enumerate() {
            // SAFETY: the event was made, or else the device has failed and this does not run.
            queue.enqueue(|stream| unsafe { sys::cuEventRecord(event, stream) });
            calls.get(index).into_iter().for_each(|call| call::launch(queue, call));
        }
        let (finished, mut milliseconds) = (self.finish(), vec![0.0; calls.len()]);
        for (out, pair) in milliseconds.iter_mut().zip(events.windows(2)) {
            // SAFETY: both events have been reached, or else the device has failed and this does not run.
            queue.enqueue(|_| unsafe { sys::cuEventElapsedTime(out, pair[0], pair[1]) });
        }
        for event in events.into_iter().filter(|event| !event.is_null()) {
            // SAFETY: it was made, and is not used again.
            queue.attempt(|| unsafe { sys::cuEventDestroy_v2(event) });
        }
        finished.and(self.submit()).map(|()| Some(milliseconds.into_iter().map(|time| f64::from(time) / 1e3).collect()))
    }

    /// The driver starts work as it is given.
    fn submit(&self) -> Result<(), StepError> {
        self.queue.health.check()
    }

    fn finish(&self) -> Result<(), StepError> {
        self.queue.wait()
    }

    fn read(&self, spans: &[Span], take: &mut dyn FnMut(&[u8])) -> Result<(), StepError> {
        let (mut kept, size) = (lock(&self.staging), spans.iter().map(|span| span.size).sum());
        let staging = kept.take().filter(|staging| staging.size >= size);
        kept.insert(staging.map_or_else(|| Pinned::new(&self.queue, size), Ok)?).download(spans).map(take)
    }

    /// It reads at once, since pinning memory for each snapshot would take longer than the copy.
    fn read_later(&self, spans: &[Span]) -> Result<PendingRead, StepError> {
        let mut copy = Vec::new();
        self.read(spans, &mut |bytes| copy = bytes.to_vec())?;
        Ok(Box::new(|| Ok(copy)))
    }

    fn release_staging(&self) {
        (*lock(&self.staging), *lock(&self.graphs)) = Default::default();
    }
}
