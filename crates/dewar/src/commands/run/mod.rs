//! `dewar run`: one answer, or a chat in the terminal. Only the model's answer goes to standard output.

mod attachment;
mod chat;
mod link;
mod piped;
mod printer;
mod saved;
mod session;
mod speaker;

use std::io::{self, IsTerminal};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use dewar_runtime::Home;
use signal_hook::consts::SIGINT;
use signal_hook::flag;

pub use saved::Saved;

use crate::args::{RunArgs, Settings};
use crate::ui::stderr::say;
use crate::ui::terminal::{self, INTERRUPTED};
use attachment::Attachment;
use chat::Chat;
use piped::Piped;
use saved::Transcript;
use session::{Session, is_interruption};
use speaker::Found;

pub fn run(mut args: RunArgs, settings: &Settings) -> Result<ExitCode> {
    let (mut piped, given) = (Piped::start(), Some(args.prompt.join(" ")).filter(|text| !text.trim().is_empty()));
    let mut prompt = match piped.take_if(|_| given.is_none()) {
        Some(piped) => Some(piped.text(args.prompt.is_empty() || args.wait_for_input)?),
        None => given.or((!args.prompt.is_empty()).then(String::new)),
    };
    let mut session = start_session(&args, prompt.is_none())?;
    if let (None, Some(model)) = (&args.model.model, &session.transcript.model) {
        args = settings.run_args(Path::new(model));
    }
    (session.transcript.model, session.fields) = (args.model.model.as_deref().map(lasting_name), args.request.fields());
    session.transcript.system = args.system.clone().or(session.transcript.system.take());

    // A fault of the model's is still named first, but nothing is downloaded in vain.
    let is_empty = prompt.as_ref().is_some_and(|prompt| prompt.trim().is_empty());
    let found = Found::new(&args, is_empty)?.filter(|_| !is_empty);
    let speaker = found.context("the prompt is empty; give one as an argument, or pipe it in")?.load()?;
    session.check_files(&speaker)?;
    // Only now, so that a slow command has had the time of the load as well.
    if let Some(text) = piped.map(|piped| piped.text(args.wait_for_input)).transpose()?.filter(|text| !text.is_empty())
    {
        prompt = prompt.map(|prompt| format!("{text}\n\n{prompt}"));
    }
    flag::register(SIGINT, session.interrupted.clone())?;
    let Some(prompt) = prompt else {
        recall(&session.transcript);
        return Chat { session, speaker: Some(speaker), settings }.run().map(|()| ExitCode::SUCCESS);
    };
    match session.ask(&speaker, session.question(prompt)) {
        Err(error) if is_interruption(&error) => Ok(INTERRUPTED.into()),
        outcome => outcome.map(|()| ExitCode::SUCCESS),
    }
}

/// A script's prompts are kept only if it asks to continue them.
fn start_session(args: &RunArgs, is_chat: bool) -> Result<Session> {
    let images = args
        .image
        .iter()
        .map(|path| Attachment::read(path, false).with_context(|| format!("--image {}", path.display())));
    let files =
        args.file.iter().map(|path| Attachment::read(path, true).with_context(|| format!("--file {}", path.display())));
    let (attached, saved) = (images.chain(files).collect::<Result<_>>()?, Saved::open(&Home::from_environment()).ok());
    let earlier = saved.as_ref().filter(|_| args.continues).map(Saved::transcript).transpose()?.flatten();
    if args.continues && earlier.is_none() {
        say!("There is no chat to continue, so this is a new one.");
    }
    let is_wanted = is_chat || args.continues || io::stderr().is_terminal();
    let saved = saved.filter(|_| is_wanted && !args.model.private && args.model.disk.cache_disk.is_some());
    let (transcript, shows_speeds) = (earlier.unwrap_or_default(), args.speeds);
    Ok(Session {
        transcript,
        attached,
        fields: Default::default(),
        shows_speeds,
        saved,
        interrupted: Default::default(),
    })
}

/// A name that means the same in any folder.
fn lasting_name(model: &Path) -> String {
    std::path::absolute(model).ok().filter(|_| model.exists()).as_deref().unwrap_or(model).to_string_lossy().into()
}

/// Shows where a chat was left.
fn recall(Transcript { messages, .. }: &Transcript) {
    if let [.., question, answer] = &messages[..] {
        let last_part = question["content"].as_array().and_then(|parts| parts.last()).map(|part| &part["text"]);
        let [question, answer] =
            [last_part.unwrap_or(&question["content"]), &answer["content"]].map(|it| it.as_str().unwrap_or_default());
        say!(
            "{}",
            terminal::harmless(&format!("Continuing after {} messages:\n\n> {question}\n{answer}\n", messages.len()))
        );
    }
}
