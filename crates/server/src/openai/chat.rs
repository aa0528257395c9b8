//! `/v1/chat/completions`

use dewar_chat::{Conversation, Message, Part, Role, Tokenizer};
use dewar_engine::Request;
use serde_json::{Value, json};

use super::reply::{Choice, Reply, token_name};
use super::{MAX_ALTERNATIVES, OpenAiOptions};
use crate::admission::AdmissionPermit;
use crate::attachments::Attachments;
use crate::error::Result;
use crate::fields::Fields;
use crate::generation::{Delta, FinishReason, Token, Turn};
use crate::json::append;
use crate::opaque::id;
use crate::options::Options;
use crate::{Service, reading};

pub fn start(permit: &AdmissionPermit, fields: &Fields) -> Result<Reply<ChatChoice>> {
    let service = &permit.service;
    let (options, own) = (Options::read(service, fields, "max_completion_tokens")?, OpenAiOptions::read(fields)?);
    let logprobs = match (fields.flag("logprobs")?, fields.count("top_logprobs", MAX_ALTERNATIVES)?) {
        (true, alternatives) => Some(alternatives.unwrap_or(0)),
        (false, None | Some(0)) => None,
        (false, _) => return Err(fields.invalid("top_logprobs", "needs `logprobs` to be true")),
    };
    let (request, conversation) = (Request { logprobs, ..options.request }, conversation(service, fields)?);
    let turn = Turn::new(permit, "messages", request, &conversation, options.stop_conditions)?;
    let choice = |index| Ok((turn.start(index)?, ChatChoice { logprobs: logprobs.is_some(), calls: 0 }));
    let choices = (0..own.choices).map(choice).collect::<Result<_>>()?;
    Ok(Reply::new(service, options.stream, own, choices))
}

pub fn conversation(service: &Service, fields: &Fields) -> Result<Conversation> {
    fields.unsupported("functions", &[json!([])])?;
    let (attachments, messages) =
        (Attachments::new(service, fields.text("cache_salt")?), fields.required("messages", Fields::objects)?);
    // `prefix` (DeepSeek, Mistral) and `partial` (Kimi) ask to continue the last message.
    let continues = messages.last().map_or(Ok(false), |last| Ok(last.flag("prefix")? || last.flag("partial")?))?;
    let messages = messages.iter().map(|fields| message(fields, &attachments)).collect::<Result<_>>()?;
    let mut conversation =
        Conversation { messages, images: attachments.into_images(), continues, ..reading::blank(service, fields) };
    for tool in fields.objects("tools")?.unwrap_or_default() {
        match if tool.get("function").is_some() { "function" } else { tool.required("type", Fields::text)? } {
            "function" => conversation.tools.push(reading::tool(&function(&tool)?, "parameters")?),
            "custom" => return Err(tool.invalid("type", "custom tools are served by /v1/responses")),
            hosted => reading::skip_hosted_tool(hosted),
        }
    }
    let named = |choice: &Fields| Ok(function(choice)?.required("name", Fields::text)?.into());
    reading::openai_tool_choice(fields, &mut conversation, named)?;
    reading::complete(service, fields, "messages", conversation)
}

fn function<'a>(fields: &Fields<'a>) -> Result<Fields<'a>> {
    fields.required("function", Fields::object)
}

fn message(fields: &Fields, attachments: &Attachments) -> Result<Message> {
    fields.unsupported("tools", &[json!([])])?;
    let (role, part) = (reading::role(fields, true)?, |part: &Fields| reading::openai_part(part, attachments));
    let content = match role {
        Role::Assistant => return assistant(fields, attachments),
        Role::Tool => reading::result(fields, "content", part)?,
        Role::System | Role::User => reading::content(fields, "content", part)?,
    };
    fields.unsupported("function_call", &[])?;
    fields.unsupported("tool_calls", &[json!([])])?;
    Ok(Message { call_id: fields.text("tool_call_id")?.map(Into::into), ..Message::new(role, content) })
}

/// Clients that speak several protocols leave the others' blocks among its parts.
fn assistant(fields: &Fields, attachments: &Attachments) -> Result<Message> {
    let (mut thoughts, mut calls) = (Vec::new(), Vec::new());
    let text = |part: &Fields| reading::openai_part(part, attachments);
    let content = reading::content(fields, "content", |part| {
        match part.required("type", Fields::text)? {
            kind @ ("thinking" | "reasoning" | "reasoning_content") => {
                thoughts.push(reading::content(part, if part.get(kind).is_some() { kind } else { "text" }, text)?);
            }
            "redacted_thinking" => {}
            "tool_use" => calls.push(reading::call(part, part.text("id")?, "input")?),
            _ => return text(part),
        }
        Ok(String::new())
    })?;
    let has_other_parts = !thoughts.is_empty() || !calls.is_empty();
    let content = match fields.text("refusal")? {
        Some(refusal) if content.is_empty() => refusal,
        _ if has_other_parts => content.trim_matches('\n'),
        _ => &content,
    };
    let mut message = Message::new(Role::Assistant, content);
    let reasoning = fields.text("reasoning_content")?.or(fields.text("reasoning")?);
    message.reasoning = reasoning.map_or_else(|| thoughts.join("\n"), Into::into);
    for call in fields.objects("tool_calls")?.unwrap_or_default() {
        message.calls.push(reading::call(&function(&call)?, call.text("id")?, "arguments")?);
    }
    // The other two forms mostly repeat `tool_calls`.
    if message.calls.is_empty() {
        let legacy = fields.object("function_call")?.map(|call| reading::call(&call, None, "arguments"));
        message.calls = legacy.transpose()?.map_or(calls, |call| vec![call]);
    }
    Ok(message)
}

/// `None` for a token that was not scored.
pub fn logprob_entry(tokenizer: &Tokenizer, token: &Token) -> Option<Value> {
    let entry = |id, logprob: f32| {
        let bytes = tokenizer.bytes(id);
        json!({"token": token_name(bytes.clone()), "logprob": logprob, "bytes": bytes})
    };
    let score = token.score.as_ref()?;
    let mut chosen = entry(token.id, score.logprob);
    chosen["top_logprobs"] = score.top.iter().map(|&(id, logprob)| entry(id, logprob)).collect();
    Some(chosen)
}

pub struct ChatChoice {
    logprobs: bool,
    calls: usize,
}

impl ChatChoice {
    /// The fields of a message or of a delta.
    fn message(&mut self, delta: &Delta, streamed: bool) -> Value {
        let (mut message, mut calls) = (json!({}), Vec::new());
        if !delta.prompt.is_empty() {
            message = json!({"role": "assistant", "content": ""});
        } else if delta.parts.0.is_empty() && !delta.tokens.is_empty() && delta.finish_reason.is_none() {
            message["content"] = json!("");
        }
        for part in &delta.parts.0 {
            match part {
                Part::Reasoning(text) => append(&mut message["reasoning_content"], text),
                Part::Text(text) => append(&mut message["content"], text),
                Part::Call(name) => {
                    let function = json!({"name": name, "arguments": ""});
                    calls.push(
                        json!({"index": self.calls, "id": id("call_"), "type": "function", "function": function}),
                    );
                    self.calls += 1;
                }
                Part::Arguments(text) => match calls.last_mut() {
                    Some(call) => append(&mut call["function"]["arguments"], text),
                    None => calls.push(json!({"index": self.calls - 1, "function": {"arguments": text}})),
                },
            }
        }
        if !streamed && !calls.is_empty() {
            calls.iter_mut().filter_map(Value::as_object_mut).for_each(|call| _ = call.shift_remove("index"));
            if message["content"] == "" {
                message["content"] = Value::Null;
            }
        }
        if !calls.is_empty() {
            message["tool_calls"] = calls.into();
        }
        message
    }
}

impl Choice for ChatChoice {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];
    const PROMPT_IDS_IN_ENVELOPE: bool = true;

    fn empty() -> Value {
        json!({"delta": {}})
    }

    fn serialize(&mut self, tokenizer: &Tokenizer, delta: &Delta, streamed: bool) -> Option<Value> {
        let entries = delta.tokens.iter().filter_map(|token| logprob_entry(tokenizer, token));
        let logprobs = self.logprobs.then(|| json!({"content": entries.collect::<Value>()}));
        let mut choice =
            json!({if streamed { "delta" } else { "message" }: self.message(delta, streamed), "logprobs": logprobs});
        if self.calls > 0
            && delta.finish_reason.as_ref().is_some_and(|finish_reason| *finish_reason != FinishReason::Length)
        {
            choice["finish_reason"] = json!("tool_calls");
        }
        Some(choice)
    }
}
