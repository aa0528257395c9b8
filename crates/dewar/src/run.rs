//! `dewar run`: one answer, or a chat in the terminal. Only the model's text goes to standard output.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use dewar_chat::{Conversation, Message, Opening, Parts, Role, TextStream};
use dewar_engine::{Event, Finish, Refusal, Request};
use dewar_server::Service;
use rustyline::error::ReadlineError;

use crate::cli::{EngineKind, RunArgs};
use crate::engines;
use crate::load::Opened;

pub fn run(args: &RunArgs) -> Result<()> {
    let prompt = match args.prompt.is_empty() {
        false => Some(args.prompt.join(" ")),
        true if io::stdin().is_terminal() => None,
        true => Some(piped_prompt()?),
    };
    crate::exposure::runs(&args.model, &args.engine)?;
    let opened = (args.engine.engine == EngineKind::Native).then(|| Opened::new(&args.model)).transpose()?;
    ensure!(prompt.as_ref().is_none_or(|prompt| !prompt.trim().is_empty()), "the prompt is empty");
    let started =
        opened.map_or_else(|| engines::start(&args.engine, &args.model, None), |opened| opened.start(None))?;
    let speaker = Speaker { service: started.service, args, interrupted: Arc::default() };
    match prompt {
        Some(content) => {
            let messages = vec![Message::new(Role::User, content)];
            speaker.reply(&Conversation { messages, ..Conversation::default() }).map(drop)
        }
        None => speaker.chat(),
    }
}

fn piped_prompt() -> Result<String> {
    let text = io::read_to_string(io::stdin()).context("cannot read the prompt from standard input")?;
    Ok(text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n").trim_end().to_owned())
}

struct Speaker<'a> {
    service: Service,
    args: &'a RunArgs,
    interrupted: Arc<AtomicBool>,
}

impl Speaker<'_> {
    fn chat(&self) -> Result<()> {
        eprintln!("{}. Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D or /exit leaves.", self.service.name);
        let mut editor = rustyline::DefaultEditor::new()?;
        signal_hook::flag::register(signal_hook::consts::SIGINT, self.interrupted.clone())?;
        let mut conversation = Conversation::default();
        loop {
            let line = match editor.readline("> ") {
                Err(ReadlineError::Eof | ReadlineError::Interrupted) => return Ok(()),
                line => line?,
            };
            editor.add_history_entry(&line)?;
            match line.trim() {
                "" => {}
                "/exit" => return Ok(()),
                "/clear" => conversation.messages.clear(),
                _ => self.take_turn(&mut conversation, line)?,
            }
        }
    }

    fn take_turn(&self, conversation: &mut Conversation, content: String) -> Result<()> {
        conversation.messages.push(Message::new(Role::User, content));
        match self.reply(conversation) {
            Ok(reply) => conversation.messages.push(reply),
            Err(error)
                if error.is::<Refusal>() || matches!(error.downcast_ref(), Some(dewar_chat::Error::TooLong { .. })) =>
            {
                conversation.messages.pop();
                eprintln!("{error}; /clear starts afresh");
            }
            Err(error) => return Err(error),
        }
        Ok(writeln!(io::stdout())?)
    }

    /// Prints the reply as it comes, and returns it.
    fn reply(&self, conversation: &Conversation) -> Result<Message> {
        let Service { chat, engine, name, .. } = &self.service;
        let mut sampling = self.service.default_sampling();
        sampling.temperature = self.args.temperature.unwrap_or(sampling.temperature);
        sampling.seed = self.args.seed.unwrap_or(sampling.seed);
        let max_tokens = self.args.max_tokens.unwrap_or(usize::MAX);
        let request = Request { max_tokens, sampling, end_tokens: chat.end_tokens.clone(), ..Request::default() };
        let (request, opening) =
            match (self.service.with_conversation(request.clone(), conversation), conversation.messages.last()) {
                (Err(dewar_chat::Error::NoTemplate), Some(last)) => {
                    eprintln!("{name} has no chat template, so it continues the text.");
                    (Request { prompt: chat.tokenizer.encode(&last.content, true)?, ..request }, Opening::Answer)
                }
                (request, _) => request?,
            };

        // All that the model writes is shown, while the history keeps its reasoning apart.
        let (mut stream, mut reader) = (TextStream::reply(Vec::new()), chat.reader(conversation, opening, Vec::new()));
        let (mut reply, mut count, mut full) = (Parts::default(), 0, false);
        let mut out = io::stdout().lock();
        self.interrupted.store(false, Ordering::Relaxed);
        for event in dewar_engine::events(&**engine, request)?.take_while(|_| !self.interrupted.load(Ordering::Relaxed))
        {
            match event {
                Event::Token { id, .. } if !chat.end_tokens.contains(&id) => {
                    let mut new = Parts::default();
                    stream.push(&chat.tokenizer, id, &mut new);
                    // The model's text must not drive the terminal.
                    let shown = |c: &char| !out.is_terminal() || !c.is_control() || c.is_whitespace();
                    write!(out, "{}", new.text().chars().filter(shown).collect::<String>())?;
                    out.flush()?;
                    reader.push(&chat.tokenizer, id, &mut reply);
                    count += 1;
                }
                Event::Finished(Finish::Length) => full = count < max_tokens,
                Event::Failed(failure) => return Err(failure.into()),
                _ => {}
            }
        }
        writeln!(out)?;
        if full {
            eprintln!("The reply stopped because the context of {} tokens is full.", engine.capacity().context);
        }
        reader.finish(false, &mut reply);
        Ok(Message { reasoning: reply.reasoning().into(), ..Message::new(Role::Assistant, reply.text()) })
    }
}
