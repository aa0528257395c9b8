//! An engine's requests, events, errors and statistics.

use std::sync::Arc;
use std::time::Duration;

use dewar_program::{Image, StepError};

use crate::{Guidance, Sampling, TokenLogprobs};

#[derive(Clone, Debug, Default)]
pub struct Request {
    pub prompt: Vec<u32>,
    /// The images in order, each with the position of its first placeholder token. The same opening token precedes
    /// each.
    pub images: Vec<(usize, Arc<Image>)>,
    /// Generation also stops when the context is full.
    pub max_tokens: usize,
    /// No end token is sampled among the first this many, unless a grammar allows nothing else.
    pub min_tokens: usize,
    pub sampling: Sampling,
    /// Penalties count only this many of the latest tokens, like llama.cpp's `repeat_last_n`.
    pub penalty_window: Option<usize>,
    /// Added to these tokens' logits, after the penalties.
    pub logit_bias: Vec<(u32, f32)>,
    pub guidance: Option<Guidance>,
    /// Sampling one of these ends the reply. It is still reported.
    pub end_tokens: Vec<u32>,
    /// Asks for each token's logprob, with this many of the likeliest alternatives.
    pub logprobs: Option<usize>,
    /// Asks for the prompt's logprobs too, if `logprobs` is set.
    pub score_prompt: bool,
    /// Asks for these tokens' logits after the prompt. A model that embeds has its vector in their place.
    pub selected_logits: Vec<u32>,
    /// For a text encoder: where the second text of a pair starts.
    pub second_start: Option<usize>,
    /// Requests with different salts share nothing that is cached.
    pub cache_salt: Option<String>,
    pub priority: Priority,
    /// The requests of a group, such as the `n` choices of one HTTP request, share one fair part of the batch.
    pub group: Option<u64>,
    pub reports_progress: bool,
    /// The token positions at which to checkpoint recurrent state. That state cannot be rewound, so a later prompt with
    /// the same prefix can resume only from a checkpoint.
    pub state_checkpoints: Vec<usize>,
    /// One more checkpoint position, meant only for this conversation's next turn. The default is just before the
    /// prompt's last token.
    pub last_message: Option<usize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    Foreground,
    #[default]
    Normal,
    Background,
}

#[derive(Clone, Debug)]
pub enum Event {
    /// The prompt's first `read` tokens are done, `cached` ones included. Sent only if it was asked for.
    Progress {
        cached: usize,
        read: usize,
        elapsed: Duration,
    },
    /// Comes just before `Prefilled`, if it was asked for.
    SelectedLogits(Vec<f32>),
    /// The prefill has ended. `scores` are the logprobs of the prompt's tokens after the first, if they were asked for.
    Prefilled {
        cached: usize,
        elapsed: Duration,
        scores: Vec<TokenLogprobs>,
    },
    /// `drafts` and `elapsed` count from the end of the prefill.
    Token {
        id: u32,
        score: Option<TokenLogprobs>,
        drafts: DraftCounts,
        elapsed: Duration,
    },
    Finished(Finish),
    Failed(Failure),
}

/// Speculative decoding's counts: the draft tokens that were verified, and those that were accepted.
#[derive(Clone, Copy, Debug, Default)]
pub struct DraftCounts {
    pub checked: usize,
    pub accepted: usize,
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
    #[error("the weights could not be loaded again: {0}")]
    Reload(String),
    #[error("the vision tower could not be loaded: {0}")]
    Tower(String),
    #[error("the engine met a fault of its own, and has started again")]
    Restarted,
    #[error("the engine has stopped")]
    Stopped,
    /// The failure of an engine in another process.
    #[error("{1}")]
    Remote(FailureKind, String),
}

/// What a client should make of a failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    /// The same request may succeed in a moment.
    Retryable,
    /// The same request will never succeed.
    Refused,
    Timeout,
    Fault,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ValidationError {
    #[error("the prompt is empty")]
    EmptyPrompt,
    #[error("token {token} is outside the vocabulary of {vocab_size}")]
    UnknownToken { token: u32, vocab_size: usize },
    #[error("the prompt has {prompt} tokens, but the maximum context length is {context} tokens, reply included")]
    TooLong { prompt: usize, context: usize },
    #[error("{why}")]
    Unsupported { field: &'static str, why: &'static str },
}

/// What an engine is doing, and what it holds.
#[derive(Clone, Copy, Debug, Default)]
pub struct EngineStats {
    pub running: usize,
    pub waiting: usize,
    /// Summed over the prompts in prefill: the tokens done, cached ones included, and the total.
    pub prefill: [usize; 2],
    /// The KV cache's size, for running and cached sequences together.
    pub cache_bytes: usize,
    pub cache_limit: usize,
    pub has_released_weights: bool,
    pub encoded_images: usize,
    pub restarts: usize,
    pub is_restarting: bool,
    pub has_stopped: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct ModelLimits {
    pub vocab_size: usize,
    /// The most tokens in a prompt and its reply together.
    pub context: usize,
    /// Whether the model has recurrent state or a sliding window, and so has use for a request's state checkpoints.
    pub needs_checkpoints: bool,
}

impl ModelLimits {
    pub fn check(self, request: &Request) -> Result<(), ValidationError> {
        let Self { vocab_size, context, .. } = self;
        let prompt = request.prompt.len();
        if prompt == 0 {
            return Err(ValidationError::EmptyPrompt);
        }
        if prompt + request.max_tokens.min(1) > context {
            return Err(ValidationError::TooLong { prompt, context });
        }
        let biased = request.logit_bias.iter().map(|(token, _)| token);
        match request
            .prompt
            .iter()
            .chain(biased)
            .chain(&request.selected_logits)
            .find(|&&token| token as usize >= vocab_size)
        {
            Some(&token) => Err(ValidationError::UnknownToken { token, vocab_size }),
            None => Ok(()),
        }
    }
}
