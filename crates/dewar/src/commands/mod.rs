//! One module for each command.

mod background;
mod bench;
mod cache;
mod catalog;
mod check;
mod cluster;
mod doctor;
mod help;
mod launch;
mod models;
mod pull;
mod run;
mod serve;
mod show;
mod status;

use std::process::ExitCode;

use anyhow::Result;

use crate::args::{Command, Settings};

pub fn run(command: Command, settings: Settings) -> Result<ExitCode> {
    let success = |()| ExitCode::SUCCESS;
    match command {
        Command::Serve(args) => serve::serve(args, settings),
        Command::Run(args) => run::run(args, &settings),
        Command::Claude(args) => launch::launch(&launch::CLAUDE, &args),
        Command::Codex(args) => launch::launch(&launch::CODEX, &args),
        Command::Opencode(args) => launch::launch(&launch::OPENCODE, &args),
        Command::Pi(args) => launch::launch(&launch::PI, &args),
        Command::Hermes(args) => launch::launch(&launch::HERMES, &args),
        Command::Aider(args) => launch::launch(&launch::AIDER, &args),
        Command::Goose(args) => launch::launch(&launch::GOOSE, &args),
        Command::Pull(args) => pull::pull(&args).map(success),
        Command::List(args) => models::list(&args).map(success),
        Command::Rm(args) => models::remove(&args),
        Command::Doctor(args) => doctor::doctor(&args, &settings).map(success),
        Command::Status(args) => status::status(&args).map(success),
        Command::Show(args) => show::show(&args).map(success),
        Command::Ps(args) => background::ps(&args).map(success),
        Command::Stop(args) => background::stop(&args).map(success),
        Command::Logs(args) => background::logs(&args).map(success),
        Command::Bench(args) => bench::bench(&args).map(success),
        Command::Cluster(args) => cluster::cluster(&args).map(success),
        Command::Check(action) => check::check(&action),
        Command::Completions { shell } => help::completions(shell).map(success),
        Command::Man { folder } => help::man_pages(&folder).map(success),
        Command::ReadPdf => dewar_media::serve_reader().map(success).map_err(Into::into),
        Command::Cache(args) => cache::cache(&args).map(success),
    }
}
