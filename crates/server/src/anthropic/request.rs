//! A Messages request, as a conversation.

use std::cell::RefCell;
use std::collections::HashMap;

use dewar_chat::{Conversation, Format, Images, Message, Role, Tool, ToolChoice, dumps};
use serde_json::Value;

use crate::attachments::Attachments;
use crate::error::Result;
use crate::fields::Fields;
use crate::opaque::unwrap_reasoning;
use crate::{Service, format, reading, thinking};

/// Claude Code's first system block. It differs between conversations, and so would spoil every cache.
const BILLING: &str = "x-anthropic-billing-header:";
const NO_SEARCH: &str = "Web search is not available: this model runs on the user's own machine, and has no results.";

pub fn conversation(service: &Service, fields: &Fields) -> Result<Conversation> {
    let attachments = Attachments::new(service, fields.text("cache_salt")?);
    let mut conversation = reading::blank(service, fields);
    let offers_search = read_tools(fields, &mut conversation)?;
    let system = system(fields, &attachments)?;
    // Any other reply to a request that is made only to search would be passed on as results.
    let wants_search = conversation.must_call() || system.as_ref().is_some_and(|text| text.contains("web search"));
    if offers_search && wants_search && conversation.tools.is_empty() {
        (conversation.format, conversation.tool_choice) = (Format::OneOf(vec![NO_SEARCH.into()]), ToolChoice::Auto);
    }
    // In this protocol, a model thinks only when it is asked to.
    conversation.thinking = service.defaults_for(fields).thinking.or(Some(false));
    let mut format = format::typed(fields, "output_format")?;
    if let Some(config) = fields.object("output_config")? {
        conversation.effort = thinking::level(&config, "effort")?.flatten();
        format = format::typed(&config, "format")?.or(format);
    }
    conversation.format = format.unwrap_or(conversation.format);
    let mut messages = Vec::from_iter(system.map(|text| Message::new(Role::System, text)));
    let mut tools = Library::default();
    std::mem::take(&mut conversation.tools).into_iter().for_each(|tool| tools.add(tool));
    for message in fields.required("messages", Fields::objects)? {
        read_message(&message, &mut tools, &attachments, &mut messages)?;
    }
    (conversation.tools, conversation.images) = (tools.tools, attachments.into_images());
    let is_unfinished = |last: &Message| last.role == Role::Assistant && last.calls.is_empty();
    messages.pop_if(|last| is_unfinished(last) && last.content.is_empty() && last.reasoning.is_empty());
    conversation.continues = messages.last().is_some_and(is_unfinished);
    reading::complete(service, fields, "messages", Conversation { messages, ..conversation })
}

fn client_tool(fields: &Fields) -> Result<Option<Tool>> {
    if let Some(hosted) = fields.text("type")?.filter(|&kind| kind != "custom") {
        reading::skip_hosted_tool(hosted);
        return Ok(None);
    }
    Ok(Some(Tool { deferred: fields.flag("defer_loading")?, ..reading::tool(fields, "input_schema")? }))
}

/// Reads the tools and the tool choice. Returns whether web search was among the tools.
fn read_tools(fields: &Fields, conversation: &mut Conversation) -> Result<bool> {
    let mut offers_search = false;
    for tool in fields.objects("tools")?.unwrap_or_default() {
        offers_search |= tool.text("type")?.is_some_and(|kind| kind.starts_with("web_search"));
        conversation.tools.extend(client_tool(&tool)?);
    }
    if let Some(choice) = fields.object("tool_choice")? {
        if choice.get("disable_parallel_tool_use").is_some() {
            conversation.one_call_at_most = choice.flag("disable_parallel_tool_use")?;
        }
        conversation.tool_choice = match choice.required("type", Fields::text)? {
            "auto" => ToolChoice::Auto,
            "none" => ToolChoice::None,
            "any" => ToolChoice::Required,
            "tool" => ToolChoice::Named(choice.required("name", Fields::text)?.into()),
            _ => return Err(choice.invalid("type", "must be auto, any, tool or none")),
        };
    }
    Ok(offers_search)
}

fn system(fields: &Fields, attachments: &Attachments) -> Result<Option<String>> {
    let text = reading::content(fields, "system", |block| text(block, &Library::default(), attachments))?;
    let lines: Vec<_> = text.split('\n').filter(|line| !line.starts_with(BILLING)).collect();
    Ok(Some(lines.join("\n")).filter(|text| !text.is_empty()))
}

/// Results become messages of their own, before any text beside them.
fn read_message(
    fields: &Fields,
    tools: &mut Library,
    attachments: &Attachments,
    messages: &mut Vec<Message>,
) -> Result<()> {
    let mut message = Message::new(reading::role(fields, false)?, "");
    let (mut lines, mut has_results) = (Vec::new(), false);
    let blocks = match fields.get("content") {
        Some(Value::Array(_)) => fields.required("content", Fields::objects)?,
        Some(Value::String(text)) => {
            lines.push(text.clone());
            Vec::new()
        }
        None => Vec::new(),
        Some(_) => return Err(fields.invalid("content", "must be a string or a list of blocks")),
    };
    for block in blocks {
        match (message.role, block.required("type", Fields::text)?) {
            (Role::Assistant, "thinking") => match block.text("thinking")?.unwrap_or_default() {
                "" => message.reasoning.extend(block.text("signature")?.and_then(unwrap_reasoning)),
                shown => message.reasoning += shown,
            },
            // Only the server that wrote it can read it.
            (Role::Assistant, "redacted_thinking") => {}
            (Role::Assistant, "tool_use") => message.calls.push(reading::call(&block, block.text("id")?, "input")?),
            (Role::User, "tool_result") => {
                let mut result = reading::result(&block, "content", |part| text(part, tools, attachments))?;
                if block.flag("is_error")? {
                    result.insert_str(0, "Error: ");
                }
                let call_id = block.text("tool_use_id")?.or(block.text("id")?).map(Into::into);
                messages.push(Message { call_id, ..Message::new(Role::Tool, result) });
                has_results = true;
            }
            (_, "tool_addition") => lines.push(add_tool(&block.required("tool", Fields::object)?, tools)?),
            (_, "tool_removal") => {
                let name = block.required("tool", Fields::object)?.text("name")?;
                lines.extend(name.map(|name| format!("The tool {name} is no longer available.")));
            }
            _ => lines.push(text(&block, tools, attachments)?),
        }
    }
    // A keep-alive may have opened a text block that stayed empty.
    lines.retain(|line| !line.is_empty());
    message.content = Images::join(&lines);
    if !has_results || !message.content.is_empty() {
        messages.push(message);
    }
    Ok(())
}

/// The text that the model is shown for a content block.
fn text(block: &Fields, tools: &Library, attachments: &Attachments) -> Result<String> {
    let nested = |fields: &Fields| reading::content(fields, "content", |part| text(part, tools, attachments));
    match block.required("type", Fields::text)? {
        "text" => block.required("text", Fields::text).map(Into::into),
        "image" => attachments.image(block.object("source").ok().flatten().as_ref().unwrap_or(block), "data"),
        "video" => Err(block.invalid("type", dewar_media::Error::Video)),
        "document" => {
            let source = block.required("source", Fields::object)?;
            let body = match source.required("type", Fields::text)? {
                "text" => source.required("data", Fields::text)?.into(),
                "content" => nested(&source)?,
                _ => attachments.file(&source, "data")?,
            };
            headed(block, &["title", "context"], body)
        }
        "search_result" => headed(block, &["title", "source"], nested(block)?),
        "tool_reference" => Ok(tools.describe(block.required("tool_name", Fields::text)?)),
        "compaction" => Ok(block.text("content")?.unwrap_or_default().into()),
        // From a history that began on the vendor's servers.
        kind if kind.ends_with("_tool_use") || kind.ends_with("_tool_result") => Ok(dumps(&block.to_value())),
        _ => Err(block.invalid("type", "this kind of block is not supported here")),
    }
}

fn headed(block: &Fields, keys: &[&str], body: String) -> Result<String> {
    let heads = keys.iter().filter_map(|key| block.text(key).transpose()).collect::<Result<Vec<_>>>()?;
    Ok([&heads[..], &[&body]].concat().join("\n"))
}

/// A tool that is named, or defined on the spot.
fn add_tool(fields: &Fields, tools: &mut Library) -> Result<String> {
    let Some(definition) = fields.object("definition")? else {
        return Ok(fields.text("name")?.map(|name| tools.describe(name)).unwrap_or_default());
    };
    let Some(tool) = client_tool(&definition)? else { return Ok(String::new()) };
    let name = tool.name.clone();
    tools.add(Tool { deferred: true, ..tool });
    Ok(tools.describe(&name))
}

/// A deferred tool is described where it was loaded, so the prompt's start stays as it was.
#[derive(Default)]
struct Library {
    tools: Vec<Tool>,
    /// By name, each one's index until it has been described. Once is enough, and keeps a prompt near its body's size.
    undescribed: RefCell<HashMap<String, Option<usize>>>,
}

impl Library {
    fn add(&mut self, tool: Tool) {
        self.undescribed.get_mut().insert(tool.name.clone(), Some(self.tools.len()));
        self.tools.push(tool);
    }

    fn describe(&self, name: &str) -> String {
        match self.undescribed.borrow_mut().get_mut(name).map(Option::take) {
            Some(Some(index)) => format!("This tool can now be called:\n{}", dumps(&self.tools[index].definition())),
            Some(None) => format!("The tool {name} can be called, as described before."),
            None => format!("The tool {name} is not available."),
        }
    }
}
