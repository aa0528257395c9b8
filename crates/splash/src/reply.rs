//! One request in the child: checks that its frames come in order, and passes them on as events.

use std::time::Instant;

use dewar_engine::{DraftCounts, Event, Failure, FailureKind, Finish, Guide, Request, Sink};

use crate::masks;
use crate::wire::{self, Command, Done, Ending, Fault, Job};

pub struct Reply {
    /// `None` once the client has all that it will get.
    sink: Option<Box<dyn Sink>>,
    /// Without its prompt.
    request: Request,
    prompt_tokens: usize,
    most_tokens: usize,
    scored: usize,
    guide: Option<Box<dyn Guide>>,
    /// The cached tokens, and when it started.
    started: Option<(usize, Instant)>,
    progress: Option<usize>,
    first_token: Option<Instant>,
    received: usize,
    /// The last token waits for the counts of draft tokens, which come only with the end.
    held: Option<u32>,
    pub cancelled: Option<Instant>,
}

/// Which of the protocol's rules the child broke.
pub type Broken = &'static str;

fn require(holds: bool, rule: Broken) -> Result<(), Broken> {
    if holds { Ok(()) } else { Err(rule) }
}

impl Reply {
    pub fn new(request: Request, job: &Job, sink: Box<dyn Sink>) -> Self {
        Self {
            sink: Some(sink),
            prompt_tokens: job.prompt.len(),
            most_tokens: job.most_tokens as usize,
            scored: job.scored.len(),
            guide: request.guidance.as_ref().filter(|_| job.is_masked).map(|guidance| guidance.0()),
            request: Request { prompt: Vec::new(), ..request },
            started: None,
            progress: None,
            first_token: None,
            received: 0,
            held: None,
            cancelled: None,
        }
    }

    pub fn has_started(&self) -> bool {
        self.started.is_some()
    }

    pub fn is_unwanted(&self) -> bool {
        self.sink.as_ref().is_none_or(|sink| sink.is_closed())
    }

    fn send(&mut self, event: Event) {
        self.sink.iter_mut().for_each(|sink| sink.send(event.clone()));
    }

    /// Sends the client's last event.
    pub fn end(&mut self, event: Event) {
        self.sink.take().into_iter().for_each(|mut sink| sink.send(event.clone()));
    }

    /// `stop_tokens` are the child's own. Returns what it must be told.
    pub fn take(
        &mut self,
        event: wire::Event,
        (vocab_size, stop_tokens): (usize, &[u32]),
        now: Instant,
    ) -> Result<Option<Command>, Broken> {
        match (event, self.started) {
            (wire::Event::Start(_, cached), None) if cached <= self.prompt_tokens => self.started = Some((cached, now)),
            (wire::Event::Progress(_, read, elapsed), Some((cached, _))) => {
                let is_due = self.request.reports_progress && self.received == 0;
                require(
                    is_due && Some(read) > self.progress && (cached..=self.prompt_tokens).contains(&read),
                    "progress out of turn",
                )?;
                self.progress = Some(read);
                self.send(Event::Progress { cached, read, elapsed });
            }
            (wire::Event::Mask(id, query), Some(_)) => {
                let guide = self.guide.as_mut().ok_or("a mask that was not offered")?;
                let words = masks::answer(&mut **guide, &query, vocab_size);
                return Ok(Some(Command::Mask { id, query: query.query, words }));
            }
            (wire::Event::Tokens(_, before, tokens), Some((cached, began))) => {
                require(before == self.received && before + tokens.len() <= self.most_tokens, "tokens out of turn")?;
                require(tokens.iter().all(|&token| (token as usize) < vocab_size), "a token outside the vocabulary")?;
                if self.first_token.is_none() {
                    self.first_token = Some(now);
                    self.send(Event::Prefilled { cached, elapsed: now - began, scores: Vec::new() });
                }
                tokens.into_iter().for_each(|token| self.add(token, stop_tokens, now));
            }
            (wire::Event::Done(_, done), _) => self.finish(done)?,
            (wire::Event::Failed(_, fault), _) => self.end(Event::Failed(failure(fault))),
            _ => return Err("a frame out of turn"),
        }
        Ok(None)
    }

    fn add(&mut self, token: u32, stop_tokens: &[u32], now: Instant) {
        self.received += 1;
        self.guide.iter_mut().for_each(|guide| guide.advance(token));
        let (is_end, elapsed) = (self.request.end_tokens.contains(&token), now - self.first_token.unwrap_or(now));
        if self.request.max_tokens == 0 || self.held.is_some() {
            return;
        }
        if self.received == self.most_tokens || is_end && stop_tokens.contains(&token) {
            self.held = Some(token);
            return;
        }
        self.send(Event::Token { id: token, score: None, drafts: DraftCounts::default(), elapsed });
        // One of the client's own, which the child knows nothing of.
        if is_end {
            self.end(Event::Finished(Finish::EndToken));
        }
    }

    fn finish(&mut self, done: Done) -> Result<(), Broken> {
        let Done { ending, prefill_time, decode_time, drafted, accepted, mut logits, .. } = done;
        require(
            (done.prompt_tokens, done.reply_tokens) == (self.prompt_tokens, self.received),
            "counts that disagree",
        )?;
        if ending == Ending::Cancelled {
            self.end(Event::Failed(Failure::Remote(FailureKind::Retryable, "Splash cancelled the request".into())));
            return Ok(());
        }
        let (cached, _) = self.started.ok_or("an end without a start")?;
        require(logits.len() == self.scored, "the wrong number of logits")?;
        require(ending != Ending::Length || self.received == self.most_tokens, "a reply that is too short")?;
        if self.scored > 0 {
            logits.truncate(self.request.selected_logits.len());
            self.send(Event::SelectedLogits(logits));
        }
        if self.first_token.is_none() {
            self.send(Event::Prefilled { cached, elapsed: prefill_time, scores: Vec::new() });
        }
        if let Some(id) = self.held {
            self.send(Event::Token {
                id,
                score: None,
                drafts: DraftCounts { checked: drafted, accepted },
                elapsed: decode_time,
            });
        }
        let is_whole = self.held.map_or(ending == Ending::Stop, |token| self.request.end_tokens.contains(&token));
        self.end(Event::Finished(if is_whole && self.request.max_tokens > 0 {
            Finish::EndToken
        } else {
            Finish::Length
        }));
        Ok(())
    }
}

fn failure(Fault { is_retryable, code, message }: Fault) -> Failure {
    let kind = match code.as_str() {
        "deadline_exceeded" => FailureKind::Timeout,
        _ if is_retryable => FailureKind::Retryable,
        "invalid_request" | "capacity_exhausted" | "kv_disk_quota" => FailureKind::Refused,
        _ => FailureKind::Fault,
    };
    Failure::Remote(kind, format!("Splash: {message} ({code})"))
}
