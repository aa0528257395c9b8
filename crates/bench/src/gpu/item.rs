//! One item of the report, in its own process. It writes a JSON line for each result as it comes.

use std::io::Write;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use dewar_gpu::Limits;
use dewar_runtime::{DeviceMemory, GpuBackend, Host, machine};
use serde_json::Value;

use super::config::Config;
use super::sequence::MOST_TOKENS;
use crate::shapes::{REAL, Shape, TOY};

pub const PREFILL_ROWS: usize = 1024;

pub struct Item<'a> {
    pub config: &'a Config,
    pub host: &'a Host,
    pub gpu: GpuBackend,
    /// A software renderer gets toy models.
    pub is_toy: bool,
    pub deadline: Instant,
}

pub fn limits(outputs: usize) -> Limits {
    Limits { rows: PREFILL_ROWS, outputs, context: 32_769 + MOST_TOKENS, split_channels: 0 }
}

impl Item<'_> {
    /// The process is started in a scratch folder.
    pub fn folder(&self) -> &Path {
        Path::new(".")
    }

    pub fn shapes(&self) -> [Shape; 2] {
        if self.is_toy { TOY } else { REAL }
    }

    pub fn memory(&self) -> usize {
        let DeviceMemory { own, shared, .. } = DeviceMemory::of(&self.gpu, machine::memory());
        own.unwrap_or(shared)
    }

    /// `fields` is an object, which may say that it `failed`.
    pub fn record(&mut self, summary: String, mut fields: Value) -> Result<()> {
        fields["summary"] = summary.into();
        Ok(writeln!(std::io::stdout(), "{fields}")?)
    }
}
