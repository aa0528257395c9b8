//! An opened wgpu device: its buffers and pipelines.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use dewar_program::StepError;
use wgpu::{Buffer, BufferUsages, CommandEncoder, ComputePipeline, Features};

use super::adapter::{Adapter, FOR_COOPERATIVE_MATRICES};
use crate::health::{Health, failed};
use crate::shader::{Shader, files};
use crate::traits::{Method, Traits};
use crate::tuning::Tuning;

/// A software renderer can take minutes over a step. A real GPU's driver gives up long before.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// What the largest workgroups need. Every desktop GPU of the last ten years has it.
const WORKGROUP_THREADS: u32 = 512;
const WORKGROUP_BYTES: u32 = 32 << 10;

/// Whether shaders write each of a dispatch's buffers.
const WRITTEN: [bool; 5] = [false, false, true, false, true];

pub struct Device {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub health: Arc<Health>,
    layout: wgpu::BindGroupLayout,
    /// Bound where a shader needs nothing.
    blanks: Vec<Buffer>,
    pipelines: Mutex<HashMap<Shader, ComputePipeline>>,
}

impl Device {
    pub fn open(adapter: &Adapter, method: Method, health: Arc<Health>) -> Result<(Self, Traits), StepError> {
        let is_cooperative = method == Method::Cooperative;
        let (mut options, limits) = (wgpu::DeviceDescriptor::default(), adapter.0.limits());
        if limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x) < WORKGROUP_THREADS
            || limits.max_compute_workgroup_storage_size < WORKGROUP_BYTES
        {
            return Err(failed("its workgroups have fewer than 512 threads or less than 32 KiB"));
        }
        options.required_limits = limits.clone();
        options.required_features = Features::IMMEDIATES | adapter.0.features() & Features::TIMESTAMP_QUERY;
        // Larger buffers then get memory of their own, and strand none.
        options.memory_hints = wgpu::MemoryHints::Manual { suballocated_device_memory_block_size: 4 << 20..4 << 20 };
        if is_cooperative {
            options.required_features |= FOR_COOPERATIVE_MATRICES;
            // SAFETY: the one shader that uses the feature keeps to its rules: whole subgroups take part, and tiles
            // lie within their arrays.
            options.experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
        }
        let (device, queue) = pollster::block_on(adapter.0.request_device(&options)).map_err(failed)?;
        let (on_error, on_loss) = (health.clone(), health.clone());
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| _ = on_error.fail(error)));
        device.set_device_lost_callback(move |_, why| _ = on_loss.fail(format!("the device was lost. {why}")));

        let entry = |(binding, is_written): (u32, bool)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: !is_written },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let entries: Vec<_> = (0..).zip(WRITTEN).map(entry).collect();
        // Shaders count words in 32 bits, and some drivers count bytes so.
        let largest_buffer = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(u32::MAX.into());
        // Metal has no packed dot product, and its integer multiplies take four times as long as FMAs.
        let tuning = Tuning { float_dots: adapter.0.get_info().backend == wgpu::Backend::Metal, ..Tuning::default() };
        let mut this = Self {
            layout: device
                .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &entries }),
            blanks: Vec::new(),
            pipelines: Mutex::default(),
            device,
            queue,
            health,
        };
        this.blanks = WRITTEN.iter().map(|_| this.storage(0)).collect::<Result<_, _>>()?;
        let subgroup_width = if is_cooperative { this.measure_subgroup()? } else { 0 };
        Ok((this, Traits { method, subgroup_width, largest_buffer: largest_buffer as usize, tuning }))
    }

    pub fn subgroup_shader() -> Shader {
        Shader::new(files!("scalars", "subgroup_width"))
    }

    fn measure_subgroup(&self) -> Result<usize, StepError> {
        let (width, staging, mut encoder) = (self.storage(4)?, self.staging(4)?, self.encoder());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&self.pipeline(&Self::subgroup_shader()));
        pass.set_bind_group(0, &self.bind([None, None, Some(&width), None, None]), &[]);
        pass.dispatch_workgroups(1, 1, 1);
        drop(pass);
        encoder.copy_buffer_to_buffer(&width, 0, &staging, 0, 4);
        self.submit(encoder)?;
        self.read(&staging, 4, |bytes| bytemuck::pod_read_unaligned::<u32>(bytes) as usize)
    }

    pub fn buffer(&self, size: usize, usage: BufferUsages) -> Result<Buffer, StepError> {
        let scope = self.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let padded = size.max(1).next_multiple_of(16) as u64;
        let options = wgpu::BufferDescriptor { label: None, size: padded, usage, mapped_at_creation: false };
        let buffer = self.device.create_buffer(&options);
        match pollster::block_on(scope.pop()) {
            Some(_) => Err(self.health.run_out(size)),
            None => self.health.check().map(|()| buffer),
        }
    }

    /// A zeroed storage buffer.
    pub fn storage(&self, size: usize) -> Result<Buffer, StepError> {
        self.buffer(size, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST)
    }

    /// A staging buffer for `read`.
    pub fn staging(&self, size: usize) -> Result<Buffer, StepError> {
        self.buffer(size, BufferUsages::MAP_READ | BufferUsages::COPY_DST)
    }

    pub fn pipeline(&self, shader: &Shader) -> ComputePipeline {
        let pipelines = || self.pipelines.lock().expect("no holder panics");
        if let Some(known) = pipelines().get(shader) {
            return known.clone();
        }
        let (label, source) = (Some(shader.name()), wgpu::ShaderSource::Wgsl(shader.source().into()));
        // A counter in each loop would keep drivers from unrolling it.
        let checks = wgpu::ShaderRuntimeChecks { force_loop_bounding: false, ..wgpu::ShaderRuntimeChecks::checked() };
        // SAFETY: every loop in the shaders counts to a bound.
        let module =
            unsafe { self.device.create_shader_module_trusted(wgpu::ShaderModuleDescriptor { label, source }, checks) };
        let layout = self.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label: None,
            bind_group_layouts: &[Some(&self.layout)],
            immediate_size: 4,
        });
        let pipeline = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&layout),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        pipelines().insert(shader.clone(), pipeline.clone());
        pipeline
    }

    pub fn bind(&self, buffers: [Option<&Buffer>; 5]) -> wgpu::BindGroup {
        let buffers = buffers.into_iter().zip(&self.blanks).map(|(buffer, blank)| buffer.unwrap_or(blank));
        let entries: Vec<_> = (0..)
            .zip(buffers)
            .map(|(binding, buffer)| wgpu::BindGroupEntry { binding, resource: buffer.as_entire_binding() })
            .collect();
        self.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &self.layout,
            entries: &entries,
        })
    }

    pub fn encoder(&self) -> CommandEncoder {
        self.device.create_command_encoder(&Default::default())
    }

    pub fn submit(&self, encoder: CommandEncoder) -> Result<(), StepError> {
        self.queue.submit([encoder.finish()]);
        self.health.check()
    }

    /// Blocks until all writes and submissions are done, and the memory that they held is free.
    pub fn finish(&self) -> Result<(), StepError> {
        self.queue.submit([]);
        self.wait()
    }

    fn wait(&self) -> Result<(), StepError> {
        let poll = || self.device.poll(wgpu::PollType::Wait { submission_index: None, timeout: Some(LONGEST_WAIT) });
        // wgpu panics if the device is lost meanwhile.
        match catch_unwind(AssertUnwindSafe(poll)) {
            Ok(Ok(_)) => {}
            Ok(Err(cause)) => _ = self.health.fail(cause),
            Err(_) => _ = self.health.fail("the device was lost"),
        }
        self.health.check()
    }

    /// Waits for the first `size` bytes of a staging buffer.
    pub fn read<T>(&self, staging: &Buffer, size: usize, take: impl FnOnce(&[u8]) -> T) -> Result<T, StepError> {
        let (sender, receiver) = mpsc::channel();
        staging.map_async(wgpu::MapMode::Read, ..size as u64, move |result| _ = sender.send(result));
        self.wait()?;
        receiver.recv_timeout(LONGEST_WAIT).map_err(failed)?.map_err(failed)?;
        let taken = staging.get_mapped_range(..size as u64).map(|bytes| take(&bytes));
        staging.unmap();
        taken.map_err(failed)
    }
}
