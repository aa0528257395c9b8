//! Prompts whose answer is one letter, so that the logits of the letters can be read in its place.

use crate::{Chat, Conversation, Error, Prompt};

/// Enough of a prompt's end to show how a label joins it.
const TAIL_BYTES: usize = 64;

/// An option's label, which is one token.
pub struct OptionLabel {
    pub label: String,
    pub token: u32,
}

impl Chat {
    /// A prompt with thinking turned off, so that the next token is the answer.
    pub fn direct_prompt<'a>(
        &'a self,
        conversation: &Conversation,
        salt: Option<&'a str>,
        most: usize,
    ) -> Result<Prompt<'a>, Error> {
        self.prompt(&Conversation { thinking: Some(false), ..conversation.clone() }, salt, most)?.without_reasoning()
    }

    /// Up to `count` of `A` to `ZZZ`: those that follow this prompt as a single token of their own.
    pub fn option_labels(&self, prompt: &Prompt, count: usize) -> Result<Vec<OptionLabel>, Error> {
        let text = prompt.text();
        let tail = &text[text.floor_char_boundary(text.len().saturating_sub(TAIL_BYTES))..];
        let before = self.tokenizer.encode(tail, false)?;
        let label = |(number, letters): (u32, u32)| -> String {
            (0..letters).rev().map(|place| char::from(b'A' + (number / 26u32.pow(place) % 26) as u8)).collect()
        };
        let labels = (1..=3).flat_map(|letters| (0..26u32.pow(letters)).map(move |number| (number, letters)));
        let option_label = |label: String| match self
            .tokenizer
            .encode(&format!("{tail}{label}"), false)
            .ok()?
            .strip_prefix(&before[..])?
        {
            &[token] if self.tokenizer.bytes(token).trim_ascii_start() == label.as_bytes() => {
                Some(OptionLabel { label, token })
            }
            _ => None,
        };
        Ok(labels.map(label).filter_map(option_label).take(count).collect())
    }
}
