//! The thread that starts the child, talks to it, and starts it again when it fails.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use dewar_engine::{EngineStats, Event, Failure, FailureKind, Request, Sink};
use serde_json::Value;

use crate::child::{Child, Heard, Launch};
use crate::session::Session;
use crate::wire::{self, Job, Ready};

/// A first start compiles programs for the Neural Engine.
const START_PATIENCE: Duration = Duration::from_secs(600);
/// How soon a client that has left is noticed.
const TEND_EVERY: Duration = Duration::from_millis(100);
/// A child that lived this long was not part of a run of failures.
const HEALTHY_AFTER: Duration = Duration::from_secs(60);
/// Before the first restart of a run, the second, and so on. The last goes on for ever.
const PAUSES: [u64; 5] = [0, 1, 5, 15, 60];

pub enum Message {
    Submit(Box<(Request, Job)>, Box<dyn Sink>),
    /// From the child with this number.
    Heard(usize, Heard),
    Stop,
}

#[derive(Default)]
pub struct Shared {
    pub stats: EngineStats,
    pub status: Value,
}

pub struct Supervisor {
    pub launch: Launch,
    pub messages: mpsc::Receiver<Message>,
    pub inbox: mpsc::Sender<Message>,
    pub shared: Arc<Mutex<Shared>>,
    pub children: usize,
}

pub struct Running {
    child: Child,
    pub version: u16,
    pub ready: Ready,
}

/// Why a child is not there to serve.
pub enum Gone {
    Stopped,
    Failed(String),
}

fn restarting() -> Failure {
    Failure::Remote(FailureKind::Retryable, "Splash's engine failed, and is being started again".into())
}

impl Supervisor {
    fn shared(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Turns requests away until the current child says something, or the time is up.
    fn listen(&self, until: Instant) -> Result<Option<Heard>, Gone> {
        loop {
            match self.messages.recv_timeout(until.saturating_duration_since(Instant::now())) {
                Ok(Message::Submit(_, mut sink)) => sink.send(Event::Failed(restarting())),
                Ok(Message::Heard(child, heard)) if child == self.children => return Ok(Some(heard)),
                Ok(Message::Heard(..)) => {}
                Ok(Message::Stop) | Err(RecvTimeoutError::Disconnected) => return Err(Gone::Stopped),
                Err(RecvTimeoutError::Timeout) => return Ok(None),
            }
        }
    }

    pub fn start(&mut self) -> Result<Running, Gone> {
        self.children += 1;
        let (inbox, number, until) = (self.inbox.clone(), self.children, Instant::now() + START_PATIENCE);
        let child = Child::start(&self.launch, move |heard| _ = inbox.send(Message::Heard(number, heard)));
        let child = child.map_err(|cause| Gone::Failed(cause.to_string()))?;
        Err(Gone::Failed(loop {
            match self.listen(until)? {
                Some(Ok(Some((version, wire::Event::Ready(ready))))) => return Ok(Running { child, version, ready }),
                Some(Ok(Some((_, wire::Event::Warming { .. })))) => {}
                Some(Ok(Some((_, wire::Event::StartFailed(why))))) => break why,
                Some(Ok(Some(_))) => break "it spoke before it was ready".into(),
                Some(Ok(None)) => break format!("it ended before it was ready. {}", child.last_words()),
                Some(Err(cause)) => break cause.to_string(),
                None => break format!("it was not ready within {} s", START_PATIENCE.as_secs()),
            }
        }))
    }

    fn serve(&self, Running { child, version, .. }: Running, mut session: Session) -> Gone {
        let why = loop {
            session.outbox.drain(..).for_each(|command| child.send(command.encode(version)));
            let ([running, waiting], status) = (session.counts(), session.status.take());
            let mut shared = self.shared();
            shared.stats = EngineStats { running, waiting, restarts: shared.stats.restarts, ..EngineStats::default() };
            if let Some(status) = status.and_then(|json| serde_json::from_slice(&json).ok()) {
                shared.status = status;
            }
            drop(shared);

            let (began, is_idle) = (Instant::now(), running + waiting == 0);
            let message = self.messages.recv_timeout(if is_idle { Duration::MAX } else { TEND_EVERY });
            let now = Instant::now();
            session.forgive(if is_idle { Duration::ZERO } else { (now - began).saturating_sub(10 * TEND_EVERY) });
            let outcome = match message {
                Ok(Message::Submit(work, sink)) => {
                    session.submit(work.0, work.1, sink, now);
                    Ok(())
                }
                Ok(Message::Heard(number, heard)) if number == self.children => match heard {
                    Ok(Some((spoken, event))) if spoken == version => session.take(event, now),
                    Ok(Some(_)) => Err("it changed its protocol".into()),
                    Ok(None) => Err("it ended".into()),
                    Err(cause) => Err(cause.to_string()),
                },
                Ok(Message::Heard(..)) | Err(RecvTimeoutError::Timeout) => Ok(()),
                Ok(Message::Stop) | Err(RecvTimeoutError::Disconnected) => {
                    session.fail_all(&Failure::Stopped);
                    child.stop();
                    return Gone::Stopped;
                }
            };
            if let Err(why) = outcome.and_then(|()| session.tend(now)) {
                break why;
            }
        };
        // First, so that a client which tries again at once is told to wait.
        self.shared().stats.is_restarting = true;
        session.fail_all(&restarting());
        Gone::Failed(why)
    }

    /// Until it is told to stop.
    pub fn run(mut self, first: Running, vocab_size: usize, stop_tokens: Vec<u32>) {
        let (expected, mut started, mut failures) = (first.ready.clone(), Ok(first), 0);
        // Clients have been told this context, and a later child might choose less.
        if !self.launch.arguments.iter().any(|given| given == "--relaunch-context") {
            self.launch.arguments.extend(["--relaunch-context".into(), expected.context.to_string().into()]);
        }
        loop {
            let began = Instant::now();
            let gone = match started {
                Ok(running) if running.ready.context < expected.context => {
                    Gone::Failed("its context has shrunk".into())
                }
                Ok(running) => self.serve(running, Session::new(vocab_size, stop_tokens.clone(), began)),
                Err(gone) => gone,
            };
            let Gone::Failed(why) = gone else { break };
            failures = if began.elapsed() > HEALTHY_AFTER { 0 } else { failures };
            let pause = PAUSES[failures.min(PAUSES.len() - 1)];
            tracing::warn!("Splash's engine failed: {why}; it starts again in {pause} s");
            let restarts = self.shared().stats.restarts + 1;
            self.shared().stats = EngineStats { restarts, is_restarting: true, ..EngineStats::default() };
            // Nothing more is heard from the old one.
            (failures, self.children) = (failures + 1, self.children + 1);
            started = self.listen(Instant::now() + Duration::from_secs(pause)).and_then(|_| self.start());
        }
        self.shared().stats = EngineStats { has_stopped: true, ..EngineStats::default() };
    }
}
