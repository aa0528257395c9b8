//! EXL3: trellis-coded weights between two Hadamard rotations.

use half::f16;

use crate::Float;
use crate::bytes::Bytes;

/// The size of the Hadamard transform, on both the inputs and the outputs.
pub const HADAMARD_SIZE: usize = 128;
const TILE: usize = 16;

/// How a 16-bit state becomes a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codebook {
    Default,
    Mcg,
    Mul1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TrellisCode {
    pub codebook: Codebook,
    /// The 32-bit words in a tile of 16 by 16 weights: eight for each bit that a weight takes.
    pub tile_words: usize,
}

/// `[tile of inputs, tile of outputs, word]`, with both counts padded to whole rotations.
#[derive(Clone)]
pub struct Trellis {
    pub code: TrellisCode,
    pub(crate) tiles: Bytes,
    /// Little-endian f16, for the padded inputs and outputs.
    pub(crate) scales: [Bytes; 2],
}

impl Codebook {
    fn value(self, state: u32) -> f32 {
        let half = |bits: u32| f16::from_bits(bits as u16).to_f32();
        let halves = |mixed: u32| {
            let pair = mixed & 0x8FFF_8FFF ^ 0x3B60_3B60;
            half(pair) + half(pair >> 16)
        };
        let value = match self {
            Self::Default => halves(state.wrapping_mul(89_226_354).wrapping_add(64_248_484)),
            Self::Mcg => halves(state.wrapping_mul(0xCBAC_1FED)),
            Self::Mul1 => {
                let sum: u32 = state.wrapping_mul(0x83DC_D12D).to_le_bytes().into_iter().map(u32::from).sum();
                (1024 + sum) as f32 * half(0x1EEE) + half(0xC931)
            }
        };
        f16::from_f32(value).to_f32()
    }
}

impl Trellis {
    /// `scales` are those of the inputs and of the outputs.
    pub fn new(code: TrellisCode, tiles: impl Into<Bytes>, scales: [impl Into<Bytes>; 2]) -> Self {
        let this = Self { code, tiles: tiles.into(), scales: scales.map(Into::into) };
        let [inputs, outputs] = this.scales.each_ref().map(|scales| scales.len() / 2);
        assert!(inputs.is_multiple_of(HADAMARD_SIZE) && outputs.is_multiple_of(HADAMARD_SIZE));
        assert_eq!(this.tiles.len(), inputs / TILE * (outputs / TILE) * 4 * code.tile_words);
        this
    }

    pub fn input_scales(&self) -> &[u8] {
        &self.scales[0]
    }

    /// Those of one group of `HADAMARD_SIZE` outputs.
    pub fn output_scales(&self, group: usize) -> &[u8] {
        &self.scales[1][2 * group * HADAMARD_SIZE..][..2 * HADAMARD_SIZE]
    }

    /// A group's eight tiles for one run of 16 inputs.
    pub fn tiles(&self, group: usize, run: usize) -> &[u8] {
        let (groups, size) =
            (self.scales[1].len() / 2 / HADAMARD_SIZE, HADAMARD_SIZE / TILE * 4 * self.code.tile_words);
        &self.tiles[(run * groups + group) * size..][..size]
    }

    /// A group's effective weights, with the rotations and scales applied, as `[output, padded input]`.
    pub(crate) fn decode_group(&self, group: usize) -> Vec<Vec<f32>> {
        let (inputs, words) = (self.scales[0].len() / 2, self.code.tile_words);
        let mut weights = vec![vec![0.0; inputs]; HADAMARD_SIZE];
        for run in 0..inputs / TILE {
            for (index, tile) in self.tiles(group, run).chunks(4 * words).enumerate() {
                let word = |at: usize| u64::from(u32::from_le_bytes(tile.as_chunks().0[at % words]));
                for state in 0..TILE * TILE {
                    // The trellis is tail-biting: the bit stream wraps round. Each word is read from its top bit down.
                    let start = (state + 1) * words / 8 + 32 * words - 16;
                    let bits = (word(start / 32) << 32 | word(start / 32 + 1)) >> (48 - start % 32) & 0xFFFF;
                    let (lane, part) = (state / 8, state % 8);
                    let (input, output) = (lane % 4 * 2 + part % 2 + part / 2 % 2 * 8, lane / 4 + part / 4 * 8);
                    weights[index * TILE + output][run * TILE + input] = self.code.codebook.value(bits as u32);
                }
            }
        }
        for input in 0..inputs {
            let mut column: Vec<f32> = weights.iter().map(|row| row[input]).collect();
            hadamard(&mut column);
            weights.iter_mut().zip(column).for_each(|(row, weight)| row[input] = weight);
        }
        let mut input_scales = vec![0.0; inputs];
        Float::F16.decode(&self.scales[0], &mut input_scales);
        for (output, row) in weights.iter_mut().enumerate() {
            row.chunks_mut(HADAMARD_SIZE).for_each(hadamard);
            let scale = Float::F16.get(self.output_scales(group), output) / HADAMARD_SIZE as f32;
            row.iter_mut().zip(&input_scales).for_each(|(weight, input_scale)| *weight *= scale * input_scale);
        }
        weights
    }
}

/// The Hadamard transform, unscaled.
fn hadamard(values: &mut [f32]) {
    for half in (0..HADAMARD_SIZE.ilog2()).map(|power| 1 << power) {
        for pair in values.chunks_mut(2 * half) {
            let (first, second) = pair.split_at_mut(half);
            first.iter_mut().zip(second).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
}
