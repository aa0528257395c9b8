//! From a plan to a model that answers, on Dewar's own engine or on another.

mod factory;
mod failover;
mod native;
mod splash;
mod upstream;
mod vision;
mod watch;

use anyhow::Result;
use dewar_hub::Entry;
use dewar_media::{Media, PdfReader};
use dewar_program::ImageConfig;
use dewar_server::{Defaults, ModelInfo, Service};

pub use splash::SplashPlan;

use crate::config::{EngineConfig, ModelConfig};
use crate::error::PlanError;
use crate::host::Host;
use crate::machine;
use crate::plan::Placement;
use crate::planner::{LocalPlan, Planner};
use upstream::UpstreamPlan;

/// A model that is ready to be loaded.
pub enum EnginePlan {
    Native(Box<LocalPlan>),
    Splash(Box<SplashPlan>),
    Upstream(Box<UpstreamPlan>),
}

impl EnginePlan {
    /// Downloads what the engine needs to generate text.
    pub fn new(planner: Planner, engine: &EngineConfig, config: &ModelConfig) -> Result<Self, PlanError> {
        Ok(match engine {
            EngineConfig::Native => {
                let plan = planner.fetch(config)?;
                plan.check_generates()?;
                Self::Native(plan.into())
            }
            EngineConfig::Splash(splash) => Self::Splash(SplashPlan::new(splash, config, &planner.host.home)?.into()),
            EngineConfig::Upstream(upstream) => Self::Upstream(UpstreamPlan::new(planner, upstream, config)?.into()),
        })
    }

    pub fn load(self, host: &Host) -> Result<LoadedModel> {
        match self {
            Self::Native(plan) => plan.load(host),
            Self::Splash(plan) => plan.load(),
            Self::Upstream(plan) => plan.load(),
        }
    }
}

/// A model that answers. Dropping it stops its engine.
pub struct LoadedModel {
    pub service: Service,
    pub info: ModelInfo,
    /// Where it runs, as words that can follow "on".
    pub place: String,
    /// `None` on another engine than Dewar's own.
    pub placement: Option<Placement>,
}

impl LoadedModel {
    /// Applies what a configuration means for every engine alike.
    fn new(mut service: Service, info: ModelInfo, place: String, config: &ModelConfig) -> Self {
        let ModelConfig { replies, template, .. } = config;
        service.defaults =
            replies.defaults.or(if replies.is_for_agent { service.agent_defaults } else { Defaults::default() });
        service.stops_loops = replies.stops_loops;
        let info = ModelInfo {
            alias: Entry::named(&service.name).map(|entry| entry.alias.into()),
            template: config.template_name(),
            date: template.date.to_string(),
            ..info
        };
        Self { service, info, place, placement: None }
    }
}

/// PDFs are read by this same program, on Linux even if an upgrade has replaced its file.
fn media(images: Option<ImageConfig>) -> Media {
    let own =
        if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe().unwrap_or_default() };
    Media::new(
        images,
        PdfReader { command: vec![own.into(), "read-pdf".into()], resident_bytes: machine::resident_memory },
    )
}
