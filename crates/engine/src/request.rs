//! What an engine is asked, and what it answers.

use std::time::Duration;

use dewar_program::StepError;

use crate::{Sampling, Score};

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub prompt: Vec<u32>,
    /// Generation also stops when the context is full.
    pub max_tokens: usize,
    pub sampling: Sampling,
    /// Sampling one of these ends the reply. It is still reported.
    pub end_tokens: Vec<u32>,
    /// Asks for each token's score, with this many of the likeliest alternatives.
    pub logprobs: Option<usize>,
    /// Scores the prompt's tokens too, if `logprobs` is set.
    pub score_prompt: bool,
    /// Requests with different salts share nothing that is cached.
    pub cache_salt: Option<String>,
}

#[derive(Clone, Debug)]
pub enum Event {
    /// The prompt has been read. `scores` are those of its tokens after the first, if they were asked for.
    Prefilled {
        cached: usize,
        elapsed: Duration,
        scores: Vec<Score>,
    },
    /// `elapsed` counts from the end of the prefill.
    Token {
        id: u32,
        score: Option<Score>,
        elapsed: Duration,
    },
    Finished(Finish),
    Failed(Failure),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    EndToken,
    Length,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error("the model produced non-finite logits; its weights may be damaged")]
    NonFinite,
    #[error(transparent)]
    Step(#[from] StepError),
    #[error("the engine stopped after an internal error")]
    Stopped,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the prompt is empty")]
    EmptyPrompt,
    #[error("token {token} is outside the vocabulary of {vocab_size}")]
    UnknownToken { token: u32, vocab_size: usize },
    #[error("the prompt has {prompt} tokens, but the maximum context length is {context} tokens, reply included")]
    TooLong { prompt: usize, context: usize },
}

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub vocab_size: usize,
    /// The most tokens in a prompt and its reply together.
    pub context: usize,
}

impl Capacity {
    pub fn check(self, request: &Request) -> Result<(), Refusal> {
        let Self { vocab_size, context } = self;
        let prompt = request.prompt.len();
        if prompt == 0 {
            return Err(Refusal::EmptyPrompt);
        }
        if prompt + request.max_tokens.min(1) > context {
            return Err(Refusal::TooLong { prompt, context });
        }
        match request.prompt.iter().find(|&&token| token as usize >= vocab_size) {
            Some(&token) => Err(Refusal::UnknownToken { token, vocab_size }),
            None => Ok(()),
        }
    }
}
