//! The thread pool. `tests/loom.rs` compiles `stealing` again, with loom's types in the place of `sync`.

mod stealing;
mod sync;

use std::sync::OnceLock;

pub use stealing::Pool;

impl<S: Default> Pool<S> {
    /// Like `run`, and returns the tasks' results in order.
    pub fn map<T: Send + Sync>(&mut self, count: usize, task: impl Fn(usize, &mut S) -> T + Sync) -> Vec<T> {
        let results: Vec<_> = (0..count).map(|_| OnceLock::new()).collect();
        self.run(count, |index, scratch| _ = results[index].get_or_init(|| task(index, scratch)));
        results.into_iter().map(|result| result.into_inner().expect("every task has run")).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;

    #[test]
    fn every_task_runs_exactly_once() {
        for threads in [1, 2, 5] {
            let mut pool = Pool::<()>::new(threads);
            for round in 0..2000 {
                let runs: Vec<_> = (0..round % 37).map(|_| AtomicUsize::new(0)).collect();
                pool.run(runs.len(), |index, ()| _ = runs[index].fetch_add(1, Relaxed));
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
            }
        }
    }

    #[test]
    fn idle_workers_park_and_wake_for_work() {
        let mut pool = Pool::<()>::new(3);
        while pool.parked() < 2 {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        // Only three threads at once can pass the barrier.
        let (barrier, passed) = (std::sync::Barrier::new(3), AtomicUsize::new(0));
        pool.run(3, |_, ()| {
            barrier.wait();
            passed.fetch_add(1, Relaxed);
        });
        assert_eq!(passed.into_inner(), 3);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_pool_goes_on() {
        let mut pool = Pool::<()>::new(2);
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(8, |index, ()| assert_ne!(index, 7)))).is_err());
        let total = AtomicUsize::new(0);
        pool.run(8, |index, ()| _ = total.fetch_add(index, Relaxed));
        assert_eq!(total.into_inner(), 28);
    }
}
