//! `/v1/chat/completions`

use std::sync::Arc;

use dewar_chat::{Conversation, Message, Role, TextStream, Tokenizer};
use dewar_engine::Request;
use serde_json::{Value, json};

use super::options::{MAX_ALTERNATIVES, Options, token_limit};
use super::reply::{Choice, Reply, token_name};
use crate::Service;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::generation::{Generation, Piece};

pub fn start(service: &Arc<Service>, fields: &Fields) -> Result<Reply<ChatChoice>> {
    let options = Options::read(service, fields)?;
    fields.unsupported("tools", &[json!([])])?;
    fields.unsupported("functions", &[json!([])])?;
    fields.unsupported("add_generation_prompt", &[json!(true)])?;
    fields.unsupported("continue_final_message", &[json!(false)])?;
    let variables =
        fields.optional("chat_template_kwargs", "an object", Value::as_object)?.cloned().unwrap_or_default();
    let max_tokens = token_limit(fields, "max_completion_tokens")?.or(token_limit(fields, "max_tokens")?);
    let logprobs = match (fields.flag("logprobs")?, fields.count("top_logprobs", MAX_ALTERNATIVES)?) {
        (true, alternatives) => Some(alternatives.unwrap_or(0)),
        (false, None | Some(0)) => None,
        (false, _) => return Err(fields.invalid("top_logprobs", "needs `logprobs` to be true")),
    };
    let messages = fields.required("messages", Fields::objects)?.iter().map(message).collect::<Result<Vec<_>>>()?;
    if messages.is_empty() {
        return Err(fields.invalid("messages", "must hold at least one message"));
    }
    let request = Request { max_tokens: max_tokens.unwrap_or(usize::MAX), logprobs, ..options.request.clone() };
    let request = service.with_conversation(request, &Conversation { messages, variables });
    let request = request.map_err(|cause| fields.invalid("messages", cause))?;
    let generation = Generation::start(service, request, TextStream::reply(options.stops.clone()));
    let generation = generation.map_err(|refusal| ApiError::refused("messages", refusal))?;
    Ok(Reply::new(service, options, vec![(generation, ChatChoice { logprobs: logprobs.is_some() })]))
}

fn message(fields: &Fields) -> Result<Message> {
    let role = match fields.required("role", Fields::text)? {
        "system" | "developer" => Role::System,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" => Role::Tool,
        _ => return Err(fields.invalid("role", "must be system, developer, user, assistant or tool")),
    };
    fields.unsupported("tool_calls", &[json!([])])?;
    let content = match fields.get("content") {
        None if role == Role::Assistant => String::new(),
        Some(Value::String(text)) => text.clone(),
        Some(Value::Array(_)) => {
            let parts = fields.required("content", Fields::objects)?;
            parts.iter().map(text_part).collect::<Result<Vec<_>>>()?.join("\n")
        }
        _ => return Err(fields.invalid("content", "must be a string or a list of parts")),
    };
    Ok(Message { role, content })
}

fn text_part<'a>(part: &Fields<'a>) -> Result<&'a str> {
    match part.required("type", Fields::text)? {
        "text" => part.required("text", Fields::text),
        _ => Err(part.invalid("type", "only text parts are supported")),
    }
}

pub struct ChatChoice {
    logprobs: bool,
}

impl Choice for ChatChoice {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];
    const PROMPT_IDS_IN_ENVELOPE: bool = true;

    fn present(&mut self, tokenizer: &Tokenizer, piece: &Piece, streamed: bool) -> Option<Value> {
        let entry = |id, logprob: f32| {
            let bytes = tokenizer.bytes(id);
            json!({"token": token_name(bytes.clone()), "logprob": logprob, "bytes": bytes})
        };
        let entries = piece.tokens.iter().filter_map(|token| {
            let score = token.score.as_ref()?;
            let mut chosen = entry(token.id, score.logprob);
            chosen["top_logprobs"] = score.top.iter().map(|&(id, logprob)| entry(id, logprob)).collect();
            Some(chosen)
        });
        let logprobs = self.logprobs.then(|| json!({"content": entries.collect::<Value>()}));
        let message = match (piece.prompt.is_empty(), piece.ending) {
            (false, _) => json!({"role": "assistant", "content": piece.text}),
            (true, Some(_)) if piece.text.is_empty() => json!({}),
            (true, _) => json!({"content": piece.text}),
        };
        Some(json!({if streamed { "delta" } else { "message" }: message, "logprobs": logprobs}))
    }
}
