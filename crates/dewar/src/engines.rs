//! Starts the engine that `--engine` names.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use dewar_server::{About, Service};

use crate::cli::{EngineArgs, EngineKind, ModelArgs};
use crate::load::Opened;
use crate::{splash, upstream};

/// A model that answers.
pub struct Started {
    pub service: Service,
    /// Without its summary.
    pub about: About,
    /// Where it runs, as words that follow its address.
    pub place: String,
}

impl Started {
    pub fn announcement(&self, address: SocketAddr) -> String {
        let (name, place, context) = (&self.service.name, &self.place, self.service.context());
        format!("Serving {name} at http://{address} on {place}, and a context of {context} tokens")
    }
}

pub fn start(engine: &EngineArgs, model: &ModelArgs, idle_release: Option<Duration>) -> Result<Started> {
    match engine.engine {
        EngineKind::Native => Opened::new(model)?.start(idle_release),
        EngineKind::Splash => splash::Found::new(engine, model, idle_release)?.start(engine),
        EngineKind::Upstream => upstream::start(engine, model),
    }
}
