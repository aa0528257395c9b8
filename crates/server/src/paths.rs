//! What a request's path says: its route, and what it asks of a model.

use axum::http::Uri;

use crate::card::Capability;
use crate::error::Result;
use crate::fields::Fields;
use crate::models::Wanted;
use crate::page;

/// The routes whose body may name a model.
pub const MODEL_ROUTES: [&str; 14] = [
    "/v1/embeddings",
    "/v1/rerank",
    "/infill",
    "/tokenize",
    "/detokenize",
    "/apply-template",
    "/v1/completions",
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/responses/input_tokens",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/systemone",
    "/v1/judgments",
];

#[rustfmt::skip]
pub const OLLAMA_ROUTES: [&str; 10] = [
    "/api/version", "/api/tags", "/api/ps", "/api/show", "/api/chat", "/api/generate", "/api/embed", "/api/embeddings",
    "/api/pull", "/api/delete",
];
pub const STORE_ROUTES: [&str; 2] = ["/api/pull", "/api/delete"];

/// What the log and the metrics call a path. It is never the path itself, which a client may fill with anything.
pub fn pattern(path: &str) -> &'static str {
    let fixed = MODEL_ROUTES
        .into_iter()
        .chain(["/health", "/ready", "/status", "/metrics", "/v1/models", "/props", "/page/markdown"])
        .chain(OLLAMA_ROUTES);
    fixed.into_iter().find(|route| *route == path).unwrap_or(match path {
        _ if path.starts_with("/v1/models/") => "/v1/models/{name}",
        _ if path.starts_with("/v1/responses/") && path.ends_with("/input_items") => "/v1/responses/{id}/input_items",
        _ if path.starts_with("/v1/responses/") => "/v1/responses/{id}",
        _ if path == dewar_cluster::HELLO_PATH => "/peer",
        _ if page::has(path) => "/",
        _ => "unknown",
    })
}

/// The model that a request on this route asks for.
pub fn wanted(route: &str, fields: &Fields) -> Result<Wanted> {
    let has_suffix = fields.get("suffix").is_some_and(|suffix| suffix != "");
    let capability = match route {
        "/tokenize" | "/detokenize" | "/api/show" => None,
        "/v1/embeddings" | "/api/embed" | "/api/embeddings" => Some(Capability::Embedding),
        "/v1/rerank" => Some(Capability::Rerank),
        "/infill" => Some(Capability::Insert),
        "/v1/completions" | "/api/generate" if has_suffix => Some(Capability::Insert),
        _ => Some(Capability::Completion),
    };
    // Ollama's clients pick from its list, and pull what is not found.
    let is_strict = OLLAMA_ROUTES.contains(&route);
    let name = if is_strict { ollama_model(fields)? } else { fields.text("model")? };
    Ok(Wanted { name: name.map(Into::into), capability, is_strict })
}

/// Corrects the path of a client whose base URL lacks `/v1`, has one too many, or ends in a slash. `/completions` is
/// left alone, since llama.cpp answers it in a form of its own.
pub fn normalized_uri(uri: &Uri) -> Option<Uri> {
    let steps: Vec<_> = uri.path().split('/').filter(|step| !step.is_empty()).collect();
    let route = &steps[steps.iter().take_while(|step| **step == "v1").count()..];
    if let ["reranking"] | ["v2", "rerank"] = route {
        return Some(Uri::from_static("/v1/rerank"));
    }
    let prefix = match *route.first()? {
        "embeddings" | "rerank" | "chat" | "responses" | "messages" | "models" | "systemone" | "judgments" => "/v1",
        "completions" if route.len() < steps.len() => "/v1",
        "api" | "infill" | "props" | "health" | "ready" | "tokenize" | "detokenize" | "apply-template" => "",
        _ => return None,
    };
    format!("{prefix}/{}{}", route.join("/"), uri.query().map_or(String::new(), |query| format!("?{query}")))
        .parse()
        .ok()
}

/// Ollama's older clients say `name`.
pub fn ollama_model<'a>(fields: &Fields<'a>) -> Result<Option<&'a str>> {
    let given = |key| Ok(fields.text(key)?.filter(|name| !name.is_empty()));
    Ok(given("model")?.or(given("name")?))
}
