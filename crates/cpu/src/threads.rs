//! The threads that all of a process's models share. One step has them at a time, and between two of its stages it gives
//! way to a smaller step, so a short job does not wait for a long one.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use crate::pool::Pool;
use crate::stages::Scratch;

/// A step that has given way then keeps the threads for this part of its wait, so it never gets less than a quarter.
const KEPT_PART: u32 = 3;

#[derive(Default)]
struct Line {
    /// `None` during a turn, and before the first.
    pool: Option<Pool<Scratch>>,
    is_taken: bool,
    /// Each waiting step's ticket and work.
    waiting: VecDeque<(u64, usize)>,
    tickets: u64,
}

pub struct Threads {
    count: usize,
    line: Mutex<Line>,
    moved: Condvar,
    /// The work of the smallest step that waits, to be read without the lock.
    least_waiting: AtomicUsize,
}

impl Threads {
    /// None is started until a step needs it.
    pub fn new(count: usize) -> Self {
        Self { count, line: Mutex::default(), moved: Condvar::new(), least_waiting: AtomicUsize::new(usize::MAX) }
    }

    fn line(&self) -> MutexGuard<'_, Line> {
        self.line.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `work` is the step's multiply-adds.
    pub(crate) fn take(&self, work: usize) -> Turn<'_> {
        Turn { threads: self, pool: Some(self.wait(self.line(), work)), work, kept_until: None }
    }

    fn wait(&self, mut line: MutexGuard<Line>, work: usize) -> Pool<Scratch> {
        line.tickets += 1;
        let ticket = line.tickets;
        line.waiting.push_back((ticket, work));
        self.least_waiting.fetch_min(work, Ordering::Relaxed);
        let waited = self.moved.wait_while(line, |line| line.is_taken || line.waiting[0].0 != ticket);
        let mut line = waited.unwrap_or_else(PoisonError::into_inner);
        (_, line.is_taken) = (line.waiting.pop_front(), true);
        let least = line.waiting.iter().map(|&(_, work)| work).min();
        self.least_waiting.store(least.unwrap_or(usize::MAX), Ordering::Relaxed);
        line.pool.take().unwrap_or_else(|| Pool::new(self.count))
    }

    fn give_back(&self, pool: Option<Pool<Scratch>>) -> MutexGuard<'_, Line> {
        let mut line = self.line();
        (line.pool, line.is_taken) = (pool, false);
        if !line.waiting.is_empty() {
            self.moved.notify_all();
        }
        line
    }
}

/// A step's use of the threads.
pub(crate) struct Turn<'a> {
    threads: &'a Threads,
    pool: Option<Pool<Scratch>>,
    work: usize,
    kept_until: Option<Instant>,
}

impl Turn<'_> {
    /// The pool for the next stage, once any smaller step has had it.
    pub fn pool(&mut self) -> &mut Pool<Scratch> {
        let is_asked = self.threads.least_waiting.load(Ordering::Relaxed) < self.work;
        if is_asked && self.kept_until.is_none_or(|until| Instant::now() >= until) {
            let (began, mut line) = (Instant::now(), self.threads.give_back(self.pool.take()));
            line.waiting.make_contiguous().sort_by_key(|&(_, work)| work);
            self.pool = Some(self.threads.wait(line, self.work));
            self.kept_until = Some(Instant::now() + began.elapsed() / KEPT_PART);
        }
        self.pool.as_mut().expect("a turn has the pool")
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        drop(self.threads.give_back(self.pool.take()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_gives_way_between_its_stages_only_to_a_smaller_one() {
        for (newcomer, expected) in [(10, ["newcomer", "stage"]), (100, ["stage", "newcomer"])] {
            let (threads, order) = (Threads::new(2), Mutex::new(Vec::new()));
            std::thread::scope(|scope| {
                let mut turn = threads.take(100);
                scope.spawn(|| threads.take(newcomer).pool().run(1, |_, _| order.lock().unwrap().push("newcomer")));
                while threads.line().waiting.is_empty() {
                    std::thread::yield_now();
                }
                turn.pool().run(1, |_, _| order.lock().unwrap().push("stage"));
            });
            assert_eq!(*order.lock().unwrap(), expected);
        }
    }
}
