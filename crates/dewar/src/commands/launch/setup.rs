//! What points an agent at a server: variables, arguments, and files of Dewar's own.

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use dewar_runtime::Home;

use super::link::Link;
use crate::args::LaunchArgs;

/// Agents insist on a key, even for a server that has none. It takes the place of the user's keys for other services.
const NO_KEY: &str = "dewar-needs-no-key";
/// What is shown in place of a real one.
const SHOWN_KEY: &str = r#""$DEWAR_API_KEY""#;
const LONGEST_REPLY: usize = 32_768;

pub struct Target {
    pub url: String,
    pub link: Link,
    pub model: String,
    /// Only for the environment.
    pub key: String,
    pub context: usize,
    /// Agents send no image to a model that is not said to take them.
    pub inputs: &'static [&'static str],
    /// The room that an agent should leave for a reply.
    pub reply: usize,
    /// The server's default is not to think. Some agents ask for thinking unless they are told that.
    pub skips_thinking: bool,
    /// The set-up will be shown, so it must hold nothing of the user's that could be a key.
    pub is_shown: bool,
    /// The agent's program, with its major version if it says that.
    pub installed: Option<(PathBuf, Option<u32>)>,
}

impl Target {
    pub fn new(args: &LaunchArgs, port: u16, name: &str, context: usize, vision: bool) -> Self {
        let model = dewar_cluster::plain_name(name);
        let key = args.key.api_key.as_deref().map_or(NO_KEY, |key| if args.print { SHOWN_KEY } else { key }).into();
        Self {
            key,
            link: Link { port, key: args.key.api_key.clone(), model: name.into() },
            skips_thinking: false,
            url: format!("http://127.0.0.1:{port}"),
            model,
            context,
            inputs: if vision { &["text", "image"] } else { &["text"] },
            reply: LONGEST_REPLY.min(context / 4),
            is_shown: args.print,
            installed: None,
        }
    }
}

pub struct Setup {
    /// `None` removes one.
    pub variables: Vec<(&'static str, Option<String>)>,
    pub arguments: Vec<OsString>,
}

/// Writes a file into a folder that is named after its text, so launches never disturb each other. Returns its path.
pub fn file(name: &str, text: &str) -> Result<String> {
    let folder = Home::from_environment().folder()?.join("agents").join(&blake3::hash(text.as_bytes()).to_hex()[..16]);
    let path = std::path::absolute(folder.join(name))?;
    let write = || -> Result<_> {
        std::fs::create_dir_all(&folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
        draft.write_all(text.as_bytes())?;
        Ok(draft.persist(&path)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path.to_str().context("DEWAR_HOME must be valid Unicode for an agent to use it")?.into())
}

impl Setup {
    /// It keeps any proxy from seeing the requests.
    pub fn new() -> Self {
        let (mut setup, names) = (Self { variables: Vec::new(), arguments: Vec::new() }, ["no_proxy", "NO_PROXY"]);
        let exempt = match names.iter().find_map(|name| std::env::var(name).ok().filter(|list| !list.is_empty())) {
            Some(all) if all == "*" => all,
            Some(others) => format!("{others},127.0.0.1"),
            None => "127.0.0.1".into(),
        };
        names.into_iter().for_each(|name| setup.set(name, &exempt));
        setup
    }

    pub fn set(&mut self, name: &'static str, value: impl ToString) {
        self.variables.push((name, Some(value.to_string())));
    }

    /// Unless the user has a value of their own.
    pub fn suggest(&mut self, name: &'static str, value: impl ToString) {
        if std::env::var_os(name).is_none() {
            self.set(name, value);
        }
    }

    pub fn add(&mut self, arguments: impl IntoIterator<Item = impl Into<OsString>>) {
        self.arguments.extend(arguments.into_iter().map(Into::into));
    }

    pub fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        // Whatever the agent runs would inherit it.
        command.env_remove("DEWAR_UPSTREAM_KEY");
        for (name, value) in &self.variables {
            match value {
                Some(value) => command.env(name, value),
                None => command.env_remove(name),
            };
        }
        command.args(&self.arguments);
        command
    }

    pub fn as_shell_command(&self, program: &str) -> String {
        let removed = self.variables.iter().filter(|(_, value)| value.is_none()).map(|(name, _)| format!("-u {name}"));
        let set = self.variables.iter().filter_map(|(name, value)| Some(format!("{name}={}", quoted(value.as_ref()?))));
        let arguments: String =
            self.arguments.iter().map(|one| format!(" {}", quoted(&one.to_string_lossy()))).collect();
        let lines: Vec<_> =
            ["env".into()].into_iter().chain(removed).chain(set).chain([program.to_owned() + &arguments]).collect();
        lines.join(" \\\n  ")
    }
}

fn quoted(word: &str) -> String {
    let is_plain =
        !word.is_empty() && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_./:,".contains(letter));
    if is_plain || word == SHOWN_KEY { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
