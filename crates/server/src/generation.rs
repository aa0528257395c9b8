//! A running request, as pieces of text that any dialect can present. Dropping it cancels the request.

use std::sync::Arc;
use std::time::Duration;

use dewar_chat::TextStream;
use dewar_engine::{Event, Failure, Finish, Refusal, Request, Score, Sink};
use tokio::sync::mpsc;

use crate::Service;
use crate::error::{ApiError, Result};

pub struct Token {
    pub id: u32,
    pub score: Option<Score>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// An end token or a stop string.
    Stop,
    Length,
}

/// What happened since the last piece. Text lags behind tokens while it is held back.
#[derive(Default)]
pub struct Piece {
    /// In the first piece: the prompt, with scores if they were asked for.
    pub prompt: Vec<Token>,
    pub tokens: Vec<Token>,
    pub text: String,
    pub ending: Option<Ending>,
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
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
            drafted: self.drafted + other.drafted,
            accepted: self.accepted + other.accepted,
            prompt_time: self.prompt_time + other.prompt_time,
            generation_time: self.generation_time + other.generation_time,
        }
    }
}

pub struct Generation {
    service: Arc<Service>,
    events: mpsc::UnboundedReceiver<Event>,
    prompt: Vec<u32>,
    end_tokens: Vec<u32>,
    text: TextStream,
    pub counts: Counts,
    pub has_ended: bool,
}

/// The channel needs no bound of its own, since the context bounds a request's events.
struct Channel(mpsc::UnboundedSender<Event>);

impl Sink for Channel {
    fn send(&mut self, event: Event) {
        let _ = self.0.send(event);
    }

    fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}

impl Generation {
    pub fn start(service: &Arc<Service>, request: Request, text: TextStream) -> std::result::Result<Self, Refusal> {
        let (sender, events) = mpsc::unbounded_channel();
        let (prompt, end_tokens) = (request.prompt.clone(), request.end_tokens.clone());
        service.engine.submit(request, Box::new(Channel(sender)))?;
        let counts = Counts { prompt: prompt.len(), ..Counts::default() };
        Ok(Self { service: service.clone(), events, prompt, end_tokens, text, counts, has_ended: false })
    }

    /// The piece with an ending is the last. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Result<Piece> {
        let mut piece = Piece::default();
        self.add_event(&mut piece).await?;
        Ok(piece)
    }

    /// All pieces as one.
    pub async fn whole(&mut self) -> Result<Piece> {
        let mut piece = Piece::default();
        while piece.ending.is_none() {
            self.add_event(&mut piece).await?;
        }
        Ok(piece)
    }

    async fn add_event(&mut self, piece: &mut Piece) -> Result<()> {
        match self.events.recv().await.unwrap_or(Event::Failed(Failure::Stopped)) {
            Event::Prefilled { cached, elapsed, scores } => {
                (self.counts.cached, self.counts.prompt_time) = (cached, elapsed);
                // Nothing predicts the first token.
                let mut scores = std::iter::once(None).chain(scores.into_iter().map(Some));
                piece.prompt = self.prompt.drain(..).map(|id| Token { id, score: scores.next().flatten() }).collect();
            }
            Event::Token { id, score, drafts, elapsed } => {
                (self.counts.drafted, self.counts.accepted) = (drafts.checked, drafts.accepted);
                self.counts.generated += 1;
                self.counts.generation_time = elapsed;
                piece.tokens.push(Token { id, score });
                if !self.end_tokens.contains(&id) {
                    piece.text += &self.text.push(&self.service.chat.tokenizer, id);
                }
                if self.text.is_stopped() {
                    self.events.close();
                    piece.ending = Some(Ending::Stop);
                }
            }
            Event::Finished(finish) => {
                piece.text += &self.text.finish();
                piece.ending = Some(if finish == Finish::Length { Ending::Length } else { Ending::Stop });
            }
            Event::Failed(failure) => return Err(ApiError::internal(failure)),
        }
        self.has_ended = piece.ending.is_some();
        Ok(())
    }
}
