//! The requests of `/api/chat` and `/api/generate`.

use dewar_chat::{Call, Conversation, Format, Gap, Images, Message, Role, TextStream};
use dewar_engine::Request;
use serde_json::{Map, Value, json};

use super::reply::{Lines, Route};
use crate::admission::AdmissionPermit;
use crate::attachments::Attachments;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::generation::{Generation, Turn};
use crate::openai::MAX_ALTERNATIVES;
use crate::options::{Options, token_ids};
use crate::paths::ollama_model;
use crate::service::guidance;
use crate::sse::Reply;
use crate::{Service, format, reading, thinking};

/// `options` has llama.cpp's names. Those for loading, such as `num_ctx`, change no answer and are passed over.
fn options(service: &Service, fields: &Fields) -> Result<Options> {
    let mut values = fields.optional("options", "an object", Value::as_object)?.cloned().unwrap_or_default();
    values.retain(|key, value| !value.is_null() && (key != "num_predict" || *value != -2));
    if values.contains_key("repeat_penalty") {
        values.entry("repeat_last_n").or_insert(64.into());
    }
    // These decide the defaults and the cache.
    values.extend(
        ["tools", "cache_salt", "priority"].iter().filter_map(|&key| Some((key.into(), fields.get(key)?.clone()))),
    );
    let mut options = Options::read(service, &fields.nested("options", &values.into())?, "num_predict")?;
    let alternatives = fields.count("top_logprobs", MAX_ALTERNATIVES)?.unwrap_or(0);
    options.request.logprobs = fields.flag("logprobs")?.then_some(alternatives);
    Ok(Options { stream: fields.flag_or("stream", true)?, ..options })
}

fn demanded_format(fields: &Fields) -> Result<Format> {
    Ok(match fields.get("format") {
        None => Format::Text,
        Some(word) if word == "" => Format::Text,
        Some(word) if word == "json" => Format::Json(json!({"type": "object"})),
        Some(_) => Format::Json(fields.required("format", format::schema)?),
    })
}

/// The text, after the marks of its images.
fn content(fields: &Fields, key: &str, attachments: &Attachments) -> Result<String> {
    let images = fields.optional("images", "a list of images in base64", Value::as_array)?;
    let image =
        |data: &Value| attachments.image(&Fields::root(&Map::from_iter([("images".into(), data.clone())])), "images");
    let marks = images.into_iter().flatten().map(image).collect::<Result<Vec<_>>>()?;
    Ok(Images::join(&[marks, vec![fields.text(key)?.unwrap_or_default().into()]].concat()))
}

/// Clients replay calls without ids, and name a result by its tool alone.
fn messages(fields: &Fields, attachments: &Attachments) -> Result<Vec<Message>> {
    let (mut messages, mut unanswered) = (Vec::new(), Vec::<Call>::new());
    for (index, fields) in fields.required("messages", Fields::objects)?.iter().enumerate() {
        let mut message = Message::new(reading::role(fields, true)?, content(fields, "content", attachments)?);
        message.reasoning = fields.text("thinking")?.unwrap_or_default().into();
        for (place, call) in fields.objects("tool_calls")?.unwrap_or_default().iter().enumerate() {
            let id = call.text("id")?.filter(|id| !id.is_empty()).map_or(format!("call_{index}_{place}"), Into::into);
            message.calls.push(reading::call(&call.required("function", Fields::object)?, Some(&id), "arguments")?);
        }
        if message.role == Role::Tool {
            let (id, name) = (fields.text("tool_call_id")?, fields.text("tool_name")?);
            let by_id = unanswered.iter().position(|call| Some(&*call.id) == id);
            let answered =
                by_id.or_else(|| unanswered.iter().position(|call| name.is_none_or(|name| name == call.name)));
            message.call_id = answered.map(|place| unanswered.remove(place).id);
        } else {
            unanswered.clone_from(&message.calls);
        }
        messages.push(message);
    }
    Ok(messages)
}

fn conversation(service: &Service, fields: &Fields, route: Route) -> Result<Conversation> {
    let attachments = Attachments::new(service, fields.text("cache_salt")?);
    let messages = match route {
        Route::Chat => messages(fields, &attachments)?,
        Route::Generate => {
            let system =
                fields.text("system")?.filter(|text| !text.is_empty()).map(|text| Message::new(Role::System, text));
            system.into_iter().chain([Message::new(Role::User, content(fields, "prompt", &attachments)?)]).collect()
        }
    };
    let continues = messages.last().is_some_and(|last| last.role == Role::Assistant && last.calls.is_empty());
    let (images, format) = (attachments.into_images(), demanded_format(fields)?);
    let mut conversation = Conversation { messages, images, continues, format, ..reading::blank(service, fields) };
    for tool in fields.objects("tools")?.unwrap_or_default() {
        conversation.tools.push(reading::tool(&tool.required("function", Fields::object)?, "parameters")?);
    }
    match fields.get("think") {
        None => {}
        Some(&Value::Bool(thinks)) => conversation.thinking = Some(thinks),
        Some(_) => {
            conversation.effort = thinking::level(fields, "think")?.flatten();
            conversation.thinking = Some(conversation.effort.is_some());
        }
    }
    let can_think = service.chat.reasoning_format().is_some();
    if conversation.thinking == Some(true) && !can_think {
        return Err(fields.invalid("think", format!("{} does not support thinking", service.name)));
    }
    let mut conversation = reading::complete(service, fields, route.field(), conversation)?;
    conversation.thinking = conversation.thinking.or(can_think.then_some(true));
    Ok(conversation)
}

/// A prompt that is taken as it is, or as the text before a `suffix`.
fn complete(permit: &AdmissionPermit, fields: &Fields, options: Options) -> Result<Generation> {
    let (service, Options { mut request, stop_conditions, .. }) = (&permit.service, options);
    for key in ["system", "images", "context"] {
        fields.unsupported(key, &[json!(""), json!([])])?;
    }
    let (prefix, tokenizer, context) =
        (fields.text("prompt")?.unwrap_or_default(), &service.chat.tokenizer, service.context());
    let prompt = match fields.text("suffix")?.filter(|suffix| !suffix.is_empty()).zip(service.chat.infill) {
        Some((suffix, infill)) => {
            request.end_tokens.extend(stop_conditions.infill_end_tokens(service));
            infill.prompt(tokenizer, &Gap { prefix, suffix, files: None }, context, None).map(|(prompt, _)| prompt)
        }
        None => tokenizer.encode_within(prefix, true, context),
    };
    let prompt = prompt.map_err(|cause| ApiError::unreadable("prompt", cause, context))?;
    let (guidance, _) =
        guidance(service.chat.guide_to(demanded_format(fields)?).map_err(|cause| fields.invalid("format", cause))?);
    let text = stop_conditions.apply(TextStream::continuation(stop_conditions.stops.clone()));
    Generation::start(permit, Request { prompt, guidance, ..request }, text)
        .map_err(|invalid| ApiError::refused("prompt", invalid))
}

pub fn start(permit: &AdmissionPermit, fields: &Fields, route: Route) -> Result<Reply<Lines>> {
    let (service, options) = (&permit.service, options(&permit.service, fields)?);
    fields.unsupported("template", &[json!("")])?;
    let (stream, is_plain) = (options.stream, fields.flag("raw")? || fields.get("suffix").is_some_and(|it| it != ""));
    let is_plain = route == Route::Generate && (is_plain || !service.chat.has_template());
    let name = ollama_model(fields)?.unwrap_or_default();
    let serializer = Lines::new(route, name, permit, route == Route::Generate && !is_plain);
    if is_plain {
        return Ok(Reply { generation: complete(permit, fields, options)?, serializer, stream });
    }
    let earlier = fields.optional("context", "a list of token ids", token_ids)?.unwrap_or_default();
    let conversation = conversation(service, fields, route)?;
    let turn = Turn::new(permit, route.field(), options.request, &conversation, options.stop_conditions)?;
    Ok(Reply { generation: turn.after(&earlier).start(0)?, serializer, stream })
}
