//! A reply as a response object, and the events that build it.

use std::sync::Arc;
use std::time::SystemTime;

use dewar_chat::Part;
use serde_json::{Value, json};

use super::item::{Item, Kind};
use super::logprobs::Logprobs;
use super::tools::Tools;
use crate::Service;
use crate::error::ApiError;
use crate::fields::Fields;
use crate::generation::{Counts, Delta, FinishReason};
use crate::json::with;
use crate::opaque::id;
use crate::response_store::History;
use crate::sse::StreamSerializer;

pub struct Items {
    service: Arc<Service>,
    response: Value,
    tools: Tools,
    /// Clients that ask for a summary show nothing else, so they get the reasoning as one.
    reasoning: Kind,
    /// `None` unless the response is to be stored.
    history: Option<History>,
    closed: Vec<Value>,
    open: Option<Item>,
    logprobs: Logprobs,
    events: usize,
}

impl Items {
    pub fn new(
        service: &Arc<Service>,
        request: &Fields,
        tools: Tools,
        summarizes: bool,
        history: Option<History>,
    ) -> Self {
        let mut response = json!({
            "id": id("resp_"), "object": "response", "model": service.name, "status": "in_progress",
            "created_at": SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            "output": [], "error": null, "incomplete_details": null, "usage": null, "store": history.is_some(),
        });
        let echoed = json!({
            "instructions": null, "previous_response_id": null, "max_output_tokens": null, "metadata": {},
            "temperature": null, "top_p": null, "reasoning": null, "text": {"format": {"type": "text"}},
            "tools": [], "tool_choice": "auto", "parallel_tool_calls": true, "top_logprobs": 0,
        });
        for (key, default) in echoed.as_object().into_iter().flatten() {
            response[key] = request.get(key).unwrap_or(default).clone();
        }
        let (service, reasoning) = (service.clone(), if summarizes { Kind::Summary } else { Kind::Reasoning });
        Self {
            service,
            response,
            tools,
            reasoning,
            history,
            closed: Vec::new(),
            open: None,
            logprobs: Logprobs::default(),
            events: 0,
        }
    }

    fn state(&self, stage: &str) -> Value {
        json!({"type": format!("response.{stage}"), "response": self.response})
    }

    fn number(&mut self, events: &mut [Value]) {
        for event in events {
            event["sequence_number"] = json!(self.events);
            self.events += 1;
        }
    }

    fn close(&mut self, cut_off: bool, out: &mut Vec<Value>) {
        self.closed.extend(self.open.take().map(|item| item.close(cut_off, out)));
    }

    fn add(&mut self, part: Part, out: &mut Vec<Value>) {
        let logprobs = self.logprobs.take(&part);
        let (kind, text) = match part {
            Part::Reasoning(text) => (Some(self.reasoning), text),
            Part::Text(text) => (Some(Kind::Message), text),
            Part::Arguments(text) => (None, text),
            Part::Call(name) => {
                self.close(false, out);
                self.open = Some(Item::of_call(&name, self.tools.find(&name), self.closed.len(), out));
                return;
            }
        };
        if let Some(kind) = kind.filter(|&kind| self.open.as_ref().is_none_or(|open| open.kind != kind)) {
            self.close(false, out);
            self.open = Some(Item::of_text(kind, self.closed.len(), out));
        }
        if let Some(item) = &mut self.open {
            item.write(&text, logprobs, out);
        }
    }

    fn end(&mut self, cut_off: bool, counts: Counts, out: &mut Vec<Value>) {
        self.close(cut_off, out);
        let status = if cut_off { "incomplete" } else { "completed" };
        let usage = json!({
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.generated,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning},
            "total_tokens": counts.prompt + counts.generated,
        });
        let outcome = json!({
            "status": status, "output": self.closed, "usage": usage, "timings": counts.timings(),
            "incomplete_details": cut_off.then(|| json!({"reason": "max_output_tokens"})),
        });
        self.response = with(self.response.take(), outcome);
        self.history.take().into_iter().for_each(|history| self.service.responses.keep(history, self.response.clone()));
        out.push(self.state(status));
    }
}

impl StreamSerializer for Items {
    fn begin(&mut self, _: Counts, out: &mut Vec<Value>) {
        out.extend([self.state("created"), self.state("in_progress")]);
        self.number(out);
    }

    fn serialize(&mut self, delta: Delta, counts: Counts, out: &mut Vec<Value>) {
        out.extend(
            delta.progress.map(|progress| with(self.state("in_progress"), json!({"prompt_progress": progress}))),
        );
        delta.tokens.iter().for_each(|token| self.logprobs.add(&self.service.chat.tokenizer, token));
        delta.parts.0.into_iter().for_each(|part| self.add(part, out));
        delta
            .finish_reason
            .into_iter()
            .for_each(|finish_reason| self.end(finish_reason == FinishReason::Length, counts, out));
        self.number(out);
    }

    fn keep_alive(&mut self, out: &mut Vec<Value>) {
        out.push(self.state("in_progress"));
        self.number(out);
    }

    fn fail(&mut self, error: ApiError, out: &mut Vec<Value>) {
        let error = json!({"code": "server_error", "message": error.message});
        self.response = with(self.response.take(), json!({"status": "failed", "output": self.closed, "error": error}));
        out.push(self.state("failed"));
        self.number(out);
    }

    fn into_whole(self) -> Value {
        self.response
    }
}
