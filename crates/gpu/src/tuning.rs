//! The choices that change a GPU's speed and no bit of its results.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// The rows and the panels of a matmul's tile for many rows.
    pub tile_rows: usize,
    pub tile_panels: usize,
    /// The most queries that meet a key for one reading of it.
    pub attention_queries: usize,
    pub row_threads: usize,
    /// With fewer workgroups than this the device would idle, so work is cut finer.
    pub enough_workgroups: usize,
    /// Whether integer sums are made by f32 FMAs. That is faster on a GPU without packed dot products.
    pub float_dots: bool,
    /// The rows of a CUDA matmul's tile for many rows.
    pub mma_rows: usize,
    /// Whether CUDA runs one row's row-wise ops in the matmul before them.
    pub fuses_tails: bool,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            tile_rows: 32,
            tile_panels: 4,
            attention_queries: 32,
            row_threads: 256,
            enough_workgroups: 128,
            float_dots: false,
            mma_rows: 128,
            fuses_tails: true,
        }
    }
}

/// One choice, and the values that the kernels are written for.
pub struct Knob {
    pub name: &'static str,
    pub values: &'static [usize],
    pub get: fn(&Tuning) -> usize,
    pub set: fn(&mut Tuning, usize),
}

macro_rules! knob {
    ($field:ident) => {
        Knob {
            name: stringify!($field),
            values: &[0, 1],
            get: |tuning| tuning.$field.into(),
            set: |tuning, value| tuning.$field = value == 1,
        }
    };
    ($field:ident, $values:expr) => {
        Knob {
            name: stringify!($field),
            values: &$values,
            get: |tuning| tuning.$field,
            set: |tuning, value| tuning.$field = value,
        }
    };
}

const ENOUGH_WORKGROUPS: Knob = knob!(enough_workgroups, [16, 128, 512]);

pub const CUDA_KNOBS: [Knob; 3] = [knob!(mma_rows, [64, 128]), knob!(fuses_tails), ENOUGH_WORKGROUPS];

pub const WGSL_KNOBS: [Knob; 6] = [
    knob!(float_dots),
    knob!(tile_rows, [32, 64]),
    knob!(tile_panels, [4, 8]),
    knob!(attention_queries, [16, 32, 64]),
    knob!(row_threads, [128, 256, 512]),
    ENOUGH_WORKGROUPS,
];

impl Knob {
    pub fn turned(&self, mut tuning: Tuning, value: usize) -> Tuning {
        (self.set)(&mut tuning, value);
        tuning
    }
}
