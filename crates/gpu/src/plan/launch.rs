//! A kernel with its grid, and the work that it is counted as.

use crate::kernel::Kernel;
use crate::tables::Counts;

/// An f32 FMA takes about as long as this many 8-bit multiply-adds, and so does reading a byte.
pub const PER_FLOAT: usize = 4;
const PER_BYTE: usize = 32;

#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    /// In 8-bit multiply-adds.
    pub arithmetic: usize,
    pub weight_bytes: usize,
    /// Of keys, values and recurrent state.
    pub state_bytes: usize,
}

impl Work {
    /// In 8-bit multiply-adds.
    pub fn total(self) -> usize {
        self.arithmetic + PER_BYTE * (self.weight_bytes + self.state_bytes)
    }
}

impl std::ops::Add for Work {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            arithmetic: self.arithmetic + other.arithmetic,
            weight_bytes: self.weight_bytes + other.weight_bytes,
            state_bytes: self.state_bytes + other.state_bytes,
        }
    }
}

type Grid = dyn Fn(&Counts) -> [usize; 3] + Send + Sync;
type WorkOfLine = dyn Fn(&Counts, usize) -> Work + Send + Sync;

/// A kernel, and its workgroups in a step. It does not run in a step where there are none.
pub struct Launch {
    pub kernel: Kernel,
    pub grid: Box<Grid>,
    /// The work of all workgroups with a given `y`. `None` if it is too little to count.
    pub work: Option<Box<WorkOfLine>>,
}

impl Launch {
    pub fn new(kernel: impl Into<Kernel>, grid: impl Fn(&Counts) -> [usize; 3] + Send + Sync + 'static) -> Self {
        Self { kernel: kernel.into(), grid: Box::new(grid), work: None }
    }

    pub fn only_if(self, runs: impl Fn(&Counts) -> bool + Send + Sync + 'static) -> Self {
        Self { grid: Box::new(move |counts| if runs(counts) { (self.grid)(counts) } else { [0; 3] }), ..self }
    }

    /// A counted launch may be cut along `y`, so its kernel must take its workgroup from `own_group` or `own_y`.
    pub fn counted(self, work: impl Fn(&Counts, usize) -> Work + Send + Sync + 'static) -> Self {
        Self { work: Some(Box::new(work)), ..self }
    }
}
