//! A step that stops at its transfers, as a part of a pipeline does.

use std::time::Instant;

use dewar_program::{Part, Step, StepError};

use crate::loaded::Loaded;
use crate::plan::Var;
use crate::tables::Counts;
use crate::{Device, Gpu};

/// A step whose tables are on the device, and how far it has come.
pub struct Underway {
    pub counts: Counts,
    next_dispatch: usize,
    next_transfer: usize,
    /// The work that has been launched since the last wait, and when that began.
    work: usize,
    since: Instant,
}

impl Underway {
    pub fn new(counts: Counts) -> Self {
        Self { counts, next_dispatch: 0, next_transfer: 0, work: 0, since: Instant::now() }
    }

    /// Launches all that comes before the next transfer, or the end.
    pub fn launch(&mut self, loaded: &Loaded, plan: usize) {
        let list = loaded.list(plan, false);
        let end = loaded.plans[plan].transfers.get(self.next_transfer).map_or(list.len(), |next| next.before);
        if end > self.next_dispatch {
            self.work += loaded.launch(&list[self.next_dispatch..end], &self.counts);
            self.next_dispatch = end;
        }
    }

    pub fn has_waited(&mut self, device: &Device) {
        device.pace.observe(std::mem::take(&mut self.work), self.since.elapsed());
    }

    /// Launches up to the next transfer, and returns each of its values with the word where it starts.
    fn reach_transfer(&mut self, loaded: &Loaded) -> Vec<(Var, usize)> {
        // The other parts' time is not this device's.
        self.since = Instant::now();
        self.launch(loaded, 0);
        self.next_transfer += 1;
        let plan = &loaded.plans[0];
        plan.transfers[self.next_transfer - 1].vars.iter().map(|&var| (var, plan.starts[var.id])).collect()
    }
}

impl Gpu {
    fn resumed(&mut self) -> (&Loaded, &mut Underway) {
        self.loaded.as_ref().zip(self.underway.as_mut()).expect("the step has begun")
    }
}

impl Part for Gpu {
    fn begin(&mut self, step: Step, shortlisted: usize) -> Result<(), StepError> {
        self.underway = Some(Underway::new(self.upload(0, step, &[], shortlisted)?));
        Ok(())
    }

    fn send(&mut self, _: Step) -> Result<Vec<Vec<f32>>, StepError> {
        let (loaded, underway) = self.resumed();
        let (vars, counts) = (underway.reach_transfer(loaded), underway.counts.rows);
        let runs = Vec::from_iter(vars.iter().map(|&(var, start)| (start, 4 * var.extent(counts))));
        let sent = loaded.read(&runs, |mut bytes| {
            let unpadded = |&(var, _): &(Var, usize)| {
                let rows = bytes.split_off(..4 * var.extent(counts)).expect("it was read").chunks(4 * var.stride);
                bytemuck::pod_collect_to_vec(
                    &Vec::from_iter(rows.map(|row| &row[4 * var.offset..][..4 * var.width])).concat(),
                )
            };
            vars.iter().map(unpadded).collect()
        })?;
        underway.has_waited(&loaded.device);
        // What does not need the answer, such as a shared expert, runs beside the other part. It is not timed.
        underway.launch(loaded, 0);
        underway.work = 0;
        loaded.stream.submit().map(|()| sent)
    }

    fn receive(&mut self, _: Step, rows: &[f32]) -> Result<(), StepError> {
        let (loaded, underway) = self.resumed();
        let (var, start) = underway.reach_transfer(loaded)[0];
        let mut padded = vec![0.0; rows.len() / var.width * var.stride];
        padded
            .chunks_mut(var.stride)
            .zip(rows.chunks(var.width))
            .for_each(|(out, row)| out[..var.width].copy_from_slice(row));
        if !padded.is_empty() {
            loaded.write(start, &padded);
        }
        Ok(())
    }
}
