//! Finds the model that answers: on a running server if that has it as it was asked for, and otherwise in this process.

use std::sync::Arc;

use anyhow::Result;
use dewar_runtime::{EngineConfig, EnginePlan, Home, Host, ModelSource};
use dewar_server::{App, Config, Summary};
use serde_json::Value;

use super::link::Link;
use crate::args::{EngineKind, RunArgs};
use crate::client::{self, Probe};
use crate::ui::progress::{self, planner};
use crate::ui::wording;
use crate::{exposure, loaded_as};

pub struct Speaker {
    pub link: Link,
    pub name: String,
    pub context: u64,
    pub has_template: bool,
    pub reasons: bool,
}

/// A speaker that has been found, and perhaps has still to be loaded.
pub enum Found {
    Running(Speaker),
    Planned(EnginePlan, Box<Host>),
}

impl Found {
    /// With `only_checks`, nothing is downloaded, and there is no result.
    pub fn new(args: &RunArgs, only_checks: bool) -> Result<Option<Self>> {
        let engine = exposure::engine(&args.model, &args.engine)?;
        match running(args) {
            Ok(Some(speaker)) => return Ok(Some(Self::Running(speaker))),
            Ok(None) => {}
            Err(why) => tracing::info!("The model is loaded here, since {why}."),
        }
        let (host, config) = (args.model.host()?, args.model.config());
        if only_checks {
            let preview = matches!(engine, EngineConfig::Native).then(|| planner(&host).preview(&config));
            return preview.transpose().map(|_| None).map_err(wording::error);
        }
        Ok(Some(Self::Planned(EnginePlan::new(planner(&host), &engine, &config).map_err(wording::error)?, host.into())))
    }

    pub fn load(self) -> Result<Speaker> {
        let (plan, host) = match self {
            Self::Running(speaker) => return Ok(speaker),
            Self::Planned(plan, host) => (plan, host),
        };
        let (model, app) = (progress::load(plan, &host)?, App::new(Config::default()));
        let (name, context, chat) = (model.service.name.clone(), model.service.context() as u64, &model.service.chat);
        let (has_template, reasons) = (chat.has_template(), chat.reasoning_format().is_some());
        app.load(model.service, model.info, Summary::default());
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_time().build()?;
        Ok(Speaker { link: Link::Own(app, Arc::new(runtime)), name, context, has_template, reasons })
    }
}

/// A long conversation then reaches the disk cache, from which `--continue` resumes.
impl Drop for Speaker {
    fn drop(&mut self) {
        if let Link::Own(app, _) = &self.link {
            app.stop_engine();
        }
    }
}

/// `None` if no Dewar runs there. An error says why the one that does cannot answer.
fn running(args: &RunArgs) -> Result<Option<Speaker>, String> {
    let (port, key, typed) = (args.port, args.key.api_key.as_deref(), args.model.model.as_deref());
    if args.engine.engine != EngineKind::Native {
        return Ok(None);
    }
    let ask = |route: &str| match client::ask_when_ready(port, route, key).map_err(|cause| cause.to_string())? {
        Probe::Answer(answer) => Ok::<_, String>(Some(answer)),
        _ => Ok(None),
    };
    let generates = |model: &Value| model["capabilities"][0] == "completion";
    let resolved = typed.and_then(|model| ModelSource::name_of(model, &Home::from_environment()).ok());
    let names = match typed {
        // A server lists an alias that quantizes as a model of its own.
        Some(typed) => Vec::from_iter(resolved.into_iter().chain([typed.to_string_lossy().into()]).rev()),
        None => {
            let Some(listing) = ask("/v1/models")? else { return Ok(None) };
            let usable =
                listing["data"].as_array().into_iter().flatten().filter(|model| model["abilities"][0] == "completion");
            let first = usable.min_by_key(|model| model["status"]["value"] == "unloaded");
            Vec::from_iter(first.and_then(|model| model["id"].as_str()).map(String::from))
        }
    };
    let mut why = format!("the Dewar on port {port} does not have it");
    for name in &names {
        let Some(status) = ask(&client::status_route(name))? else { return Ok(None) };
        let model = &status["model"];
        let Some(name) =
            model["name"].as_str().filter(|name| generates(model) && names.iter().any(|known| known == name))
        else {
            continue;
        };
        if let Err(unmet) = check_options(args, &status) {
            why = format!("the Dewar on port {port} {unmet}");
            continue;
        }
        let can =
            |capability: &str| model["capabilities"].as_array().is_some_and(|all| all.contains(&capability.into()));
        let (link, context) =
            (Link::Running { port, key: key.map(Into::into) }, model["context"].as_u64().unwrap_or(0));
        return Ok(Some(Speaker {
            link,
            name: name.into(),
            context,
            has_template: can("tools"),
            reasons: can("thinking"),
        }));
    }
    Err(why)
}

fn check_options(args: &RunArgs, status: &Value) -> Result<(), String> {
    if args.model.private && status["summary"]["may_leave"] != false {
        return Err("may send requests elsewhere".into());
    }
    loaded_as::difference(&args.model, status).map_or(Ok(()), Err)
}
