//! Puts the options together: a flag wins over its variable, that over a model's table in the config file, and that over
//! the top of the file. The file's values become clap's defaults, so each option is still defined once.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, CommandFactory, FromArgMatches};
use dewar_runtime::{AGENT_CONTEXT, Draft, ModelConfig, path_digest};
use serde::Serialize;

use super::config_file::{self, ConfigFile, Entry};
use super::{Cli, Command, LOADING_OPTIONS, ModelArgs, RunArgs};

/// An option that does not have its default.
#[derive(Serialize)]
pub struct Given {
    pub name: String,
    pub value: String,
    /// `the command line`, a variable, or a file and its line.
    pub source: String,
}

/// All that the options come from, so that they can be read again for another model.
#[derive(Clone)]
pub struct Settings {
    words: Vec<OsString>,
    file: ConfigFile,
}

/// Ends the process after bad usage, or help.
pub fn parse() -> (Cli, Settings) {
    let words = Vec::from_iter(std::env::args_os());
    let chosen = Cli::command().get_matches_from(&words).remove_one::<PathBuf>("config");
    let path = chosen.filter(|path| !path.as_os_str().is_empty()).or_else(config_file::usual_path);
    let file = path.filter(|path| path != Path::new("off")).map(|path| ConfigFile::read(&path, &Cli::command()));
    let file = file
        .transpose()
        .unwrap_or_else(|fault| clap::Error::raw(clap::error::ErrorKind::InvalidValue, fault + "\n").exit());
    let settings = Settings { words, file: file.unwrap_or_default() };
    let mut cli = settings.read(None);
    if let Some(model) = cli.command.model_args().and_then(|args| args.model.clone())
        && !settings.file.models.is_empty()
    {
        cli = settings.read(Some(&model));
    }
    (cli, settings)
}

impl Command {
    fn model_args(&mut self) -> Option<&mut ModelArgs> {
        use super::CheckAction;
        Some(match self {
            Self::Serve(args) => &mut args.model,
            Self::Run(args) => &mut args.model,
            Self::Doctor(args) => &mut args.model,
            Self::Bench(args) => &mut args.model,
            Self::Check(CheckAction::Record { args, .. }) => &mut args.model,
            Self::Check(CheckAction::Compare(args)) => &mut args.model,
            Self::Claude(args) | Self::Codex(args) | Self::Opencode(args) | Self::Pi(args) => &mut args.model,
            Self::Hermes(args) | Self::Aider(args) | Self::Goose(args) => &mut args.model,
            _ => return None,
        })
    }
}

fn with_defaults(command: clap::Command, entries: &[&Entry]) -> clap::Command {
    let configure = |option: Arg| {
        let Some(entry) = entries.iter().find(|entry| option.get_env() == Some(&entry.variable)) else { return option };
        // Of several models, commands other than `serve` take the first.
        let count = if matches!(option.get_action(), ArgAction::Append) { usize::MAX } else { 1 };
        option.default_values(entry.values.iter().take(count).cloned())
    };
    command.mut_args(configure).mut_subcommands(|inner| with_defaults(inner, entries))
}

impl Settings {
    /// The first of each option counts.
    fn entries(&self, model: Option<&Path>) -> Vec<&Entry> {
        model.map_or(&[][..], |model| self.file.table(model)).iter().chain(&self.file.top).collect()
    }

    fn matches(&self, model: Option<&Path>) -> ArgMatches {
        with_defaults(Cli::command(), &self.entries(model)).get_matches_from(&self.words)
    }

    /// With the table of `model`.
    fn read(&self, model: Option<&Path>) -> Cli {
        let matches = self.matches(model);
        let mut cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        let (_, own) = matches.subcommand().expect("a command is required");
        let is_flagged = || own.value_source("model") == Some(ValueSource::CommandLine);
        match &mut cli.command {
            Command::Run(args) if !is_flagged() => take_model_from_prompt(args),
            Command::Doctor(args) if args.named.is_some() => {
                if is_flagged() {
                    Cli::command().error(clap::error::ErrorKind::ArgumentConflict, "name the model once").exit();
                }
                args.model.model = args.named.take();
            }
            Command::Serve(args) => {
                let flagged = own.get_many("model").filter(|_| args.named.is_none() || is_flagged());
                let mut all = args.named.take().into_iter().chain(flagged.into_iter().flatten().cloned());
                (args.model.model, args.other_models) = (all.next(), all.collect());
            }
            _ => {}
        }
        if let Some(args) = cli.command.model_args() {
            let loading =
                self.given_in(&matches, model).into_iter().filter(|given| LOADING_OPTIONS.contains(&&*given.name));
            let is_file = |given: &Given| {
                given.name == "chat-template" || given.name == "draft" && Path::new(&given.value).exists()
            };
            let reported = |given: Given| {
                (given.name.clone(), if is_file(&given) { path_digest(given.value.as_ref()) } else { given.value })
            };
            args.given = loading.map(reported).collect();
        }
        cli
    }

    fn given_in(&self, matches: &ArgMatches, model: Option<&Path>) -> Vec<Given> {
        let (mut cli, entries) = (Cli::command(), self.entries(model));
        cli.build();
        let (name, own) = matches.subcommand().expect("a command is required");
        let given = |option: &Arg| {
            let (id, name, variable) = (option.get_id().as_str(), option.get_long()?, option.get_env()?);
            let source = match own.value_source(id)? {
                ValueSource::CommandLine => "the command line".into(),
                ValueSource::EnvVariable => variable.to_string_lossy().into(),
                _ => format!(
                    "{}, line {}",
                    self.file.path.display(),
                    entries.iter().find(|it| it.variable == variable)?.line
                ),
            };
            let value = Vec::from_iter(own.get_raw(id)?.map(|value| value.to_string_lossy())).join(", ");
            Some(Given {
                name: name.into(),
                value: if option.is_hide_env_values_set() { "(hidden)".into() } else { value },
                source,
            })
        };
        cli.find_subcommand(name).expect("it was matched").get_arguments().filter_map(given).collect()
    }

    /// This command's options that are set, and then the others that `serve` and `run` would find set.
    pub fn given(&self, model: Option<&Path>) -> Vec<Given> {
        let mut all = self.given_in(&self.matches(model), model);
        for command in ["serve", "run"] {
            let other = Self { words: vec!["dewar".into(), command.into()], file: self.file.clone() };
            let more = other.given_in(&other.matches(model), model).into_iter();
            all.extend(Vec::from_iter(more.filter(|given| all.iter().all(|known| known.name != given.name))));
        }
        all
    }

    /// `None` if there is none.
    pub fn file(&self) -> Option<&Path> {
        Some(&*self.file.path).filter(|path| !path.as_os_str().is_empty())
    }

    /// What `dewar run` would have been given for another model.
    pub fn run_args(&self, model: &Path) -> RunArgs {
        let Command::Run(mut args) = self.read(Some(model)).command else { unreachable!("only `run` asks") };
        args.model.model = Some(model.into());
        args
    }

    /// For a server's models after the first. What only suits one model is left out, unless its own table has it.
    pub fn other_model(&self, model: &Path) -> ModelConfig {
        let Command::Serve(args) = self.read(Some(model)).command else { unreachable!("only `serve` asks") };
        let mut config =
            ModelConfig { model: Some(model.into()), context_cap: Some(AGENT_CONTEXT), ..args.model_config() };
        let own = Self {
            words: vec!["dewar".into(), "serve".into()],
            file: ConfigFile { top: Vec::new(), ..self.file.clone() },
        };
        let Command::Serve(own) = own.read(Some(model)).command else { unreachable!("it was asked for") };
        let (own, table) = (own.model.config(), self.file.table(model));
        let mut kept = |flag: &str| {
            config.given.remove(flag);
            let is_own = table.iter().any(|entry| entry.flag == flag);
            config.given.extend(own.given.get(flag).filter(|_| is_own).map(|value| (flag.into(), value.clone())));
            is_own
        };
        config.template.template = kept("chat-template").then(|| own.template.template.clone()).flatten();
        config.template.tool_format = kept("tool-format").then_some(own.template.tool_format).flatten();
        config.ffn_split = kept("ffn-split").then_some(own.ffn_split).flatten();
        config.gpu_layers = kept("gpu-layers").then_some(own.gpu_layers).flatten();
        config.cpu_moe = kept("cpu-moe").then_some(own.cpu_moe).flatten();
        if matches!(config.draft, Draft::Mtp | Draft::Model(_)) {
            config.draft = if kept("draft") { own.draft.clone() } else { Draft::Auto };
        }
        config
    }
}

fn take_model_from_prompt(args: &mut RunArgs) {
    if let [first, rest @ ..] = &args.prompt[..]
        // A prompt without quotes may well start with a word that is also an alias.
        && (rest.len() < 2 || !first.chars().all(char::is_alphabetic))
        && dewar_hub::Source::is_plainly_named(first)
    {
        args.model.model = Some(args.prompt.remove(0).into());
    }
}
