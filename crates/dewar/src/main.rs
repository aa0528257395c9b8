//! The command line: arguments, commands and what the terminal shows. `dewar-runtime` loads the models.

// `eprintln!` panics when the standard error has been closed; the log and `say!` do not.
#![deny(clippy::print_stderr)]

mod args;
mod client;
mod commands;
mod exposure;
mod files;
mod loaded_as;
mod log;
mod servers;
mod ui;

use std::io::ErrorKind;
use std::process::ExitCode;

use args::{Cli, Command};

fn main() -> ExitCode {
    // Beside a server's connections, there are the cache's files, and all of a model's.
    let _ = rlimit::increase_nofile_limit(2 * dewar_server::limits::OPEN_CONNECTIONS as u64);
    let (Cli { command, log, .. }, settings) = args::parse();
    let (_log, opened) = log::start(&log, matches!(&command, Command::Serve(args) if !args.detaches()));
    opened.and_then(|()| commands::run(command, settings)).unwrap_or_else(|error| {
        let advice = match error.downcast_ref::<std::io::Error>().map(std::io::Error::kind) {
            // A reader such as `head` has seen enough.
            Some(ErrorKind::BrokenPipe) => return ExitCode::SUCCESS,
            Some(ErrorKind::NotFound | ErrorKind::IsADirectory | ErrorKind::NotADirectory) => "; check the path",
            Some(ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem) => "; check its permissions",
            Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => "; make room, such as with `dewar cache clear`",
            _ => "",
        };
        tracing::error!("{error:#}{advice}");
        ExitCode::FAILURE
    })
}
