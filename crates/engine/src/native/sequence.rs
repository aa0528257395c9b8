//! One request's progress: which tokens to run next, and what their logits mean.

use std::time::Instant;

use crate::sampling::Sampler;
use crate::{Event, Failure, Finish, Request, Score, Sink};

/// Bounds the memory for logits while a prompt is scored.
const SCORED_ROWS: usize = 48;

/// The positions to run, of which the last `outputs` need logits.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub start: usize,
    pub end: usize,
    pub outputs: usize,
}

/// `computed <= tokens.len() <= limit`
pub struct Sequence {
    /// The prompt, then the reply so far.
    tokens: Vec<u32>,
    prompt_len: usize,
    computed: usize,
    limit: usize,
    end_tokens: Vec<u32>,
    logprobs: Option<usize>,
    /// The prompt's scores so far, while they are being gathered.
    prompt_scores: Option<Vec<Score>>,
    sampler: Sampler,
    /// When the prefill began, and later when it ended.
    since: Option<Instant>,
    /// Gone after the last event.
    sink: Option<Box<dyn Sink>>,
}

impl Sequence {
    pub fn new(request: Request, sink: Box<dyn Sink>, context: usize) -> Self {
        Self {
            sampler: Sampler::new(request.sampling, &request.prompt),
            prompt_len: request.prompt.len(),
            computed: 0,
            limit: request.prompt.len().saturating_add(request.max_tokens).min(context),
            tokens: request.prompt,
            end_tokens: request.end_tokens,
            logprobs: request.logprobs,
            prompt_scores: (request.score_prompt && request.logprobs.is_some()).then(Vec::new),
            since: None,
            sink: Some(sink),
        }
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn is_over(&self) -> bool {
        self.sink.as_ref().is_none_or(|sink| sink.is_closed())
    }

    pub fn next_chunk(&mut self, rows: usize) -> Chunk {
        self.since.get_or_insert_with(Instant::now);
        let (start, scoring) = (self.computed, self.prompt_scores.is_some());
        let end = self.tokens.len().min(start + if scoring { rows.min(SCORED_ROWS) } else { rows });
        Chunk { start, end, outputs: if scoring { end - start } else { usize::from(end == self.tokens.len()) } }
    }

    /// Takes the logits of a chunk's outputs.
    pub fn advance<'a>(&mut self, chunk: Chunk, rows: impl Iterator<Item = &'a [f32]>) {
        self.computed = chunk.end;
        for (predicted, logits) in (chunk.end + 1 - chunk.outputs..).zip(rows) {
            // No early exit, so that the loop vectorizes.
            if !logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
                return self.fail(Failure::NonFinite);
            }
            match (self.tokens.get(predicted), &mut self.prompt_scores) {
                (Some(&token), Some(scores)) => scores.extend(self.logprobs.map(|top| Score::new(logits, token, top))),
                _ => self.generate(logits),
            }
        }
    }

    fn generate(&mut self, logits: &[f32]) {
        let now = Instant::now();
        if self.tokens.len() == self.prompt_len {
            let elapsed = now - self.since.replace(now).unwrap_or(now);
            let scores = self.prompt_scores.take().unwrap_or_default();
            self.send(Event::Prefilled { cached: 0, elapsed, scores });
        }
        if self.tokens.len() < self.limit {
            let id = self.sampler.pick(logits, self.tokens.len());
            self.tokens.push(id);
            let score = self.logprobs.map(|top| Score::new(logits, id, top));
            self.send(Event::Token { id, score, elapsed: self.since.unwrap_or(now).elapsed() });
            if self.end_tokens.contains(&id) {
                return self.end(Event::Finished(Finish::EndToken));
            }
        }
        if self.tokens.len() == self.limit {
            self.end(Event::Finished(Finish::Length));
        }
    }

    pub fn fail(&mut self, failure: Failure) {
        self.end(Event::Failed(failure));
    }

    fn send(&mut self, event: Event) {
        if let Some(sink) = &mut self.sink {
            sink.send(event);
        }
    }

    fn end(&mut self, event: Event) {
        self.send(event);
        self.sink = None;
    }
}

/// No caller is left waiting, even after a panic.
impl Drop for Sequence {
    fn drop(&mut self) {
        self.fail(Failure::Stopped);
    }
}
