//! The HTTP routes.
//!
//! Internal to Dewar: this API may change in any release. The routes themselves are public.

mod error;
mod fields;
mod generation;
mod openai;
mod routes;

use std::sync::{Arc, OnceLock};

use axum::serve::ListenerExt;
use dewar_chat::{Chat, Conversation};
use dewar_engine::{Engine, Request, Sampling};

/// A model that is ready to answer.
pub struct Service {
    pub name: String,
    pub chat: Chat,
    pub engine: Box<dyn Engine>,
}

impl Service {
    /// `request`, with a conversation as its prompt.
    pub fn with_conversation(
        &self,
        mut request: Request,
        conversation: &Conversation,
    ) -> Result<Request, dewar_chat::Error> {
        request.prompt = self.chat.prompt(conversation)?;
        if self.engine.capacity().recurrent {
            let landmarks = self.chat.landmarks(conversation, &request.prompt);
            (request.preamble, request.last_message) = (landmarks.preamble, landmarks.last_message);
        }
        Ok(request)
    }

    /// The model's recommended settings, with a fresh seed.
    pub fn default_sampling(&self) -> Sampling {
        let defaults = self.chat.defaults;
        Sampling {
            temperature: defaults.temperature,
            top_k: defaults.top_k,
            top_p: defaults.top_p,
            min_p: defaults.min_p,
            repetition_penalty: defaults.repetition_penalty,
            presence_penalty: defaults.presence_penalty,
            frequency_penalty: defaults.frequency_penalty,
            seed: fastrand::u64(..),
        }
    }
}

/// Empty while the model loads, so that the server can listen at once.
pub type ServiceSlot = Arc<OnceLock<Arc<Service>>>;

/// Answers requests until the future is dropped.
pub async fn serve(listener: tokio::net::TcpListener, slot: ServiceSlot) -> std::io::Result<()> {
    // A token's event is small, and should not wait for the next.
    axum::serve(listener.tap_io(|stream| _ = stream.set_nodelay(true)), routes::router(slot)).await
}
