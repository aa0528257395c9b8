//! The engine of a bidirectional text encoder. A step is a ragged batch of whole texts, without padding, and nothing is
//! cached between steps.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Instant;

use dewar_program::{Executor, PAGE_TOKENS, PageId, RecurrentSlot, Segment, Step, TextEncoder};

use crate::logprobs::are_finite;
use crate::{Engine, EngineStats, Event, Failure, Finish, ModelLimits, Priority, Request, Sink, ValidationError};

/// Enough to fill the tiles, and few enough to stay in cache. A longer text has a step to itself.
const BATCH_TOKENS: usize = 512;
const BATCH_TEXTS: usize = 16;

struct Job {
    tokens: Vec<u32>,
    second_start: Option<usize>,
    sink: Box<dyn Sink>,
}

#[derive(Default)]
struct Queue {
    /// The texts of each group, such as one HTTP request's.
    groups: BTreeMap<(Priority, Option<u64>), VecDeque<Job>>,
    is_oldests_turn: bool,
    running: usize,
    has_stopped: bool,
}

impl Queue {
    /// The groups go by priority and then with the fewest texts first, so a query passes a corpus. Every other batch is
    /// the oldest group's, so that none starves.
    fn next_batch(&mut self) -> Vec<Job> {
        let mut groups: Vec<_> = self.groups.iter_mut().collect();
        match self.is_oldests_turn {
            true => groups.sort_by_key(|((_, group), _)| *group),
            false => groups.sort_by_key(|((priority, _), jobs)| (*priority, jobs.len())),
        }
        self.is_oldests_turn ^= groups.len() > 1;
        let (mut batch, mut tokens) = (Vec::new(), 0);
        for (_, jobs) in groups {
            while let Some(job) = jobs.pop_front_if(|job| {
                let fits = batch.len() < BATCH_TEXTS && (tokens == 0 || tokens + job.tokens.len() <= BATCH_TOKENS);
                fits || job.sink.is_closed()
            }) {
                if !job.sink.is_closed() {
                    tokens += job.tokens.len();
                    batch.push(job);
                }
            }
        }
        self.groups.retain(|_, jobs| !jobs.is_empty());
        batch
    }
}

type Shared = Arc<(Mutex<Queue>, Condvar)>;

fn lock(shared: &Shared) -> MutexGuard<'_, Queue> {
    shared.0.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct EncoderEngine {
    limits: ModelLimits,
    shared: Shared,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl EncoderEngine {
    /// The most rows in a step, and the tokens that its pages have room for.
    pub fn step_size(context: usize) -> [usize; 2] {
        [context.max(BATCH_TOKENS), context.max(BATCH_TOKENS + BATCH_TEXTS * PAGE_TOKENS)]
    }

    pub fn start(
        mut executor: Box<dyn Executor>,
        encoder: Arc<TextEncoder>,
        limits: ModelLimits,
    ) -> std::io::Result<Self> {
        let shared = Shared::default();
        let own = shared.clone();
        let work = move || {
            while let Some(batch) = wait_for_batch(&own) {
                answer(&mut *executor, &encoder, batch);
            }
        };
        let thread = std::thread::Builder::new().name("dewar-encoder".into()).spawn(work)?;
        Ok(Self { limits, shared, thread: Mutex::new(Some(thread)) })
    }
}

/// `None` once the engine is to stop.
fn wait_for_batch(shared: &Shared) -> Option<Vec<Job>> {
    let mut queue = lock(shared);
    queue.running = 0;
    while !queue.has_stopped {
        let batch = queue.next_batch();
        queue.running = batch.len();
        if !batch.is_empty() {
            return Some(batch);
        }
        queue = shared.1.wait(queue).unwrap_or_else(PoisonError::into_inner);
    }
    None
}

fn answer(executor: &mut dyn Executor, encoder: &TextEncoder, batch: Vec<Job>) {
    let (began, tokens) = (Instant::now(), batch.iter().map(|job| job.tokens.len()).sum::<usize>());
    let vectors =
        catch_unwind(AssertUnwindSafe(|| encode(executor, encoder, &batch))).unwrap_or(Err(Failure::Restarted));
    for (index, Job { mut sink, tokens: own, .. }) in batch.into_iter().enumerate() {
        match vectors.as_ref().map(|vectors| &vectors[index]) {
            Ok(vector) if are_finite(vector) => {
                let elapsed = began.elapsed().mul_f64(own.len() as f64 / tokens as f64);
                sink.send(Event::SelectedLogits(vector.clone()));
                sink.send(Event::Prefilled { cached: 0, elapsed, scores: Vec::new() });
                sink.send(Event::Finished(Finish::Length));
            }
            Ok(_) => sink.send(Event::Failed(Failure::NonFinite)),
            Err(failure) => sink.send(Event::Failed(failure.clone())),
        }
    }
}

fn encode(executor: &mut dyn Executor, encoder: &TextEncoder, batch: &[Job]) -> Result<Vec<Vec<f32>>, Failure> {
    let mut ids = (0..).map(PageId);
    let inputs = batch.iter().map(|Job { tokens, second_start, .. }| {
        let pages = Vec::from_iter(ids.by_ref().take(tokens.len().div_ceil(PAGE_TOKENS)));
        (pages, encoder.input_embeddings(tokens.len(), *second_start))
    });
    let inputs: Vec<_> = inputs.collect();
    let segments = batch.iter().zip(&inputs).enumerate().map(|(index, (Job { tokens, .. }, (pages, rows)))| Segment {
        input_embeddings: rows,
        ..Segment::chain(tokens, 0, pages, RecurrentSlot(index), tokens.len())
    });
    let mut rows = executor.run(Step { segments: &Vec::from_iter(segments) })?.rows();
    Ok(batch.iter().map(|job| encoder.pool(&Vec::from_iter(rows.by_ref().take(job.tokens.len())))).collect())
}

impl Engine for EncoderEngine {
    fn limits(&self) -> ModelLimits {
        self.limits
    }

    fn stats(&self) -> EngineStats {
        let Queue { groups, running, has_stopped, .. } = &*lock(&self.shared);
        let waiting = groups.values().map(VecDeque::len).sum();
        EngineStats { running: *running, waiting, has_stopped: *has_stopped, ..EngineStats::default() }
    }

    fn submit(&self, request: Request, mut sink: Box<dyn Sink>) -> Result<(), ValidationError> {
        self.limits.check(&request)?;
        if request.max_tokens > 0 {
            return Err(ValidationError::Unsupported { field: "model", why: "this model generates no text" });
        }
        let (Request { prompt, second_start, priority, group, .. }, mut queue) = (request, lock(&self.shared));
        match queue.has_stopped {
            true => sink.send(Event::Failed(Failure::Stopped)),
            false => {
                queue.groups.entry((priority, group)).or_default().push_back(Job { tokens: prompt, second_start, sink })
            }
        }
        self.shared.1.notify_one();
        Ok(())
    }

    fn stop(&self) {
        let waiting =
            std::mem::replace(&mut *lock(&self.shared), Queue { has_stopped: true, ..Queue::default() }).groups;
        self.shared.1.notify_one();
        waiting.into_values().flatten().for_each(|mut job| job.sink.send(Event::Failed(Failure::Stopped)));
        let thread = self.thread.lock().unwrap_or_else(PoisonError::into_inner).take();
        thread.into_iter().for_each(|thread| _ = thread.join());
    }
}

impl Drop for EncoderEngine {
    fn drop(&mut self) {
        self.stop();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Open;

    impl Sink for Open {
        fn send(&mut self, _: Event) {}
        fn is_closed(&self) -> bool {
            false
        }
    }

    #[test]
    fn a_query_passes_a_corpus_which_still_moves() {
        let mut queue = Queue::default();
        for (group, count, len) in [(0, 100, 510), (1, 1, 200), (2, 30, 10)] {
            let jobs = (0..count).map(|_| Job { tokens: vec![group; len], second_start: None, sink: Box::new(Open) });
            queue.groups.insert((Priority::Normal, Some(group.into())), jobs.collect());
        }
        let mut groups = || Vec::from_iter(queue.next_batch().iter().map(|job| job.tokens[0]));
        assert_eq!(
            [groups(), groups(), groups(), groups()],
            [[vec![1], vec![2; 15]].concat(), vec![0], vec![2; 15], vec![0]]
        );
    }
}
