//! A running request, as a stream of deltas that any API protocol can serialize. Dropping it cancels the request.

use std::sync::{Arc, Weak};
use std::time::Duration;

use dewar_chat::{Conversation, Format, Parts, ReplyStart, Role, TextStream};
use dewar_engine::{Event, Failure, Finish, Request, Sink, TokenLogprobs, ValidationError};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::admission::{AdmissionPermit, Place, in_time};
use crate::cache_misses::Comparison;
use crate::error::{ApiError, Result};
use crate::metrics::Meter;
use crate::options::StopConditions;
use crate::relaxed::Relaxed;
use crate::repetition::{Loop, Repetition};
use crate::request_log::{Outcome, RequestLog};
use crate::service::Prepared;
use crate::{Service, warn};

pub struct Token {
    pub id: u32,
    pub score: Option<TokenLogprobs>,
}

#[derive(PartialEq, Eq)]
pub enum FinishReason {
    EndToken,
    StopString(String),
    Length,
}

/// What happened since the last delta. Text lags behind tokens while it is held back.
#[derive(Default)]
pub struct Delta {
    /// When prefill ends: the prompt, with logprobs if they were asked for.
    pub prompt: Vec<Token>,
    pub selected_logits: Vec<f32>,
    pub tokens: Vec<Token>,
    pub parts: Parts,
    /// How much of the prompt has been read, in llama.cpp's form. Such a delta holds nothing else.
    pub progress: Option<Value>,
    pub finish_reason: Option<FinishReason>,
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
    pub reasoning: usize,
    pub drafted: usize,
    pub accepted: usize,
    pub prompt_time: Duration,
    pub generation_time: Duration,
}

impl std::ops::Add for Counts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            prompt: self.prompt + other.prompt,
            cached: self.cached + other.cached,
            generated: self.generated + other.generated,
            reasoning: self.reasoning + other.reasoning,
            drafted: self.drafted + other.drafted,
            accepted: self.accepted + other.accepted,
            prompt_time: self.prompt_time + other.prompt_time,
            generation_time: self.generation_time + other.generation_time,
        }
    }
}

impl Counts {
    /// As llama.cpp reports them.
    pub fn timings(self) -> Value {
        json!({
            "cache_n": self.cached,
            "prompt_n": self.prompt - self.cached,
            "prompt_ms": milliseconds(self.prompt_time),
            "predicted_n": self.generated,
            "predicted_ms": milliseconds(self.generation_time),
            "draft_n": self.drafted,
            "draft_n_accepted": self.accepted,
        })
    }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

/// The request for one of several choices. Each has a seed of its own.
pub fn for_choice(request: &Request, index: usize) -> Request {
    let mut request = request.clone();
    request.sampling.seed = request.sampling.seed.wrapping_add(index as u64);
    request
}

/// A conversation that is ready to be answered.
pub struct Turn<'a> {
    permit: &'a AdmissionPermit,
    /// Where the messages came from.
    field: &'a str,
    request: Request,
    reader: TextStream,
    repetition: Option<Repetition>,
    comparison: Comparison,
    relaxed: Relaxed,
    pub reply_start: ReplyStart,
}

impl<'a> Turn<'a> {
    pub fn new(
        permit: &'a AdmissionPermit,
        field: &'a str,
        request: Request,
        conversation: &Conversation,
        stop_conditions: StopConditions,
    ) -> Result<Self> {
        let service = &permit.service;
        let prepared = service.with_conversation(request, conversation);
        let Prepared { request, reply_start, relaxed } =
            prepared.map_err(|cause| ApiError::unreadable(field, cause, service.context()))?;
        let reader =
            stop_conditions.apply(service.chat.reader(conversation, reply_start, stop_conditions.stops.clone()));
        let repetition = stop_conditions.stops_loops(service).then(|| {
            let given = conversation.messages.iter().filter(|message| message.role != Role::Assistant);
            Repetition::new(given.map(|message| &*message.content).collect(), conversation.format != Format::Text)
        });
        let knows_cache = service.engine.stats().cache_limit > 0;
        let comparison = service.cache_misses.compare(&service.chat, conversation, &request, knows_cache);
        Ok(Self { permit, field, request, reader, repetition, comparison, relaxed, reply_start })
    }

    /// Puts tokens of earlier turns before the prompt.
    pub fn after(mut self, earlier: &[u32]) -> Self {
        let Request { prompt, images, state_checkpoints, last_message, .. } = &mut self.request;
        // The template begins every prompt with the start token, if the model has one.
        let added = self.permit.service.chat.tokenizer.encode("", true).unwrap_or_default();
        let kept = if prompt.starts_with(&added) && earlier.starts_with(&added) { added.len() } else { 0 };
        prompt.splice(kept..kept, earlier[kept..].iter().copied());
        let positions = images.iter_mut().map(|(start, _)| start).chain(state_checkpoints).chain(last_message);
        positions.for_each(|position| *position += earlier.len() - kept);
        self
    }

    pub fn start(&self, choice: usize) -> Result<Generation> {
        let generation = Generation::start(self.permit, for_choice(&self.request, choice), self.reader.clone());
        let generation = generation.map_err(|invalid| ApiError::refused(self.field, invalid))?;
        Ok(generation.watched(
            self.repetition.clone(),
            (choice == 0).then(|| self.comparison.clone()),
            self.relaxed.clone(),
        ))
    }
}

pub struct Generation {
    service: Arc<Service>,
    log: Arc<RequestLog>,
    events: mpsc::UnboundedReceiver<Event>,
    deadline: Option<Instant>,
    prompt: Vec<u32>,
    end_tokens: Vec<u32>,
    text: TextStream,
    repetition: Option<Repetition>,
    comparison: Option<Comparison>,
    pub relaxed: Relaxed,
    pub counts: Counts,
    pub has_ended: bool,
}

/// The channel needs no bound of its own, since the context bounds a request's events.
struct Channel {
    events: mpsc::UnboundedSender<Event>,
    meter: Meter,
    /// It is weak so that the line is written when the client leaves, and not when the engine notices.
    log: Weak<RequestLog>,
    /// Held for as long as the engine works, so a client that reads slowly holds no place in the queue.
    place: Option<Arc<Place>>,
}

impl Sink for Channel {
    fn send(&mut self, event: Event) {
        // A client that has its whole reply may ask again at once, and must not be counted twice.
        self.place.take_if(|_| matches!(event, Event::Finished(_) | Event::Failed(_)));
        if let Some(log) = self.log.upgrade().filter(|_| !self.is_closed()) {
            log.count(&event, self.meter.prompt);
            self.meter.count(&log.metrics, &event);
            let _ = self.events.send(event);
        }
    }

    fn is_closed(&self) -> bool {
        self.events.is_closed()
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        self.log.add_outcome(if self.has_ended { Outcome::Finished } else { Outcome::Cancelled });
    }
}

impl Generation {
    pub fn start(
        permit: &AdmissionPermit,
        request: Request,
        text: TextStream,
    ) -> std::result::Result<Self, ValidationError> {
        let (AdmissionPermit { service, log, deadline, place, group }, (sender, events)) =
            (permit.clone(), mpsc::unbounded_channel());
        let (prompt, end_tokens) = (request.prompt.clone(), request.end_tokens.clone());
        let meter = Meter::new(prompt.len(), log.arrived);
        let channel = Channel { events: sender, meter, log: Arc::downgrade(&log), place: Some(place) };
        service.engine.submit(Request { group: Some(group), ..request }, Box::new(channel))?;
        log.metrics.replies.inc();
        let counts = Counts { prompt: prompt.len(), ..Counts::default() };
        Ok(Self {
            service,
            log,
            events,
            deadline,
            prompt,
            end_tokens,
            text,
            repetition: None,
            comparison: None,
            relaxed: Relaxed::default(),
            counts,
            has_ended: false,
        })
    }

    pub fn watched(mut self, repetition: Option<Repetition>, comparison: Option<Comparison>, relaxed: Relaxed) -> Self {
        (self.repetition, self.comparison, self.relaxed) = (repetition, comparison, relaxed);
        self
    }

    /// The delta with an ending is the last. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Delta> {
        let mut delta = Delta::default();
        self.add_event(&mut delta).await?;
        Ok(delta)
    }

    /// All deltas as one.
    pub async fn whole(&mut self) -> Result<Delta> {
        let mut delta = Delta::default();
        while delta.finish_reason.is_none() {
            self.add_event(&mut delta).await?;
        }
        Ok(delta)
    }

    async fn add_event(&mut self, delta: &mut Delta) -> Result<()> {
        let event = in_time(self.deadline, self.events.recv()).await.inspect_err(|_| self.fail())?;
        match event.unwrap_or(Event::Failed(Failure::Stopped)) {
            Event::SelectedLogits(logits) => delta.selected_logits = logits,
            Event::Progress { cached, read, elapsed } => {
                let (total, time) = (self.counts.prompt, milliseconds(elapsed));
                delta.progress = Some(json!({"total": total, "cache": cached, "processed": read, "time_ms": time}));
            }
            Event::Prefilled { cached, elapsed, scores } => {
                (self.counts.cached, self.counts.prompt_time) = (cached, elapsed);
                self.comparison.iter_mut().for_each(|turn| self.service.cache_misses.settle(turn, cached));
                // Nothing predicts the first token.
                let mut scores = std::iter::once(None).chain(scores.into_iter().map(Some));
                delta.prompt = self.prompt.drain(..).map(|id| Token { id, score: scores.next().flatten() }).collect();
            }
            Event::Token { id, score, drafts, elapsed } => {
                (self.counts.drafted, self.counts.accepted) = (drafts.checked, drafts.accepted);
                self.counts.generated += 1;
                self.counts.generation_time = elapsed;
                delta.tokens.push(Token { id, score });
                self.counts.reasoning += usize::from(self.text.is_reasoning());
                self.comparison.iter_mut().for_each(|turn| turn.add_to_reply(id));
                if !self.end_tokens.contains(&id) {
                    self.add_token(id, delta);
                }
            }
            Event::Finished(finish) => {
                self.text.finish(finish == Finish::Length, &mut delta.parts);
                delta.finish_reason =
                    Some(if finish == Finish::Length { FinishReason::Length } else { FinishReason::EndToken });
            }
            Event::Failed(failure) => {
                self.fail();
                return Err(ApiError::failed(failure));
            }
        }
        if let Some(stop) = self.text.stop() {
            delta.finish_reason = Some(FinishReason::StopString(stop.into()));
        }
        self.has_ended = delta.finish_reason.is_some();
        if self.has_ended {
            self.events.close();
            self.comparison.take().into_iter().for_each(|turn| self.service.cache_misses.remember(turn));
        }
        Ok(())
    }

    fn fail(&mut self) {
        self.has_ended = true;
        self.log.add_outcome(Outcome::Failed);
    }

    /// Ends the reply if it has gone on after its calls, or is in a loop.
    fn add_token(&mut self, id: u32, delta: &mut Delta) {
        let (tokenizer, mut parts) = (&self.service.chat.tokenizer, Parts::default());
        self.text.push(tokenizer, id, &mut parts);
        let found = self.repetition.as_mut().and_then(|repetition| repetition.push(tokenizer, id, &parts.0));
        parts.0.into_iter().for_each(|part| delta.parts.push(part));
        if self.text.has_ended() {
            delta.finish_reason = Some(FinishReason::EndToken);
        } else if let Some(Loop { period, rounds }) = found {
            warn::warn(&format!("a reply was ended as too long, since it repeated {period} tokens {rounds} times"));
            delta.finish_reason = Some(FinishReason::Length);
        }
        delta
            .finish_reason
            .iter()
            .for_each(|finish_reason| self.text.finish(*finish_reason == FinishReason::Length, &mut delta.parts));
    }
}
