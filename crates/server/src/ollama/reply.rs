//! The lines of a reply on `/api/chat` and `/api/generate`.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use dewar_chat::{Part, Tokenizer};
use serde_json::{Value, json};

use super::timestamp;
use crate::admission::AdmissionPermit;
use crate::error::{ApiError, ApiProtocol};
use crate::generation::{Counts, Delta, FinishReason};
use crate::json::with;
use crate::opaque::id;
use crate::openai::logprob_entry;
use crate::sse::StreamSerializer;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Chat,
    Generate,
}

impl Route {
    /// Where its prompt comes from.
    pub fn field(self) -> &'static str {
        if self == Self::Chat { "messages" } else { "prompt" }
    }
}

/// What one line says, or a whole reply.
#[derive(Clone, Default)]
struct Said {
    text: String,
    thinking: String,
    calls: Vec<Value>,
    logprobs: Vec<Value>,
}

impl Said {
    fn line(&self, route: Route, model: &str) -> Value {
        let mut own = json!({});
        if !self.thinking.is_empty() {
            own["thinking"] = json!(self.thinking);
        }
        if !self.calls.is_empty() {
            own["tool_calls"] = json!(self.calls);
        }
        let said = match route {
            Route::Chat => json!({"message": with(json!({"role": "assistant", "content": self.text}), own)}),
            Route::Generate => with(json!({"response": self.text}), own),
        };
        let logprobs = if self.logprobs.is_empty() { json!({}) } else { json!({"logprobs": self.logprobs}) };
        let head = json!({"model": model, "created_at": timestamp(SystemTime::now())});
        [said, json!({"done": false}), logprobs].into_iter().fold(head, with)
    }
}

pub struct Lines {
    route: Route,
    /// As the request names it.
    model: String,
    tokenizer: Arc<Tokenizer>,
    arrived: Instant,
    load_time: Duration,
    /// The prompt's tokens and the reply's, if the reply is to list them.
    context: Option<Vec<u32>>,
    /// A call comes whole, so its name and arguments wait here.
    call: Option<(String, String)>,
    all: Said,
    ending: Value,
}

impl Lines {
    pub fn new(route: Route, model: &str, permit: &AdmissionPermit, lists_context: bool) -> Self {
        let (tokenizer, arrived) = (permit.service.chat.tokenizer.clone(), permit.log.arrived);
        let (model, context, load_time) = (model.into(), lists_context.then(Vec::new), arrived.elapsed());
        Self {
            route,
            model,
            tokenizer,
            arrived,
            load_time,
            context,
            call: None,
            all: Said::default(),
            ending: Value::Null,
        }
    }

    /// The answer to a request that only loads or unloads.
    pub fn only(route: Route, model: &str, reason: &str) -> Value {
        with(Said::default().line(route, model), json!({"done": true, "done_reason": reason}))
    }

    /// A call that was cut off has no object for its arguments, and is left out.
    fn end_call(&mut self, said: &mut Said) {
        let Some((name, arguments)) = self.call.take() else { return };
        if let Ok(arguments @ Value::Object(_)) = serde_json::from_str(&arguments) {
            let index = self.all.calls.len() + said.calls.len();
            said.calls
                .push(json!({"id": id("call_"), "function": {"index": index, "name": name, "arguments": arguments}}));
        }
    }
}

impl StreamSerializer for Lines {
    const IS_NDJSON: bool = true;

    fn begin(&mut self, _: Counts, _: &mut Vec<Value>) {}

    fn serialize(&mut self, delta: Delta, counts: Counts, out: &mut Vec<Value>) {
        let logprobs = delta.tokens.iter().filter_map(|token| logprob_entry(&self.tokenizer, token)).collect();
        let mut said = Said { logprobs, ..Said::default() };
        self.context
            .iter_mut()
            .for_each(|ids| ids.extend(delta.prompt.iter().chain(&delta.tokens).map(|token| token.id)));
        for part in delta.parts.0 {
            match part {
                Part::Text(text) => said.text += &text,
                Part::Reasoning(text) => said.thinking += &text,
                Part::Call(name) => (_, self.call) = (self.end_call(&mut said), Some((name, String::new()))),
                Part::Arguments(text) => self.call.iter_mut().for_each(|(_, arguments)| *arguments += &text),
            }
        }
        if delta.finish_reason.is_some() {
            self.end_call(&mut said);
        }
        if said.text.len() + said.thinking.len() + said.calls.len() + said.logprobs.len() > 0 {
            out.push(said.line(self.route, &self.model));
        }
        self.all.text += &said.text;
        self.all.thinking += &said.thinking;
        self.all.calls.append(&mut said.calls);
        self.all.logprobs.append(&mut said.logprobs);
        let Some(reason) = delta.finish_reason else { return };
        // Clients divide by these.
        let nanoseconds = |time: Duration| time.as_nanos().max(1) as u64;
        self.ending = json!({
            "done": true, "done_reason": if reason == FinishReason::Length { "length" } else { "stop" },
            "total_duration": nanoseconds(self.arrived.elapsed()), "load_duration": nanoseconds(self.load_time),
            "prompt_eval_count": counts.prompt, "prompt_eval_duration": nanoseconds(counts.prompt_time),
            "eval_count": counts.generated, "eval_duration": nanoseconds(counts.generation_time),
        });
        self.context.take().into_iter().for_each(|ids| self.ending["context"] = ids.into());
        out.push(with(Said::default().line(self.route, &self.model), self.ending.clone()));
    }

    fn keep_alive(&mut self, out: &mut Vec<Value>) {
        out.push(Said::default().line(self.route, &self.model));
    }

    fn fail(&mut self, error: ApiError, out: &mut Vec<Value>) {
        out.push(error.body(ApiProtocol::Ollama));
    }

    fn into_whole(self) -> Value {
        with(self.all.line(self.route, &self.model), self.ending)
    }
}
