//! `dewar claude` and its kin: run a coding agent against a Dewar on this machine.

mod agents;
mod backend;
mod child;
mod estimate;
mod link;
mod progress;
mod setup;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

pub use agents::*;

use crate::cli::{DEFAULT_PORT, EngineKind, LaunchArgs};
use crate::load::Opened;
use backend::Backend;
use setup::Target;

pub fn launch(agent: &Agent, args: &LaunchArgs) -> Result<ExitCode> {
    let set_up = |target: &Target| -> Result<_> {
        let (least, Target { context, .. }) = (agent.least_context, target);
        if *context < least {
            eprintln!("warning: {} needs a context of about {least} tokens, and this one is {context}", agent.program);
        }
        (agent.set_up)(target, args.arguments.clone())
    };
    if args.print {
        let target = match backend::find(args)? {
            Some(running) => running,
            None => {
                ensure!(args.port != Some(0), "--print needs a --port other than 0");
                ensure!(
                    args.engine.engine == EngineKind::Native,
                    "with another --engine, --print needs `dewar serve` to be running"
                );
                let opened = Opened::preview(&args.model)?;
                eprintln!("No Dewar runs there yet: start `dewar serve` with the same options.");
                let (port, sees) = (args.port.unwrap_or(DEFAULT_PORT), opened.placement.tower_bytes > 0);
                let defaults = args.replies.defaults().or(opened.agent_defaults);
                Target {
                    skips_thinking: defaults.thinking == Some(false),
                    ..Target::new(args, port, &opened.name, opened.context(), sees)
                }
            }
        };
        writeln!(std::io::stdout(), "{}", set_up(&target)?.as_shell_command(agent.program))?;
        return Ok(ExitCode::SUCCESS);
    }
    let missing = || format!("{} is not on the PATH; install it with: {}", agent.program, agent.install);
    let program = find_program(agent.program).with_context(missing)?;
    let backend = Backend::find_or_start(args)?;
    let command = set_up(&backend.target)?.command(&program);
    let (link, tokens) = (backend.target.link.clone(), agent.first_prompt);
    if let Some(time) = estimate::first_prompt(&link, tokens).map(estimate::roughly) {
        eprintln!(
            "The first prompt has about {tokens} tokens, and takes about {time} to read here unless it is cached."
        );
    }
    child::run(command, link, || backend.stop()).with_context(|| format!("cannot run {}", program.display()))
}

/// Not in the current folder, which may be somebody else's project.
fn find_program(name: &str) -> Option<PathBuf> {
    which::which_all_global(name).ok()?.find(|path| path.is_absolute())
}
