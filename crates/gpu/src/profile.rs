//! Times each launch of a step by the device's own clock.

use dewar_program::{Step, StepError};
use wgpu::{BufferUsages, Features};

use crate::plan::Work;
use crate::{Gpu, submits};

pub struct LaunchTime {
    pub shader: &'static str,
    pub seconds: f64,
    pub work: Work,
}

impl Gpu {
    /// Runs a step, with a pass and a submission for each launch. `None` if the device has no timestamps.
    pub fn profile(&mut self, step: Step) -> Result<Option<Vec<LaunchTime>>, StepError> {
        if !self.device.device.features().contains(Features::TIMESTAMP_QUERY) {
            return Ok(None);
        }
        let (encoder, counts) = self.begin(0, step, &[], 0)?;
        let (device, loaded) = (&self.device, self.loaded.as_ref().expect("the step has begun"));
        device.submit(encoder)?;
        let list = loaded.list(0, false);
        let submits = submits::cut(list.iter().map(|bound| &bound.dispatch), &counts, device.pace.most_work());
        let pieces: Vec<_> = submits.into_iter().flatten().collect();

        let options = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: 2 };
        let (query_set, size) = (device.device.create_query_set(&options), 2 * size_of::<u64>());
        let resolved = device.buffer(size, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?;
        let staging = device.staging(size * pieces.len())?;
        for (index, piece) in pieces.iter().enumerate() {
            let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
                query_set: &query_set,
                beginning_of_pass_write_index: Some(0),
                end_of_pass_write_index: Some(1),
            });
            let mut encoder = device.encoder();
            let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
            list[piece.dispatch].record(device, &mut pass, piece);
            drop(pass);
            encoder.resolve_query_set(&query_set, 0..2, &resolved, 0);
            encoder.copy_buffer_to_buffer(&resolved, 0, &staging, (index * size) as u64, size as u64);
            device.submit(encoder)?;
        }
        let ticks: Vec<[u64; 2]> = device.read(&staging, size * pieces.len(), bytemuck::pod_collect_to_vec)?;
        let seconds_per_tick = f64::from(device.queue.get_timestamp_period()) / 1e9;
        let time = |(piece, [start, end]): (&submits::Piece, [u64; 2])| LaunchTime {
            shader: list[piece.dispatch].dispatch.launches[piece.launch].shader.name(),
            seconds: end.saturating_sub(start) as f64 * seconds_per_tick,
            work: piece.work,
        };
        Ok(Some(pieces.iter().zip(ticks).map(time).collect()))
    }
}
