//! The activation buffers, which hold a step's intermediate values.

use std::ops::Range;

use bytemuck::Pod;
use dewar_kernels::{MatrixView, MatrixViewMut};
use dewar_program::{Logits, Step, StepError};

use crate::memory::Memory;

/// Models use one of a sequence's first tokens as an attention sink, so an error there spreads to every later token.
/// These tokens get a second int8 matmul over their quantization error, which doubles their activations' bits.
pub const SINK_TOKENS: usize = 6;

/// A value of the plan: rows of floats, or of quantized blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Var(pub usize);

/// Variables share a buffer only if no stage uses both.
#[derive(Clone, Copy)]
pub struct Place {
    pub buffer: usize,
    /// The stages from its first use to just after its last. Outside them, the buffer is another variable's.
    pub live: [usize; 2],
    /// The floats or blocks in a row.
    pub width: usize,
    /// The bytes between rows. Rows of floats have room for whole panels.
    pub stride: usize,
    pub selected: bool,
    /// The rows that it has for each row of the step: `top_k` inside a MoE, and otherwise one.
    pub fan_out: usize,
}

/// The bytes in each buffer, for a step's rows: all, and the selected ones.
pub fn buffer_sizes(places: &[Place], rows: [usize; 2]) -> Vec<usize> {
    let mut sizes = vec![0; places.iter().map(|place| place.buffer + 1).max().unwrap_or(0)];
    for place in places {
        sizes[place.buffer] = sizes[place.buffer].max(rows[usize::from(place.selected)] * place.fan_out * place.stride);
    }
    sizes
}

/// A program and its passes share these buffers.
#[derive(Default)]
pub struct ActivationBuffers {
    places: Vec<Place>,
    buffers: Vec<Memory>,
    /// The index of the stage that is running.
    pub stage: usize,
    /// The step's rows: all, and the selected ones.
    rows: [usize; 2],
    most_rows: usize,
    /// For each of the two, the rows of attention-sink tokens, in runs of at most `SINK_TOKENS`.
    sink_rows: [Vec<Range<usize>>; 2],
}

impl ActivationBuffers {
    pub fn prepare(&mut self, places: &[Place], step: Step) -> Result<(), StepError> {
        places.clone_into(&mut self.places);
        (self.rows, self.sink_rows) = Default::default();
        for segment in step.segments {
            for (kind, len) in [segment.tokens.len(), segment.outputs].into_iter().enumerate() {
                let positions = (segment.tokens.len() - len..segment.tokens.len()).map(|row| segment.position(row));
                for (row, _) in (self.rows[kind]..).zip(positions).filter(|&(_, position)| position < SINK_TOKENS) {
                    match self.sink_rows[kind].last_mut() {
                        Some(run) if run.end == row && run.len() < SINK_TOKENS => run.end += 1,
                        _ => self.sink_rows[kind].push(row..row + 1),
                    }
                }
                self.rows[kind] += len;
            }
        }
        self.most_rows = self.most_rows.max(self.rows[0]);
        for (index, bytes) in buffer_sizes(&self.places, self.rows).into_iter().enumerate() {
            match self.buffers.get_mut(index) {
                Some(buffer) if buffer.size() >= bytes => {}
                Some(buffer) => *buffer = Memory::new(bytes)?,
                None => self.buffers.push(Memory::new(bytes)?),
            }
        }
        Ok(())
    }

    pub fn size(&self) -> usize {
        self.buffers.iter().map(Memory::size).sum()
    }

    /// Frees the buffers if they have grown for steps far larger than one of so many rows.
    pub fn trim(&mut self, rows: usize) {
        const SMALL_STEP: usize = 32;
        if self.most_rows > 4 * rows.max(SMALL_STEP) {
            *self = Self::default();
        }
    }

    pub fn rows(&self, var: Var) -> usize {
        self.rows[usize::from(self.places[var.0].selected)] * self.places[var.0].fan_out
    }

    pub fn sink_rows(&self, var: Var) -> &[Range<usize>] {
        &self.sink_rows[usize::from(self.places[var.0].selected)]
    }

    pub fn width(&self, var: Var) -> usize {
        self.places[var.0].width
    }

    pub fn logits(&mut self, var: Var) -> Logits<'_> {
        let Place { buffer, width, stride, .. } = self.places[var.0];
        let (rows, stride) = (self.rows(var), stride / size_of::<f32>());
        Logits { values: &self.buffers[buffer].all()[..rows * stride], width, stride }
    }

    fn locate<T>(&self, var: Var) -> (&Memory, usize) {
        let place = &self.places[var.0];
        // Every unsafe access passes here, so a slip in `Stage::vars` is a panic and never an alias.
        let [first, end] = place.live;
        assert!(
            (first..end).contains(&self.stage),
            "stage {} uses {var:?}, which `Stage::vars` leaves out",
            self.stage
        );
        (&self.buffers[place.buffer], place.stride / size_of::<T>())
    }

    /// All rows, with their padding.
    ///
    /// # Safety
    ///
    /// Nothing writes the variable while the result is alive.
    pub unsafe fn read<T: Pod>(&self, var: Var) -> MatrixView<'_, T> {
        let (memory, stride) = self.locate::<T>(var);
        // SAFETY: passed on to the caller.
        MatrixView::new(unsafe { memory.read(0..self.rows(var) * stride) }, stride)
    }

    /// # Safety
    ///
    /// Nothing writes the row while the result is alive.
    pub unsafe fn read_row<T: Pod>(&self, var: Var, row: usize) -> &[T] {
        let (memory, stride) = self.locate::<T>(var);
        // SAFETY: passed on to the caller.
        unsafe { memory.read(row * stride..row * stride + self.width(var)) }
    }

    /// # Safety
    ///
    /// Nothing else uses the rectangle while the result is alive.
    pub unsafe fn write<T: Pod>(&self, var: Var, rows: Range<usize>, cols: Range<usize>) -> MatrixViewMut<'_, T> {
        let (memory, stride) = self.locate::<T>(var);
        // SAFETY: passed on to the caller.
        unsafe { memory.write_view(stride, rows, cols) }
    }

    /// # Safety
    ///
    /// Nothing else uses the row while the result is alive.
    #[allow(clippy::mut_from_ref, reason = "the caller keeps the rows apart")]
    pub unsafe fn write_row<T: Pod>(&self, var: Var, row: usize) -> &mut [T] {
        let (memory, stride) = self.locate::<T>(var);
        // SAFETY: passed on to the caller.
        unsafe { memory.write(row * stride..row * stride + self.width(var)) }
    }
}
