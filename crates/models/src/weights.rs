//! Tensors by their published names, scoped by prefix, with their shapes checked.

use dewar_formats::{Checkpoint, Container, Encoding, Error, Matrix, Quant, Result};
use dewar_program::Linear;

use crate::gguf;
use crate::names::{Names, rename};

#[derive(Clone)]
pub struct Weights<'a> {
    checkpoint: &'a Checkpoint,
    quant: Option<Quant>,
    prefix: String,
    /// The family's own names for a layer's modules.
    names: Names,
    /// A module's `scale` tensor is left to the caller.
    is_unscaled: bool,
}

impl<'a> Weights<'a> {
    pub fn new(checkpoint: &'a Checkpoint, quant: Option<Quant>) -> Self {
        Self { checkpoint, quant, prefix: String::new(), names: &[], is_unscaled: false }
    }

    pub fn named(self, in_folders: Names, in_gguf: Names) -> Self {
        Self { names: if self.is_gguf() { in_gguf } else { in_folders }, ..self }
    }

    /// Where the layers are, and where the output head is. Official releases, MLX packs and text-only exports each nest
    /// the text model in their own way.
    pub fn text_model(&self) -> (Self, Self) {
        if self.has_scope("model.language_model") {
            (self.at("model.language_model"), self.clone())
        } else if self.has_scope("language_model.model") {
            (self.at("language_model.model"), self.at("language_model"))
        } else if self.has_scope("language_model.layers") {
            (self.at("language_model"), self.at("language_model"))
        } else if self.has_scope("layers") && self.has_scope("embed_tokens") {
            (self.clone(), self.clone())
        } else if self.has_scope("model.text_model") {
            (self.at("model.text_model"), self.clone())
        } else {
            (self.at("model"), self.clone())
        }
    }

    pub fn at(&self, scope: &str) -> Self {
        Self { prefix: format!("{}{scope}.", self.prefix), ..self.clone() }
    }

    /// For matrices that are small or sensitive: quantizing on load leaves them eight bits.
    pub fn precise(&self) -> Self {
        Self { quant: self.quant.map(|_| Quant::Bits8), ..self.clone() }
    }

    /// Turns off quantizing on load: for MoE routers, where a small error selects other experts, and for tables that
    /// stay in their file.
    pub fn exact(&self) -> Self {
        Self { quant: None, ..self.clone() }
    }

    pub fn unscaled(&self) -> Self {
        Self { is_unscaled: true, ..self.clone() }
    }

    pub fn is_gguf(&self) -> bool {
        self.checkpoint.container() == Container::Gguf
    }

    /// As a GGUF file's tokenizer has it.
    pub fn padding_token(&self) -> Result<Option<i64>> {
        self.checkpoint.settings().integer("tokenizer.ggml.padding_token_id")
    }

    fn stored_name(&self, name: &str) -> String {
        let published = format!("{}{name}", self.prefix);
        if self.is_gguf() {
            return gguf::tensor_name(self.checkpoint, &published, self.names);
        }
        let Some((_, local)) = published.split_once("layers.").and_then(|(_, rest)| rest.split_once('.')) else {
            return published;
        };
        let prefix = &published[..published.len() - local.len()];
        match self.checkpoint.has_module(&published) {
            true => published,
            false => rename(self.checkpoint, prefix, local, self.names).unwrap_or(published),
        }
    }

    pub fn error(&self, name: &str, cause: String) -> Error {
        Error::new(self.checkpoint.path(), format!("tensor `{}` {cause}", self.stored_name(name)))
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.checkpoint.shape(&self.stored_name(name))
    }

    pub fn has(&self, name: &str) -> bool {
        self.shape(name).is_some()
    }

    pub fn has_module(&self, module: &str) -> bool {
        self.checkpoint.has_module(&self.stored_name(module))
    }

    /// Whether any tensor's stored name starts with this scope.
    pub fn has_scope(&self, scope: &str) -> bool {
        let prefix = self.at(scope).prefix;
        self.checkpoint.names().any(|name| name.starts_with(&prefix))
    }

    /// Lets a module be there without being used.
    pub fn skip(&self, module: &str) {
        let stored = self.stored_name(&format!("{module}.weight"));
        self.checkpoint.skip(stored.trim_end_matches("weight"));
    }

    pub fn floats(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.checkpoint.floats(&self.stored_name(name), shape)
    }

    pub fn integers(&self, name: &str, len: usize) -> Result<Option<Vec<u64>>> {
        self.checkpoint.integers(&self.stored_name(name), len)
    }

    /// `-exp(A_log)`, which is what GGUF stores.
    pub fn decay_rates(&self, heads: usize) -> Result<Vec<f32>> {
        let stored = self.floats("A_log", &[heads])?;
        Ok(if self.is_gguf() { stored } else { stored.iter().map(|&log| -libm::expf(log)).collect() })
    }

    pub fn matrix(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        Ok(self.stack(module, 1, rows, cols)?.remove(0))
    }

    pub fn stack(&self, module: &str, count: usize, rows: usize, cols: usize) -> Result<Vec<Matrix>> {
        let read = if self.is_unscaled { Checkpoint::unscaled_stack } else { Checkpoint::stack };
        let matrices = read(self.checkpoint, &self.stored_name(module), count, rows, cols)?;
        Ok(matrices.into_iter().map(|matrix| self.quantized(matrix)).collect())
    }

    /// For a matrix that was read with `exact`, to be rearranged first.
    pub fn quantized(&self, matrix: Matrix) -> Matrix {
        match self.quant {
            Some(quant) => matrix.quantized(quant),
            None => matrix,
        }
    }

    /// A matrix whose rows are looked up. One without `.weight` after its name stays as stored.
    pub fn table(&self, module: &str, rows: usize, cols: usize) -> Result<Matrix> {
        let table =
            if self.has(module) { self.exact().matrix(module, rows, cols)? } else { self.matrix(module, rows, cols)? };
        match table.encoding() {
            Encoding::Trellis(_) => Err(Error::new(
                self.checkpoint.path(),
                format!("the table `{}` cannot be in EXL3", self.stored_name(module)),
            )),
            _ => Ok(table),
        }
    }

    /// Files with a tied embedding often store the head as well, as a copy or quantized. As in transformers, one that
    /// differs is used.
    pub fn has_own_head(&self, embedding: &Matrix) -> Result<bool> {
        if !self.has_module("lm_head") {
            return Ok(false);
        }
        let head = self.precise().matrix("lm_head", embedding.rows(), embedding.cols())?;
        Ok(head.format() == embedding.format() && head.digest() != embedding.digest())
    }

    pub fn linear(&self, module: &str, rows: usize, cols: usize) -> Result<Linear> {
        let weight = self.matrix(module, rows, cols)?;
        let bias = format!("{module}.bias");
        Ok(Linear { weight, bias: self.has(&bias).then(|| self.floats(&bias, &[rows])).transpose()? })
    }

    /// Projections that are stored one after another in one module.
    pub fn fused<const N: usize>(&self, module: &str, widths: [usize; N], cols: usize) -> Result<[Linear; N]> {
        let (all, mut end) = (self.linear(module, widths.iter().sum(), cols)?, 0);
        Ok(widths.map(|width| {
            end += width;
            let bias = all.bias.as_ref().map(|bias| bias[end - width..end].to_vec());
            Linear { weight: all.weight.slice_rows(end - width..end), bias }
        }))
    }
}

/// The given outputs of a layer, in the given order.
pub fn select_outputs(linear: &Linear, outputs: impl Iterator<Item = usize> + Clone) -> Linear {
    let bias = linear.bias.as_ref().map(|bias| outputs.clone().map(|output| bias[output]).collect());
    Linear { weight: linear.weight.select_rows(outputs), bias }
}
