//! How long an agent's first prompt will take to read.

use std::time::Duration;

use serde_json::{Value, json};

use super::link::Link;

/// The prompt that is timed. It is too short for the disk cache.
const TRIAL_TOKENS: usize = 64;
/// How much longer a multiply-add takes in attention than in a linear layer.
const ATTENTION_COST: f64 = 1.5;

/// `None` for an engine in another process, which is sent nothing that the user did not ask for.
pub fn first_prompt(link: &Link, tokens: usize) -> Option<Duration> {
    let status = Some(link.status()).filter(|status| status["engine"]["name"] == "native")?;
    let prompt = Vec::from_iter(1..=TRIAL_TOKENS.min(status["model"]["context"].as_u64()? as usize - 1));
    let trial =
        json!({"model": link.model, "prompt": prompt, "max_tokens": 1, "cache_salt": fastrand::u128(..).to_string()});
    let seconds = link.ask("/v1/completions", Some(&trial))["timings"]["prompt_ms"].as_f64()? / 1e3;
    Some(Duration::from_secs_f64(seconds / prompt.len() as f64 * work(&status, tokens as u64)))
}

/// What a prompt's first `tokens` cost, in tokens at its start. At the parity that a server's `status` gives, attention
/// has as much to do for a token as all else. The mean token lies half way.
pub fn work(status: &Value, tokens: u64) -> f64 {
    let parity = status["model"]["attention_parity_tokens"].as_f64();
    tokens as f64 * (1.0 + parity.map_or(0.0, |parity| ATTENTION_COST * tokens as f64 / 2.0 / parity.max(1.0)))
}

/// With no more digits than an estimate deserves.
pub fn roughly(time: Duration) -> String {
    match time.as_secs_f64().ceil() as u64 {
        seconds @ ..20 => format!("{seconds} s"),
        seconds @ ..100 => format!("{} s", seconds.next_multiple_of(5)),
        seconds => format!("{} min", (seconds + 30) / 60),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimate_is_the_sum_over_the_tokens_and_is_rounded() {
        let summed: f64 = (0..8000).map(|depth| 0.01 * (1.0 + ATTENTION_COST * f64::from(depth) / 5000.0)).sum();
        assert!((0.01 * work(&json!({"model": {"attention_parity_tokens": 5000}}), 8000) - summed).abs() < 0.1);
        let said = [0.2, 19.0, 61.0, 100.0, 400.0].map(|seconds| roughly(Duration::from_secs_f64(seconds)));
        assert_eq!(said, ["1 s", "19 s", "65 s", "2 min", "7 min"]);
    }
}
