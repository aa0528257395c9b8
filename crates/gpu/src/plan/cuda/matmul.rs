//! The tiles and kernels of a matmul.

use crate::kernel::CudaKernel;
use crate::layout::{Layout, Terms};
use crate::plan::matmul::{Reach, Tile};
use crate::tuning::Tuning;

const WIDE_PANELS: usize = 8;
/// A stage is four blocks of 48 bytes, for each output and each row. The rows have two stages.
const STAGED_BYTES: usize = 4 * 48;
/// Float weights meet this many rows for each reading.
const FLOAT_ROWS: usize = 8;

/// Each tile's height and panels, and the most rows of a step that it is for.
pub fn tile_shapes(reach: Reach, Tuning { mma_rows, enough_workgroups, .. }: Tuning) -> Vec<(usize, usize, usize)> {
    let (four, narrow, tallest) = match reach {
        Reach::Routed(rarity) => ((rarity * 2).max(4), (rarity * 12).max(32), 64),
        // A narrow matrix has so few wide tiles that they would leave the card idle.
        Reach::Dense(panels) => {
            let idle = enough_workgroups.div_ceil(panels.div_ceil(WIDE_PANELS)).saturating_sub(1) * 64;
            (4, idle.clamp(32, 128), mma_rows)
        }
    };
    vec![(1, 1, 1), (4, 1, four), (32, 1, narrow), (tallest, WIDE_PANELS, 1 << 30)]
}

/// Also returns the panels of a block, and the blocks that share out a tile's rows.
pub fn kernel_for(layout: Layout, &Tile { height, panels, .. }: &Tile) -> (CudaKernel, [usize; 2]) {
    let Some((bits, terms)) = layout.integer_terms() else {
        return match height {
            1 => (CudaKernel::new("one_row_float"), [1, 1]),
            _ => (CudaKernel::new("few_rows_float").with_argument(height), [1, height.div_ceil(FLOAT_ROWS)]),
        };
    };
    let by_terms = |[scaled, biased, halved]: [&'static str; 3]| match terms {
        Terms::Scaled => scaled,
        Terms::Biased => biased,
        Terms::Halved => halved,
    };
    let name = match height {
        1 if bits == 4 => "one_row_4bit",
        1 => "one_row",
        4 => "few_rows",
        32 => by_terms(["some_rows_scaled", "some_rows_biased", "some_rows_halved"]),
        64 => by_terms(["many_rows_64_scaled", "many_rows_64_biased", "many_rows_64_halved"]),
        128 => by_terms(["many_rows_128_scaled", "many_rows_128_biased", "many_rows_128_halved"]),
        _ => unreachable!("no tile has {height} rows"),
    };
    let shared_bytes = if panels > 1 { STAGED_BYTES * (16 * panels + 2 * height) } else { 0 };
    (CudaKernel { shared_bytes, ..CudaKernel::new(name) }, [panels, 1])
}
