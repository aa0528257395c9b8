//! Completions and man pages, made from the options' own definitions.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use clap::{Command, CommandFactory};

use crate::args::Cli;

/// Without the internal subcommand.
fn public() -> Command {
    let whole = Cli::command();
    let shown = whole.get_subcommands().filter(|command| !command.is_hide_set());
    let about = whole.get_about().cloned().unwrap_or_default();
    Command::new("dewar")
        .version(env!("CARGO_PKG_VERSION"))
        .about(about)
        .args(whole.get_arguments())
        .subcommands(shown.cloned())
}

pub fn completions(shell: clap_complete::Shell) -> Result<()> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public(), "dewar", &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}

pub fn man_pages(folder: &Path) -> Result<()> {
    let written = std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(public(), folder));
    written.with_context(|| format!("cannot write to {}; name another folder", folder.display()))
}
