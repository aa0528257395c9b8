//! The real server over an engine that says what a script tells it to.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use dewar_chat::{Chat, Tokenizer};
use dewar_engine::{
    DraftCounts, Engine, EngineStats, Event, Failure, Finish, ModelLimits, Request, Sink, TokenLogprobs,
    ValidationError,
};
use dewar_formats::Checkpoint;
use dewar_server::{App, Config, ModelInfo, Service};

pub struct Line {
    /// `None` fails the request.
    pub text: Option<String>,
    /// How long the prompt takes to read, and how long each token takes.
    pub silence: Duration,
    pub pace: Duration,
}

/// Takes a prompt's text and its tokens.
pub type Script = Arc<dyn Fn(String, &[u32]) -> Line + Send + Sync>;

struct Scripted {
    tokenizer: Arc<Tokenizer>,
    limits: ModelLimits,
    script: Script,
}

impl Engine for Scripted {
    fn limits(&self) -> ModelLimits {
        self.limits
    }

    fn stats(&self) -> EngineStats {
        EngineStats::default()
    }

    fn submit(&self, request: Request, mut sink: Box<dyn Sink>) -> Result<(), ValidationError> {
        self.limits.check(&request)?;
        let prompt: Vec<u8> = request.prompt.iter().flat_map(|&token| self.tokenizer.bytes(token)).collect();
        let Line { text, silence, pace } = (self.script)(String::from_utf8_lossy(&prompt).into(), &request.prompt);
        let tokens = text.map(|text| self.tokenizer.encode(&text, false).unwrap());
        std::thread::spawn(move || {
            std::thread::sleep(silence);
            let last = tokens.and_then(|tokens| say(&request, tokens, pace, &mut *sink));
            sink.send(last.map_or(Event::Failed(Failure::Stopped), Event::Finished));
        });
        Ok(())
    }

    fn stop(&self) {}
}

/// `None` if the request's grammar forbids the tokens, or its client has left.
fn say(request: &Request, tokens: Vec<u32>, pace: Duration, sink: &mut dyn Sink) -> Option<Finish> {
    let (elapsed, cached, mut guide) = (Duration::ZERO, 2, request.guidance.as_ref().map(|guidance| guidance.0()));
    if request.reports_progress {
        sink.send(Event::Progress { cached, read: request.prompt.len(), elapsed });
    }
    sink.send(Event::SelectedLogits(request.selected_logits.iter().map(|&token| token as f32).collect()));
    sink.send(Event::Prefilled { cached, elapsed, scores: Vec::new() });
    let finish = if tokens.len() < request.max_tokens { Finish::EndToken } else { Finish::Length };
    for id in tokens.into_iter().chain([request.end_tokens[0]]).take(request.max_tokens) {
        if let Some(guide) = &mut guide {
            guide.permits(id).then(|| guide.advance(id))?;
        }
        (!sink.is_closed()).then(|| std::thread::sleep(pace))?;
        let score = request.logprobs.map(|top| TokenLogprobs { logprob: -1.0, top: vec![(id, -1.0); top] });
        sink.send(Event::Token { id, score, drafts: DraftCounts::default(), elapsed });
    }
    Some(finish)
}

/// With the tokenizer and template in `folder`.
pub fn service(folder: &Path, context: usize, script: Script) -> Service {
    let chat = Chat::load(&Checkpoint::open(folder).unwrap()).unwrap();
    let limits = ModelLimits { vocab_size: chat.tokenizer.id_limit() as usize, context, needs_checkpoints: true };
    let engine = Scripted { tokenizer: chat.tokenizer.clone(), limits, script };
    Service::new("scripted".into(), chat, Box::new(engine))
}

pub fn app(config: Config, service: Service) -> Arc<App> {
    let app = App::new(config);
    app.load(service, ModelInfo::default(), Default::default());
    app
}

/// On a free port, until the process ends.
pub fn serve(app: Arc<App>) -> SocketAddr {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let listener = runtime.block_on(async { dewar_server::listen(([127, 0, 0, 1], 0).into()) }).unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || runtime.block_on(dewar_server::serve(listener, app)));
    address
}
