//! What lies where, for a model that no one memory holds.

use dewar_runtime::{Member, Placement};
use indicatif::HumanBytes;
use serde::Serialize;

#[derive(Serialize)]
pub struct Holding {
    /// `cpu`, `disk`, or a GPU's name.
    place: String,
    holds: String,
    weight_bytes: usize,
    /// All that it takes there.
    limit_bytes: usize,
}

fn layers(count: usize) -> String {
    format!("{count} layer{}", if count == 1 { "" } else { "s" })
}

pub fn of(Placement { footprint, memory, streamed, pipeline, .. }: &Placement) -> Vec<Holding> {
    let holding = |place: &str, holds: String, weight_bytes, limit_bytes| Holding {
        place: place.into(),
        holds,
        weight_bytes,
        limit_bytes,
    };
    let cached = streamed.map(|streamed| format!("{}% of the experts", 100 * streamed.cached / streamed.bytes));
    let mut all = Vec::new();
    if let Some(pipeline) = pipeline {
        let (offload, [cpu, cards @ ..]) = (&pipeline.offload, &pipeline.members[..]) else {
            unreachable!("it has a CPU")
        };
        let (mut first, moved) = (offload.cpu_layers, offload.cpu_experts.saturating_sub(offload.cpu_layers));
        for (Member { backend, footprint, memory }, &count) in cards.iter().zip(&offload.cards) {
            let bare = offload.cpu_experts.saturating_sub(first).min(count);
            let holds = layers(count)
                + &if bare > 0 { format!(", {bare} of them without their experts") } else { String::new() };
            all.push(holding(&backend.info().device, holds, footprint.weights, memory.limit));
            first += count;
        }
        let parts = [(offload.cpu_layers, ""), (moved, "the experts of ")].into_iter().filter(|&(count, _)| count > 0);
        let holds = Vec::from_iter(parts.map(|(count, what)| format!("{what}{}", layers(count)))).join(" and ");
        let holds = cached.map_or(holds.clone(), |cached| format!("{holds}, with at least {cached} in memory"));
        all.extend((cpu.footprint.weights > 0).then(|| holding("cpu", holds, cpu.footprint.weights, cpu.memory.limit)));
    } else {
        let holds = cached.map(|cached| format!("the shared weights, and at least {cached}"));
        all.extend(holds.map(|holds| holding("cpu", holds, footprint.weights, memory.limit)));
    }
    all.extend(
        streamed.map(|it| {
            holding("disk", "the experts, which are read as they are needed".into(), it.bytes, it.file_bytes)
        }),
    );
    all
}

pub fn lines(layout: &[Holding]) -> String {
    let line = |(index, Holding { place, holds, weight_bytes, limit_bytes }): (usize, &Holding)| {
        let (label, [weights, limit]) =
            (if index == 0 { "Layout" } else { "" }, [weight_bytes, limit_bytes].map(|&it| HumanBytes(it as u64)));
        format!("{label:10}{place}: {holds} ({weights} of weights, {limit} in all)\n")
    };
    layout.iter().enumerate().map(line).collect()
}
