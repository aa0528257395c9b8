//! Compiled plans on the device: their weights, pipelines and bindings. None is made anew for a step.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use dewar_program::StepError;
use rayon::prelude::*;
use wgpu::{BindGroup, Buffer, CommandEncoder, ComputePass, ComputePipeline};

use crate::Device;
use crate::fence::Fence;
use crate::plan::{Compiled, Dispatch, Plan};
use crate::state::State;
use crate::submits::{self, Piece};
use crate::tables::Counts;

pub struct BoundDispatch {
    pub dispatch: Dispatch,
    pipelines: Vec<OnceLock<ComputePipeline>>,
    params: Buffer,
    bindings: Option<BindGroup>,
}

impl BoundDispatch {
    pub fn record(&self, device: &Device, pass: &mut ComputePass, piece: &Piece) {
        let (launch, [x, y, z]) = (&self.dispatch.launches[piece.launch], piece.grid.map(|count| count as u32));
        pass.set_pipeline(self.pipelines[piece.launch].get_or_init(|| device.pipeline(&launch.shader)));
        pass.set_bind_group(0, self.bindings.as_ref().expect("`begin` comes first"), &[]);
        if launch.work.is_some() {
            pass.set_immediates(0, &(piece.first_y as u32).to_ne_bytes());
        }
        pass.dispatch_workgroups(x, y, z);
    }
}

pub struct Loaded {
    /// Without their dispatches, which are in `lists`.
    pub plans: Vec<Plan>,
    /// For each plan, those of a step and those of a commit.
    lists: Vec<[Vec<BoundDispatch>; 2]>,
    /// As `SplitPlan::extras`.
    pub split_lists: Vec<[Vec<BoundDispatch>; 2]>,
    banks: Vec<Buffer>,
    pub values: Buffer,
    pub tables: Buffer,
    output: Buffer,
    fence: Arc<Fence>,
    /// The `State::generation` that the bind groups were made for.
    generation: Option<u64>,
}

impl Loaded {
    pub fn new(device: &Device, compiled: Compiled, output_size: usize, fence: Arc<Fence>) -> Result<Self, StepError> {
        let Compiled { mut plans, banks, .. } = compiled;
        let values = device.storage(4 * plans.iter().map(|plan| plan.len).max().unwrap_or(0))?;
        // Poisons the buffer with NaN and 1e36, so that a dispatch which reads unwritten values fails its test.
        #[cfg(debug_assertions)]
        device.queue.write_buffer(
            &values,
            0,
            &0x7B7B_7B7B_FFFF_FFFF_u64.to_ne_bytes().repeat(values.size() as usize / 8),
        );
        let (mut lists, mut split_lists) = (Vec::new(), Vec::new());
        for Plan { dispatches, commit, split_plan, starts, .. } in &mut plans {
            let bound = |mut dispatch: Dispatch| {
                let words = std::mem::take(&mut dispatch.params).resolve(starts);
                let params = device.storage(4 * words.len())?;
                device.queue.write_buffer(&params, 0, bytemuck::cast_slice(&words));
                let pipelines = dispatch.launches.iter().map(|_| OnceLock::new()).collect();
                Ok(BoundDispatch { dispatch, pipelines, params, bindings: None })
            };
            let all = |list: &mut Vec<Dispatch>| list.drain(..).map(bound).collect::<Result<Vec<_>, StepError>>();
            lists.push([all(dispatches)?, all(commit)?]);
            for [restage, add] in split_plan.iter_mut().flat_map(|split_plan| &mut split_plan.extras) {
                split_lists.push([all(restage)?, all(add)?]);
            }
        }
        let (tables, output) = (device.storage(1 << 16)?, device.staging(output_size + Fence::SIZE)?);
        Ok(Self {
            plans,
            lists,
            split_lists,
            banks: banks.upload(device)?,
            values,
            tables,
            output,
            fence,
            generation: None,
        })
    }

    /// Compiles all pipelines now. Otherwise each is compiled when a step first needs it.
    pub fn make_pipelines(&self, device: &Device) {
        let all = self.lists.iter().chain(&self.split_lists).flatten().flatten();
        let shaders: HashSet<_> = all.flat_map(|bound| &bound.dispatch.launches).map(|launch| &launch.shader).collect();
        shaders.into_par_iter().for_each(|shader| _ = device.pipeline(shader));
    }

    /// Uploads a step's tables. The bindings are made again only if those or the state have outgrown their buffers.
    pub fn begin(&mut self, device: &Device, state: &State, tables: &[u32]) -> Result<(), StepError> {
        if size_of_val(tables) as u64 > self.tables.size() {
            (self.tables, self.generation) = (device.storage(2 * size_of_val(tables))?, None);
        }
        device.queue.write_buffer(&self.tables, 0, bytemuck::cast_slice(tables));
        if self.generation.replace(state.generation) != Some(state.generation) {
            for BoundDispatch { dispatch, params, bindings, .. } in
                self.lists.iter_mut().chain(&mut self.split_lists).flatten().flatten()
            {
                let (bank, state) =
                    (dispatch.bank.map(|bank| &self.banks[bank]), dispatch.state.map(|part| state.buffer(part)));
                *bindings = Some(device.bind([Some(params), Some(&self.tables), Some(&self.values), bank, state]));
            }
        }
        Ok(())
    }

    pub fn list(&self, plan: usize, is_commit: bool) -> &[BoundDispatch] {
        &self.lists[plan][usize::from(is_commit)]
    }

    /// Returns the counted work. All but the last of it is submitted, without waiting. wgpu puts a barrier between
    /// dispatches that share a written buffer, as all of these do.
    pub fn encode(
        &self,
        device: &Device,
        encoder: &mut CommandEncoder,
        list: &[BoundDispatch],
        counts: &Counts,
    ) -> usize {
        let submits = submits::cut(list.iter().map(|bound| &bound.dispatch), counts, device.pace.most_work());
        for (index, pieces) in submits.iter().enumerate() {
            if index > 0 {
                // A failure stays with the device, so the last submission reports it.
                let _ = device.submit(std::mem::replace(encoder, device.encoder()));
            }
            let mut pass = encoder.begin_compute_pass(&Default::default());
            pieces.iter().for_each(|piece| list[piece.dispatch].record(device, &mut pass, piece));
            self.fence.signal(&mut pass);
        }
        submits.iter().flatten().map(|piece| piece.work.total()).sum()
    }

    /// Submits, and reads back some ranges of the values, concatenated. Each range is its first word and its size in
    /// bytes.
    pub fn read<T>(
        &self,
        device: &Device,
        mut encoder: CommandEncoder,
        runs: &[(usize, usize)],
        take: impl FnOnce(&[u8]) -> T,
    ) -> Result<T, StepError> {
        let mut total = 0;
        for &(start, size) in runs.iter().filter(|run| run.1 > 0) {
            encoder.copy_buffer_to_buffer(&self.values, 4 * start as u64, &self.output, total as u64, size as u64);
            total += size;
        }
        let readback = self.fence.begin_readback(&mut encoder, &self.output, total);
        device.submit(encoder)?;
        readback.wait(device, &self.output, take)
    }
}
