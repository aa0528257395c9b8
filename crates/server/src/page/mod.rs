//! The chat page's files, and the route that lays out its Markdown.

mod highlight;
mod markdown;

use axum::http::{HeaderMap, Uri, header};
use axum::response::IntoResponse;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::Value;

use crate::error::{ApiError, Result};

const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 13] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/page/icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("/page/chat.js", SCRIPT, include_str!("chat.js")),
    ("/page/api.js", SCRIPT, include_str!("api.js")),
    ("/page/attachments.js", SCRIPT, include_str!("attachments.js")),
    ("/page/markdown.js", SCRIPT, include_str!("markdown.js")),
    ("/page/conversations.js", SCRIPT, include_str!("conversations.js")),
    ("/page/dom.js", SCRIPT, include_str!("dom.js")),
    ("/page/scroll.js", SCRIPT, include_str!("scroll.js")),
    ("/page/settings.js", SCRIPT, include_str!("settings.js")),
    ("/page/turn.js", SCRIPT, include_str!("turn.js")),
    ("/page/panel.js", SCRIPT, include_str!("panel.js")),
];
/// The page can load and call nothing but this server, and no string can become markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

pub fn has(path: &str) -> bool {
    FILES.iter().any(|file| file.0 == path)
}

async fn lay_out(uri: Uri, text: String) -> Result<Json<Vec<Value>>> {
    let highlights = uri.query() == Some("highlight");
    tokio::task::spawn_blocking(move || Json(markdown::steps(&text, highlights))).await.map_err(|_| ApiError::fault())
}

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.into_iter().fold(Router::new().route("/page/markdown", post(lay_out)), |router, (path, kind, text)| {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::REFERRER_POLICY, "no-referrer"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        let answer = async move |request: HeaderMap| {
            let accepts_html =
                request.get(header::ACCEPT).is_some_and(|kinds| kinds.to_str().is_ok_and(|it| it.contains("html")));
            // Ollama's clients look for these words.
            let body = if path == "/" && !accepts_html {
                "Ollama is running".into_response()
            } else {
                (headers, text).into_response()
            };
            ([(header::VARY, "accept")], body)
        };
        router.route(path, get(answer))
    })
}
