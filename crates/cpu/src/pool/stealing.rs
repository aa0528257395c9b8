//! A work-stealing thread pool. Its threads run a step, spin between its stages and park between requests.
//!
//! Each thread owns a run of consecutive tasks, so it streams consecutive weights. One that finishes early steals
//! from the far end of another's run, so a slow or absent thread holds up at most the task in its hands.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use super::sync::{Arc, AtomicBool, AtomicU64, AtomicUsize, UnsafeCell, spin_until, thread};

/// Longer than the gap between two steps of one request.
const PARK_AFTER: Duration = Duration::from_millis(2);

type Task<'a, S> = dyn Fn(usize, &mut S) + Sync + 'a;

/// Keeps a value on cache lines of its own.
#[repr(align(128))]
#[derive(Default)]
struct CachePadded<T>(T);

/// The unclaimed tasks `front..back`, with `back` in the upper half.
#[derive(Default)]
struct Run(AtomicU64);

impl Run {
    fn claim(&self, from_front: bool) -> Option<usize> {
        let shrink =
            |run: u64| (run & 0xFFFF_FFFF < run >> 32).then(|| if from_front { run + 1 } else { run - (1 << 32) });
        let run = self.0.fetch_update(AcqRel, Acquire, shrink).ok()?;
        Some(if from_front { run & 0xFFFF_FFFF } else { (run >> 32) - 1 } as usize)
    }
}

struct Shared<S: 'static> {
    runs: Vec<CachePadded<Run>>,
    task: UnsafeCell<Option<&'static Task<'static, S>>>,
    unfinished: CachePadded<AtomicUsize>,
    round: CachePadded<AtomicUsize>,
    parked: AtomicUsize,
    panicked: AtomicBool,
    stop: AtomicBool,
}

// SAFETY: `task` is written only while no task is unfinished, and read only by a thread that holds an unfinished one.
unsafe impl<S> Sync for Shared<S> {}

impl<S> Shared<S> {
    fn work(&self, me: usize, scratch: &mut S) {
        let mut done = 0;
        for offset in 0..self.runs.len() {
            while let Some(index) = self.runs[(me + offset) % self.runs.len()].0.claim(offset == 0) {
                // SAFETY: the claim saw the run that was stored after `task`, and keeps `Pool::run` from returning.
                let task = self.task.with(|task| unsafe { *task }).expect("runs are filled after the task is set");
                if catch_unwind(AssertUnwindSafe(|| task(index, scratch))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                done += 1;
            }
        }
        if done > 0 {
            self.unfinished.0.fetch_sub(done, Release);
        }
    }

    fn serve(&self, me: usize, scratch: &mut S) {
        let mut seen = 0;
        while !self.stop.load(SeqCst) {
            let changed = || self.round.0.load(SeqCst) != seen;
            if !spin_until(changed, PARK_AFTER) {
                self.parked.fetch_add(1, SeqCst);
                while !changed() && !self.stop.load(SeqCst) {
                    thread::park();
                }
                self.parked.fetch_sub(1, SeqCst);
            }
            seen = self.round.0.load(SeqCst);
            self.work(me, scratch);
        }
    }
}

/// Each thread has an `S` of its own for scratch. The caller of `run` is one of the threads.
pub struct Pool<S: 'static> {
    shared: Arc<Shared<S>>,
    workers: Vec<thread::JoinHandle<()>>,
    scratch: S,
}

impl<S: Default> Pool<S> {
    pub fn new(threads: usize) -> Self {
        let shared = Arc::new(Shared {
            runs: (0..threads.max(1)).map(|_| CachePadded::default()).collect(),
            task: UnsafeCell::new(None),
            unfinished: CachePadded::default(),
            round: CachePadded::default(),
            parked: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
            stop: AtomicBool::new(false),
        });
        // A thread that the system refuses only leaves its run to be stolen.
        let spawn = |me| {
            let shared = shared.clone();
            thread::Builder::new().name(format!("dewar-cpu-{me}")).spawn(move || shared.serve(me, &mut S::default()))
        };
        let workers = (1..threads).flat_map(spawn).collect();
        Self { shared, workers, scratch: S::default() }
    }

    pub fn threads(&self) -> usize {
        self.shared.runs.len()
    }

    #[cfg(test)]
    pub fn parked(&self) -> usize {
        self.shared.parked.load(SeqCst)
    }

    /// Runs `task` once for each index below `count`, and returns when all have finished.
    pub fn run(&mut self, count: usize, task: impl Fn(usize, &mut S) + Sync) {
        if count <= 1 || self.workers.is_empty() {
            return (0..count).for_each(|index| task(index, &mut self.scratch));
        }
        assert!(u32::try_from(count).is_ok());
        let shared = &*self.shared;
        // SAFETY: no task is unfinished, so nobody reads the cell. The borrow is used only for tasks that are
        // unfinished, and this function waits for all of them, even after a panic.
        shared.task.with_mut(|cell| unsafe { *cell = Some(std::mem::transmute::<&Task<S>, &'static Task<S>>(&task)) });
        shared.unfinished.0.store(count, Relaxed);
        for (thread, run) in shared.runs.iter().enumerate() {
            let edge = |thread: usize| (count * thread).div_ceil(shared.runs.len()) as u64;
            run.0.0.store(edge(thread) | edge(thread + 1) << 32, Release);
        }
        shared.round.0.fetch_add(1, SeqCst);
        if shared.parked.load(SeqCst) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
        shared.work(0, &mut self.scratch);
        spin_until(|| shared.unfinished.0.load(Acquire) == 0, Duration::MAX);
        // SAFETY: as above, no task is unfinished.
        shared.task.with_mut(|cell| unsafe { *cell = None });
        assert!(!shared.panicked.swap(false, Relaxed), "a task of the step panicked");
    }
}

impl<S> Drop for Pool<S> {
    fn drop(&mut self) {
        self.shared.stop.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}
