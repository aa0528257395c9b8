//! `dewar claude` and its kin: run a coding agent against a Dewar on this machine.

mod agents;
mod child;
mod estimate;
mod link;
mod progress;
mod server;
mod setup;
mod version;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

pub use agents::*;

use crate::args::{DEFAULT_PORT, EngineKind, LaunchArgs};
use crate::ui::progress::planner;
use crate::ui::stderr::say;
use crate::ui::wording;
use server::Server;
use setup::Target;

pub fn launch(agent: &Agent, args: &LaunchArgs) -> Result<ExitCode> {
    let program = find_program(agent.program);
    // Beside the model's load, since some agents take seconds to say it.
    let asked = program.clone().map(|program| std::thread::spawn(move || version::major(&program)));
    let set_up = |target: &mut Target| -> Result<_> {
        target.installed = program.clone().zip(asked.map(|asked| asked.join().unwrap_or(None)));
        warn(agent, target, &args.arguments);
        (agent.set_up)(target, args.arguments.clone())
    };
    if args.print {
        let mut target = match server::find(args)? {
            Some(running) => running,
            None => {
                ensure!(args.port != Some(0), "--print needs a --port other than 0");
                ensure!(
                    args.engine.engine == EngineKind::Native,
                    "with another --engine, --print needs `dewar serve` to be running"
                );
                let plan = planner(&args.model.host()?).preview(&args.model_config()).map_err(wording::error)?;
                say!("No Dewar runs there yet: start `dewar serve` with the same options.");
                let (port, has_vision) = (args.port.unwrap_or(DEFAULT_PORT), plan.placement.vision_bytes > 0);
                let defaults = args.replies.defaults().or(plan.agent_defaults);
                Target {
                    skips_thinking: defaults.thinking == Some(false),
                    ..Target::new(args, port, &plan.source.name, plan.context(), has_vision)
                }
            }
        };
        writeln!(std::io::stdout(), "{}", set_up(&mut target)?.as_shell_command(agent.program))?;
        return Ok(ExitCode::SUCCESS);
    }
    let missing = || format!("{} is not on the PATH; install it with: {}", agent.program, agent.install);
    let program = program.clone().with_context(missing)?;
    let mut server = Server::find_or_start(args)?;
    let command = set_up(&mut server.target)?.command(&program);
    let (link, tokens) = (server.target.link.clone(), agent.first_prompt);
    if let Some(time) = estimate::first_prompt(&link, tokens).map(estimate::roughly) {
        say!("The first prompt has about {tokens} tokens, and takes about {time} to read here unless it is cached.");
    }
    child::run(command, link, || server.stop()).with_context(|| format!("cannot run {}", program.display()))
}

fn warn(Agent { program, least_context, majors, runs_elsewhere, .. }: &Agent, target: &Target, own: &[OsString]) {
    if target.context < *least_context {
        tracing::warn!("{program} needs a context of about {least_context} tokens, and this one is {}", target.context);
    }
    const RISK: &str = "so Dewar cannot be sure that it sends all prompts here, and none to a provider of its own";
    match target.installed {
        Some((_, None)) => tracing::warn!("{program} did not say its version, {RISK}"),
        Some((_, Some(major))) if !majors.contains(&major) => {
            tracing::warn!("version {major} of {program} is unknown, {RISK}")
        }
        _ => {}
    }
    let words = own.iter().enumerate().filter_map(|(index, word)| Some((index, word.to_str()?.split('=').next()?)));
    for (_, word) in
        words.filter(|&(index, word)| runs_elsewhere.contains(&word) && (index == 0 || word.starts_with('-')))
    {
        tracing::warn!("with `{word}`, {program} may use another server than this one");
    }
}

/// Not in the current folder, which may be somebody else's project.
fn find_program(name: &str) -> Option<PathBuf> {
    which::which_all_global(name).ok()?.find(|path| path.is_absolute())
}
