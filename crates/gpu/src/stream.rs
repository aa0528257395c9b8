//! All that an executor asks of wgpu or of CUDA: memory, and work that runs in the order in which it was given.

use std::any::Any;

use dewar_program::StepError;

use crate::kernel::Kernel;

/// Something that a stream made, and that only it can use.
pub struct Handle(Box<dyn Any + Send + Sync>);

impl Handle {
    pub fn new(own: impl Any + Send + Sync) -> Self {
        Self(Box::new(own))
    }

    pub fn get<T: Any>(&self) -> &T {
        self.0.downcast_ref().expect("a handle goes back to the stream that made it")
    }
}

pub struct Buffer {
    pub handle: Handle,
    pub size: usize,
}

impl Buffer {
    pub fn span(&self, offset: usize, size: usize) -> Span<'_> {
        assert!(offset + size <= self.size, "a span lies within its buffer");
        Span { buffer: &self.handle, offset, size }
    }
}

/// Some bytes of a buffer.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    pub buffer: &'a Handle,
    pub offset: usize,
    pub size: usize,
}

/// The buffers of a dispatch: its parameters, the step's tables, the values, weights, and state.
pub type Bindings<'a> = [Option<&'a Buffer>; 5];

/// A kernel's workgroups from `first_y` on.
pub struct Call<'a> {
    pub kernel: &'a Handle,
    pub bindings: &'a Handle,
    pub grid: [usize; 3],
    /// `None` for a kernel that is never cut.
    pub first_y: Option<usize>,
}

/// Waits for bytes that were asked for earlier.
pub type PendingRead = Box<dyn FnOnce() -> Result<Vec<u8>, StepError> + Send>;

/// A failure stays with the device, so a call that returns nothing leaves it to a later one to report.
pub trait Stream: Send + Sync {
    /// Zeroed, and padded to a multiple of 16 bytes.
    fn allocate(&self, size: usize) -> Result<Buffer, StepError>;
    /// Gives the memory back at once, though bindings may still name it.
    fn free(&self, buffer: Buffer);
    fn write(&self, to: Span, bytes: &[u8]);
    fn clear(&self, span: Span);
    /// Between two buffers.
    fn copy(&self, from: Span, to: Span);

    fn compile(&self, kernel: &Kernel) -> Handle;
    /// `params` are what the first buffer holds.
    fn bind(&self, buffers: Bindings, params: &[u32]) -> Handle;
    /// They make one submission. Earlier ones start now, if they have not.
    fn launch(&self, calls: &[Call]);
    /// Runs the calls, and returns each one's seconds by the device's clock, if it has one.
    fn time(&self, calls: &[Call]) -> Result<Option<Vec<f64>>, StepError>;

    /// Starts all work that has not started.
    fn submit(&self) -> Result<(), StepError>;
    /// Blocks until all work is done, and the memory that it held is free.
    fn finish(&self) -> Result<(), StepError>;
    /// Waits, and gives `take` the spans' bytes one after another. The staging buffer is kept for the next read.
    fn read(&self, spans: &[Span], take: &mut dyn FnMut(&[u8])) -> Result<(), StepError>;
    /// The spans' bytes as they are now.
    fn read_later(&self, spans: &[Span]) -> Result<PendingRead, StepError>;
    fn release_staging(&self);
}
