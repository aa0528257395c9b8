//! The options of the log, which every command takes.

use std::path::PathBuf;

use clap::{ArgAction, Args, ValueEnum};

#[derive(Args)]
#[command(next_help_heading = "The log", next_display_order = 100)]
pub struct LogArgs {
    /// Log more: details, and what libraries say. Twice adds the libraries' details, and polls of the state
    #[arg(long, short, env = "DEWAR_VERBOSE", global = true, action = ArgAction::Count, value_parser = verbosity)]
    pub verbose: u8,
    /// Also append the log to this file, with a line for each request. It never holds a prompt or a reply
    #[arg(long, env = "DEWAR_LOG_FILE", value_name = "FILE", global = true)]
    pub log_file: Option<PathBuf>,
    /// The form of the log's lines
    #[arg(long, env = "DEWAR_LOG_FORMAT", value_name = "FORMAT", value_enum, default_value_t = LogFormat::Text,
          global = true)]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

/// The variable may hold a count, or what other switches' variables do.
fn verbosity(text: &str) -> Result<u8, &'static str> {
    match text.to_lowercase().as_str() {
        "" | "false" | "f" | "no" | "n" | "off" => Ok(0),
        "true" | "t" | "yes" | "y" | "on" => Ok(1),
        count => count.parse().map_err(|_| "must be 0, 1 or 2"),
    }
}
