//! `dewar run`: one answer, or a chat in the terminal. Only the model's text goes to standard output.

mod piped;

use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use dewar_chat::{Conversation, Images, Message, Parts, ReplyStart, Role, TextStream};
use dewar_engine::{Event, Finish, Request, ValidationError};
use dewar_media::{FILE_BYTES, Kind};
use dewar_runtime::{EngineConfig, EnginePlan};
use dewar_server::{Attachments, Prepared, Service};
use rustyline::error::ReadlineError;
use rustyline::history::MemHistory;
use signal_hook::consts::SIGINT;
use signal_hook::flag;

use crate::args::RunArgs;
use crate::exposure;
use crate::ui::progress::planner;
use crate::ui::stderr::say;
use crate::ui::terminal::{self, INTERRUPTED};
use crate::ui::wording;
use piped::Piped;

/// How soon Ctrl-C is noticed while the engine says nothing.
const LOOK_EVERY: Duration = Duration::from_millis(50);

pub fn run(args: &RunArgs) -> Result<ExitCode> {
    let (mut piped, given) = (Piped::start(), Some(args.prompt.join(" ")).filter(|text| !text.trim().is_empty()));
    let mut prompt = match piped.take_if(|_| given.is_none()) {
        Some(piped) => Some(piped.text(args.prompt.is_empty() || args.wait_for_input)?),
        None => given.or((!args.prompt.is_empty()).then(String::new)),
    };
    let files = args.image.iter().map(|path| read_file(path)).collect::<Result<Vec<_>>>()?;
    let is_empty = prompt.as_ref().is_some_and(|prompt| prompt.trim().is_empty());
    let speaker = Speaker { service: load(args, is_empty)?, args, interrupted: Arc::default() };
    let (attached, mut conversation) = attach(&speaker.service, args.image.iter().zip(files))?;
    conversation.thinking = args.sampling.thinking;
    // Only now, so that a slow command has had the time of the load as well.
    if let Some(text) = piped.map(|piped| piped.text(args.wait_for_input)).transpose()?.filter(|text| !text.is_empty())
    {
        prompt = prompt.map(|prompt| format!("{text}\n\n{prompt}"));
    }
    flag::register(SIGINT, speaker.interrupted.clone())?;
    match prompt {
        Some(content) => {
            conversation.messages.push(Message::new(Role::User, Images::join(&[attached, vec![content]].concat())));
            speaker.reply(&conversation)?;
            Ok(if speaker.interrupted.load(Ordering::Relaxed) { INTERRUPTED.into() } else { ExitCode::SUCCESS })
        }
        None => speaker.chat(attached, conversation).map(|()| ExitCode::SUCCESS),
    }
}

fn load(args: &RunArgs, is_prompt_empty: bool) -> Result<Service> {
    let (engine, host, config) =
        (exposure::engine(&args.model, &args.engine)?, args.model.host()?, args.model.config());
    // A fault of the model's is still named first, but nothing is downloaded in vain.
    if is_prompt_empty && matches!(engine, EngineConfig::Native) {
        planner(&host).preview(&config).map_err(wording::error)?;
    }
    ensure!(!is_prompt_empty, "the prompt is empty; give one as an argument, or pipe it in");
    let plan = EnginePlan::new(planner(&host), &engine, &config).map_err(wording::error)?;
    let _spinner = match &plan {
        EnginePlan::Native(plan) => Some(terminal::spinner(format!("Loading {}", plan.source.name))),
        _ => None,
    };
    Ok(plan.load(&host)?.service)
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = std::fs::File::open(path).and_then(|file| file.take(FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("--image {}", path.display()))?;
    ensure!(bytes.len() <= FILE_BYTES, "--image {}: {}", path.display(), dewar_media::Error::TooLarge);
    ensure!(Kind::of(&bytes) != Kind::Other, "--image {}: it is not a PNG, JPEG, WebP, GIF or PDF", path.display());
    Ok(bytes)
}

/// The text for each file, and a conversation that has their images.
fn attach<'a>(
    service: &Service,
    files: impl Iterator<Item = (&'a PathBuf, Vec<u8>)>,
) -> Result<(Vec<String>, Conversation)> {
    let (attachments, mut texts) = (Attachments::new(service, None), Vec::new());
    for (path, bytes) in files {
        texts.extend(attachments.take(&bytes).transpose().with_context(|| format!("--image {}", path.display()))?);
        if Kind::of(&bytes) == Kind::Image && service.media.image_config.is_none() {
            tracing::warn!("{} cannot see images, so it is only told that there was one", service.name);
        }
    }
    Ok((texts, Conversation { images: attachments.into_images(), ..Conversation::default() }))
}

/// An editor takes Ctrl-C for itself as long as it lives, so each line has its own.
fn read_line(earlier: &mut Vec<String>) -> rustyline::Result<String> {
    let mut editor = rustyline::Editor::<(), _>::with_history(rustyline::Config::default(), MemHistory::new())?;
    earlier.iter().try_for_each(|line| editor.add_history_entry(line).map(drop))?;
    editor.readline("> ").inspect(|line| earlier.push(line.clone()))
}

struct Speaker<'a> {
    service: Service,
    args: &'a RunArgs,
    interrupted: Arc<AtomicBool>,
}

impl Speaker<'_> {
    fn chat(&self, mut attached: Vec<String>, mut conversation: Conversation) -> Result<()> {
        say!("{}. Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D or /exit leaves.", self.service.name);
        let mut history = Vec::new();
        loop {
            let line = match read_line(&mut history) {
                Err(ReadlineError::Eof) => return Ok(()),
                Err(ReadlineError::Interrupted) => {
                    say!("Ctrl-D or /exit leaves.");
                    continue;
                }
                line => line?,
            };
            match line.trim() {
                "" => {}
                "/exit" => return Ok(()),
                "/clear" => (conversation.messages, attached) = Default::default(),
                _ => {
                    self.take_turn(&mut conversation, Images::join(&[&attached[..], &[line]].concat()))?;
                    // If the turn was refused, the files go with the next.
                    attached.retain(|_| conversation.messages.is_empty());
                }
            }
        }
    }

    fn take_turn(&self, conversation: &mut Conversation, content: String) -> Result<()> {
        conversation.messages.push(Message::new(Role::User, content));
        match self.reply(conversation) {
            Ok(reply) => conversation.messages.push(reply),
            Err(error)
                if error.is::<ValidationError>()
                    || matches!(error.downcast_ref(), Some(dewar_chat::Error::TooLong { .. })) =>
            {
                conversation.messages.pop();
                say!("{error}; /clear starts afresh");
            }
            Err(error) => return Err(error),
        }
        Ok(writeln!(io::stdout())?)
    }

    /// Prints the reply as it comes, and returns it.
    fn reply(&self, conversation: &Conversation) -> Result<Message> {
        let Service { chat, engine, name, .. } = &self.service;
        let mut sampling = self.service.sampling(self.args.sampling.defaults());
        sampling.seed = self.args.seed.unwrap_or(sampling.seed);
        let max_tokens = self.args.max_tokens.unwrap_or(usize::MAX);
        let request = Request {
            max_tokens,
            sampling,
            end_tokens: chat.end_tokens.clone(),
            reports_progress: true,
            ..Request::default()
        };
        let (request, reply_start) =
            match (self.service.with_conversation(request.clone(), conversation), conversation.messages.last()) {
                (Err(dewar_chat::Error::NoTemplate), Some(last)) => {
                    say!("{name} has no chat template, so it continues the text.");
                    (Request { prompt: chat.tokenizer.encode(&last.content, true)?, ..request }, ReplyStart::Answer)
                }
                (prepared, _) => prepared.map(|Prepared { request, reply_start, .. }| (request, reply_start))?,
            };

        // All that the model writes is shown, while the history keeps its reasoning apart.
        let (mut stream, mut reader) =
            (TextStream::reply(Vec::new()), chat.reader(conversation, reply_start, Vec::new()));
        let (mut reply, mut count, mut full) = (Parts::default(), 0, false);
        let mut out = io::stdout().lock();
        self.interrupted.store(false, Ordering::Relaxed);
        let (total, what) =
            (request.prompt.len(), if request.images.is_empty() { "prompt" } else { "prompt and its images" });
        let reading = terminal::spinner(format!("Reading the {what}"));
        let events = dewar_engine::receiver(&**engine, request)?;
        while !self.interrupted.load(Ordering::Relaxed) {
            let event = match events.recv_timeout(LOOK_EVERY) {
                Ok(event) => event,
                Err(RecvTimeoutError::Timeout) => continue,
                Err(RecvTimeoutError::Disconnected) => break,
            };
            match event {
                Event::Progress { read, .. } => {
                    reading.set_message(format!("Reading the {what}: {read} of {total} tokens"))
                }
                Event::Prefilled { .. } => reading.finish_and_clear(),
                Event::Token { id, .. } if !chat.end_tokens.contains(&id) => {
                    let mut new = Parts::default();
                    stream.push(&chat.tokenizer, id, &mut new);
                    let shown = if out.is_terminal() { terminal::harmless(&new.text()) } else { new.text() };
                    write!(out, "{shown}")?;
                    out.flush()?;
                    reader.push(&chat.tokenizer, id, &mut reply);
                    count += 1;
                }
                Event::Finished(Finish::Length) => full = count < max_tokens,
                Event::Failed(failure) => return Err(failure.into()),
                _ => {}
            }
        }
        drop(reading);
        writeln!(out)?;
        if full {
            say!("The reply stopped because the context of {} tokens is full; see --context.", engine.limits().context);
        }
        reader.finish(false, &mut reply);
        Ok(Message { reasoning: reply.reasoning().into(), ..Message::new(Role::Assistant, reply.text()) })
    }
}
