//! What steps launch and read at the real shapes. The figures come from the plan, so they need no fast GPU.

use std::path::Path;

use anyhow::Result;
use dewar_gpu::{Counter, Traits};
use serde::Serialize;

use super::item::{Item, limits};
use crate::shapes::{REAL, Shape};

const DEPTH: usize = 32_768;

#[derive(Debug, Serialize)]
struct Counts {
    model: &'static str,
    /// The most that a layer of any kind adds to the decoding of a token.
    launches_a_layer: usize,
    /// What it reads, over what it must.
    bytes_over_least: f64,
    /// The most that one more row multiplies a step's counted time by, up to 64 rows, and where.
    steepest: (f64, usize),
    /// How many of a long chunk's queries meet a key for one reading of it.
    queries_a_reading: f64,
}

fn count(shape: Shape, traits: Traits, folder: &Path) -> Result<Counts> {
    let program = shape.outline(folder)?.program;
    let counter = Counter::new(&program, traits, limits(64));
    let [token, shallow] = [DEPTH, 0].map(|depth| counter.step(depth, [1, 1]));
    let least = |depth| program.decode_bytes(depth, traits.method.kv_element_bytes());
    let keys = least(DEPTH) - least(0);
    let launches = |layers| {
        anyhow::Ok(
            Counter::new(&shape.with_layers(layers).outline(folder)?.program, traits, limits(1))
                .step(0, [1, 1])
                .launches,
        )
    };
    let launches: Vec<_> = (4..=8).map(launches).collect::<Result<_>>()?;
    let read = token.work.weight_bytes + token.work.state_bytes - shallow.work.state_bytes;
    let rise = |depth, rows: usize| {
        counter.step(depth, [rows; 2]).span as f64 / counter.step(depth, [rows - 1; 2]).span as f64
    };
    let rises = [0, 2048, DEPTH].into_iter().flat_map(|depth| (2..=64).map(move |rows| (rise(depth, rows), rows)));
    let [deep, early] = [DEPTH, 0].map(|depth| counter.step(depth, [1024, 1]).work.state_bytes);
    Ok(Counts {
        model: shape.name,
        launches_a_layer: launches.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0),
        bytes_over_least: read as f64 / least(DEPTH) as f64,
        steepest: rises.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default(),
        queries_a_reading: (1024 * keys * shape.group()) as f64 / (deep - early) as f64,
    })
}

pub fn run(item: &mut Item) -> Result<()> {
    for shape in REAL {
        let counts = count(shape, item.gpu.device.traits, item.folder())?;
        let Counts { model, launches_a_layer, bytes_over_least, steepest: (rise, rows), queries_a_reading } = counts;
        let summary = format!(
            "{model}: at most {launches_a_layer} launches a layer, {bytes_over_least:.2}x the least bytes, \
             {queries_a_reading:.0} queries a reading of the cache, and at most {rise:.2}x for one more row, at {rows}"
        );
        item.record(summary, serde_json::to_value(counts)?)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use dewar_gpu::Method;

    use super::*;

    #[test]
    fn decoding_reads_everything_once_and_no_row_count_is_a_cliff() {
        let wgsl = Traits { method: Method::Integer, largest_buffer: 1 << 31, ..Traits::cuda() };
        for (shape, most_on_cuda) in REAL.into_iter().zip([6, 10]) {
            let folder = tempfile::tempdir().unwrap();
            let [on_wgsl, on_cuda] =
                [wgsl, Traits::cuda()].map(|traits| count(shape.sample(), traits, folder.path()).unwrap());
            assert!(on_cuda.launches_a_layer <= most_on_cuda, "{on_cuda:?}");
            // Keys and values in 8 bits have scales too.
            for (counts, most_bytes) in [(on_wgsl, 1.01), (on_cuda, 1.04)] {
                assert!((0.99..most_bytes).contains(&counts.bytes_over_least), "{counts:?}");
                // A step that starts another tile reads its weights or keys a second time, and that is the worst.
                assert!(counts.steepest.0 <= 2.0 && counts.queries_a_reading > 31.0, "{counts:?}");
            }
        }
    }
}
