//! What a stored response was given, in the form and the pages in which it is listed.

use std::sync::Arc;

use axum::http::Uri;
use serde_json::{Value, json};

use crate::error::{ApiError, Result};
use crate::opaque::id;

const USUAL_PAGE: usize = 20;
const LARGEST_PAGE: usize = 100;

/// An item as it was sent, with all that a listed one must have. Images and files are listed without their data.
pub fn listed(mut item: Value) -> Arc<Value> {
    let is_assistant = item["role"] == "assistant";
    if item["type"].is_null() || item["type"] == "message" {
        item["type"] = json!("message");
        if !item["content"].is_array() {
            let kind = if is_assistant { "output_text" } else { "input_text" };
            item["content"] = json!([{"type": kind, "text": item["content"].as_str().unwrap_or_default()}]);
        }
    }
    for key in ["content", "output"] {
        for part in
            item.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten().filter_map(Value::as_object_mut)
        {
            part.retain(|key, _| !["image_url", "file_data", "file"].contains(&key.as_str()));
            match part.get("type").and_then(Value::as_str) {
                Some("output_text") => _ = part.entry("annotations").or_insert(json!([])),
                Some("input_image") => _ = part.entry("detail").or_insert(json!("auto")),
                _ => {}
            }
        }
    }
    for (key, default) in [("id", id("item_")), ("status", "completed".into())] {
        if !item[key].is_string() {
            item[key] = default.into();
        }
    }
    Arc::new(item)
}

pub fn page(items: &[Arc<Value>], uri: &Uri) -> Result<Value> {
    let query = |key| form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).find(|pair| pair.0 == key);
    let mut items: Vec<&Value> = items.iter().map(Arc::as_ref).collect();
    match query("order").as_ref().map(|(_, order)| &**order) {
        Some("asc") => {}
        Some("desc") | None => items.reverse(),
        Some(_) => return Err(ApiError::invalid("order", "must be asc or desc")),
    }
    let limit = query("limit").map_or(Some(USUAL_PAGE), |(_, limit)| limit.parse().ok());
    let limit = limit.filter(|limit| (1..=LARGEST_PAGE).contains(limit));
    let limit = limit.ok_or_else(|| ApiError::invalid("limit", format!("must be from 1 to {LARGEST_PAGE}")))?;
    // The last of that id, so that paging ends even if a client gave two items the same.
    let start = query("after").map_or(Some(0), |(_, id)| Some(1 + items.iter().rposition(|item| item["id"] == *id)?));
    let rest = &items[start.ok_or_else(|| ApiError::invalid("after", "names no item of this response"))?..];
    let data = &rest[..rest.len().min(limit)];
    let [first, last] = [data.first(), data.last()].map(|item| item.map(|item| &item["id"]));
    Ok(json!({"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": rest.len() > limit}))
}
