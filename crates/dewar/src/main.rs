//! The command line, and the only place that wires the other crates together.

// `eprintln!` panics when the standard error has been closed; `say!` does not.
#![deny(clippy::print_stderr)]

mod bench;
mod cache;
mod catalog;
mod check;
mod choice;
mod cli;
mod client;
mod cluster;
mod cores;
mod doctor;
mod download;
mod drafters;
mod engines;
mod exposure;
mod failover;
mod ffn_split;
mod files;
mod gpu;
mod help;
mod hub_settings;
mod launch;
mod load;
mod machine;
mod models;
mod native;
mod placement;
mod prepare;
mod pull;
mod run;
mod serve;
mod splash;
mod start;
mod status;
mod terminal;
mod upstream;
mod vision;
mod watch;

use std::io::ErrorKind;
use std::process::ExitCode;

use cli::Command;
use terminal::say;

fn main() -> ExitCode {
    // Beside a server's connections, there are the cache's files, and all of a model's.
    let _ = rlimit::increase_nofile_limit(2 * dewar_server::limits::OPEN_CONNECTIONS as u64);
    let success = |()| ExitCode::SUCCESS;
    let result = match cli::parse() {
        Command::Serve(args) => serve::serve(args).map(success),
        Command::Run(args) => run::run(&args),
        Command::Claude(args) => launch::launch(&launch::CLAUDE, &args),
        Command::Codex(args) => launch::launch(&launch::CODEX, &args),
        Command::Opencode(args) => launch::launch(&launch::OPENCODE, &args),
        Command::Pi(args) => launch::launch(&launch::PI, &args),
        Command::Hermes(args) => launch::launch(&launch::HERMES, &args),
        Command::Aider(args) => launch::launch(&launch::AIDER, &args),
        Command::Goose(args) => launch::launch(&launch::GOOSE, &args),
        Command::Pull(args) => pull::pull(&args).map(success),
        Command::List(args) => models::list(&args).map(success),
        Command::Rm(args) => models::remove(&args).map(success),
        Command::Doctor(args) => doctor::doctor(&args).map(success),
        Command::Status(args) => status::status(&args).map(success),
        Command::Bench(args) => bench::bench(&args).map(success),
        Command::Cluster(args) => cluster::cluster(&args).map(success),
        Command::Check(action) => check::check(&action),
        Command::Completions { shell } => help::completions(shell).map(success),
        Command::Man { folder } => help::man_pages(&folder).map(success),
        Command::ReadPdf => dewar_media::serve_reader().map(success).map_err(Into::into),
        Command::Cache(args) => cache::cache(&args).map(success),
    };
    result.unwrap_or_else(|error| {
        let advice = match error.downcast_ref::<std::io::Error>().map(std::io::Error::kind) {
            // A reader such as `head` has seen enough.
            Some(ErrorKind::BrokenPipe) => return ExitCode::SUCCESS,
            Some(ErrorKind::NotFound | ErrorKind::IsADirectory | ErrorKind::NotADirectory) => "; check the path",
            Some(ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem) => "; check its permissions",
            Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => "; make room, such as with `dewar cache clear`",
            _ => "",
        };
        say!("error: {error:#}{advice}");
        ExitCode::FAILURE
    })
}
