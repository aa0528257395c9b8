//! A reply as content blocks, and the events that build them.

use dewar_chat::{Call, Part};
use serde_json::{Value, json};

use crate::error::{ApiError, ApiProtocol};
use crate::generation::{Counts, Delta, FinishReason};
use crate::json::{append, with};
use crate::opaque::{id, wrap_reasoning};
use crate::sse::StreamSerializer;

/// Each kind of block, with the type of its deltas and their field.
#[derive(Clone, Copy, PartialEq)]
struct Kind(&'static str, &'static str);

const THINKING: Kind = Kind("thinking_delta", "thinking");
const TEXT: Kind = Kind("text_delta", "text");
const TOOL_USE: Kind = Kind("input_json_delta", "partial_json");

struct Open {
    kind: Kind,
    block: Value,
    written: String,
}

pub struct Blocks {
    message: Value,
    closed: Vec<Value>,
    open: Option<Open>,
    will_think: bool,
    omits_thinking: bool,
}

impl Blocks {
    pub fn new(model: &str, will_think: bool, omits_thinking: bool) -> Self {
        let message = json!({
            "id": id("msg_"), "type": "message", "role": "assistant", "model": model, "content": [],
            "stop_reason": null, "stop_sequence": null,
        });
        Self { message, closed: Vec::new(), open: None, will_think, omits_thinking }
    }

    fn start(&mut self, kind: Kind, block: Value, out: &mut Vec<Value>) {
        self.close(out);
        out.push(json!({"type": "content_block_start", "index": self.closed.len(), "content_block": block}));
        self.open = Some(Open { kind, block, written: String::new() });
    }

    fn delta(&self, delta: Value) -> Value {
        json!({"type": "content_block_delta", "index": self.closed.len(), "delta": delta})
    }

    fn write(&mut self, kind: Kind, text: &str, out: &mut Vec<Value>) {
        match kind {
            _ if self.open.as_ref().is_some_and(|open| open.kind == kind) => {}
            THINKING => self.start(kind, json!({"type": "thinking", "thinking": "", "signature": ""}), out),
            _ => self.start(kind, json!({"type": "text", "text": ""}), out),
        }
        let Some(open) = &mut self.open else { return };
        open.written += text;
        if kind == THINKING && self.omits_thinking && !text.is_empty() {
            return;
        }
        if kind != TOOL_USE {
            append(&mut open.block[kind.1], text);
        }
        out.push(self.delta(json!({"type": kind.0, kind.1: text})));
    }

    fn close(&mut self, out: &mut Vec<Value>) {
        let Some(Open { kind, mut block, written }) = self.open.take() else { return };
        match kind {
            THINKING => {
                block["signature"] = json!(wrap_reasoning(&written));
                out.push(self.delta(json!({"type": "signature_delta", "signature": block["signature"]})));
            }
            TOOL_USE => block["input"] = Call::parse_arguments(&written).into(),
            _ => {}
        }
        out.push(json!({"type": "content_block_stop", "index": self.closed.len()}));
        self.closed.push(block);
    }

    fn end(&mut self, finish_reason: FinishReason, counts: Counts, out: &mut Vec<Value>) {
        self.close(out);
        let (reason, stop) = match finish_reason {
            FinishReason::Length => ("max_tokens", None),
            _ if self.closed.iter().any(|block| block["type"] == "tool_use") => ("tool_use", None),
            FinishReason::StopString(stop) => ("stop_sequence", Some(stop)),
            FinishReason::EndToken => ("end_turn", None),
        };
        let delta = json!({"stop_reason": reason, "stop_sequence": stop});
        let totals = json!({"usage": usage(counts), "timings": counts.timings()});
        out.push(with(json!({"type": "message_delta", "delta": delta}), totals.clone()));
        out.push(json!({"type": "message_stop"}));
        self.message = with(with(self.message.take(), delta), totals);
    }
}

/// The whole prompt is the sum of the three input counts.
fn usage(counts: Counts) -> Value {
    json!({
        "input_tokens": counts.prompt - counts.cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": counts.cached,
        "output_tokens": counts.generated,
    })
}

impl StreamSerializer for Blocks {
    fn begin(&mut self, counts: Counts, out: &mut Vec<Value>) {
        self.message["usage"] = usage(counts);
        out.push(json!({"type": "message_start", "message": self.message}));
    }

    fn serialize(&mut self, delta: Delta, counts: Counts, out: &mut Vec<Value>) {
        out.extend(delta.progress.map(|progress| json!({"type": "ping", "prompt_progress": progress})));
        for part in delta.parts.0 {
            match part {
                Part::Reasoning(text) => self.write(THINKING, &text, out),
                Part::Text(text) => self.write(TEXT, &text, out),
                Part::Call(name) => {
                    self.start(
                        TOOL_USE,
                        json!({"type": "tool_use", "id": id("toolu_"), "name": name, "input": {}}),
                        out,
                    );
                }
                Part::Arguments(text) => self.write(TOOL_USE, &text, out),
            }
        }
        delta.finish_reason.into_iter().for_each(|finish_reason| self.end(finish_reason, counts, out));
    }

    fn keep_alive(&mut self, out: &mut Vec<Value>) {
        let first = if self.will_think { THINKING } else { TEXT };
        self.write(self.open.as_ref().map_or(first, |open| open.kind), "", out);
    }

    fn fail(&mut self, error: ApiError, out: &mut Vec<Value>) {
        out.push(error.body(ApiProtocol::Anthropic));
    }

    fn into_whole(self) -> Value {
        with(self.message, json!({"content": self.closed}))
    }
}
