//! Retries with exponential backoff, as `huggingface_hub` does: 1, 2, 4, 8 and 8 s, or as long as the hub asks.

use std::time::Duration;

use ureq::http::HeaderMap;

use crate::{Error, Result};

const RETRIES: u32 = 5;
const LONGEST_FACTOR: u32 = 8;
/// The hub's limits are counted in windows of five minutes.
const LONGEST_ASKED: u64 = 600;

#[derive(Clone, Copy)]
pub struct Backoff {
    pub first_pause: Duration,
}

impl Default for Backoff {
    fn default() -> Self {
        Self { first_pause: Duration::from_secs(1) }
    }
}

impl Backoff {
    /// Waits for another try, or returns the error if that is of no use. `failures` counts those before it in a row.
    pub(crate) fn wait(self, error: Error, failures: &mut u32) -> Result<()> {
        let Error::Network { url, cause, asked_pause, .. } = &error else { return Err(error) };
        if *failures == RETRIES {
            return Err(error);
        }
        let pause = asked_pause.unwrap_or_default().max(self.first_pause * LONGEST_FACTOR.min(1 << *failures));
        tracing::warn!("{url}: {cause}; trying again in {} s", pause.as_secs());
        std::thread::sleep(pause);
        *failures += 1;
        Ok(())
    }
}

/// From `Retry-After: 30`, or the hub's `RateLimit: "resolvers";r=0;t=30`.
pub fn asked_pause(headers: &HeaderMap, is_rate_limited: bool) -> Option<Duration> {
    let text = |name| headers.get(name)?.to_str().ok();
    let reset =
        text("ratelimit").and_then(|fields| fields.split(';').find_map(|field| field.trim().strip_prefix("t=")));
    let seconds: u64 = reset.filter(|_| is_rate_limited).or(text("retry-after"))?.trim().parse().ok()?;
    Some(Duration::from_secs(seconds.min(LONGEST_ASKED)))
}
