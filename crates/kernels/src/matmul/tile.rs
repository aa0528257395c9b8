//! What the matmul microkernels share: their interface, prefetching, and the buffer for expanded weights.

use core::mem::MaybeUninit;
use core::ops::Range;

use crate::isa::Isa;
use crate::sizes::LINE;
use crate::{BLOCK, Float, LANES, Layout};

/// About an L1 cache. With less, starting and ending tiles costs more than reading from L2 does.
pub const SLICE_LINES: usize = 512;

/// A register-tiled microkernel for one kind of weights.
pub trait Tile: Copy {
    type Input: Copy;
    /// The columns in one `Input`.
    const INPUT_COLS: usize;
    /// The columns whose expanded weights fill a `Slice`, which are whole quantization groups. `None` if unpacking is
    /// too little work for expanding to pay.
    const SLICE_COLS: Option<usize> = None;
    /// Whether it takes `BF16_ROWS` of a slice at a time.
    const IS_BF16: bool = false;
    /// Whether it takes `FLOAT_ROWS` at a time.
    const IS_PLAIN_FLOAT: bool = false;

    /// Appends the weights in the form that is multiplied, as `[step, vector]`. Scales stay where they are.
    fn expand<I: Isa>(_isa: I, _weights: Weights, _slice: &mut Slice) {
        unreachable!("only a tile with `SLICE_COLS` is expanded")
    }

    /// Adds the products of `R` rows with `V` vectors of outputs.
    fn run<I: Isa, S: Source, const V: usize, const R: usize>(
        isa: I,
        weights: Weights,
        source: S,
        rows: [&[Self::Input]; R],
        products: &mut [[I::Floats; V]; R],
    );
}

/// A panel or some of its columns, and the first of its two vectors of outputs that a tile takes.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub layout: Layout,
    pub cols: usize,
    pub bytes: &'a [u8],
    pub first_vector: usize,
}

impl Weights<'_> {
    #[inline(always)]
    pub fn slice(self, columns: Range<usize>) -> Self {
        let bytes = &self.bytes[self.layout.size(columns.start)..self.layout.size(columns.end)];
        Self { cols: columns.len(), bytes, ..self }
    }
}

/// Where a tile finds the weights that it multiplies: in a `Slice`'s lines, or in the panel, with a `Prefetch`.
pub trait Source: Copy {
    const IS_EXPANDED: bool;

    fn lines(&self) -> &[Line];
    /// Called once for each block, with its packed weights.
    fn prefetch<I: Isa>(&mut self, isa: I, block: *const u8, size: usize);
}

#[derive(Clone, Copy)]
pub struct Expanded<'a> {
    pub lines: &'a [Line],
    pub prefetch: Share,
}

impl Source for Expanded<'_> {
    const IS_EXPANDED: bool = true;

    #[inline(always)]
    fn lines(&self) -> &[Line] {
        self.lines
    }

    #[inline(always)]
    fn prefetch<I: Isa>(&mut self, isa: I, _: *const u8, _: usize) {
        self.prefetch.fetch(isa);
    }
}

/// One vector of floats or of codes.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Line(pub [f32; LANES]);

/// Room on the stack for expanded weights. Clearing its bytes would cost a short panel several percent.
pub struct Slice {
    lines: [MaybeUninit<Line>; SLICE_LINES],
    len: usize,
}

impl Slice {
    #[inline(always)]
    pub fn new() -> Self {
        Self { lines: [const { MaybeUninit::uninit() }; _], len: 0 }
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// Appends a line of zeros. The compiler drops them if the caller overwrites it at once.
    #[inline(always)]
    pub fn push(&mut self) -> &mut [f32; LANES] {
        self.len += 1;
        &mut self.lines[self.len - 1].write(Line([0.0; LANES])).0
    }

    #[inline(always)]
    pub fn lines(&self) -> &[Line] {
        // SAFETY: `push` has written each of them.
        unsafe { self.lines[..self.len].assume_init_ref() }
    }
}

/// What a tile prefetches while it runs.
#[derive(Clone, Copy)]
pub enum Prefetch {
    /// This tile alone reads the panel, so it fetches just ahead of itself.
    Stream,
    Share(Share),
}

/// The bytes after some weights that several tiles read. Those share out fetching them, a few lines with each block,
/// since a burst of prefetches stalls the core.
pub struct Ahead {
    rest: Range<*const u8>,
    lines: usize,
    blocks: usize,
}

impl Ahead {
    #[inline(always)]
    pub fn new(weights: Weights, tiles: usize) -> Self {
        let (start, len, blocks) =
            (weights.bytes.as_ptr_range().end, weights.bytes.len(), weights.cols.div_ceil(BLOCK));
        Self { rest: start..start.wrapping_add(len), lines: (len / LINE).div_ceil((tiles * blocks).max(1)), blocks }
    }

    /// The next tile's part.
    #[inline(always)]
    pub fn share(&mut self) -> Share {
        let share = Share { next: self.rest.start, lines: if self.rest.is_empty() { 0 } else { self.lines } };
        self.rest.start = share.next.wrapping_add(share.lines * self.blocks * LINE);
        share
    }
}

#[derive(Clone, Copy)]
pub struct Share {
    next: *const u8,
    /// For each block.
    lines: usize,
}

impl Share {
    #[inline(always)]
    fn fetch<I: Isa>(&mut self, isa: I) {
        for _ in 0..self.lines {
            isa.prefetch(self.next);
            self.next = self.next.wrapping_add(LINE);
        }
    }
}

impl Source for Prefetch {
    const IS_EXPANDED: bool = false;

    #[inline(always)]
    fn lines(&self) -> &[Line] {
        &[]
    }

    #[inline(always)]
    fn prefetch<I: Isa>(&mut self, isa: I, block: *const u8, size: usize) {
        match self {
            Self::Stream => isa.prefetch_stream(block, size),
            Self::Share(share) => share.fetch(isa),
        }
    }
}

/// Loads the `vector`th sixteen values of a float type.
///
/// # Safety
///
/// Those values, counted from `address`, are readable.
#[inline(always)]
pub unsafe fn load_floats<I: Isa>(isa: I, float: Float, address: *const u8, vector: usize) -> I::Floats {
    // SAFETY: the caller vouches for the bytes, and unaligned reads need nothing more.
    unsafe {
        match float {
            Float::F16 => isa.load_f16(&address.cast::<[u16; LANES]>().add(vector).read_unaligned()),
            Float::Bf16 => isa.load_bf16(&address.cast::<[u16; LANES]>().add(vector).read_unaligned()),
            Float::F32 => isa.load(&address.cast::<[f32; LANES]>().add(vector).read_unaligned()),
        }
    }
}
