//! A launcher's own questions to the server that its agent uses.

use serde_json::Value;

use crate::client::{self, Probe};

#[derive(Clone)]
pub struct Link {
    pub port: u16,
    pub key: Option<String>,
    pub model: String,
}

impl Link {
    /// Null if there is no answer. An agent can work without one.
    pub fn ask(&self, route: &str, body: Option<&Value>) -> Value {
        match client::send("127.0.0.1", self.port, route, self.key.as_deref(), body) {
            Ok(Probe::Answer(answer)) => answer,
            _ => Value::Null,
        }
    }

    pub fn status(&self) -> Value {
        self.ask(&client::status_route(&self.model), None)
    }
}
