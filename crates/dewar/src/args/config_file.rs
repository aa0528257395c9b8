//! The config file: TOML whose keys are the long flags, at the top or in a model's own table.

use std::error::Error;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::{Arg, Command};
use dewar_runtime::{Home, ModelSource};
use toml::de::{DeTable, DeValue};

/// The options that may differ from model to model in one server.
#[rustfmt::skip]
const FOR_ONE_MODEL: [&str; 28] = [
    "context", "quant", "kv-cache", "draft", "language-only", "max-image-pixels", "chat-template", "tool-format", "date",
    "ffn-split", "gpu-layers", "cpu-moe", "idle-release", "temperature", "top-p", "top-k", "min-p", "thinking",
    "parallel-calls", "coaching", "stop-loops", "system", "max-tokens", "seed", "stop", "repetition-penalty",
    "presence-penalty", "frequency-penalty",
];
const PATHS: [&str; 8] =
    ["model", "draft", "chat-template", "log-file", "splash-binary", "splash-model", "file", "image"];

/// One key and its values.
#[derive(Clone)]
pub struct Entry {
    /// Two commands' flags are the same option if they have the same variable.
    pub variable: OsString,
    pub flag: String,
    pub values: Vec<String>,
    pub line: usize,
}

#[derive(Clone, Default)]
pub struct ConfigFile {
    pub path: PathBuf,
    pub top: Vec<Entry>,
    pub models: Vec<(String, Vec<Entry>)>,
}

/// The first of the usual places that has a file.
pub fn usual_path() -> Option<PathBuf> {
    let home = std::env::var_os("DEWAR_HOME").filter(|home| !home.is_empty()).map(PathBuf::from);
    let folders = home.into_iter().chain(dirs::config_dir().map(|folder| folder.join("dewar")));
    folders.map(|folder| folder.join("config.toml")).find(|path| path.exists())
}

/// Why clap has refused a value, without the value.
pub fn reason(error: &clap::Error) -> String {
    let choices = error.get(clap::error::ContextKind::ValidValue).map(|choices| format!("must be one of {choices}"));
    error.source().map(ToString::to_string).or(choices).unwrap_or("has a value that it cannot take".into())
}

struct Reader<'a> {
    path: &'a Path,
    text: &'a str,
    cli: &'a Command,
}

impl Reader<'_> {
    fn line(&self, offset: usize) -> usize {
        1 + self.text.as_bytes().iter().take(offset).filter(|&&byte| byte == b'\n').count()
    }

    fn fault(&self, offset: usize, what: impl std::fmt::Display) -> String {
        format!("{}, line {}: {what}", self.path.display(), self.line(offset))
    }

    fn options(&self) -> impl Iterator<Item = &Arg> {
        let all = self.cli.get_arguments().chain(self.cli.get_subcommands().flat_map(Command::get_arguments));
        all.filter(|option| option.get_env().is_some() && option.get_long() != Some("config"))
    }

    fn option(&self, key: &str) -> Result<&Arg, String> {
        let name = key.replace('_', "-");
        let is_named =
            |option: &&Arg| option.get_long_and_visible_aliases().is_some_and(|names| names.contains(&&*name));
        self.options().find(is_named).ok_or_else(|| {
            let ranked =
                self.options().filter_map(Arg::get_long).map(|known| (strsim::osa_distance(known, &name), known));
            let hint =
                ranked.min().filter(|&(edits, _)| edits <= 2).map(|(_, known)| format!("; did you mean `{known}`?"));
            format!("there is no option `{}`{}", key.escape_debug(), hint.unwrap_or_default())
        })
    }

    /// A path that starts with a dot is from the file's own folder, wherever Dewar is started.
    fn resolved(&self, text: &str) -> String {
        let in_home = text.strip_prefix("~/").zip(dirs::home_dir()).map(|(rest, home)| home.join(rest));
        let beside = (text.starts_with("./") || text.starts_with("../")).then(|| self.path.with_file_name(text));
        in_home.or(beside).map_or(text.into(), |path| path.to_string_lossy().into())
    }

    fn entry(&self, key: &str, value: &DeValue, line: usize) -> Result<Entry, String> {
        let option = self.option(key)?;
        let flag = option.get_long().expect("it was found by that");
        let text = |value: &DeValue| match value {
            DeValue::String(text) if PATHS.contains(&flag) => Ok(self.resolved(text)),
            DeValue::String(text) => Ok(text.to_string()),
            DeValue::Integer(number) => Ok(number.to_string()),
            DeValue::Float(number) => Ok(number.to_string()),
            DeValue::Boolean(is_on) => Ok(is_on.to_string()),
            DeValue::Datetime(date) => Ok(date.to_string()),
            _ => Err(format!("`{key}` must be a text, a number, true or false")),
        };
        let values = match value {
            DeValue::Array(values) if matches!(option.get_action(), clap::ArgAction::Append) => {
                values.iter().map(|value| text(value.get_ref())).collect::<Result<_, _>>()?
            }
            value => vec![text(value)?],
        };
        for value in &values {
            let alone = Arg::new("it").long(flag.to_owned()).value_parser(option.get_value_parser().clone());
            let trial =
                Command::new("dewar").no_binary_name(true).arg(alone.value_delimiter(option.get_value_delimiter()));
            trial
                .try_get_matches_from([format!("--{flag}={value}")])
                .map_err(|error| format!("`{key}` {}", reason(&error)))?;
        }
        Ok(Entry {
            variable: option.get_env().expect("only those are options").into(),
            flag: flag.into(),
            values,
            line,
        })
    }

    fn entries(&self, table: &DeTable, is_for_model: bool) -> Result<Vec<Entry>, String> {
        let mut keys = Vec::from_iter(table.iter().filter(|(key, _)| is_for_model || key.get_ref() != "models"));
        keys.sort_by_key(|(key, _)| key.span().start);
        let mut entries = Vec::<Entry>::new();
        for (key, value) in keys {
            let (start, key) = (key.span().start, key.get_ref());
            let entry = self.entry(key, value.get_ref(), self.line(start)).map_err(|what| self.fault(start, what))?;
            if is_for_model && !FOR_ONE_MODEL.contains(&&*entry.flag) {
                return Err(
                    self.fault(start, format!("`{key}` is for all models, so it must come before the first table"))
                );
            }
            if let Some(earlier) = entries.iter().find(|earlier| earlier.flag == entry.flag) {
                return Err(self.fault(start, format!("`{key}` has been set in line {} already", earlier.line)));
            }
            entries.push(entry);
        }
        Ok(entries)
    }

    fn read(&self) -> Result<ConfigFile, String> {
        let root = DeTable::parse(self.text)
            .map_err(|error| self.fault(error.span().map_or(0, |span| span.start), error.message()))?;
        let (root, mut models) = (root.get_ref(), Vec::new());
        let no_table = |offset| self.fault(offset, "a model's options go in a table such as [models.\"smol3:4bit\"]");
        if let Some(tables) = root.get("models") {
            for (name, table) in tables.get_ref().as_table().ok_or_else(|| no_table(tables.span().start))? {
                let table = table.get_ref().as_table().ok_or_else(|| no_table(name.span().start))?;
                models.push((self.resolved(name.get_ref()), self.entries(table, true)?));
            }
        }
        Ok(ConfigFile { path: self.path.into(), top: self.entries(root, false)?, models })
    }
}

impl ConfigFile {
    /// An error names the file and the line.
    pub fn read(path: &Path, cli: &Command) -> Result<Self, String> {
        let failed = |cause| format!("the config file {}: {cause}", path.display());
        let (text, path) =
            (std::fs::read_to_string(path).map_err(failed)?, &std::path::absolute(path).map_err(failed)?);
        Reader { path, text: text.trim_start_matches('\u{FEFF}'), cli }.read()
    }

    /// The table with just this name, or else one with another name for the same model.
    pub fn table(&self, model: &Path) -> &[Entry] {
        let home = Home::from_environment();
        let (full_name, place) =
            (|name: &Path| ModelSource::name_of(name, &home).ok(), |name: &Path| name.canonicalize().ok());
        let is_same = |name: &Path| match (place(name), place(model)) {
            (Some(theirs), Some(ours)) => theirs == ours,
            _ => full_name(model).is_some_and(|own| name == Path::new(&own) || full_name(name) == Some(own)),
        };
        let exact = self.models.iter().find(|(name, _)| Path::new(name) == model);
        exact
            .or_else(|| self.models.iter().find(|(name, _)| is_same(Path::new(name))))
            .map_or(&[], |(_, entries)| entries)
    }
}
