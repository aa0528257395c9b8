//! No body makes any route panic or answer 500. The first byte picks the route and the template.
#![no_main]

use std::sync::LazyLock;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::Request as Http;
use dewar_engine::{DraftCounts, Engine, EngineStats, Event, Finish, ModelLimits, Request, Sink, ValidationError};
use dewar_server::{App, Config, ModelInfo, Service};
use tokio::runtime::{Builder, Runtime};
use tower::ServiceExt;

const ROUTES: [&str; 11] = [
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/completions",
    "/v1/systemone",
    "/v1/judgments",
    "/v1/messages/count_tokens",
    "/apply-template",
    "/tokenize",
    "/api/chat",
    "/api/generate",
];

/// It says the last few tokens that it may.
struct Curt;

impl Engine for Curt {
    fn limits(&self) -> ModelLimits {
        ModelLimits { vocab_size: 512, context: 4096, needs_checkpoints: true }
    }

    fn stats(&self) -> EngineStats {
        EngineStats::default()
    }

    fn submit(&self, request: Request, mut sink: Box<dyn Sink>) -> Result<(), ValidationError> {
        self.limits().check(&request)?;
        let (elapsed, mut guide) = (Duration::ZERO, request.guidance.map(|guidance| guidance.0()));
        sink.send(Event::SelectedLogits(vec![0.0; request.selected_logits.len()]));
        sink.send(Event::Prefilled { cached: 0, elapsed, scores: Vec::new() });
        for _ in 0..request.max_tokens.min(3) {
            let id = guide.as_mut().and_then(|guide| guide.permitted().pop()).unwrap_or(40);
            guide.iter_mut().for_each(|guide| guide.advance(id));
            sink.send(Event::Token { id, score: None, drafts: DraftCounts::default(), elapsed });
        }
        sink.send(Event::Finished(Finish::Length));
        Ok(())
    }

    fn stop(&self) {}
}

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());
static ROUTERS: LazyLock<[Router; 6]> = LazyLock::new(|| {
    dewar_fuzz::chats().map(|chat| {
        let app = App::new(Config::default());
        let mut service = Service::new("curt".into(), chat, Box::new(Curt));
        service.checks_arguments = true;
        service.defaults.coaching = Some(service.chat.tool_format().closer.is_some());
        app.load(service, ModelInfo::default(), Default::default());
        dewar_server::router(app)
    })
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choice, body)) = input.split_first() else { return };
    let (route, template) = (usize::from(choice.wrapping_sub(b'0')) % ROUTES.len(), usize::from(choice) / 16 % 6);
    RUNTIME.block_on(async {
        let request = Http::post(ROUTES[route]).body(Body::from(body.to_vec())).unwrap();
        let response = ROUTERS[template].clone().oneshot(request).await.unwrap();
        assert_ne!(response.status(), 500);
        to_bytes(response.into_body(), usize::MAX).await.unwrap();
    });
});
