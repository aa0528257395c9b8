//! A conversation with a model: its messages, its settings, and one turn of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use serde_json::{Map, Value, json};

use super::attachment::Attachment;
use super::link::Failure;
use super::printer::Printer;
use super::saved::{Saved, Transcript};
use super::speaker::Speaker;
use crate::ui::progress::Waiting;
use crate::ui::stderr::say;

pub struct Session {
    pub transcript: Transcript,
    /// The files that go with the next message.
    pub attached: Vec<Attachment>,
    /// The fields of each request, such as `temperature`.
    pub fields: Map<String, Value>,
    pub shows_speeds: bool,
    /// `None` if nothing is to be kept.
    pub saved: Option<Saved>,
    pub interrupted: Arc<AtomicBool>,
}

#[derive(Default)]
struct Reply {
    content: String,
    reasoning: String,
    is_cut: bool,
    timings: Value,
}

impl Session {
    /// Both those that wait and those that were sent, perhaps to another model.
    pub fn check_files(&self, speaker: &Speaker) -> Result<()> {
        let check = |file: &Attachment| file.check(speaker, &self.interrupted);
        Attachment::sent(&self.transcript.messages).try_for_each(|file| check(&file))?;
        self.attached.iter().try_for_each(check)
    }

    pub fn question(&self, text: String) -> Value {
        let parts = self.attached.iter().map(|file| file.part.clone()).chain([json!({"type": "text", "text": text})]);
        json!({"role": "user", "content": if self.attached.is_empty() { text.into() } else { parts.collect::<Value>() }})
    }

    pub fn save(&self) {
        self.saved.iter().for_each(|saved| saved.keep_transcript(&self.transcript));
    }

    /// Prints the reply as it comes. If nothing comes, the conversation stays as it was.
    pub fn ask(&mut self, speaker: &Speaker, question: Value) -> Result<()> {
        self.interrupted.store(false, Ordering::Relaxed);
        let (mut reply, mut printer) = (Reply::default(), Printer::default());
        let outcome = self.receive(speaker, &question, &mut reply, &mut printer);
        if outcome.is_err() && reply.content.is_empty() && reply.reasoning.is_empty() {
            return outcome;
        }
        printer.end()?;
        let count = |key: &str| reply.timings[key].as_u64().unwrap_or(0);
        if reply.is_cut && self.fields.get("max_tokens").is_none_or(|most| *most != count("predicted_n")) {
            say!("The reply stopped because the context of {} tokens is full; see --context.", speaker.context);
        } else if reply.is_cut && reply.content.is_empty() && !reply.reasoning.is_empty() {
            say!("The model was still reasoning when it reached --max-tokens; --thinking off skips that.");
        }
        if self.shows_speeds && outcome.is_ok() {
            let speed =
                |tokens: u64, key: &str| 1e3 * tokens as f64 / reply.timings[key].as_f64().unwrap_or(0.0).max(1e-3);
            let (read, reused, written) = (count("prompt_n"), count("cache_n"), count("predicted_n"));
            // The first token is a part of the prompt's time.
            let (reading, writing) = (speed(read, "prompt_ms"), speed(written.saturating_sub(1), "predicted_ms"));
            say!(
                "Prompt: {read} tokens at {reading:.1} tok/s, and {reused} reused. Reply: {written} tokens at {writing:.1} tok/s."
            );
        }
        let answer = json!({"role": "assistant", "content": reply.content, "reasoning_content": reply.reasoning});
        self.transcript.messages.extend([question, answer]);
        self.attached.clear();
        self.save();
        outcome
    }

    fn receive(&self, speaker: &Speaker, question: &Value, reply: &mut Reply, printer: &mut Printer) -> Result<()> {
        let mut body = Value::from(self.fields.clone());
        (body["model"], body["stream"], body["return_progress"]) =
            (speaker.name.clone().into(), true.into(), true.into());
        let route = if speaker.has_template {
            let system = self.transcript.system.iter().map(|text| json!({"role": "system", "content": text}));
            body["messages"] = system.chain(self.transcript.messages.iter().chain([question]).cloned()).collect();
            "/v1/chat/completions"
        } else {
            say!("{} has no chat template, so it continues the text.", speaker.name);
            let parts = question["content"].as_array().into_iter().flatten().map(|part| &part["text"]);
            let texts = [&question["content"]].into_iter().chain(parts).filter_map(Value::as_str);
            body["prompt"] =
                Vec::from_iter(self.transcript.system.as_deref().into_iter().chain(texts)).join("\n").into();
            body["max_tokens"] = self.fields.get("max_tokens").cloned().unwrap_or(json!(-1));
            "/v1/completions"
        };
        let mut waiting = Some(Waiting::start("Reading the prompt".into(), speaker.link.loading()));
        let mut answer = speaker.link.post(route, &body, &self.interrupted);
        while let Some(mut chunk) = answer.next()? {
            let (choice, progress) = (&chunk["choices"][0], &chunk["prompt_progress"]);
            if let Some(waiting) = waiting.as_ref().filter(|_| progress.is_object()) {
                waiting.show(format!("Reading the prompt: {} of {} tokens", progress["processed"], progress["total"]));
            }
            let thought = choice["delta"]["reasoning_content"].as_str().unwrap_or_default();
            let text = choice["delta"]["content"].as_str().or(choice["text"].as_str()).unwrap_or_default();
            waiting.take_if(|_| !thought.is_empty() || !text.is_empty());
            printer.reasoning(thought).and_then(|()| printer.answer(text))?;
            reply.reasoning.push_str(thought);
            reply.content.push_str(text);
            reply.is_cut |= choice["finish_reason"] == "length";
            reply.timings = chunk["timings"].take();
        }
        Ok(())
    }
}

pub fn is_interruption(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Failure::Interrupted))
}
