//! The server that an agent talks to: one that runs already, or one inside this process.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use dewar_runtime::{EnginePlan, Home, ModelSource, machine};
use dewar_server::{Access, App, Config};
use serde_json::{Value, json};

use super::setup::Target;
use crate::args::{DEFAULT_PORT, LaunchArgs};
use crate::client::{self, Probe};
use crate::exposure::{self, Exposure};
use crate::ui::progress::{self, Waiting, planner};
use crate::ui::stderr::say;
use crate::ui::{banner, wording};
use crate::{loaded_as, log};

pub struct Server {
    pub target: Target,
    own: Option<Arc<App>>,
}

impl Server {
    pub fn find_or_start(args: &LaunchArgs) -> Result<Self> {
        if let Some(target) = find(args)? {
            return Ok(Self { target, own: None });
        }
        let engine = exposure::engine(&args.model, &args.engine)?;
        log::keep_text_out_of_panics();
        // Not the default port, where a second launcher would come to rely on it.
        let (port, runtime) =
            (args.port.unwrap_or(0), tokio::runtime::Builder::new_current_thread().enable_all().build()?);
        let listener = runtime.block_on(async { dewar_server::listen((Ipv4Addr::LOCALHOST, port).into()) });
        let listener = listener.with_context(|| format!("cannot listen on port {port}; try another --port"))?;
        let (address, access) =
            (listener.local_addr()?, Access::new(args.key.api_key.as_deref(), Vec::new(), Vec::new()));
        let exposure = Exposure::new(address, &access, &args.model, &args.engine)?;
        let app = App::new(Config {
            access,
            resident_bytes: machine::own_memory,
            is_private: args.model.private,
            ..Config::default()
        });
        let server = dewar_server::serve(listener, app.clone());
        std::thread::Builder::new().name("dewar-server".into()).spawn(move || runtime.block_on(server))?;

        let host = args.model.host()?;
        let model = progress::load(
            EnginePlan::new(planner(&host), &engine, &args.model_config()).map_err(wording::error)?,
            &host,
        )?;
        let (service, has_vision) = (&model.service, model.service.media.image_config.is_some());
        let mut target = Target::new(args, address.port(), &service.name, service.context(), has_vision);
        tracing::info!("{}, until the agent ends", banner::model(&model, address));
        exposure.serve(model, &app);
        target.skips_thinking = target.link.status()["defaults"]["with_tools"]["thinking"] == false;
        Ok(Self { target, own: Some(app) })
    }

    pub fn stop(&self) {
        self.own.iter().for_each(|app| app.stop_engine());
    }
}

/// The Dewar on `--port`, once it is ready. `None` if there is none.
pub fn find(args: &LaunchArgs) -> Result<Option<Target>> {
    let port = args.port.unwrap_or(DEFAULT_PORT);
    let foreign = || format!("port {port} is held by another program, or an older Dewar; try another --port");
    let models = match client::ask_when_ready(port, "/v1/models", args.key.api_key.as_deref())? {
        Probe::Answer(models) => models,
        Probe::Nothing => return Ok(None),
        _ if args.port.is_some() || args.print => bail!(foreign()),
        _ => {
            say!("Port {port} is held by another program; --port names a Dewar that runs elsewhere.");
            return Ok(None);
        }
    };
    let wanted =
        args.model.model.as_deref().map(|model| ModelSource::name_of(model, &Home::from_environment())).transpose()?;
    let is_wanted = |model: &&Value| wanted.as_ref().is_some_and(|wanted| model["id"] == **wanted);
    let generates = |model: &&Value| model["abilities"][0].as_str().is_none_or(|first| first == "completion");
    let listed = || models["data"].as_array().into_iter().flatten().filter(generates);
    let none =
        || format!("the Dewar on port {port} has no model that generates text; try --port 0 for a server of its own");
    let model = listed().find(is_wanted).or_else(|| listed().next());
    let model = model.with_context(|| if models["data"].is_array() { none() } else { foreign() })?;
    let (name, context) = model["id"].as_str().zip(model["max_model_len"].as_u64()).with_context(foreign)?;
    if let Some(wanted) = wanted.as_ref().filter(|wanted| *wanted != name) {
        bail!("the Dewar on port {port} serves {name}, not {wanted}; drop --model, or try another --port");
    }
    let mut target = Target::new(args, port, name, context as usize, model["vision"] == true);
    // This loads a model that is only on the disk, so that its status is whole.
    if model["status"]["value"] == "unloaded" && !args.print {
        let link = target.link.clone();
        let _waiting =
            Waiting::start(format!("Loading {name}"), move || link.status()["loading"].as_str().map(Into::into));
        target.link.ask("/tokenize", Some(&json!({"model": name, "content": ""})));
    }
    let status = target.link.status();
    ensure!(
        !args.model.private || !status.is_null() && status["summary"]["may_leave"] != true,
        "--private keeps requests on this machine, and the Dewar on port {port} may send them elsewhere; try --port 0"
    );
    if let Some(flag) = unmet_flag(args, &status) {
        bail!(
            "the Dewar on port {port} was not started with this {flag}; drop it, or try --port 0 for a server of its own"
        );
    }
    // Scripts that pass such options to a running server have always worked, so this is no error. A server that reports
    // no options is a peer's proxy, or an older one.
    if let Some(difference) =
        loaded_as::difference(&args.model, &status).filter(|_| status["model"]["options"].is_object())
    {
        tracing::warn!("the Dewar on port {port} {difference}, and is used all the same; --port 0 starts another");
    }
    target.skips_thinking = status["defaults"]["with_tools"]["thinking"] == false;
    let names = models["data"].as_array().into_iter().flatten().filter_map(|model| model["id"].as_str());
    if names.filter(|other| dewar_cluster::plain_name(other) == target.model).count() > 1 {
        target.model = name.into();
    }
    say!("Using the Dewar at {}, as it was started: {name}, with a context of {context} tokens", target.url);
    Ok(Some(target))
}

/// An option that would change the replies, and that a running server does not have.
fn unmet_flag(args: &LaunchArgs, status: &Value) -> Option<String> {
    let (template, mut wanted) = (&args.model.template, json!(args.replies.defaults()));
    let mut running = status["defaults"]["with_tools"].clone();
    for (key, ours, theirs) in [
        ("stop_loops", json!(args.replies.stop_loops), &status["defaults"]),
        ("tool_format", json!(template.tool_format.map(|format| format.name)), &status["model"]),
        ("chat_template", json!(args.model.config().template_name()), &status["model"]),
        ("date", json!(template.date.map(|date| date.to_string())), &status["model"]),
    ] {
        (wanted[key], running[key]) = (ours, theirs[key].clone());
    }
    let unmet = wanted.as_object()?.iter().find(|(key, value)| !value.is_null() && running[key] != **value)?;
    Some(format!("--{}", unmet.0.replace('_', "-")))
}
