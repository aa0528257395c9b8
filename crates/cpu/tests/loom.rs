//! The thread pool under loom, which tries its threads' interleavings and fails on a data race or a deadlock.

#[path = "../src/pool/stealing.rs"]
#[allow(dead_code, reason = "the executor uses the rest")]
mod stealing;

mod sync {
    use std::time::Duration;

    pub use loom::cell::UnsafeCell;
    pub use loom::sync::Arc;
    pub use loom::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
    pub use loom::thread;

    /// Loom has no clock, so any patience but an endless one runs out at once.
    pub fn spin_until(ready: impl Fn() -> bool, patience: Duration) -> bool {
        while !ready() {
            if patience < Duration::MAX {
                return false;
            }
            thread::yield_now();
        }
        true
    }
}

/// A task's output. Like a buffer of the executor's, it has no lock.
struct Output(sync::UnsafeCell<usize>);

// SAFETY: loom checks each access, and panics before one that races.
unsafe impl Sync for Output {}

impl Output {
    fn add(&self, amount: usize) -> usize {
        // SAFETY: as above.
        self.0.with_mut(|value| unsafe {
            *value += amount;
            *value
        })
    }
}

/// Each round's tasks read what the round before wrote, as one stage reads another's.
fn check(threads: usize, tasks: usize, rounds: usize, preemptions: usize) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || {
        let mut pool = stealing::Pool::<()>::new(threads);
        let outputs: Vec<_> = (0..tasks).map(|_| Output(sync::UnsafeCell::new(0))).collect();
        for round in 0..rounds {
            pool.run(tasks, |task, ()| assert_eq!(outputs[(task + round) % tasks].add(1), round + 1));
        }
        assert!(outputs.iter().all(|output| output.add(0) == rounds));
    });
}

#[test]
fn two_threads_run_each_task_once_and_see_the_round_before() {
    check(2, 3, 2, 3);
}

#[test]
fn three_threads_steal_without_a_race() {
    check(3, 3, 1, 2);
}
