//! The chat in a terminal: reading messages, and the commands among them.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, anyhow, bail};
use rustyline::error::ReadlineError;
use rustyline::history::MemHistory;

use super::attachment::Attachment;
use super::link::{Failure, Link};
use super::session::{Session, is_interruption};
use super::speaker::{Found, Speaker};
use crate::args::{RequestArgs, Settings};
use crate::ui::stderr::say;
use crate::ui::terminal::harmless;

const QUOTES: &str = r#"""""#;
const HELP: &str = r#"/attach FILE      Send a text file, a PDF or an image with the next message
/system [TEXT]    Show or set the system prompt; /system off removes it
/think [on|off]   Let the model reason before it answers, or not
/model [NAME]     Show the model, or go on with another
/set [NAME VALUE] Show or set a sampling option, such as /set temperature 0.2
/speeds [on|off]  Show each reply's tokens and speeds
/retry            Ask for the last reply again
/clear            Start afresh, with the same system prompt
/bye              Leave, as /exit and Ctrl-D do

For several lines, end each with \, put them between """ and """, or paste them.
Ctrl-C stops a reply. The arrows and Ctrl-R find earlier messages. // starts a message with /."#;

/// An editor takes Ctrl-C for itself as long as it lives, so each line has its own.
fn read_line(prompt: &str, earlier: &[String]) -> rustyline::Result<String> {
    let config = rustyline::Config::builder().max_history_size(earlier.len().max(1))?.build();
    let mut editor = rustyline::Editor::<(), _>::with_history(config, MemHistory::new())?;
    earlier.iter().try_for_each(|line| editor.add_history_entry(line).map(drop))?;
    editor.readline(prompt)
}

fn read_message(earlier: &[String]) -> rustyline::Result<String> {
    let mut text = read_line("> ", earlier)?;
    if let Some(mut quoted) = text.trim_start().strip_prefix(QUOTES).map(String::from) {
        while !quoted.trim_end().ends_with(QUOTES) {
            quoted = format!("{quoted}\n{}", read_line("… ", &[])?);
        }
        return Ok(quoted[..quoted.trim_end().len() - QUOTES.len()].trim_matches('\n').into());
    }
    while let Some(start) = text.strip_suffix('\\') {
        text = format!("{start}\n{}", read_line("… ", &[])?);
    }
    Ok(text)
}

/// A command's name and the rest. A path such as `/usr/bin` is no command.
fn command(line: &str) -> Option<(&str, &str)> {
    let line = line.trim().strip_prefix('/')?;
    let (name, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    (!name.contains(['/', '*'])).then_some((name, rest.trim()))
}

/// As a terminal writes a file that is dropped on it.
fn dropped_path(text: &str) -> PathBuf {
    let unquoted = ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote));
    let text = unquoted.map_or_else(|| text.replace("\\ ", " "), String::from);
    text.strip_prefix("~/").zip(dirs::home_dir()).map_or(text.clone().into(), |(rest, home)| home.join(rest))
}

fn switch(word: &str, is_on: bool) -> Result<bool> {
    match word {
        "" => Ok(!is_on),
        "on" | "off" => Ok(word == "on"),
        _ => bail!("it takes on or off"),
    }
}

pub struct Chat<'a> {
    pub session: Session,
    /// `None` after a model has been given up for one that then failed to load.
    pub speaker: Option<Speaker>,
    pub settings: &'a Settings,
}

impl Chat<'_> {
    pub fn run(mut self) -> Result<()> {
        self.announce();
        say!("/help lists the commands. Ctrl-C stops a reply, and Ctrl-D or /bye leaves.");
        let mut lines = self.session.saved.as_ref().map_or(Vec::new(), |saved| saved.lines());
        loop {
            let line = match read_message(&lines) {
                Err(ReadlineError::Eof) => return Ok(()),
                Err(ReadlineError::Interrupted) => {
                    say!("Ctrl-D or /bye leaves.");
                    continue;
                }
                line => line?,
            };
            if line.trim().is_empty() {
                continue;
            }
            self.session.interrupted.store(false, Ordering::Relaxed);
            let outcome = match command(&line) {
                Some(("bye" | "exit" | "quit", _)) => return Ok(()),
                Some((name, rest)) => self.obey(name, rest),
                None => self.ask(
                    self.session
                        .question(line.strip_prefix('/').filter(|rest| rest.starts_with('/')).unwrap_or(&line).into()),
                ),
            };
            lines.push(line);
            self.session.saved.iter().for_each(|saved| saved.keep_lines(&lines));
            match outcome {
                Err(error) if is_interruption(&error) => say!("Stopped."),
                Err(error)
                    if matches!(error.downcast_ref(), Some(Failure::TooLong { .. }))
                        && !self.session.transcript.messages.is_empty() =>
                {
                    say!("The conversation is full: {error}. /clear starts afresh.");
                }
                Err(error) => say!("{}", harmless(&format!("error: {error:#}"))),
                Ok(()) => {}
            }
        }
    }

    fn announce(&self) {
        let Some(Speaker { link, name, context, .. }) = &self.speaker else {
            return say!("There is no model; /model NAME picks one.");
        };
        let place = if let Link::Running { port, .. } = link {
            format!("on the Dewar at port {port}")
        } else {
            "loaded here".into()
        };
        say!("{}, {place}, with a context of {context} tokens.", harmless(name));
    }

    fn speaker(speaker: &Option<Speaker>) -> Result<&Speaker> {
        speaker.as_ref().context("there is no model; /model NAME picks one")
    }

    fn ask(&mut self, question: serde_json::Value) -> Result<()> {
        self.session.ask(Self::speaker(&self.speaker)?, question)?;
        Ok(writeln!(io::stdout())?)
    }

    fn obey(&mut self, name: &str, rest: &str) -> Result<()> {
        let Session { transcript, attached, fields, shows_speeds, interrupted, .. } = &mut self.session;
        let word = |is_on: bool| if is_on { "on" } else { "off" };
        match (name, rest) {
            ("help" | "?", _) => say!("{HELP}"),
            ("clear", _) => {
                (transcript.messages, *attached) = Default::default();
                self.session.save();
                say!("The conversation is cleared.");
            }
            ("system", "") => {
                say!("{}", harmless(transcript.system.as_deref().unwrap_or("There is no system prompt.")))
            }
            ("system", text) => {
                transcript.system = (text != "off").then(|| text.into());
                say!("The system prompt is {}.", if text == "off" { "removed" } else { "set" });
            }
            ("think", _) if !Self::speaker(&self.speaker)?.reasons => bail!("this model does not reason"),
            ("think", choice) => {
                let has_reasoned = transcript.messages.last().is_some_and(|last| last["reasoning_content"] != "");
                let is_on = switch(choice, fields.get("thinking").and_then(|it| it.as_bool()).unwrap_or(has_reasoned))?;
                fields.insert("thinking".into(), is_on.into());
                say!("Thinking is {}.", word(is_on));
            }
            ("speeds", choice) => {
                *shows_speeds = switch(choice, *shows_speeds)?;
                say!("Speeds are {}.", word(*shows_speeds));
            }
            ("set", "") if fields.is_empty() => say!("All options are as the model recommends."),
            ("set", "") => fields.iter().for_each(|(name, value)| say!("{} {value}", name.replace('_', "-"))),
            ("set", _) => {
                let (name, value) = rest.split_once([' ', '=']).unwrap_or((rest, ""));
                let (name, value) = RequestArgs::field(name, value.trim()).map_err(|why| anyhow!(why))?;
                say!("{} is {value}.", name.replace('_', "-"));
                fields.insert(name, value);
            }
            ("attach", "") => bail!("/attach takes a file's path"),
            ("attach", path) => {
                let file = Attachment::read(&dropped_path(path), true).context(path.to_owned())?;
                file.check(Self::speaker(&self.speaker)?, interrupted)?;
                attached.push(file);
                say!("It goes with your next message.");
            }
            ("retry", _) => return self.retry(),
            ("model", "") => self.announce(),
            ("model", model) => return self.change_model(&dropped_path(model)),
            _ => bail!(
                "there is no command /{name}, and nothing was sent; /help lists them, and // starts a message with /"
            ),
        }
        Ok(())
    }

    fn retry(&mut self) -> Result<()> {
        let start = self.session.transcript.messages.len().checked_sub(2).context("there is no reply yet")?;
        let (turn, waiting) =
            (self.session.transcript.messages.split_off(start), std::mem::take(&mut self.session.attached));
        let outcome = self.ask(turn[0].clone());
        self.session.attached = waiting;
        if self.session.transcript.messages.len() == start {
            self.session.transcript.messages.extend(turn);
        }
        outcome
    }

    fn change_model(&mut self, model: &Path) -> Result<()> {
        let args = self.settings.run_args(model);
        let found = Found::new(&args, false)?.expect("it was to be found");
        // The two might not fit the memory together.
        self.speaker = None;
        self.speaker = Some(found.load()?);
        self.session.fields.extend(args.request.fields());
        self.session.transcript.model = Some(super::lasting_name(model));
        self.announce();
        self.session.check_files(Self::speaker(&self.speaker)?)
    }
}
