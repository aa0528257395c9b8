//! The speed of a mixture of experts whose experts are on the CPU, in turn with llama.cpp's `--n-cpu-moe`.

use std::time::Instant;

use anyhow::Result;
use dewar_cpu::Cpu;
use dewar_gpu::{Gpu, Needs};
use dewar_program::{Offload, Part, Pipelined, Program};
use dewar_runtime::machine;
use serde_json::json;

use super::item::{Item, PREFILL_ROWS, limits};
use super::sequence::Sequence;
use super::speed::{Rival, side_by_side};
use crate::llama_bench::LlamaBench;
use crate::shapes::Shape;

pub fn run(item: &mut Item, shape: Shape) -> Result<()> {
    let work = if item.is_toy { [32, 128, 8] } else { [512, 2 * PREFILL_ROWS, 128] };
    // Both engines hold the model at once: all of it in the machine's memory, and about half of it on the card.
    let (all, shape) = (shape.layers, shape.within((machine::memory() / 3).min(item.memory() / 3 * 2)));
    item.record(format!("{} of its {all} layers fit", shape.layers), json!({"layers": shape.layers}))?;
    let (model, path) = shape.model(item.folder())?;
    let (kernels, threads, device, limits) =
        (item.host.kernels(), item.host.threads(), item.gpu.device.clone(), limits(1));
    let open = |folder| LlamaBench::new("--peer", folder, &path, threads, &item.gpu);
    let peer = item.config.peer.as_deref().map(open).transpose()?;
    let load = |index: usize, part: &Program| -> Result<(Box<dyn Part>, _)> {
        if index == 0 {
            return Ok((Box::new(Cpu::new(part, kernels, threads)?), [0; 3]));
        }
        let (gpu, needs) = (Gpu::new(part, device.clone(), limits, 1 << 30)?, Needs::of(part, device.traits, limits));
        gpu.warm_up()?;
        Ok((Box::new(gpu), needs.footprint.sizes()))
    };
    // These stand for a card of 8 GB and one of 16.
    for (cpu_moe, cases_left) in [(shape.layers, 2), (shape.layers / 2, 1)] {
        let until = Instant::now() + item.deadline.saturating_duration_since(Instant::now()) / cases_left;
        let offload = Offload { cpu_experts: cpu_moe, cards: vec![shape.layers], ..Offload::default() };
        let mut pipeline = Pipelined::new(&model.program, offload, load)?;
        side_by_side(item, &mut Sequence::new(&mut pipeline, 0)?, Rival { peer: peer.as_ref(), cpu_moe }, work, until)?;
    }
    Ok(())
}
