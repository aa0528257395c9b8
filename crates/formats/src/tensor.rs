//! A tensor as a file lists it, and the checks that turn it into weights.

use std::path::Path;
use std::sync::Arc;

use crate::bytes::Bytes;
use crate::{BlockType, Error, Float, Matrix, Result, Scheme};

#[derive(Clone, Debug, PartialEq)]
pub enum Dtype {
    Float(Float),
    Blocks(BlockType),
    /// The words that MLX packs its codes in.
    U32,
    /// An error only if a model asks for the tensor.
    Unsupported(String),
}

/// Unless the type is unsupported, `data` has exactly the size that `shape` and `dtype` call for.
pub struct Tensor {
    pub name: String,
    pub file: Arc<Path>,
    /// Outermost dimension first.
    pub shape: Vec<usize>,
    pub dtype: Dtype,
    pub data: Bytes,
}

impl Tensor {
    fn error(&self, cause: String) -> Error {
        Error::new(&self.file, format!("tensor `{}` {cause}", self.name))
    }

    fn wrong_type(&self) -> Error {
        let name = match &self.dtype {
            Dtype::Unsupported(name) => name.clone(),
            Dtype::Blocks(kind) => format!("{kind:?}"),
            Dtype::Float(float) => float.name().into(),
            Dtype::U32 => "U32".into(),
        };
        self.error(format!("has the type {name}, which Dewar cannot run here"))
    }

    /// Dimensions of one are ignored: the same convolution is `[C, 1, 4]`, `[C, 4, 1]` or `[C, 4]`.
    fn expect_shape(&self, shape: &[usize]) -> Result<()> {
        if self.shape.iter().filter(|&&dim| dim != 1).eq(shape.iter().filter(|&&dim| dim != 1)) {
            return Ok(());
        }
        Err(self.error(format!("has the shape {:?}, but the model's settings call for {shape:?}", self.shape)))
    }

    fn float_type(&self) -> Result<Float> {
        match self.dtype {
            Dtype::Float(float) => Ok(float),
            _ => Err(self.wrong_type()),
        }
    }

    pub fn floats(&self, shape: &[usize]) -> Result<Vec<f32>> {
        let float = self.float_type()?;
        self.expect_shape(shape)?;
        let mut values = vec![0.0; self.data.len() / float.size()];
        float.decode(&self.data, &mut values);
        self.data.release(0..self.data.len());
        Ok(values)
    }

    pub fn matrix(&self, rows: usize, cols: usize) -> Result<Matrix> {
        match self.dtype {
            Dtype::Float(float) => {
                self.expect_shape(&[rows, cols])?;
                Ok(Matrix::from_floats(float, cols, self.data.clone()))
            }
            Dtype::Blocks(kind) if cols.is_multiple_of(kind.scheme().span) => {
                self.expect_shape(&[rows, cols])?;
                Ok(Matrix::from_blocks(kind, cols, self.data.clone()))
            }
            _ => Err(self.wrong_type()),
        }
    }

    /// An MLX module. With the input width known, the shapes fix its bits and group size.
    pub fn affine_matrix(&self, scales: &Self, biases: &Self, rows: usize, cols: usize) -> Result<Matrix> {
        if self.dtype != Dtype::U32 {
            return Err(self.wrong_type());
        }
        let float = scales.float_type()?;
        if biases.float_type()? != float {
            return Err(biases.wrong_type());
        }
        let last = |tensor: &Self| tensor.shape.last().copied().unwrap_or(0).max(1);
        let (bits, span) = (last(self).saturating_mul(32) / cols, cols / last(scales));
        if ![4, 5, 6, 8].contains(&bits) || ![32, 64, 128].contains(&span) || !cols.is_multiple_of(span) {
            return Err(self.error(format!(
                "has {bits}-bit codes in groups of {span} for {cols} inputs; \
                 Dewar runs 4, 5, 6 and 8 bits in groups of 32, 64 and 128"
            )));
        }
        self.expect_shape(&[rows, cols * bits / 32])?;
        scales.expect_shape(&[rows, cols / span])?;
        biases.expect_shape(&[rows, cols / span])?;
        let scheme = Scheme { bits, affine: true, span, float, sub_span: None };
        Ok(Matrix::from_affine(scheme, cols, [self, scales, biases].map(|tensor| tensor.data.clone())))
    }
}
