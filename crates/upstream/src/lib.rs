//! vLLM, SGLang or llama.cpp behind the `Engine` trait. Token ids go to them, and token ids come back.
//!
//! Internal to Dewar: this API may change in any release.

mod fragments;
mod reply;
mod routing;
mod server;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dewar_engine::{Engine, EngineStats, Event, Failure, FailureKind, ModelLimits, Request, Sink, ValidationError};

use fragments::Fragments;
use reply::{MOST_BIASES, Outlet, Reply};
use routing::Router;
use server::Server;

pub struct Options {
    /// Without `/v1`.
    pub urls: Vec<String>,
    pub key: Option<String>,
    pub context: Option<usize>,
    /// Each token's bytes.
    pub vocabulary: Vec<Vec<u8>>,
    /// A text and its tokens, on which every server must agree.
    pub sample: (String, Vec<u32>),
}

struct Shared {
    servers: Vec<Server>,
    router: Mutex<Router>,
    fragments: Fragments,
}

pub struct Upstream {
    shared: Arc<Shared>,
    limits: ModelLimits,
    outlets: Mutex<Vec<Outlet>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Upstream {
    /// Every server must answer now.
    pub fn connect(
        Options { urls, key, context, vocabulary, sample: (text, tokens) }: Options,
    ) -> Result<Self, String> {
        let check = |url: &String| {
            let server = Server::connect(url, key.as_deref())?;
            if server.tokenize(&text)? != tokens {
                return Err("its tokenizer differs from that of --model".to_owned());
            }
            match context.filter(|&wanted| wanted > server.context) {
                Some(wanted) => Err(format!("--context {wanted} is more than its {} tokens", server.context)),
                None => Ok(server),
            }
        };
        let servers = urls.iter().map(|url| check(url).map_err(|why| format!("--upstream {url}: {why}")));
        let servers = servers.collect::<Result<Vec<_>, _>>()?;
        let context = servers.iter().map(|server| server.context).chain(context).min().ok_or("there is no upstream")?;
        let limits = ModelLimits { vocab_size: vocabulary.len(), context, needs_checkpoints: false };
        let (router, fragments) = (Mutex::new(Router::new(servers.len())), Fragments::new(vocabulary));
        Ok(Self { shared: Arc::new(Shared { servers, router, fragments }), limits, outlets: Mutex::default() })
    }

    /// A silent server holds its request's thread, but that must not keep a place in the queue for a client who has
    /// left.
    fn open_outlets(&self) -> MutexGuard<'_, Vec<Outlet>> {
        let mut outlets = lock(&self.outlets);
        outlets.retain(|outlet| {
            let mut sink = lock(outlet);
            sink.take_if(|sink| sink.is_closed());
            sink.is_some()
        });
        outlets
    }

    /// A request may come to any of the servers, so all must be able to honour it.
    fn check_fields(&self, request @ Request { sampling, .. }: &Request) -> Result<(), ValidationError> {
        let [has_llama_cpp, has_others] =
            [true, false].map(|kind| self.shared.servers.iter().any(|server| server.is_llama_cpp == kind));
        let faults = [
            (request.logprobs.is_some(), "logprobs", "they are not passed on from an upstream"),
            (request.penalty_window.is_some(), "repeat_last_n", "it is not passed on to an upstream"),
            (!request.selected_logits.is_empty(), "options", "an upstream gives no logits to score them by"),
            (has_llama_cpp && request.cache_salt.is_some(), "cache_salt", "llama.cpp shares its cache among all"),
            (has_others && sampling.temperature > 2.0, "temperature", "the upstream takes at most 2"),
            (has_others && sampling.repetition_penalty > 2.0, "repetition_penalty", "the upstream takes at most 2"),
            (request.min_tokens > 0, "min_tokens", "it is not passed to an upstream"),
            (has_others && sampling.top_p <= 0.0, "top_p", "the upstream needs it above 0"),
            (has_others && request.logit_bias.len() > MOST_BIASES, "logit_bias", "the upstream takes at most 1,024"),
        ];
        faults
            .into_iter()
            .find(|fault| fault.0)
            .map_or(Ok(()), |(_, field, why)| Err(ValidationError::Unsupported { field, why }))
    }
}

impl Engine for Upstream {
    fn limits(&self) -> ModelLimits {
        self.limits
    }

    fn stats(&self) -> EngineStats {
        EngineStats { running: self.open_outlets().len(), ..EngineStats::default() }
    }

    fn submit(&self, mut request: Request, sink: Box<dyn Sink>) -> Result<(), ValidationError> {
        self.limits.check(&request).and_then(|()| self.check_fields(&request))?;
        request.max_tokens = request.max_tokens.min(self.limits.context - request.prompt.len());
        let (shared, outlet) = (self.shared.clone(), Arc::new(Mutex::new(Some(sink))));
        let own = outlet.clone();
        match std::thread::Builder::new().spawn(move || Reply::new(shared, request, own).run()) {
            Ok(_) => self.open_outlets().push(outlet),
            Err(cause) => lock(&outlet)
                .iter_mut()
                .for_each(|sink| sink.send(Event::Failed(Failure::Remote(FailureKind::Retryable, cause.to_string())))),
        }
        Ok(())
    }

    fn stop(&self) {
        let outlets = std::mem::take(&mut *lock(&self.outlets));
        outlets
            .iter()
            .filter_map(|outlet| lock(outlet).take())
            .for_each(|mut sink| sink.send(Event::Failed(Failure::Stopped)));
    }
}
