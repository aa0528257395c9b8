//! A request's items, as messages.

use std::sync::Arc;

use dewar_chat::{Call, Message, Role, dumps};
use serde_json::{Map, Value, json};

use super::input_items::listed;
use super::tools::{INPUT, Tools, flat_name};
use crate::attachments::Attachments;
use crate::error::Result;
use crate::fields::Fields;
use crate::opaque::unwrap_reasoning;
use crate::reading::{self, content, openai_part};
use crate::response_store::{NOT_STORED, Store};

const COMPACTION_NOTE: &str = "[Earlier turns were summed up here, in a form that only another server can read.]";

#[derive(Default)]
pub struct Input {
    /// Without the instructions, which a later request does not inherit.
    pub history: Vec<Message>,
    /// The same, as they are listed.
    pub items: Vec<Arc<Value>>,
    pub tools: Tools,
}

impl Input {
    pub fn read(fields: &Fields, store: &Store, attachments: &Attachments) -> Result<Self> {
        let mut input = Self::default();
        input.tools.add(fields)?;
        if let Some(id) = fields.text("previous_response_id")? {
            let missing =
                || fields.invalid("previous_response_id", NOT_STORED).with_code("previous_response_not_found");
            let previous = store.find(id).ok_or_else(missing)?;
            input.history.clone_from(&previous.history.messages);
            input.items.clone_from(&previous.history.items);
            attachments.inherit(&previous.history.images);
            previous.output().try_for_each(|item| input.add(&Fields::root(item), store, attachments))?;
        }
        match fields.get("input") {
            None => {}
            Some(Value::String(text)) => {
                input.history.push(Message::new(Role::User, text));
                input.items.push(listed(json!({"role": "user", "content": text})));
            }
            Some(_) => fields
                .required("input", Fields::objects)?
                .iter()
                .try_for_each(|item| input.add(item, store, attachments))?,
        }
        Ok(input)
    }

    /// A run of reasoning, messages and calls is one turn.
    fn assistant(&mut self) -> &mut Message {
        if self.history.last().is_none_or(|last| last.role != Role::Assistant) {
            self.history.push(Message::new(Role::Assistant, ""));
        }
        self.history.last_mut().expect("there is one now")
    }

    fn add(&mut self, item: &Fields, store: &Store, attachments: &Attachments) -> Result<()> {
        let part = |part: &Fields| openai_part(part, attachments);
        let is_reference = item.get("role").is_none() && item.get("id").is_some();
        match item.text("type")?.unwrap_or(if is_reference { "item_reference" } else { "message" }) {
            "message" => match (reading::role(item, false)?, content(item, "content", part)?) {
                (Role::Assistant, text) => self.assistant().append(&text),
                (role, text) => self.history.push(Message::new(role, text)),
            },
            "reasoning" => {
                let wrapped = item.text("encrypted_content")?.and_then(unwrap_reasoning).unwrap_or_default();
                let sources = [content(item, "content", part)?, wrapped, content(item, "summary", part)?];
                self.assistant().reasoning.extend(sources.into_iter().find(|text| !text.is_empty()));
            }
            "function_call" => {
                let call = Call { name: flat_name(item)?, ..reading::call(item, item.text("call_id")?, "arguments")? };
                self.assistant().calls.push(call);
            }
            "custom_tool_call" => {
                let arguments = Map::from_iter([(INPUT.into(), item.required("input", Fields::text)?.into())]);
                let (id, name) = (item.text("call_id")?.unwrap_or_default().into(), flat_name(item)?);
                self.assistant().calls.push(Call { id, name, arguments });
            }
            "function_call_output" | "custom_tool_call_output" => {
                let call_id = item.text("call_id")?.map(Into::into);
                self.history
                    .push(Message { call_id, ..Message::new(Role::Tool, reading::result(item, "output", part)?) });
            }
            "additional_tools" => self.tools.add(item)?,
            "item_reference" => {
                let stored = store.find_item(item.required("id", Fields::text)?);
                let stored = stored.ok_or_else(|| item.invalid("id", NOT_STORED))?;
                return self.add(&Fields::root(&stored), store, attachments);
            }
            // From a history that began on the vendor's servers.
            kind if kind.ends_with("_call") => self.assistant().append(&dumps(&item.to_value())),
            kind if kind.ends_with("_output") => self.history.push(Message::new(Role::Tool, dumps(&item.to_value()))),
            "agent_message" => self.history.push(Message::new(Role::User, dumps(&item.to_value()))),
            "compaction" => self.history.push(Message::new(Role::User, COMPACTION_NOTE)),
            _ => return Err(item.invalid("type", "this kind of item is not supported")),
        }
        self.items.push(listed(item.to_value()));
        Ok(())
    }
}
