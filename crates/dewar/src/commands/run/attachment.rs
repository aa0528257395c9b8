//! A file as a part of a message.

use std::io::Read;
use std::path::Path;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use dewar_media::{FILE_BYTES, Kind};
use serde_json::{Value, json};

use super::speaker::Speaker;
use crate::ui::terminal;

pub struct Attachment {
    name: String,
    pub part: Value,
}

impl Attachment {
    /// An error does not name the file.
    pub fn read(path: &Path, takes_text: bool) -> Result<Self> {
        let (mut bytes, name) = (Vec::new(), path.file_name().unwrap_or_default().to_string_lossy().into_owned());
        std::fs::File::open(path).and_then(|file| file.take(FILE_BYTES as u64 + 1).read_to_end(&mut bytes))?;
        ensure!(bytes.len() <= FILE_BYTES, dewar_media::Error::TooLarge);
        let url =
            |kind: &str| format!("data:{kind};base64,{}", base64::engine::general_purpose::STANDARD.encode(&bytes));
        let part = match Kind::of(&bytes) {
            Kind::Image | Kind::Video => {
                json!({"type": "file", "file": {"filename": name, "file_data": url("application/octet-stream")}})
            }
            Kind::Pdf => json!({"type": "file", "file": {"filename": name, "file_data": url("application/pdf")}}),
            Kind::Other => {
                ensure!(takes_text, "it is not a PNG, JPEG, WebP, GIF or PDF; --file also takes text");
                let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
                let text = text.context("it is not text in UTF-8, a PDF, or a PNG, JPEG, WebP or GIF")?;
                json!({"type": "text", "text": fenced(&name, &terminal::as_typed(text))})
            }
        };
        Ok(Self { name, part })
    }

    /// The images and PDFs in earlier messages.
    pub fn sent(messages: &[Value]) -> impl Iterator<Item = Self> {
        let parts = messages.iter().filter_map(|message| message["content"].as_array()).flatten();
        parts.filter_map(|part| Some(Self { name: part["file"]["filename"].as_str()?.into(), part: part.clone() }))
    }

    /// Fails if the file cannot be read, and warns if the model will not see all of it.
    pub fn check(&self, speaker: &Speaker, interrupted: &AtomicBool) -> Result<()> {
        if self.part["type"] == "text" {
            return Ok(());
        }
        let (model, name) = (&speaker.name, terminal::harmless(&self.name));
        ensure!(speaker.has_template, "{name}: {model} has no chat template, so it takes only text");
        let body = json!({"model": model, "messages": [{"role": "user", "content": [self.part]}]});
        let answer = speaker.link.post("/apply-template", &body, interrupted).next().with_context(|| name.clone())?;
        if answer.is_some_and(|answer| answer["has_unseen_files"] == true) {
            tracing::warn!("{model} cannot see images, so it is only told that there was one in {name}");
        }
        Ok(())
    }
}

/// In a fence that is longer than any in the text.
fn fenced(name: &str, text: &str) -> String {
    let longest = text.split(|letter| letter != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(3.max(longest + 1));
    format!("{name}:\n{fence}\n{}\n{fence}\n", text.trim_end_matches('\n'))
}
