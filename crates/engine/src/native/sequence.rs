//! One request's progress: which tokens to run next, and what their logits mean.

use std::collections::BTreeMap;
use std::time::Instant;

use dewar_program::{Footprint, ImageSpan};

use super::batch::TokenDemand;
use super::images::Images;
use super::vision::VisionWorker;
use crate::cache::ResumePoint;
use crate::draft::{DraftTree, Reply};
use crate::key::Key;
use crate::logprobs::are_finite;
use crate::outputs::Outputs;
use crate::sampling::Sampler;
use crate::{DraftCounts, Event, Failure, Finish, ModelLimits, Priority, Request, Sink, TokenLogprobs};

/// A long prompt's recurrent state is checkpointed at this interval of tokens.
pub const CHECKPOINT_EVERY: usize = 2048;
/// A long prompt keeps one sliding window in this many.
const WINDOWS_APART: usize = 16;
/// Prompts that share a document part from each other in their question, so the window is kept for that many tokens
/// before a prompt's end.
const QUESTION_TOKENS: usize = 256;

/// One sequence's tokens in a step: a prefill chunk, or one token to decode. The last `outputs` need logits.
#[derive(Clone, Copy)]
pub struct Chunk {
    pub start: usize,
    pub end: usize,
    pub outputs: usize,
}

/// `computed <= tokens.len() <= limit`
pub struct Sequence {
    pub salt_hash: Key,
    pub priority: Priority,
    pub group: Option<u64>,
    /// The prompt, then the reply so far.
    tokens: Vec<u32>,
    /// The tokens for cache keys, if images make them differ from `tokens`.
    key_tokens: Option<Vec<u32>>,
    pub images: Images,
    /// Tokens from this position on wait for an image to be encoded.
    ready_until: usize,
    prompt_len: usize,
    computed: usize,
    limit: usize,
    /// The tokens that came from the prefix cache, known once its first step has run.
    cached: Option<usize>,
    /// The positions at which to checkpoint recurrent state, and whether other conversations may share each.
    checkpoints: BTreeMap<usize, bool>,
    /// Where to keep the sliding window.
    pub resume_points: Vec<ResumePoint>,
    end_tokens: Vec<u32>,
    logprobs: Option<usize>,
    /// The prompt's logprobs so far, while they are being gathered.
    prompt_scores: Option<Vec<TokenLogprobs>>,
    sampler: Sampler,
    reports_progress: bool,
    selected_logits: Vec<u32>,
    /// When the prefill began, and later when it ended.
    since: Option<Instant>,
    drafts: DraftCounts,
    failed: bool,
    /// `None` after the last event.
    sink: Option<Box<dyn Sink>>,
}

impl Sequence {
    pub fn new(request: Request, sink: Box<dyn Sink>, limits: ModelLimits, footprint: Footprint) -> Self {
        let prompt_len = request.prompt.len();
        // A repeat of this prompt must run its last token again, to get the logits.
        let last = request.last_message.unwrap_or(prompt_len).min(prompt_len - 1);
        let shared = |every: usize| (every..prompt_len).step_by(every).chain(request.state_checkpoints.iter().copied());
        let (mut checkpoints, mut resume_points) = (BTreeMap::new(), Vec::new());
        if footprint.slot > 0 {
            checkpoints.insert(last, false);
            checkpoints.extend(shared(CHECKPOINT_EVERY).map(|position| (position, true)));
        }
        if footprint.window_page > 0 {
            let positions = shared(CHECKPOINT_EVERY.max(WINDOWS_APART * footprint.window));
            resume_points
                .extend(positions.map(|position| ResumePoint { positions: position..position + 1, shared: true }));
            resume_points
                .push(ResumePoint { positions: last.saturating_sub(QUESTION_TOKENS)..prompt_len, shared: false });
        }
        let postponed = if request.min_tokens > 0 { request.end_tokens.clone() } else { Vec::new() };
        Self {
            salt_hash: Key::salt_hash(request.cache_salt.as_deref()),
            priority: request.priority,
            group: request.group,
            sampler: Sampler::new(request.sampling, &request.prompt, request.penalty_window)
                .postponing(postponed, prompt_len.saturating_add(request.min_tokens))
                .steered(request.logit_bias, request.guidance.map(|guidance| guidance.0())),
            reports_progress: request.reports_progress,
            selected_logits: request.selected_logits,
            tokens: request.prompt,
            key_tokens: None,
            images: Images::new(request.images),
            ready_until: usize::MAX,
            prompt_len,
            computed: 0,
            limit: prompt_len.saturating_add(request.max_tokens).min(limits.context),
            cached: None,
            checkpoints,
            resume_points,
            end_tokens: request.end_tokens,
            logprobs: request.logprobs,
            prompt_scores: (request.score_prompt && request.logprobs.is_some()).then(Vec::new),
            since: None,
            drafts: DraftCounts::default(),
            failed: false,
            sink: Some(sink),
        }
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The tokens from which prefix cache keys are computed.
    pub fn key_tokens(&self) -> &[u32] {
        self.key_tokens.as_ref().unwrap_or(&self.tokens)
    }

    pub fn image_spans(&self) -> &[ImageSpan] {
        &self.images.image_spans
    }

    /// Computes the key tokens of a prompt with images. Returns whether they are ready for a prefix cache lookup.
    pub fn resolve_key_tokens(&mut self, vision_worker: &VisionWorker) -> bool {
        if self.key_tokens.is_none() && !self.image_spans().is_empty() {
            let key_tokens = self.images.key_tokens(&self.tokens, vision_worker);
            self.key_tokens = key_tokens.map_err(|failure| self.fail(failure)).unwrap_or(None);
        }
        self.key_tokens.is_some() || self.image_spans().is_empty()
    }

    /// Has the next image encoded. Returns whether the next token can run, or must wait for that.
    pub fn prepare_images(&mut self, vision_worker: &VisionWorker) -> bool {
        let ready = self.images.ready_until(self.computed, self.salt_hash, vision_worker);
        self.ready_until = ready.map_err(|failure| self.fail(failure)).unwrap_or(0);
        self.ready_until > self.computed
    }

    pub fn computed(&self) -> usize {
        self.computed
    }

    /// During prefill: the tokens done, and the prompt's length.
    pub fn prefill(&self) -> Option<[usize; 2]> {
        (self.computed < self.prompt_len).then_some([self.computed, self.prompt_len])
    }

    /// The key tokens that may come from the prefix cache, because their logits are not needed.
    pub fn reusable(&self) -> &[u32] {
        &self.key_tokens()[..self.prompt_scores.as_ref().map_or(self.tokens.len() - 1, Vec::len)]
    }

    pub fn is_over(&self) -> bool {
        self.sink.as_ref().is_none_or(|sink| sink.is_closed())
    }

    pub fn has_failed(&self) -> bool {
        self.failed
    }

    pub fn resume(&mut self, position: usize, now: Instant) {
        self.computed = position;
        self.since.get_or_insert(now);
    }

    /// Adds a checkpoint at the end of a prefix that another conversation shares.
    pub fn request_shared_checkpoint(&mut self, position: usize) {
        self.checkpoints.insert(position, true);
        if !self.resume_points.iter().any(|point| point.shared && point.positions.start == position) {
            self.resume_points.push(ResumePoint { positions: position..position + 1, shared: true });
        }
    }

    /// Whether a checkpoint is due here, and if so whether it is shared.
    pub fn take_checkpoint(&mut self) -> Option<bool> {
        self.checkpoints.remove(&self.computed)
    }

    /// The shared checkpoints that it skipped, because its cached prefix reached past them.
    pub fn skipped_checkpoints(&self) -> impl Iterator<Item = usize> {
        self.checkpoints.range(..=self.computed).filter(|(_, shared)| **shared).map(|(&position, _)| position)
    }

    /// The end of its least step: of the next token, or of an image whose tokens attend to each other.
    pub fn least_end(&self) -> usize {
        let next = self.images.indivisible_from(self.computed).filter(|image| image.start <= self.computed);
        next.map_or(self.computed + 1, |image| image.end)
    }

    pub fn demand(&self, arrival: u64) -> TokenDemand {
        let (remaining, indivisible) = (self.tokens.len() - self.computed, self.least_end() - self.computed);
        let image = self.images.indivisible_from(self.computed).map(|image| image.start);
        let stop = [self.next_checkpoint(), image].into_iter().flatten().fold(self.ready_until, usize::min);
        let unbroken = remaining.min(stop.saturating_sub(self.computed)).max(indivisible);
        let (scoring, priority) = (self.prompt_scores.is_some(), self.priority);
        TokenDemand { remaining, unbroken, indivisible, scoring, priority, arrival }
    }

    pub fn chunk(&self, rows: usize) -> Chunk {
        let (start, end) = (self.computed, self.computed + rows);
        Chunk { start, end, outputs: end.saturating_sub(start.max(self.reusable().len())) }
    }

    /// Whether it needs no more of a row than the likeliest tokens.
    pub fn can_use_shortlists(&self) -> bool {
        self.logprobs.is_none() && self.selected_logits.is_empty() && self.sampler.deciding_tokens().is_some()
    }

    /// Records a computed chunk, and turns its logits into prompt logprobs or a sampled token. They start at `first`.
    pub fn advance(&mut self, chunk: Chunk, outputs: &mut Outputs, first: usize, now: Instant) {
        let cached = *self.cached.get_or_insert(chunk.start);
        self.computed = chunk.end;
        if self.reports_progress && self.tokens.len() == self.prompt_len {
            self.send(Event::Progress { cached, read: chunk.end, elapsed: now - self.since.unwrap_or(now) });
        }
        for (predicted, row) in (chunk.end + 1 - chunk.outputs..).zip(first..first + chunk.outputs) {
            match self.tokens.get(predicted).copied().zip(self.logprobs).filter(|_| self.prompt_scores.is_some()) {
                Some((token, top)) => {
                    let score = self.whole_row(outputs, row).map(|logits| TokenLogprobs::new(logits, token, top));
                    self.prompt_scores.get_or_insert_default().extend(score);
                }
                None => self.generate(outputs, row, now, |_| false),
            }
            if self.failed {
                return;
            }
        }
    }

    /// What drafters may know, once the reply has begun.
    pub fn reply(&self, id: u64) -> Option<Reply<'_>> {
        (self.tokens.len() > self.prompt_len).then(|| Reply {
            id,
            salt: self.salt_hash.0,
            tokens: &self.tokens,
            prompt_len: self.prompt_len,
            sampling: self.sampler.settings,
            forced_tokens: &[],
        })
    }

    pub fn forced_tokens(&mut self) -> Vec<u32> {
        self.sampler.forced_tokens()
    }

    /// The greatest useful draft depth. A reply's last token is never run, and a draft may not pass a checkpoint.
    pub fn room_for_draft_tokens(&self) -> usize {
        let end = self.next_checkpoint().unwrap_or(usize::MAX).min(self.limit - 1);
        if self.computed + 1 == self.tokens.len() { end.saturating_sub(self.tokens.len()) } else { 0 }
    }

    fn next_checkpoint(&self) -> Option<usize> {
        self.checkpoints.range(self.computed + 1..).next().map(|(&position, _)| position)
    }

    /// The verification of speculative decoding. It samples as plain decoding would, and walks down the draft tree
    /// while a child equals the sampled token. Returns the row of the last accepted node.
    pub fn verify(&mut self, tree: &DraftTree, outputs: &mut Outputs, first: usize, now: Instant) -> usize {
        self.drafts.checked += tree.tokens.len() - 1;
        let mut row = 0;
        loop {
            self.computed += 1;
            self.generate(outputs, first + row, now, |token| tree.child(row, token).is_some());
            match tree.child(row, self.tokens[self.tokens.len() - 1]) {
                Some(child) if self.sink.is_some() => row = child,
                _ => return row,
            }
        }
    }

    /// Fails the request unless the row can be fetched and is finite.
    fn whole_row<'a>(&mut self, outputs: &'a mut Outputs, row: usize) -> Option<&'a [f32]> {
        let logits = outputs.whole(row).map_err(Failure::from);
        let finite = logits.and_then(|logits| are_finite(logits).then_some(logits).ok_or(Failure::NonFinite));
        finite.map_err(|failure| self.fail(failure)).ok()
    }

    fn generate(&mut self, outputs: &mut Outputs, row: usize, now: Instant, was_drafted: impl FnOnce(u32) -> bool) {
        let shortlist = outputs.shortlist(row).filter(|_| self.tokens.len() < self.limit);
        let picked = shortlist.and_then(|shortlist| self.sampler.pick_among(shortlist, self.tokens.len()));
        // A sequence that can use shortlists reads its logits only to pick.
        let Some(logits) = picked.map(|_| &[][..]).or_else(|| self.whole_row(outputs, row)) else { return };
        if self.tokens.len() == self.prompt_len {
            let elapsed = now - self.since.replace(now).unwrap_or(now);
            let scores = self.prompt_scores.take().unwrap_or_default();
            if !self.selected_logits.is_empty() {
                self.send(Event::SelectedLogits(
                    self.selected_logits.iter().map(|&token| logits[token as usize]).collect(),
                ));
            }
            self.send(Event::Prefilled { cached: self.cached.unwrap_or(0), elapsed, scores });
        }
        if self.tokens.len() < self.limit {
            let id = picked.unwrap_or_else(|| self.sampler.pick(logits, self.tokens.len()));
            self.tokens.push(id);
            self.key_tokens.iter_mut().for_each(|key_tokens| key_tokens.push(id));
            self.drafts.accepted += usize::from(was_drafted(id));
            let score = self.logprobs.map(|top| TokenLogprobs::new(logits, id, top));
            self.send(Event::Token { id, score, drafts: self.drafts, elapsed: now - self.since.unwrap_or(now) });
            if self.end_tokens.contains(&id) {
                return self.end(Event::Finished(Finish::EndToken));
            }
        }
        if self.tokens.len() == self.limit {
            self.end(Event::Finished(Finish::Length));
        }
    }

    pub fn fail(&mut self, failure: Failure) {
        self.failed = true;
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
        self.fail(if std::thread::panicking() { Failure::Restarted } else { Failure::Stopped });
    }
}
