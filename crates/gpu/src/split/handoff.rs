//! Runs one feed-forward block on both devices.

use std::time::Duration;

use dewar_program::StepError;

use super::worker::{Work, Worker};
use crate::loaded::{self, Loaded};
use crate::plan::{SplitPlan, Var};
use crate::tables::{Counts, LEAD_AT};

/// The second device's rows and time, or why it must stop.
pub type Outcome = Result<(Vec<f32>, Duration), String>;

pub struct Handoff<'a> {
    pub loaded: &'a Loaded,
    pub split_plan: &'a SplitPlan,
    counts: Counts,
}

impl<'a> Handoff<'a> {
    /// The step's tables are on the device.
    pub fn new(loaded: &'a Loaded, counts: Counts) -> Self {
        Self { loaded, split_plan: loaded.plans[0].split_plan.as_ref().expect("a split was planned"), counts }
    }

    fn start(&self, var: Var) -> usize {
        self.loaded.plans[0].starts[var.id] + var.offset
    }

    /// Sets how many channels the second device takes.
    pub fn offload(&mut self, channels: usize) {
        self.counts.split_channels = channels;
        let lead = (self.split_plan.shape.inner - channels) as u32;
        self.loaded.stream.write(self.loaded.tables.span(4 * LEAD_AT, 4), &lead.to_ne_bytes());
    }

    pub fn run(
        &mut self,
        dispatches: impl std::slice::SliceIndex<[loaded::BoundDispatch], Output = [loaded::BoundDispatch]>,
    ) {
        self.loaded.launch(&self.loaded.list(0, false)[dispatches], &self.counts);
    }

    pub fn run_layer(&mut self, layer: usize) {
        self.run(self.split_plan.layers[layer].dispatches.clone());
    }

    pub fn stage(&mut self, layer: usize) {
        self.loaded.launch(&self.loaded.split_lists[layer][0], &self.counts);
    }

    pub fn write(&self, var: Var, rows: &[f32]) {
        assert_eq!(var.stride, var.width, "a block's input and result are whole rows");
        self.loaded.write(self.start(var), rows);
    }

    /// Waits for a value's rows and for `staged_size` bytes of the staged weights.
    pub fn read(&mut self, var: Var, staged_size: usize) -> Result<(Vec<f32>, Vec<u32>), StepError> {
        assert_eq!(var.stride, var.width, "a block's input and result are whole rows");
        let size = 4 * self.counts.rows[0] * var.width;
        let runs = [(self.start(var), size), (self.start(self.split_plan.staged), staged_size)];
        self.loaded.read(&runs, |bytes| {
            (bytemuck::pod_collect_to_vec(&bytes[..size]), bytemuck::pod_collect_to_vec(&bytes[size..]))
        })
    }

    /// The layer has been staged. The `next` one is staged while the second device works.
    pub fn split(&mut self, layer: usize, next: Option<usize>, worker: &mut Worker) -> Result<Outcome, StepError> {
        let (shape, channels) = (self.split_plan.shape, self.counts.split_channels);
        let (input, staged) = self.read(self.split_plan.layers[layer].input, shape.staged_size(channels))?;
        worker.send(Work { shape, channels, staged, input });
        self.run_layer(layer);
        next.into_iter().for_each(|next| self.stage(next));
        let (submitted, outcome) = (self.loaded.stream.submit(), worker.receive());
        if let Ok((rows, _)) = &outcome {
            self.write(self.split_plan.result, rows);
            self.loaded.launch(&self.loaded.split_lists[layer][1], &self.counts);
        }
        submitted.map(|()| outcome)
    }
}
