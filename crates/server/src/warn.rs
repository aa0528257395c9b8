//! What clients can cause to be logged, bounded so that they cannot fill the log.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const MOST_WARNINGS: usize = 64;
/// Lines about single requests may come in a burst of this many, and then one in each interval.
const BURST: u32 = 32;
const INTERVAL: Duration = Duration::from_secs(10);

pub fn warn_once(message: &str) {
    static SEEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut seen = SEEN.lock().unwrap_or_else(PoisonError::into_inner);
    if seen.len() < MOST_WARNINGS && seen.insert(message.into()) {
        // A log that has been closed must not fail a request.
        let _ = writeln!(std::io::stderr(), "warning: {message}");
    }
}

pub fn log(line: &str) {
    /// When a whole burst will be allowed again.
    static RESTED: Mutex<Option<Instant>> = Mutex::new(None);
    let (mut rested, now) = (RESTED.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
    let next = rested.unwrap_or(now).max(now) + INTERVAL;
    if next - now <= BURST * INTERVAL {
        *rested = Some(next);
        let _ = writeln!(std::io::stderr(), "{line}");
    }
}
