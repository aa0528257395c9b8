//! Warnings that clients can cause, rate-limited so that they cannot fill the log.

use std::collections::VecDeque;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const MOST_WARNINGS: usize = 64;
/// Lines about single requests may come in a burst of this many, and then one in each interval.
const BURST: u32 = 32;
const INTERVAL: Duration = Duration::from_secs(10);

/// A message is not repeated for as long as it is among the latest.
pub fn warn_once(message: &str) {
    static SEEN: Mutex<VecDeque<String>> = Mutex::new(VecDeque::new());
    let mut seen = SEEN.lock().unwrap_or_else(PoisonError::into_inner);
    if seen.iter().all(|known| known != message) {
        seen.push_front(message.into());
        seen.truncate(MOST_WARNINGS);
        warn(message);
    }
}

pub fn warn(message: &str) {
    if has_room() {
        tracing::warn!("{message}");
    }
}

/// A token bucket. It belongs to the process, as the log does.
fn has_room() -> bool {
    /// When a whole burst will be allowed again.
    static RESTED: Mutex<Option<Instant>> = Mutex::new(None);
    let (mut rested, now) = (RESTED.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
    let next = rested.unwrap_or(now).max(now) + INTERVAL;
    let has_room = next - now <= BURST * INTERVAL;
    if has_room {
        *rested = Some(next);
    }
    has_room
}
