//! One reply, made of as many continuations as it takes. A continuation is one upstream request, whose prompt includes
//! the reply so far.
//!
//! A new continuation starts when a server is lost, when it stops before the reply is over, and when it picks a token
//! that the request's grammar forbids.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use dewar_engine::{DraftCounts, Event, Failure, FailureKind, Finish, Guide, Request, Sink};

use crate::server::{BackendError, Chunk, Server};
use crate::{Shared, lock, routing};

/// vLLM takes no more.
pub const MOST_BIASES: usize = 1024;
/// The tokens that may be forbidden one by one at one place.
const MOST_REFUSALS: usize = 32;

/// `None` once the client has left, or has had its last event.
pub type Outlet = Arc<Mutex<Option<Box<dyn Sink>>>>;

pub struct Reply {
    shared: Arc<Shared>,
    outlet: Outlet,
    /// Its prompt grows with the reply, and its limit shrinks.
    request: Request,
    guide: Option<Box<dyn Guide>>,
    /// What the grammar has refused at the current place.
    refused: Vec<u32>,
    began: Instant,
    first_token: Option<Instant>,
    cached: usize,
    continuations: u64,
}

/// No client is left waiting, even after a panic.
impl Drop for Reply {
    fn drop(&mut self) {
        self.end(Event::Failed(Failure::Stopped));
    }
}

impl Reply {
    pub fn new(shared: Arc<Shared>, request: Request, outlet: Outlet) -> Self {
        let guide = request.guidance.as_ref().map(|guidance| guidance.0());
        Self {
            shared,
            outlet,
            request,
            guide,
            refused: Vec::new(),
            began: Instant::now(),
            first_token: None,
            cached: 0,
            continuations: 0,
        }
    }

    fn send(&self, event: Event) {
        lock(&self.outlet).iter_mut().for_each(|sink| sink.send(event.clone()));
    }

    fn end(&self, event: Event) {
        self.send(event);
        *lock(&self.outlet) = None;
    }

    fn is_over(&self) -> bool {
        lock(&self.outlet).as_ref().is_none_or(|sink| sink.is_closed())
    }

    fn announce(&mut self) -> Instant {
        if self.first_token.is_none() {
            self.send(Event::Prefilled { cached: self.cached, elapsed: self.began.elapsed(), scores: Vec::new() });
        }
        *self.first_token.get_or_insert_with(Instant::now)
    }

    fn finish(&mut self, finish: Finish) {
        self.announce();
        self.end(Event::Finished(finish));
    }

    pub fn run(mut self) {
        let (shared, mut tried, mut why) = (self.shared.clone(), Vec::new(), String::new());
        let prefixes = routing::prefix_hashes(&self.request.prompt, self.request.cache_salt.as_deref());
        if self.request.max_tokens == 0 {
            self.finish(Finish::Length);
        }
        while !self.is_over() {
            let Some(index) = lock(&shared.router).take(&prefixes, &tried, Instant::now()) else {
                return self.end(Event::Failed(Failure::Remote(
                    FailureKind::Retryable,
                    format!("no upstream can answer: {why}"),
                )));
            };
            let (server, mut outcome) = (&shared.servers[index], Ok(()));
            while outcome.is_ok() && !self.is_over() {
                outcome = self.continuation(server);
            }
            let is_news =
                lock(&shared.router).release(index, matches!(outcome, Err(BackendError::Lost(_))).then(Instant::now));
            match outcome {
                Ok(()) => {}
                Err(BackendError::Refused(why)) => self
                    .end(Event::Failed(Failure::Remote(FailureKind::Refused, format!("the upstream refused: {why}")))),
                Err(BackendError::Lost(cause)) => {
                    // Without its words, which may quote the prompt.
                    is_news.then(|| tracing::warn!("the upstream at {} has failed", server.url));
                    tried.push(index);
                    why = cause;
                }
            }
        }
    }

    /// Runs one continuation. After the grammar has rejected a token, it is short and has a logit bias: for all tokens
    /// that the grammar allows, or against the rejected ones.
    fn continuation(&mut self, server: &Server) -> Result<(), BackendError> {
        let mut request = self.request.clone();
        request.sampling.seed = request.sampling.seed.wrapping_add(self.continuations);
        self.continuations += 1;
        request.max_tokens = request.max_tokens.min(server.max_continuation_tokens);
        let mut allowed_fragment = None;
        // A server that starts inside a character may stream nothing of what it picks.
        let is_in_character = request.prompt.last().is_some_and(|&last| self.shared.fragments.has(last));
        let steering = self.guide.as_mut().filter(|_| is_in_character || !self.refused.is_empty());
        let allowed = steering.map(|guide| guide.permitted());
        if let Some(allowed) = allowed.filter(|allowed| !(allowed.is_empty() && self.refused.is_empty())) {
            let (most, bias, tokens) = match allowed[..] {
                [] => {
                    self.accept(self.refused[0]);
                    return Ok(());
                }
                [only] => {
                    self.accept(only);
                    return Ok(());
                }
                _ if self.refused.len() > MOST_REFUSALS => {
                    return Err(BackendError::Refused("it will not keep to the grammar".into()));
                }
                _ if allowed.len() <= MOST_BIASES => (1, 100.0, &allowed),
                // Enough for a whole character.
                _ => (4, -100.0, &self.refused),
            };
            let own = std::mem::take(&mut request.logit_bias);
            let with_own = |&token: &u32| {
                (
                    token,
                    (bias + own.iter().find(|entry| entry.0 == token).map_or(0.0, |entry| entry.1))
                        .clamp(-100.0, 100.0),
                )
            };
            let others = own.iter().copied().filter(|(token, _)| !tokens.contains(token));
            request.logit_bias = tokens.iter().map(with_own).chain(others).take(MOST_BIASES).collect();
            request.max_tokens = request.max_tokens.min(most);
            allowed_fragment = allowed.iter().copied().find(|&token| most == 1 && self.shared.fragments.has(token));
        }
        let (is_whole, mut received) = (request.max_tokens == self.request.max_tokens, 0);
        let stream = match server.generate(&request) {
            // The server accepted the earlier continuations, so its context must be full.
            Err(BackendError::Refused(_)) if self.first_token.is_some() && self.refused.is_empty() => {
                self.finish(Finish::Length);
                return Ok(());
            }
            stream => stream?,
        };
        for chunk in stream {
            let Chunk { mut tokens, made, cached, is_full } = chunk?;
            self.cached = cached
                .filter(|_| self.first_token.is_none())
                .map_or(self.cached, |cached| cached.min(request.prompt.len()));
            if let (Some((made, text)), &[last]) = (&made, &tokens[..]) {
                let unsent = self.shared.fragments.before(last, made.saturating_sub(received + 1), text);
                tokens.splice(..0, unsent.unwrap_or_default());
            }
            received = made.filter(|_| !tokens.is_empty()).map_or(received + tokens.len(), |(made, _)| made);
            for token in tokens {
                if self.guide.as_mut().is_some_and(|guide| !guide.permits(token)) {
                    self.refused.push(token);
                    return Ok(());
                }
                self.accept(token);
                if self.is_over() {
                    return Ok(());
                }
            }
            match is_full {
                Some(true) if is_whole => {
                    self.finish(Finish::Length);
                    return Ok(());
                }
                // llama.cpp does not say which part of a character it picked.
                Some(_) if received == 0 => {
                    return allowed_fragment
                        .map(|token| self.accept(token))
                        .ok_or(BackendError::Lost("it ended without a token".into()));
                }
                None if !self.is_over() => {}
                _ => break,
            }
        }
        Ok(())
    }

    fn accept(&mut self, id: u32) {
        let elapsed = self.announce().elapsed();
        self.send(Event::Token { id, score: None, drafts: DraftCounts::default(), elapsed });
        self.guide.iter_mut().for_each(|guide| guide.advance(id));
        self.refused.clear();
        self.request.prompt.push(id);
        self.request.max_tokens -= 1;
        if self.request.end_tokens.contains(&id) {
            self.finish(Finish::EndToken);
        } else if self.request.max_tokens == 0 {
            self.finish(Finish::Length);
        }
    }
}
