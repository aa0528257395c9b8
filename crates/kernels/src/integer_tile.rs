//! The tile for quantized weights. Each group of columns gives an exact integer sum, which is scaled and added to
//! the output in column order.

use crate::isa::Isa;
use crate::layout::{LINE, fields};
use crate::multiply::{Ahead, Tile, load_floats};
use crate::{BLOCK, Block, Codes, LANES, Layout, Panel};

#[derive(Clone, Copy)]
pub struct IntegerTile<const BITS: usize, const AFFINE: bool>;

/// Repeats `body` for each listed value. A plain loop this large is not always unrolled, and then its sums leave
/// their registers.
macro_rules! unrolled {
    ($name:ident in [$($value:literal),*] $body:block) => {$({
        let $name: usize = $value;
        $body
    })*};
}

impl<const BITS: usize, const AFFINE: bool> Tile for IntegerTile<BITS, AFFINE> {
    type Input = Block;

    #[inline(always)]
    fn run<I: Isa, const P: usize, const R: usize>(
        isa: I,
        panel: &Panel,
        weights: &[u8],
        rows: [&[Block]; R],
        mut ahead: Ahead,
    ) -> [[I::Floats; P]; R] {
        let Layout::Codes(codes) = panel.layout else { panic!("an integer tile takes codes") };
        let blocks = panel.cols / BLOCK;
        assert!((codes.bits, codes.affine) == (BITS, AFFINE) && weights.len() == P * panel.size);
        assert!(rows.iter().all(|row| row.len() >= blocks));
        let groups = const { if BITS == 6 && !AFFINE { 2 } else { 1 } };
        let steps = BLOCK / 4 / groups;
        let panels: [*const u8; P] = core::array::from_fn(|p| weights[p * panel.size..].as_ptr());

        let mut products = [[isa.splat(0.0); P]; R];
        for block in 0..blocks {
            ahead.fetch(isa);
            // SAFETY: each row was checked to have all the blocks.
            let inputs: [&Block; R] = core::array::from_fn(|r| unsafe { rows[r].get_unchecked(block) });
            for group in 0..groups {
                let mut sums = [[isa.start_sums(0); P]; R];
                for r in 0..R {
                    sums[r] = [isa.start_sums(inputs[r].starts[group]); P];
                }
                unrolled!(count in [0, 1, 2, 3, 4, 5, 6, 7] {
                    if count < steps {
                        let step = group * steps + count;
                        for p in 0..P {
                            // SAFETY: a panel starts with `BITS` lines for each block.
                            let four_codes = unsafe { step_codes::<I, BITS>(isa, panels[p].add(block * BITS * LINE), step) };
                            for r in 0..R {
                                sums[r][p] = isa.dot::<BITS>(sums[r][p], four_codes, inputs[r].fours[step], count);
                            }
                        }
                    }
                });
                let place =
                    Place { span: block >> (codes.span / BLOCK).trailing_zeros(), group: block * groups + group };
                for p in 0..P {
                    // SAFETY: `Panel::new` made room for a scale for each span, and a sub-scale for each group.
                    let scale = unsafe { place.factor(isa, codes, panels[p], panel.scales, panel.sub_scales) };
                    for r in 0..R {
                        let both = isa.mul(scale, isa.splat(inputs[r].scale));
                        products[r][p] = isa.mul_add(isa.finish_sums::<BITS>(sums[r][p]), both, products[r][p]);
                    }
                    if AFFINE {
                        // SAFETY: an affine panel has as many biases as scales.
                        let bias = unsafe { place.factor(isa, codes, panels[p], panel.biases, panel.sub_biases) };
                        for r in 0..R {
                            products[r][p] = isa.mul_add(bias, isa.splat(inputs[r].total), products[r][p]);
                        }
                    }
                }
            }
        }
        products
    }
}

/// The codes of a block's four columns at `step`.
///
/// # Safety
///
/// `block` points to `BITS` readable lines.
#[inline(always)]
unsafe fn step_codes<I: Isa, const BITS: usize>(isa: I, block: *const u8, step: usize) -> I::Codes {
    // SAFETY: the caller vouches for the lines, and bytes need no alignment.
    let lines = unsafe { &*block.cast::<[[u8; LINE]; BITS]>() };
    let (low, high) = fields(BITS, step);
    let codes = isa.field(isa.load_codes(&lines[low.line]), low.width, low.at, low.shift);
    match high {
        Some(high) => isa.or(codes, isa.field(isa.load_codes(&lines[high.line]), high.width, high.at, high.shift)),
        None => codes,
    }
}

#[derive(Clone, Copy)]
struct Place {
    span: usize,
    group: usize,
}

impl Place {
    /// The scale or the bias here, times its sub-factor if the codes have those.
    ///
    /// # Safety
    ///
    /// In `panel`, the vectors from `floats` reach this span, and those from `subs`, if any, this group.
    #[inline(always)]
    unsafe fn factor<I: Isa>(self, isa: I, codes: Codes, panel: *const u8, floats: usize, subs: usize) -> I::Floats {
        // SAFETY: the caller vouches for both.
        unsafe {
            let outer = load_floats(isa, codes.float, panel.add(floats + self.span * LANES * codes.float.size()));
            match codes.sub_span {
                Some(_) => isa.mul(outer, isa.load_i8(&*panel.add(subs + self.group * LANES).cast())),
                None => outer,
            }
        }
    }
}
