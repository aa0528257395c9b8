//! Parses the parts of a conversation that all API protocols write alike.

use dewar_chat::{Call, Conversation, Format, Images, Message, Role, Tool, ToolChoice};
use serde_json::{Value, json};

use crate::attachments::Attachments;
use crate::error::Result;
use crate::fields::Fields;
use crate::warn::warn_once;
use crate::{Service, format, thinking, unsupported_fields};

pub fn role(fields: &Fields, allows_tool: bool) -> Result<Role> {
    match fields.required("role", Fields::text)? {
        "system" | "developer" => Ok(Role::System),
        "user" => Ok(Role::User),
        "assistant" => Ok(Role::Assistant),
        "tool" | "function" if allows_tool => Ok(Role::Tool),
        _ if allows_tool => Err(fields.invalid("role", "must be system, developer, user, assistant or tool")),
        _ => Err(fields.invalid("role", "must be system, developer, user or assistant")),
    }
}

/// A string, or a list of parts that each give a line. What is null or missing is empty.
pub fn content<'a>(
    fields: &Fields<'a>,
    key: &str,
    mut part: impl FnMut(&Fields<'a>) -> Result<String>,
) -> Result<String> {
    match fields.get(key) {
        None => Ok(String::new()),
        Some(Value::String(text)) => Ok(text.clone()),
        Some(Value::Array(parts)) => {
            let line = |(index, value): (usize, &'a Value)| match value {
                Value::String(text) => Ok(text.clone()),
                _ => part(&fields.nested(&format!("{key}[{index}]"), value)?),
            };
            Ok(Images::join(&parts.iter().enumerate().map(line).collect::<Result<Vec<_>>>()?))
        }
        Some(_) => Err(fields.invalid(key, "must be a string or a list of parts")),
    }
}

/// The same for a tool's result, which clients also send as the JSON that their tool returned.
pub fn result<'a>(fields: &Fields<'a>, key: &str, part: impl FnMut(&Fields<'a>) -> Result<String>) -> Result<String> {
    let is_part = |value: &Value| value.is_string() || value["type"].is_string();
    match fields.get(key) {
        Some(Value::Array(values)) if values.is_empty() || values.iter().any(is_part) => content(fields, key, part),
        Some(value) if !value.is_string() => Ok(dewar_chat::dumps(value)),
        _ => content(fields, key, part),
    }
}

/// A part in either of OpenAI's protocols.
pub fn openai_part(part: &Fields, attachments: &Attachments) -> Result<String> {
    match part.required("type", Fields::text)? {
        "text" | "input_text" | "output_text" | "summary_text" | "reasoning_text" => {
            part.required("text", Fields::text).map(Into::into)
        }
        "refusal" => part.required("refusal", Fields::text).map(Into::into),
        "image_url" | "input_image" => match part.object("image_url") {
            Ok(Some(image)) => attachments.image(&image, "url"),
            _ => attachments.image(part, "image_url"),
        },
        "file" | "input_file" => attachments.file(part.object("file")?.as_ref().unwrap_or(part), "file_data"),
        kind if kind.contains("video") => Err(part.invalid("type", dewar_media::Error::Video)),
        _ => Err(part.invalid("type", "must be that of a text, an image or a file")),
    }
}

/// Its arguments may be an object, or the text of one.
pub fn call(fields: &Fields, id: Option<&str>, arguments_key: &str) -> Result<Call> {
    let arguments = fields.optional(arguments_key, "an object, or a string of JSON", |value| match value {
        Value::String(text) => Some(Call::parse_arguments(text)),
        _ => value.as_object().cloned(),
    })?;
    let name = fields.required("name", Fields::text)?.into();
    Ok(Call { id: id.unwrap_or_default().into(), name, arguments: arguments.unwrap_or_default() })
}

pub fn tool_name<'a>(fields: &Fields<'a>) -> Result<&'a str> {
    let (name, most) = (fields.required("name", Fields::text)?, Tool::LONGEST_NAME / 2 - 1);
    match (1..=most).contains(&name.len()) && name.chars().all(Tool::can_be_in_name) {
        true => Ok(name),
        false => Err(fields
            .invalid("name", format!("must have 1 to {most} bytes, and no spaces, quotes, braces, `\\`, `<` or `>`"))),
    }
}

pub fn tool(fields: &Fields, schema_key: &str) -> Result<Tool> {
    let tool = Tool::new(tool_name(fields)?, fields.text("description")?, format::schema(fields, schema_key)?);
    Ok(Tool { strict: fields.flag("strict")?, ..tool })
}

/// Says once for each kind that a tool which only a vendor's servers run is left out.
pub fn skip_hosted_tool(kind: &str) {
    let kind = format!("{kind:.64}");
    warn_once(&format!("tools of type {kind:?} are left out, since Dewar cannot run or describe them"));
}

/// `tool_choice` and `parallel_tool_calls` as OpenAI has them. `named` reads the object that names a tool.
pub fn openai_tool_choice(
    fields: &Fields,
    conversation: &mut Conversation,
    named: impl Fn(&Fields) -> Result<String>,
) -> Result<()> {
    if fields.get("parallel_tool_calls").is_some() {
        conversation.one_call_at_most = !fields.flag("parallel_tool_calls")?;
    }
    conversation.tool_choice = match fields.get("tool_choice") {
        None => ToolChoice::Auto,
        Some(choice) if choice["type"] == "allowed_tools" => {
            let choice = fields.required("tool_choice", Fields::object)?;
            let list = choice.object("allowed_tools")?.unwrap_or(choice);
            let named_ones = list
                .required("tools", Fields::objects)?
                .into_iter()
                .filter(|tool| tool.get("type").is_some_and(|kind| kind == "function" || kind == "custom"));
            conversation.allowed_tools = Some(named_ones.map(|tool| named(&tool)).collect::<Result<_>>()?);
            if list.text("mode")? == Some("required") { ToolChoice::Required } else { ToolChoice::Auto }
        }
        Some(Value::Object(_)) => ToolChoice::Named(named(&fields.required("tool_choice", Fields::object)?)?),
        Some(word) if word == "auto" => ToolChoice::Auto,
        Some(word) if word == "none" => ToolChoice::None,
        Some(word) if word == "required" || word == "any" => ToolChoice::Required,
        Some(_) => return Err(fields.invalid("tool_choice", "must be auto, none, required or a tool")),
    };
    Ok(())
}

/// An empty conversation with the server's defaults, which a request's fields then override.
pub fn blank(service: &Service, fields: &Fields) -> Conversation {
    let defaults = service.defaults_for(fields);
    Conversation {
        one_call_at_most: defaults.parallel_calls == Some(false),
        coaching: defaults.coaching == Some(true),
        checks_arguments: service.checks_arguments,
        ..Conversation::default()
    }
}

/// Reads the fields that count in every protocol, and checks that the conversation's demands can be met together.
pub fn complete(
    service: &Service,
    fields: &Fields,
    messages_key: &str,
    mut conversation: Conversation,
) -> Result<Conversation> {
    conversation.variables =
        fields.optional("chat_template_kwargs", "an object", Value::as_object)?.cloned().unwrap_or_default();
    unsupported_fields::check_prompt(fields)?;
    if conversation.messages.first().is_some_and(|first| first.role != Role::System) {
        conversation.messages.splice(..0, service.system.as_ref().map(|text| Message::new(Role::System, text)));
    }
    thinking::read(fields, &mut conversation)?;
    conversation.thinking = conversation.thinking.or(service.defaults_for(fields).thinking);
    conversation.format = format::read(service, fields, conversation.format)?;
    conversation.continues |= fields.flag("continue_final_message")?;
    if !conversation.continues {
        fields.unsupported("add_generation_prompt", &[json!(true)])?;
    }
    // A conversation's start token is the template's to write.
    if service.chat.tokenizer.encode("", true).is_ok_and(|added| !added.is_empty()) {
        fields.unsupported("add_special_tokens", &[json!(false)])?;
    }
    fields.get("web_search_options").into_iter().for_each(|_| skip_hosted_tool("web_search"));
    let Conversation { messages, format, continues, .. } = &conversation;
    let (key, problem) = match messages.last() {
        None => (messages_key, "must hold at least one message"),
        Some(_) if conversation.must_call() && conversation.callable().next().is_none() => {
            ("tool_choice", "asks for a call, but for none of the `tools` that the client runs")
        }
        Some(last) if *continues && (conversation.must_call() || *format != Format::Text || !last.calls.is_empty()) => {
            (messages_key, "the last message cannot be continued if it has calls, or if a format or a call is required")
        }
        _ => return Ok(conversation),
    };
    Err(fields.invalid(key, problem))
}
