//! The int8 dot-product loop (VNNI, `sdot` or `smmla`) that quantized matmul and 8-bit attention share.

use crate::Block;
use crate::isa::{Factors, Isa};

/// Adds the products of `R` rows with `V` vectors of outputs, over the steps of a block from `first` on. `codes` gets a
/// step and a vector.
#[inline(always)]
pub fn add_products<I: Isa, const V: usize, const R: usize>(
    isa: I,
    factors: Factors,
    first: usize,
    rows: [&Block; R],
    sums: &mut [[I::Sums; V]; R],
    codes: impl Fn(usize, usize) -> I::Codes,
) {
    let pairs = if I::PAIRS_ROWS { R / 2 } else { 0 };
    transpose(isa, pairs, sums);
    let mut before = [codes(first, 0); V];
    unrolled!(count in [0, 1, 2, 3, 4, 5, 6, 7] {
        if count < factors.steps {
            let (step, mut now) = (first + count, before);
            for v in 0..V {
                now[v] = codes(step, v);
            }
            for r in 2 * pairs..R {
                let four = read_in_order(&rows[r].fours[step]);
                for v in 0..V {
                    sums[r][v] = isa.dot(factors, sums[r][v], now[v], four, count);
                }
            }
            for r in 0..pairs * (count % 2) {
                let (a, b) = (&rows[2 * r].fours, &rows[2 * r + 1].fours);
                for v in 0..V {
                    let (pair, eights) =
                        ([sums[2 * r][v], sums[2 * r + 1][v]], [[a[step - 1], a[step]], [b[step - 1], b[step]]]);
                    [sums[2 * r][v], sums[2 * r + 1][v]] = isa.dot_pairs(pair, [before[v], now[v]], eights);
                }
            }
            before = now;
        }
    });
    let _ = before;
    transpose(isa, pairs, sums);
}

/// A volatile read, which the compiler cannot hoist. Otherwise it loads whole blocks early, and spills the
/// accumulators.
#[inline(always)]
pub fn read_in_order<T: Copy>(value: &T) -> T {
    // SAFETY: a reference is valid to read.
    unsafe { core::ptr::read_volatile(value) }
}

#[inline(always)]
fn transpose<I: Isa, const V: usize, const R: usize>(isa: I, pairs: usize, sums: &mut [[I::Sums; V]; R]) {
    for r in 0..pairs {
        for v in 0..V {
            [sums[2 * r][v], sums[2 * r + 1][v]] = isa.transpose_pairs([sums[2 * r][v], sums[2 * r + 1][v]]);
        }
    }
}
