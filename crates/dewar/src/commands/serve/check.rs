//! `dewar serve --check`: says what would be served, and starts no server.

use std::io::{self, Write};

use anyhow::Result;
use dewar_runtime::{EngineConfig, EnginePlan, SplashPlan, machine};
use indicatif::HumanBytes;

use super::membership::Membership;
use crate::args::{ServeArgs, Settings};
use crate::commands::doctor;
use crate::exposure;
use crate::ui::progress::planner;
use crate::ui::wording;

pub fn check(args: &ServeArgs, settings: &Settings) -> Result<()> {
    exposure::check(args)?;
    Membership::new(args)?;
    let (engine, host, config) =
        (exposure::engine(&args.model, &args.engine)?, args.model.host()?, args.model_config());
    if let EngineConfig::Native = engine {
        let preview = |config| planner(&host).preview(&config).map_err(wording::error);
        let first = (config.model.is_some() || !args.on_demand).then(|| preview(config.clone())).transpose()?;
        doctor::report(&host, first, (settings, &args.model), false)?;
        for model in &args.other_models {
            let plan = preview(settings.other_model(model))?;
            let (name, least) = (&plan.source.name, HumanBytes(plan.memory().least() as u64));
            writeln!(io::stdout(), "Also      {name}, in {least} with a context of {} tokens", plan.context())?;
        }
        return Ok(());
    }
    match EnginePlan::new(planner(&host), &engine, &config).map_err(wording::error)? {
        EnginePlan::Splash(plan) => Ok(report_splash(&plan, &mut io::stdout())?),
        // Only an upstream itself can tell its context.
        plan => {
            let (service, runs) = (plan.load(&host)?.service, exposure::upstream(&args.model, &args.engine)?);
            let (runs, name, context) = (runs.unwrap_or_default(), &service.name, service.context());
            Ok(writeln!(io::stdout(), "Runs      {runs}\nModel     {name}, context {context}")?)
        }
    }
}

fn report_splash(plan @ SplashPlan { launch, model, config, .. }: &SplashPlan, out: &mut impl Write) -> io::Result<()> {
    let release = plan.release().unwrap_or("of an unknown version".into());
    let limit = config.max_memory.map_or("what Splash chooses".into(), |bytes| HumanBytes(bytes as u64).to_string());
    let [weights, machine] = [model.weight_bytes, machine::memory() as u64].map(HumanBytes);
    let context = config.context.map_or("as much as Splash finds room for".into(), |tokens| format!("{tokens} tokens"));
    writeln!(out, "Engine    Splash {release}, at {}", launch.binary.display())?;
    writeln!(out, "Model     {}, at {}", model.name, model.folder.display())?;
    writeln!(out, "Memory    weights {weights}, and in all at most {limit}, of this machine's {machine}")?;
    writeln!(out, "Context   {context}\nArguments {:?}", launch.arguments)
}
