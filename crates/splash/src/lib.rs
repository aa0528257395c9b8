//! Splash's engine as a child process, behind the `Engine` trait.
//!
//! Internal to Dewar: this API may change in any release.

mod child;
mod discover;
mod job;
mod masks;
mod reply;
mod session;
mod supervisor;
pub mod wire;

use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::JoinHandle;

use dewar_engine::{Engine, EngineStats, ImageConfig, ModelLimits, Request, Sink, ValidationError};
use serde_json::Value;

pub use child::Launch;
pub use discover::{Installed, Places, release};

use supervisor::{Gone, Message, Shared, Supervisor};

/// What the model's tokenizer says. A child that announces its own has the last word.
pub struct Vocabulary {
    pub size: usize,
    pub stop_tokens: Vec<u32>,
}

pub struct Splash {
    pub protocol: u16,
    /// `None` if the child cannot see.
    pub image_config: Option<ImageConfig>,
    /// Where the child ends a reply.
    pub stop_tokens: Vec<u32>,
    limits: ModelLimits,
    inbox: mpsc::Sender<Message>,
    shared: Arc<Mutex<Shared>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Splash {
    /// Returns once the child is ready.
    pub fn start(launch: Launch, vocabulary: Vocabulary) -> Result<Self, String> {
        let ((inbox, messages), shared) = (mpsc::channel(), Arc::<Mutex<Shared>>::default());
        let mut supervisor = Supervisor { launch, messages, inbox: inbox.clone(), shared: shared.clone(), children: 0 };
        let running = supervisor.start().map_err(|gone| match gone {
            Gone::Failed(why) => why,
            Gone::Stopped => unreachable!("nobody can stop it yet"),
        })?;
        let (ready, protocol) = (&running.ready, running.version);
        // A model's vocabulary is padded beyond its tokenizer's, and version 11 does not say how far.
        let vocab_size = ready.vocab_size.unwrap_or(vocabulary.size);
        let most_sampled = ready.vocab_size.unwrap_or(vocabulary.size.next_multiple_of(1024));
        let stop_tokens = if ready.stop_tokens.is_empty() { vocabulary.stop_tokens } else { ready.stop_tokens.clone() };
        // Splash keeps recurrent state, and so wants to know where a prompt's last message ends.
        let limits = ModelLimits { vocab_size, context: ready.context.min(wire::MOST_TOKENS), needs_checkpoints: true };
        let image_config = ready.has_vision.then_some(job::IMAGE_CONFIG);
        let stops = stop_tokens.clone();
        let thread = std::thread::Builder::new()
            .name("dewar-splash".into())
            .spawn(move || supervisor.run(running, most_sampled, stops));
        Ok(Self {
            protocol,
            image_config,
            stop_tokens,
            limits,
            inbox,
            shared,
            thread: Mutex::new(Some(thread.map_err(|cause| cause.to_string())?)),
        })
    }

    /// Gives the child's latest status, which is null until it has sent one.
    pub fn status_reader(&self) -> impl Fn() -> Value + Send + Sync + use<> {
        let shared = self.shared.clone();
        move || shared.lock().unwrap_or_else(PoisonError::into_inner).status.clone()
    }
}

impl Engine for Splash {
    fn limits(&self) -> ModelLimits {
        self.limits
    }

    fn stats(&self) -> EngineStats {
        let stats = self.shared.lock().unwrap_or_else(PoisonError::into_inner).stats;
        // The lock is held only while it stops.
        let has_died = self.thread.try_lock().is_ok_and(|thread| thread.as_ref().is_some_and(JoinHandle::is_finished));
        EngineStats { has_stopped: stats.has_stopped || has_died, ..stats }
    }

    fn submit(&self, request: Request, sink: Box<dyn Sink>) -> Result<(), ValidationError> {
        let ModelLimits { context, .. } = self.limits;
        self.limits.check(&request)?;
        if request.selected_logits.is_empty() && request.prompt.len() == context {
            return Err(ValidationError::TooLong { prompt: context, context });
        }
        let job = job::translate(&request, context, &self.stop_tokens)?;
        // If the thread is gone, dropping the sink says so.
        let _ = self.inbox.send(Message::Submit(Box::new((request, job)), sink));
        Ok(())
    }

    fn stop(&self) {
        let _ = self.inbox.send(Message::Stop);
        self.thread.lock().unwrap_or_else(PoisonError::into_inner).take().map(JoinHandle::join);
    }
}

impl Drop for Splash {
    fn drop(&mut self) {
        self.stop();
    }
}
