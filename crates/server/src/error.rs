//! API errors, in the JSON shape of each API protocol.

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use dewar_engine::{Failure, FailureKind, ValidationError};
use serde_json::{Value, json};

const OVERFLOW: &str = "context_length_exceeded";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ApiProtocol {
    OpenAi,
    Anthropic,
    SystemOne,
    Ollama,
    /// `/v1/models`, which all protocols share.
    Models,
}

impl ApiProtocol {
    pub fn of(path: &str) -> Self {
        match path {
            "/v1/systemone" => Self::SystemOne,
            "/v1/models" => Self::Models,
            _ if path.starts_with("/v1/messages") => Self::Anthropic,
            _ if path.starts_with("/api/") => Self::Ollama,
            _ => Self::OpenAi,
        }
    }
}

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    param: Option<String>,
    code: Option<&'static str>,
    /// System One's list of what is wrong, which is then the whole body.
    detail: Vec<Value>,
}

pub type Result<T> = std::result::Result<T, ApiError>;

impl ApiError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), param: None, code: None, detail: Vec::new() }
    }

    pub fn internal(cause: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause)
    }

    pub fn failed(failure: Failure) -> Self {
        let status = match failure {
            Failure::Remote(FailureKind::Retryable, _) => StatusCode::SERVICE_UNAVAILABLE,
            Failure::Remote(FailureKind::Refused, _) => StatusCode::BAD_REQUEST,
            Failure::Remote(FailureKind::Timeout, _) => StatusCode::GATEWAY_TIMEOUT,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        Self::new(status, failure)
    }

    pub fn fault() -> Self {
        Self::internal("the server met a fault of its own")
    }

    /// The same request may succeed in a moment.
    pub fn busy(reason: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, reason)
    }

    pub fn timed_out() -> Self {
        let message = "the request took longer than --request-timeout, or its own `timeout`, allows";
        Self::new(StatusCode::GATEWAY_TIMEOUT, message).with_code("request_timeout")
    }

    /// A 400 about one field.
    pub fn invalid(field: &str, problem: impl std::fmt::Display) -> Self {
        Self { param: Some(field.into()), ..Self::new(StatusCode::BAD_REQUEST, format!("`{field}`: {problem}")) }
    }

    pub fn unprocessable(detail: Vec<Value>) -> Self {
        Self { detail, ..Self::new(StatusCode::UNPROCESSABLE_ENTITY, "") }
    }

    /// `field` is where the prompt came from.
    pub fn refused(field: &str, invalid: ValidationError) -> Self {
        let field = if let ValidationError::Unsupported { field, .. } = invalid { field } else { field };
        let ValidationError::TooLong { prompt, context } = invalid else { return Self::invalid(field, invalid) };
        // Agents compact their history when they see these very words. A reply needs room for a token.
        let message = format!("prompt is too long: {} tokens > {context} maximum", prompt.max(context + 1));
        Self { message, code: Some(OVERFLOW), ..Self::invalid(field, invalid) }
    }

    /// The text in `field` gave no prompt.
    pub fn unreadable(field: &str, cause: dewar_chat::Error, context: usize) -> Self {
        match cause {
            dewar_chat::Error::TooLong { tokens } => {
                Self::refused(field, ValidationError::TooLong { prompt: tokens, context })
            }
            other => Self::invalid(field, other),
        }
    }

    pub fn field(&self) -> Option<&str> {
        self.param.as_deref()
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn body(&self, protocol: ApiProtocol) -> Value {
        let is_anthropic = protocol == ApiProtocol::Anthropic;
        let kind = match (is_anthropic, self.status.as_u16()) {
            (_, 401) => "authentication_error",
            (_, 403) => "permission_error",
            (true, 404) => "not_found_error",
            (true, 413) => "request_too_large",
            (true, 503) => "overloaded_error",
            (true, 504) => "timeout_error",
            (true, 500..) => "api_error",
            (false, 500..) => "server_error",
            _ => "invalid_request_error",
        };
        let error = json!({"message": self.message, "type": kind, "param": self.param, "code": self.code});
        match (self.code, is_anthropic) {
            _ if protocol == ApiProtocol::Ollama => json!({"error": self.message}),
            _ if !self.detail.is_empty() => json!({"detail": self.detail}),
            (Some(OVERFLOW), _) => json!({"type": "error", "error": error}),
            (_, true) => json!({"type": "error", "error": {"type": kind, "message": self.message}}),
            (_, false) => json!({"error": error}),
        }
    }

    pub fn in_protocol(self, protocol: ApiProtocol) -> Response {
        let mut response = (self.status, Json(self.body(protocol))).into_response();
        let (name, value) = match self.status {
            StatusCode::SERVICE_UNAVAILABLE => (header::RETRY_AFTER, "1"),
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            _ => return response,
        };
        if protocol == ApiProtocol::SystemOne && name == header::RETRY_AFTER {
            *response.status_mut() = StatusCode::from_u16(529).expect("a valid status");
        }
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

/// The error travels as an extension. The middleware knows the API protocol, and writes the body.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Extension(self)).into_response()
    }
}
