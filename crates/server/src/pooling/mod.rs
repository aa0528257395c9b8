//! Routes that turn whole texts into vectors or scores, and generate nothing.

mod embeddings;
mod rerank;

use dewar_chat::{Framed, TextStream};
use dewar_engine::{Request, ValidationError};
use futures_util::future::try_join_all;

pub use embeddings::{Embedding, embeddings};
pub use rerank::rerank;

use crate::admission::AdmissionPermit;
use crate::error::{ApiError, Result};
use crate::fields::{Fields, whole};
use crate::generation::Generation;
use crate::options::read_priority;

/// A request's texts, on their way through the engine.
pub struct Batch {
    pub model: String,
    /// The most tokens of a text, and whether a longer one is cut.
    most: usize,
    may_cut: bool,
    /// Whether any was.
    pub was_cut: bool,
    pub tokens: usize,
    request: Request,
    generations: Vec<Generation>,
}

impl Batch {
    /// `cuts` is what a request without `truncate` gets.
    fn new(permit: &AdmissionPermit, fields: &Fields, cuts: bool) -> Result<Self> {
        let context = permit.service.context();
        let length = fields.optional(
            "truncate_prompt_tokens",
            &format!("-1, or a whole number from 8 to {context}"),
            |value| {
                if *value == -1 { Some(context) } else { whole(value).filter(|length| (8..=context).contains(length)) }
            },
        )?;
        fields.unsupported_unless("truncation_direction", |side| {
            side.as_str().is_some_and(|it| it.eq_ignore_ascii_case("right"))
        })?;
        let cache_salt = fields.text("cache_salt")?.map(Into::into);
        Ok(Self {
            model: permit.service.name.clone(),
            most: length.unwrap_or(context),
            may_cut: fields.flag_or("truncate", cuts)? || length.is_some(),
            was_cut: false,
            tokens: 0,
            request: Request { cache_salt, priority: read_priority(fields)?, ..Request::default() },
            generations: Vec::new(),
        })
    }

    fn too_long(&self, field: &str, tokens: usize) -> ApiError {
        let Self { model, most, .. } = self;
        let problem = format!("has {tokens} tokens, and {model} takes {most}; shorten it, or set `truncate` to cut it");
        ApiError::invalid(field, problem).with_code("context_length_exceeded")
    }

    fn unreadable(&self, field: &str, cause: dewar_chat::Error) -> ApiError {
        match cause {
            dewar_chat::Error::TooLong { tokens } => self.too_long(field, tokens),
            other => ApiError::invalid(field, other),
        }
    }

    /// One text, or a pair.
    fn submit_texts(&mut self, permit: &AdmissionPermit, field: &str, texts: &[&str]) -> Result<()> {
        let framed = permit.service.chat.tokenizer.encode_framed(texts, self.most, self.may_cut);
        let Framed { tokens, second_start, was_cut } = framed.map_err(|cause| self.unreadable(field, cause))?;
        self.was_cut |= was_cut;
        self.submit(permit, field, tokens, second_start)
    }

    fn submit(
        &mut self,
        permit: &AdmissionPermit,
        field: &str,
        prompt: Vec<u32>,
        second_start: Option<usize>,
    ) -> Result<()> {
        self.tokens += prompt.len();
        let request = Request { prompt, second_start, ..self.request.clone() };
        let generation =
            Generation::start(permit, request, TextStream::default()).map_err(|invalid| match invalid {
                ValidationError::TooLong { prompt, .. } => self.too_long(field, prompt),
                other => ApiError::refused(field, other),
            })?;
        self.generations.push(generation);
        Ok(())
    }

    /// Each text's output, in order. Any failure fails them all.
    async fn outputs(&mut self) -> Result<Vec<Vec<f32>>> {
        let deltas = try_join_all(self.generations.iter_mut().map(Generation::whole)).await?;
        Ok(deltas.into_iter().map(|delta| delta.selected_logits).collect())
    }
}
