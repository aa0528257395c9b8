//! Whether a model is to think, and how much. Clients use one server's field with another's route, so all count on
//! each.

use dewar_chat::{Conversation, Effort};
use serde_json::Value;

use crate::error::Result;
use crate::fields::{Fields, whole};

const BUDGETS: [&str; 3] = ["reasoning_budget_tokens", "thinking_budget_tokens", "thinking_token_budget"];

/// Of the fields that are given, the later ones here win.
pub fn read(fields: &Fields, conversation: &mut Conversation) -> Result<()> {
    effort(fields, "reasoning_effort", conversation)?;
    if let Some(reasoning) = fields.object("reasoning")? {
        effort(&reasoning, "effort", conversation)?;
        switch(&reasoning, "enabled", conversation)?;
        budget(&reasoning, "max_tokens", conversation)?;
    }
    match fields.get("thinking") {
        Some(Value::Bool(_)) | None => switch(fields, "thinking", conversation)?,
        Some(_) => {
            let thinking = fields.required("thinking", Fields::object)?;
            conversation.thinking_budget = thinking.count("budget_tokens", u32::MAX as usize)?;
            conversation.thinking = match thinking.required("type", Fields::text)? {
                "enabled" | "adaptive" | "between_tools" => Some(true),
                "disabled" => Some(false),
                _ => return Err(thinking.invalid("type", "must be enabled, adaptive, between_tools or disabled")),
            };
        }
    }
    BUDGETS.into_iter().try_for_each(|key| budget(fields, key, conversation))?;
    switch(fields, "enable_thinking", conversation)?;
    let in_variables =
        ["enable_thinking", "thinking"].iter().find_map(|key| conversation.variables.get(*key)?.as_bool());
    conversation.thinking = in_variables.or(conversation.thinking);
    Ok(())
}

fn switch(fields: &Fields, key: &str, conversation: &mut Conversation) -> Result<()> {
    conversation.thinking = fields.optional(key, "true or false", Value::as_bool)?.or(conversation.thinking);
    Ok(())
}

fn budget(fields: &Fields, key: &str, conversation: &mut Conversation) -> Result<()> {
    let tokens = fields.optional(key, "a whole number, or -1 for no limit", |value| {
        whole::<i64>(value).filter(|&tokens| tokens >= -1)
    })?;
    conversation.thinking_budget = tokens.and_then(|tokens| tokens.try_into().ok()).or(conversation.thinking_budget);
    Ok(())
}

/// `none` turns thinking off, and any other effort turns it on.
fn effort(fields: &Fields, key: &str, conversation: &mut Conversation) -> Result<()> {
    if let Some(effort) = level(fields, key)? {
        (conversation.thinking, conversation.effort) = (Some(effort.is_some()), effort);
    }
    Ok(())
}

/// The inner `None` is the effort `none`.
pub fn level(fields: &Fields, key: &str) -> Result<Option<Option<Effort>>> {
    let expected = format!("one of none, {}", Effort::NAMES.map(|(name, _)| name).join(", "));
    fields.optional(key, &expected, |value| match value.as_str()? {
        "none" => Some(None),
        name => Effort::NAMES.iter().find(|entry| entry.0 == name).map(|entry| Some(entry.1)),
    })
}
