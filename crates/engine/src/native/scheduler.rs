//! The scheduler: continuous batching with priorities and preemption. Sequences join and leave the batch between any
//! two steps. It sees the model only as an executor, and time only through its clock.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use dewar_program::PAGE_TOKENS;

use super::batch::{Batcher, MAX_NUM_SEQS};
use super::sequence::Sequence;
use super::step::{RunningSequence, Stepper};
use super::vision::VisionWorker;
use super::{FEED_EVERY, IdleRelease};
use crate::cache::{BlockTable, KvCache, PrefixMatch, shared_len};
use crate::draft::Drafting;
use crate::{EngineStats, Failure, Priority};

/// A request that has waited this long goes ahead of all later ones, whatever their priority. For as long again, no
/// higher priority preempts it on admission.
pub const STARVATION_LIMIT: Duration = Duration::from_secs(30);
/// A shorter shared prefix is not worth a wait or a checkpoint.
const WORTH_SHARING: usize = PAGE_TOKENS;
/// The pause after a panic, so that one which recurs does not take a whole core.
const AFTER_RESTART: Duration = Duration::from_secs(1);

pub type Clock = Box<dyn Fn() -> Instant + Send>;

struct Job {
    sequence: Sequence,
    arrival: u64,
    /// When it last began to wait, or to run.
    since: Instant,
    overdue: bool,
}

impl Job {
    /// Lower ranks get memory first.
    fn rank(&self) -> (Option<Priority>, u64) {
        ((!self.overdue).then_some(self.sequence.priority), self.arrival)
    }
}

struct Running {
    job: Job,
    table: BlockTable,
    /// Priority inheritance: its own priority, or the higher one of a request that waits for its prefix.
    urgency: Priority,
}

pub struct Scheduler {
    pub cache: KvCache,
    pub vision_worker: Option<VisionWorker>,
    stepper: Stepper,
    clock: Clock,
    waiting: Vec<Job>,
    running: Vec<Running>,
    arrivals: u64,
    restarts: usize,
    idle_release: Option<IdleRelease>,
    /// When there was last work to do, unless the weights have been released since.
    last_work: Option<Instant>,
}

impl Scheduler {
    pub fn new(
        cache: KvCache,
        prefill_rows: [usize; 2],
        drafting: Drafting,
        idle_release: Option<IdleRelease>,
        clock: Clock,
    ) -> Self {
        let (stepper, last_work) = (Stepper { batcher: Batcher::new(prefill_rows), drafting }, Some(clock()));
        Self {
            cache,
            vision_worker: None,
            stepper,
            clock,
            waiting: Vec::new(),
            running: Vec::new(),
            arrivals: 0,
            restarts: 0,
            idle_release,
            last_work,
        }
    }

    pub fn submit(&mut self, sequence: Sequence) {
        self.arrivals += 1;
        self.waiting.push(Job { sequence, arrival: self.arrivals, since: (self.clock)(), overdue: false });
    }

    pub fn stats(&self) -> EngineStats {
        let (cache_bytes, cache_limit) = self.cache.usage();
        let prompts = self.running.iter().filter_map(|running| running.job.sequence.prefill());
        EngineStats {
            prefill: prompts.fold([0; 2], |[done, all], [computed, len]| [done + computed, all + len]),
            running: self.running.len(),
            waiting: self.waiting.len(),
            cache_bytes,
            cache_limit,
            has_released_weights: self.last_work.is_none(),
            encoded_images: self.vision_worker.as_ref().map_or(0, VisionWorker::encoded),
            restarts: self.restarts,
            is_restarting: false,
            has_stopped: false,
        }
    }

    /// Runs a tick, and then passes queued writes to the disk cache.
    fn tick_and_write(&mut self) -> Duration {
        let pause = self.tick();
        if self.cache.write_some() { pause.min(FEED_EVERY) } else { pause }
    }

    /// Runs a tick. A panic fails the running requests and empties the cache, since nothing in it can be trusted.
    pub fn tick_or_restart(&mut self) -> Duration {
        catch_unwind(AssertUnwindSafe(|| self.tick_and_write())).unwrap_or_else(|_| {
            // If nothing was running, the panic came from admitting a request, and would recur unless the waiting ones
            // fail.
            let others = if self.running.is_empty() { std::mem::take(&mut self.waiting) } else { Vec::new() };
            for mut job in self.running.drain(..).map(|running| running.job).chain(others) {
                job.sequence.fail(Failure::Restarted);
            }
            self.stepper.drafting.reset();
            self.cache.reset();
            self.restarts += 1;
            AFTER_RESTART
        })
    }

    /// One iteration of continuous batching: retires finished requests, grows block tables, admits waiting requests,
    /// loads from disk, and runs at most one step. Returns how long the next tick can wait if no request arrives.
    pub fn tick(&mut self) -> Duration {
        self.retire();
        if self.waiting.is_empty() && self.running.is_empty() {
            return self.release_if_idle();
        }
        if let Err(failure) = self.reload_weights() {
            self.waiting.drain(..).for_each(|mut job| job.sequence.fail(failure.clone()));
            return Duration::ZERO;
        }
        self.grow();
        self.admit();
        self.restore();
        let mut waits_for_tower = self.running.is_empty();
        let mut batch = Vec::new();
        for Running { job, table, urgency } in self.running.iter_mut().filter(|running| !running.table.is_restoring()) {
            match self.vision_worker.as_ref().is_none_or(|vision_worker| job.sequence.prepare_images(vision_worker)) {
                true => batch.push(RunningSequence {
                    sequence: &mut job.sequence,
                    table,
                    arrival: job.arrival,
                    urgency: *urgency,
                }),
                false => waits_for_tower = true,
            }
        }
        let pause = if waits_for_tower && batch.is_empty() && self.vision_worker.is_some() {
            FEED_EVERY
        } else {
            Duration::ZERO
        };
        self.stepper.step(&mut self.cache, batch, &self.clock);
        self.last_work = Some((self.clock)());
        pause
    }

    /// Ends every request, and leaves what they computed in the prefix cache.
    pub fn stop(&mut self) {
        self.retire();
        while !self.running.is_empty() {
            self.preempt(0);
        }
        self.waiting.clear();
    }

    /// Preempts the last requests in rank, if evicting is not enough.
    pub fn limit_cache(&mut self, bytes: usize) {
        self.retire();
        self.running.sort_by_key(|running| running.job.rank());
        while !self.cache.set_budget(bytes) && !self.running.is_empty() {
            self.preempt(self.running.len() - 1);
        }
    }

    fn release_if_idle(&mut self) -> Duration {
        let Some((release, since)) = self.idle_release.as_ref().zip(self.last_work) else { return Duration::MAX };
        let left = release.after.saturating_sub((self.clock)() - since);
        if left.is_zero() {
            self.cache.executor.release_weights();
            self.vision_worker.iter().for_each(VisionWorker::release);
            self.cache.shrink();
            self.last_work = None;
        }
        left
    }

    fn reload_weights(&mut self) -> Result<(), Failure> {
        let (Some(release), None) = (&mut self.idle_release, self.last_work) else { return Ok(()) };
        Ok(self.cache.executor.load_weights(&(release.reload)().map_err(Failure::Reload)?)?)
    }

    /// Removes the requests that have finished, or whose clients have left.
    fn retire(&mut self) {
        self.waiting.retain(|job| !job.sequence.is_over());
        while let Some(index) = self.running.iter().position(|running| running.job.sequence.is_over()) {
            let ended = self.running.remove(index);
            self.release(ended);
        }
    }

    /// Preempts a running request, which goes back to the waiting queue. Its computed tokens stay in the prefix cache,
    /// so only what is evicted meanwhile is recomputed.
    fn preempt(&mut self, index: usize) {
        let running = self.running.remove(index);
        let mut job = self.release(running);
        job.sequence.images.drop_embeddings();
        self.waiting.push(Job { since: (self.clock)(), ..job });
    }

    /// Allocates KV pages for new tokens, and preempts the last requests in rank when memory runs out. One whole
    /// context always fits, so the first can always run.
    fn grow(&mut self) {
        self.running.sort_by_key(|running| running.job.rank());
        let mut index = 0;
        while let Some(Running { job, table, .. }) = self.running.get_mut(index) {
            match self.cache.grow(table, job.sequence.key_tokens().len())
                && self.cache.grow_window(table, job.sequence.least_end())
            {
                true => index += 1,
                false => self.preempt(self.running.len() - 1),
            }
        }
    }

    /// Admits waiting requests in rank order. Once one does not fit, later ones are admitted only by preempting a
    /// running request.
    fn admit(&mut self) {
        let now = (self.clock)();
        for running in &mut self.running {
            running.urgency = running.job.sequence.priority;
            running.job.overdue &= now - running.job.since < STARVATION_LIMIT;
        }
        let mut queue = std::mem::take(&mut self.waiting);
        queue.iter_mut().for_each(|job| job.overdue |= now - job.since >= STARVATION_LIMIT);
        queue.sort_by_key(Job::rank);
        let mut blocked = false;
        for mut job in queue {
            if self.vision_worker.as_ref().is_some_and(|vision_worker| !job.sequence.resolve_key_tokens(vision_worker))
            {
                self.waiting.push(job);
                continue;
            }
            let must_preempt = blocked || self.running.len() >= MAX_NUM_SEQS;
            if must_preempt && self.victim(&job.sequence).is_none() {
                blocked = true;
                self.waiting.push(job);
                continue;
            }
            let start = self.cache.lookup(job.sequence.salt_hash, job.sequence.reusable());
            if self.follows_another(&job.sequence, start.position) {
                self.waiting.push(job);
                continue;
            }
            match self.find_room(&job.sequence, (!must_preempt).then_some(start)) {
                Ok(Some((start, table))) => {
                    job.sequence.resume(start.position, now);
                    if start.seen >= start.position + WORTH_SHARING {
                        job.sequence.request_shared_checkpoint(start.seen);
                    }
                    if start.position > 0 {
                        self.stepper.batcher.distrust_timing();
                    }
                    self.running.push(Running {
                        urgency: job.sequence.priority,
                        job: Job { since: now, ..job },
                        table,
                    });
                }
                Ok(None) => {
                    blocked = true;
                    self.waiting.push(job);
                }
                Err(failure) => job.sequence.fail(failure),
            }
        }
    }

    /// Whether a running request is about to compute more of the follower's prefix. If so, the follower waits for it,
    /// and the leader checkpoints the shared prefix and inherits the follower's priority.
    fn follows_another(&mut self, follower: &Sequence, position: usize) -> bool {
        let leaders =
            self.running.iter_mut().filter(|leader| leader.job.sequence.salt_hash == follower.salt_hash).filter_map(
                |leader| {
                    let shared = shared_len(leader.job.sequence.key_tokens(), follower.reusable());
                    let is_ahead = leader.table.is_restoring() || leader.job.sequence.computed() < shared;
                    (is_ahead && shared >= position + WORTH_SHARING).then_some((shared, leader))
                },
            );
        let Some((shared, leader)) = leaders.max_by_key(|(shared, _)| *shared) else { return false };
        leader.job.sequence.request_shared_checkpoint(shared);
        leader.urgency = leader.urgency.min(follower.priority);
        true
    }

    /// The running request that `sequence` may preempt. That is one of a lower priority, or else one of no higher
    /// priority from the largest group, if that group has at least two more running than `sequence`'s.
    fn victim(&self, sequence: &Sequence) -> Option<usize> {
        let group_size = |group: Option<u64>| {
            self.running.iter().filter(|running| group.is_some() && running.job.sequence.group == group).count()
        };
        let all = || self.running.iter().enumerate();
        let lower = all().filter(|(_, running)| !running.job.overdue && running.urgency > sequence.priority);
        let crowding = all().filter(|(_, running)| {
            running.urgency >= sequence.priority
                && group_size(running.job.sequence.group) >= group_size(sequence.group) + 2
        });
        let victim = lower.max_by_key(|(_, running)| running.job.rank()).or_else(|| {
            crowding.max_by_key(|(_, running)| (group_size(running.job.sequence.group), running.job.rank()))
        });
        victim.map(|(index, _)| index)
    }

    /// Allocates a block table, preempting other requests as needed. Without a `start`, it begins by preempting one.
    fn find_room(
        &mut self,
        sequence: &Sequence,
        mut start: Option<PrefixMatch>,
    ) -> Result<Option<(PrefixMatch, BlockTable)>, Failure> {
        loop {
            if let Some(start) = start
                && let Some(table) = self.cache.admit(&start, sequence.key_tokens())?
            {
                return Ok(Some((start, table)));
            }
            let Some(victim) = self.victim(sequence) else { return Ok(None) };
            self.preempt(victim);
            start = Some(self.cache.lookup(sequence.salt_hash, sequence.reusable()));
        }
    }

    /// Loads part of a prefix from the disk cache, for the first request that waits for one.
    fn restore(&mut self) {
        let Some(index) = self.running.iter().position(|running| running.table.is_restoring()) else { return };
        let Running { job, table, .. } = &mut self.running[index];
        match self.cache.restore(table, job.sequence.key_tokens()) {
            Ok(false) => self.preempt(index),
            Ok(true) => {}
            Err(error) => job.sequence.fail(error.into()),
        }
    }

    fn release(&mut self, Running { job, mut table, .. }: Running) -> Job {
        let sequence = &job.sequence;
        if let Some(reply) = sequence.reply(job.arrival) {
            self.stepper.drafting.finish(reply);
        }
        if sequence.has_failed() {
            self.cache.abandon(table);
        } else {
            sequence
                .skipped_checkpoints()
                .for_each(|position| self.cache.refresh(&mut table, &sequence.key_tokens()[..position]));
            self.cache.release(table, sequence.key_tokens(), sequence.computed(), &sequence.resume_points);
        }
        job
    }
}
