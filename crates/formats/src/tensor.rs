//! A tensor as a file lists it, and the checks that turn it into weights.

use std::path::Path;
use std::sync::Arc;

use crate::bytes::Bytes;
use crate::{BlockType, Error, Float, Matrix, Result};

#[derive(Clone, Debug, PartialEq)]
pub enum Dtype {
    Float(Float),
    Blocks(BlockType),
    /// E4M3
    Fp8,
    U8,
    I16,
    U32,
    I64,
    /// An error only if a model asks for the tensor.
    Unsupported(String),
}

impl Dtype {
    pub fn name(&self) -> String {
        match self {
            Self::Unsupported(name) => name.clone(),
            Self::Blocks(kind) => kind.name(),
            Self::Float(float) => float.name().into(),
            Self::Fp8 => "F8_E4M3".into(),
            integer => format!("{integer:?}"),
        }
    }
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
    pub fn error(&self, cause: impl std::fmt::Display) -> Error {
        Error::new(&self.file, format!("tensor `{}` {cause}", self.name))
    }

    fn wrong_type(&self) -> Error {
        self.error(format!("has the type {}, which Dewar cannot run here", self.dtype.name()))
    }

    pub fn expect_type(&self, types: &[Dtype]) -> Result<()> {
        if types.contains(&self.dtype) { Ok(()) } else { Err(self.wrong_type()) }
    }

    /// Dimensions of one are ignored: the same convolution is `[C, 1, 4]`, `[C, 4, 1]` or `[C, 4]`.
    pub fn expect_shape(&self, shape: &[usize]) -> Result<()> {
        let shape: Vec<_> = shape.iter().filter(|&&dim| dim != 1).collect();
        if self.shape.iter().filter(|&&dim| dim != 1).eq(shape.iter().copied()) {
            return Ok(());
        }
        Err(self.error(format!("has the shape {:?}, but the model's settings call for {shape:?}", self.shape)))
    }

    pub fn float_type(&self) -> Result<Float> {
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

    pub fn scalar(&self) -> Result<f32> {
        Ok(self.floats(&[1])?[0])
    }

    /// The rows of a stack of matrices, in floats or in GGUF's blocks.
    pub fn matrix(&self, shape @ [_, _, cols]: [usize; 3]) -> Result<Matrix> {
        match self.dtype {
            Dtype::Float(float) => {
                self.expect_shape(&shape)?;
                Ok(Matrix::from_floats(float, cols, self.data.clone()))
            }
            Dtype::Blocks(kind) if cols.is_multiple_of(kind.scheme().group_size) => {
                self.expect_shape(&shape)?;
                Ok(Matrix::from_blocks(kind, cols, self.data.clone()))
            }
            _ => Err(self.wrong_type()),
        }
    }
}
