//! A completion fence for readbacks. On Metal, wgpu does not report a failed command buffer. So each compute pass ends
//! by incrementing a counter, which is read back with the data and compared with the number of passes issued.

use std::sync::atomic::{AtomicU32, Ordering};

use dewar_program::StepError;
use wgpu::{BindGroup, Buffer, CommandEncoder, ComputePass, ComputePipeline};

use super::Device;
use crate::shader::{Shader, files};

pub struct Fence {
    counter: Buffer,
    pipeline: ComputePipeline,
    bindings: BindGroup,
    issued: AtomicU32,
}

/// A pending copy to a staging buffer, and the counter value that must follow its bytes.
pub struct Readback {
    size: usize,
    count: u32,
}

impl Fence {
    /// What a staging buffer needs beyond its contents.
    pub const SIZE: usize = 4;

    pub fn shader() -> Shader {
        Shader::new(files!("scalars", "fence"))
    }

    pub fn new(device: &Device) -> Result<Self, StepError> {
        let counter = device.storage(Self::SIZE)?;
        let bindings = device.bind([None, None, Some(&counter), None, None]);
        Ok(Self { counter, pipeline: device.pipeline(&Self::shader()), bindings, issued: AtomicU32::new(0) })
    }

    /// Ends the compute pass with an increment of the counter. The caller must submit the pass.
    pub fn signal(&self, pass: &mut ComputePass) {
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bindings, &[]);
        pass.dispatch_workgroups(1, 1, 1);
        self.issued.fetch_add(1, Ordering::Relaxed);
    }

    /// Puts the count after the `size` bytes that were just copied to `staging`.
    pub fn begin_readback(&self, encoder: &mut CommandEncoder, staging: &Buffer, size: usize) -> Readback {
        encoder.copy_buffer_to_buffer(&self.counter, 0, staging, size as u64, Self::SIZE as u64);
        Readback { size, count: self.issued.load(Ordering::Relaxed) }
    }
}

impl Readback {
    /// Waits for the bytes.
    pub fn wait<T>(&self, device: &Device, staging: &Buffer, take: impl FnOnce(&[u8]) -> T) -> Result<T, StepError> {
        let taken = device.read(staging, self.size + Fence::SIZE, |bytes| {
            let (contents, count) = bytes.split_at(self.size);
            (count == self.count.to_ne_bytes()).then(|| take(contents))
        });
        taken?.ok_or_else(|| device.health.fail("it left some of its work undone"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::traits::Method;
    use crate::webgpu::Adapter;

    #[test]
    #[ignore = "needs a GPU"]
    fn a_pass_that_never_ran_fails_the_device() {
        let device = Device::open(&Adapter::all()[0], Method::Integer, Default::default()).unwrap().0;
        let (fence, staging) = (Fence::new(&device).unwrap(), device.staging(Fence::SIZE).unwrap());
        let read_back = |is_run: bool| {
            let (mut work, mut copy) = (device.encoder(), device.encoder());
            fence.signal(&mut work.begin_compute_pass(&Default::default()));
            let readback = fence.begin_readback(&mut copy, &staging, 0);
            is_run.then_some(work).into_iter().chain([copy]).try_for_each(|encoder| device.submit(encoder))?;
            readback.wait(&device, &staging, |_| ())
        };
        assert!(read_back(true).is_ok() && read_back(true).is_ok());
        assert!(read_back(false).is_err() && device.health.check().unwrap_err().to_string().contains("undone"));
    }
}
