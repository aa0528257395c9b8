//! A stream on wgpu. Commands gather in an encoder, which is submitted when something must follow it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dewar_program::StepError;
use wgpu::{BufferUsages, CommandEncoder, ComputePass, Features};

use super::Device;
use super::fence::{Fence, Readback};
use crate::health::failed;
use crate::kernel::Kernel;
use crate::stream::{Bindings, Buffer, Call, Handle, PendingRead, Span, Stream};

pub struct WgpuStream {
    device: Arc<Device>,
    largest_buffer: usize,
    fence: Fence,
    pending: Mutex<Option<CommandEncoder>>,
    staging: Mutex<Option<wgpu::Buffer>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn record(pass: &mut ComputePass, call: &Call) {
    pass.set_pipeline(call.kernel.get());
    pass.set_bind_group(0, call.bindings.get::<wgpu::BindGroup>(), &[]);
    if let Some(first_y) = call.first_y {
        pass.set_immediates(0, &(first_y as u32).to_ne_bytes());
    }
    let [x, y, z] = call.grid.map(|count| count as u32);
    pass.dispatch_workgroups(x, y, z);
}

fn staging_size(spans: &[Span]) -> usize {
    spans.iter().map(|span| span.size).sum::<usize>() + Fence::SIZE
}

impl WgpuStream {
    pub fn new(device: Arc<Device>, largest_buffer: usize) -> Result<Self, StepError> {
        let fence = Fence::new(&device)?;
        Ok(Self { device, largest_buffer, fence, pending: Mutex::default(), staging: Mutex::default() })
    }

    fn encode<T>(&self, commands: impl FnOnce(&mut CommandEncoder) -> T) -> T {
        commands(lock(&self.pending).get_or_insert_with(|| self.device.encoder()))
    }

    fn begin_readback(&self, spans: &[Span], staging: &wgpu::Buffer) -> Result<Readback, StepError> {
        let readback = self.encode(|encoder| {
            let mut total = 0;
            for &Span { buffer, offset, size } in spans.iter().filter(|span| span.size > 0) {
                encoder.copy_buffer_to_buffer(buffer.get(), offset as u64, staging, total as u64, size as u64);
                total += size;
            }
            self.fence.begin_readback(encoder, staging, total)
        });
        self.submit().map(|()| readback)
    }
}

impl Stream for WgpuStream {
    fn allocate(&self, size: usize) -> Result<Buffer, StepError> {
        let [needed, allowed] = [size.div_ceil(1 << 20), self.largest_buffer >> 20];
        if size > self.largest_buffer {
            return Err(failed(format!("the model needs a buffer of {needed} MiB, and it allows {allowed} MiB")));
        }
        self.device.storage(size).map(|buffer| Buffer { size: buffer.size() as usize, handle: Handle::new(buffer) })
    }

    fn free(&self, buffer: Buffer) {
        let _ = self.submit();
        buffer.handle.get::<wgpu::Buffer>().destroy();
    }

    /// A write takes effect at the start of the next submission, so earlier commands must go first.
    fn write(&self, to: Span, bytes: &[u8]) {
        let _ = self.submit();
        self.device.queue.write_buffer(to.buffer.get(), to.offset as u64, bytes);
    }

    fn clear(&self, Span { buffer, offset, size }: Span) {
        self.encode(|encoder| encoder.clear_buffer(buffer.get(), offset as u64, Some(size as u64)));
    }

    fn copy(&self, from: Span, to: Span) {
        let [source, target, size] = [from.offset, to.offset, from.size].map(|bytes| bytes as u64);
        self.encode(|encoder| encoder.copy_buffer_to_buffer(from.buffer.get(), source, to.buffer.get(), target, size));
    }

    fn compile(&self, kernel: &Kernel) -> Handle {
        let Kernel::Wgsl(shader) = kernel else { unreachable!("a plan is for its device's method") };
        Handle::new(self.device.pipeline(shader))
    }

    fn bind(&self, buffers: Bindings, _: &[u32]) -> Handle {
        Handle::new(self.device.bind(buffers.map(|buffer| buffer.map(|buffer| buffer.handle.get()))))
    }

    /// wgpu puts a barrier between dispatches that share a written buffer, as all of these do.
    fn launch(&self, calls: &[Call]) {
        let _ = self.submit();
        self.encode(|encoder| {
            let mut pass = encoder.begin_compute_pass(&Default::default());
            calls.iter().for_each(|call| record(&mut pass, call));
            self.fence.signal(&mut pass);
        });
    }

    /// Each call has a pass and a submission.
    fn time(&self, calls: &[Call]) -> Result<Option<Vec<f64>>, StepError> {
        let device = &self.device;
        if !device.device.features().contains(Features::TIMESTAMP_QUERY) {
            return Ok(None);
        }
        let options = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: 2 };
        let (query_set, size) = (device.device.create_query_set(&options), 2 * size_of::<u64>());
        let resolved = device.buffer(size, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?;
        let staging = device.staging(size * calls.len())?;
        for (index, call) in calls.iter().enumerate() {
            let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
                query_set: &query_set,
                beginning_of_pass_write_index: Some(0),
                end_of_pass_write_index: Some(1),
            });
            let options = wgpu::ComputePassDescriptor { label: None, timestamp_writes };
            self.encode(|encoder| {
                record(&mut encoder.begin_compute_pass(&options), call);
                encoder.resolve_query_set(&query_set, 0..2, &resolved, 0);
                encoder.copy_buffer_to_buffer(&resolved, 0, &staging, (index * size) as u64, size as u64);
            });
            self.submit()?;
        }
        let ticks: Vec<[u64; 2]> = device.read(&staging, size * calls.len(), bytemuck::pod_collect_to_vec)?;
        let seconds_per_tick = f64::from(device.queue.get_timestamp_period()) / 1e9;
        Ok(Some(ticks.into_iter().map(|[start, end]| end.saturating_sub(start) as f64 * seconds_per_tick).collect()))
    }

    fn submit(&self) -> Result<(), StepError> {
        lock(&self.pending).take().map_or_else(|| self.device.health.check(), |encoder| self.device.submit(encoder))
    }

    fn finish(&self) -> Result<(), StepError> {
        self.submit().and_then(|()| self.device.finish())
    }

    fn read(&self, spans: &[Span], take: &mut dyn FnMut(&[u8])) -> Result<(), StepError> {
        let (mut kept, size) = (lock(&self.staging), staging_size(spans));
        let staging = kept.take().filter(|staging| staging.size() >= size as u64);
        let staging = kept.insert(staging.map_or_else(|| self.device.staging(size), Ok)?);
        self.begin_readback(spans, staging)?.wait(&self.device, staging, take)
    }

    fn read_later(&self, spans: &[Span]) -> Result<PendingRead, StepError> {
        let (device, staging) = (self.device.clone(), self.device.staging(staging_size(spans))?);
        let readback = self.begin_readback(spans, &staging)?;
        Ok(Box::new(move || readback.wait(&device, &staging, <[u8]>::to_vec)))
    }

    fn release_staging(&self) {
        lock(&self.staging).take();
    }
}
