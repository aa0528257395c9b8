//! What all suites' reports share.

use dewar_runtime::{Host, LoadPlan, machine};
use serde::Serialize;

/// What was measured, and where.
#[derive(Serialize)]
pub struct Setting {
    model: String,
    cpu: String,
    device: String,
    threads: usize,
}

impl Setting {
    pub fn new(host: &Host, plan: &LoadPlan) -> Self {
        Self {
            model: plan.source.name.clone(),
            cpu: machine::cpu_name(),
            device: plan.placement.backend.info().name(),
            threads: host.threads(),
        }
    }
}

impl std::fmt::Display for Setting {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{} on {}, {}, {} threads", self.model, self.cpu, self.device, self.threads)
    }
}

pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.collect();
    values.sort_by(f64::total_cmp);
    Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
}
