//! A clock that stands still while the process does, so that a pause spoils no estimate of speed.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const BEAT: Duration = Duration::from_millis(100);
/// A thread that only waits is never this late unless the whole process has been stopped.
const PAUSE: Duration = Duration::from_secs(1);

struct State {
    last_beat: Instant,
    paused: Duration,
    /// The heartbeat stops while the engine is idle, so that it uses no CPU.
    is_busy: bool,
    has_ended: bool,
}

impl State {
    fn beat(&mut self, now: Instant) -> Instant {
        let gap = now - std::mem::replace(&mut self.last_beat, now);
        if self.is_busy && gap > PAUSE {
            self.paused += gap;
        }
        now - self.paused
    }
}

#[derive(Clone)]
pub struct AwakeClock(Arc<(Mutex<State>, Condvar)>);

impl AwakeClock {
    pub fn start() -> std::io::Result<Self> {
        let state = State { last_beat: Instant::now(), paused: Duration::ZERO, is_busy: false, has_ended: false };
        let clock = Self(Arc::new((Mutex::new(state), Condvar::new())));
        let heart = clock.clone();
        std::thread::Builder::new().name("dewar-clock".into()).spawn(move || {
            let mut state = heart.lock();
            while !state.has_ended {
                state.beat(Instant::now());
                let wait = if state.is_busy { BEAT } else { Duration::MAX };
                state = heart.0.1.wait_timeout(state, wait).unwrap_or_else(PoisonError::into_inner).0;
            }
        })?;
        Ok(clock)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn now(&self) -> Instant {
        self.lock().beat(Instant::now())
    }

    pub fn set_busy(&self, is_busy: bool) {
        let mut state = self.lock();
        state.beat(Instant::now());
        if std::mem::replace(&mut state.is_busy, is_busy) != is_busy {
            self.0.1.notify_one();
        }
    }

    pub fn end(&self) {
        self.lock().has_ended = true;
        self.0.1.notify_one();
    }
}
