//! The CPU's int8 matmul as the second device of the GPU's feed-forward split.

use dewar_kernels::{
    BLOCK, Block, Codes, Float, Input, Kernels, Layout, Levels, MatrixView, MatrixViewMut, PANEL, Panel, RowParts,
    SubScales,
};
use dewar_program::{ByteMatrix, SecondDevice, StagedBlock, hadamard_rotate};
use rayon::prelude::*;

/// The 8-bit tile needs a scale for each block. Those are set to one, and the per-row scale is applied afterwards.
const BYTES: Codes =
    Codes { bits: 8, levels: Levels::Centred, group_size: BLOCK, float: Float::F16, sub_scales: SubScales::None };
const ONE_IN_F16: [u8; 2] = 0x3C00u16.to_le_bytes();

pub struct SecondCpu(pub Kernels);

impl SecondCpu {
    fn rotate_and_quantize(&self, rows: &[f32], width: usize, group: usize) -> Vec<Block> {
        let mut blocks: Vec<Block> = bytemuck::zeroed_vec(rows.len() / BLOCK);
        rows.par_chunks(width).zip(blocks.par_chunks_mut(width / BLOCK)).for_each(|(row, blocks)| {
            let mut row = row.to_vec();
            hadamard_rotate(&mut row, group);
            self.0.quantize(&row, self.0.input_format(BYTES), blocks);
        });
        blocks
    }

    /// The products with one panel of outputs, as `[row, output]`.
    fn multiply(&self, matrix: ByteMatrix, index: usize, input: &[Block]) -> Vec<f32> {
        let cols = matrix.levels.len() / matrix.scales.len();
        let (panel, ones) = (Panel::new(Layout::Codes(BYTES), cols), ONE_IN_F16.repeat(cols / BLOCK));
        let (mut packed, mut codes) = (vec![0; panel.size()], vec![0; cols]);
        for (lane, levels) in matrix.levels[index * PANEL * cols..].chunks(cols).take(PANEL).enumerate() {
            codes.iter_mut().zip(levels).for_each(|(code, &level)| *code = level as u8 ^ 0x80);
            panel.pack_codes(
                lane,
                &RowParts { codes: &codes, scales: &ones, biases: &[], sub_scales: &[] },
                &mut packed,
            );
        }
        let input = MatrixView::new(input, cols / BLOCK);
        let mut products = vec![0.0; input.rows() * PANEL];
        self.0.matmul(&panel, &packed, Input::Blocks(input), MatrixViewMut::new(&mut products, PANEL));
        for row in products.chunks_mut(PANEL) {
            row.iter_mut().zip(&matrix.scales[index * PANEL..]).for_each(|(product, scale)| *product *= scale);
        }
        products
    }
}

/// Fills `rows` from each panel's `[row, output]`.
fn by_panels(rows: &mut [f32], width: usize, panel: impl Fn(usize) -> Vec<f32> + Send + Sync) {
    let panels: Vec<_> = (0..width / PANEL).into_par_iter().map(panel).collect();
    rows.par_chunks_mut(width).enumerate().for_each(|(row, out)| {
        out.chunks_mut(PANEL).zip(&panels).for_each(|(out, panel)| out.copy_from_slice(&panel[row * PANEL..][..PANEL]));
    });
}

impl SecondDevice for SecondCpu {
    fn name(&self) -> String {
        format!("the CPU ({})", self.0.tier().name())
    }

    fn evaluate(&mut self, block: &StagedBlock, input: &[f32], out: &mut [f32]) -> Result<(), String> {
        let (shape, channels) = (block.shape, block.up.scales.len());
        let mut inner = vec![0.0; input.len() / shape.hidden * channels];
        let input = self.rotate_and_quantize(input, shape.hidden, shape.hidden_group());
        by_panels(&mut inner, channels, |index| {
            let [gate, up] = [block.gate, block.up].map(|matrix| self.multiply(matrix, index, &input));
            let mut gated = vec![0.0; up.len()];
            self.0.silu_gate(&up, &gate, &mut gated);
            gated
        });
        let inner = self.rotate_and_quantize(&inner, channels, shape.unit);
        by_panels(out, shape.hidden, |index| self.multiply(block.down, index, &inner));
        Ok(())
    }
}
