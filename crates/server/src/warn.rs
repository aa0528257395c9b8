//! What clients can cause to be logged, bounded so that they cannot fill the log.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const MOST_WARNINGS: usize = 64;
/// Lines about single requests may come in a burst of this many, and then one in each interval.
const BURST: u32 = 32;
const INTERVAL: Duration = Duration::from_secs(10);

/// Once for as long as it is among the latest.
pub fn warn_once(message: &str) {
    static SEEN: Mutex<VecDeque<String>> = Mutex::new(VecDeque::new());
    let mut seen = SEEN.lock().unwrap_or_else(PoisonError::into_inner);
    if seen.iter().all(|known| known != message) {
        seen.push_front(message.into());
        seen.truncate(MOST_WARNINGS);
        log(&format!("warning: {message}"));
    }
}

pub fn log(line: &str) {
    /// When a whole burst will be allowed again.
    static RESTED: Mutex<Option<Instant>> = Mutex::new(None);
    let (mut rested, now) = (RESTED.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
    let next = rested.unwrap_or(now).max(now) + INTERVAL;
    if next - now <= BURST * INTERVAL {
        *rested = Some(next);
        // A log that has been closed must not fail a request.
        let _ = writeln!(std::io::stderr(), "{line}");
    }
}
