//! From a request to what Splash takes, or to the field that it cannot honour.

use std::time::{Duration, SystemTime};

use dewar_engine::{ImageConfig, Request, Sampling, ValidationError};
use sha2::{Digest, Sha256};

use crate::wire::{Image, Job, MOST_SCORES, MOST_TOKENS, salt_digest};

/// The protocol has no way to say "never", and the server keeps its own time.
const DEADLINE: Duration = Duration::from_secs(30 * 24 * 60 * 60);

pub const IMAGE_CONFIG: ImageConfig = ImageConfig::nearest(32, 1 << 16, 1 << 22);
const MOST_IMAGES: usize = 64;

fn span(offset: usize, image: &dewar_engine::Image) -> Image {
    let grid = image.grid.map(|tokens| 2 * tokens as u32);
    let hash =
        Sha256::new().chain_update(grid.map(u32::to_le_bytes).as_flattened()).chain_update(&image.rgb).finalize();
    let digest = *hash.first_chunk().expect("it has 32 bytes");
    Image { offset: offset as u32, grid, digest, rgb: image.rgb.clone() }
}

/// `stop_tokens` are those that the engine stops at unless told not to. The job has no id yet.
pub fn translate(request: &Request, context: usize, stop_tokens: &[u32]) -> Result<Job, ValidationError> {
    let Request { prompt, sampling, selected_logits, .. } = request;
    let is_scoring = !selected_logits.is_empty();
    let ignores_end = !is_scoring && !stop_tokens.iter().any(|token| request.end_tokens.contains(token));
    let faults = [
        (request.logprobs.is_some(), "logprobs", "Splash reports no log-probabilities"),
        (!request.logit_bias.is_empty(), "logit_bias", "Splash takes no bias"),
        (request.penalty_window.is_some(), "repeat_last_n", "Splash's penalties have no window"),
        (sampling.temperature > 2.0, "temperature", "Splash takes at most 2"),
        (sampling.top_p <= 0.0, "top_p", "Splash needs it above 0"),
        (request.cache_salt.as_deref() == Some(""), "cache_salt", "Splash takes no empty one"),
        (ignores_end && request.guidance.is_some(), "ignore_eos", "Splash cannot combine it with a grammar"),
        (request.images.len() > MOST_IMAGES, "messages", "Splash takes at most 64 images and pages"),
        (request.min_tokens > 0, "min_tokens", "Splash has no such setting"),
        (selected_logits.len() > MOST_SCORES, "options", "Splash scores at most 255"),
    ];
    if let Some((_, field, why)) = faults.into_iter().find(|fault| fault.0) {
        return Err(ValidationError::Unsupported { field, why });
    }
    let mut scored = selected_logits.clone();
    // It scores no fewer than two.
    if let [only] = scored[..] {
        scored.push(u32::from(only == 0));
    }
    let temperature = if sampling.temperature > 0.0 { sampling.temperature.max(0.01) } else { 0.0 };
    let now = SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    Ok(Job {
        priority: request.priority,
        is_masked: request.guidance.is_some() && !is_scoring,
        deadlines: [now + DEADLINE, DEADLINE].map(|time| time.as_micros() as u64),
        // It neither cuts a reply to the context nor reads a prompt for nothing.
        most_tokens: if is_scoring {
            0
        } else {
            request.max_tokens.min(context - prompt.len()).clamp(1, MOST_TOKENS) as u32
        },
        sampling: if is_scoring { Sampling::default() } else { Sampling { temperature, ..*sampling } },
        opening_tokens: request
            .last_message
            .filter(|&end| end > 0)
            .map_or(0, |end| prompt.len().saturating_sub(end) as u32),
        ignores_end,
        reports_progress: request.reports_progress,
        salt: request.cache_salt.as_deref().map_or([0; 16], salt_digest),
        prompt: prompt.clone(),
        images: request.images.iter().map(|(offset, image)| span(*offset, image)).collect(),
        scored,
        ..Job::default()
    })
}
