//! The native engine: a thread that runs the scheduler's loop.

mod batch;
mod clock;
mod images;
mod scheduler;
mod sequence;
mod step;
#[cfg(test)]
mod tests;
mod vision;

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use dewar_program::{Executor, Footprint, ImageStyle, Program};

pub use batch::{MAX_NUM_SEQS, PREFILL_ROWS, REPLY_ROWS, STEP_OUTPUTS, STEP_ROWS};
pub use vision::{ENCODER_CACHE_IMAGES, Vision};

use crate::cache::KvCache;
use crate::disk::{Disk, DiskOptions};
use crate::draft::Drafting;
use crate::{Engine, EngineStats, ModelLimits, Request, Sink, ValidationError};
use clock::AwakeClock;
use scheduler::Scheduler;
use sequence::Sequence;
use vision::VisionWorker;

/// How long stopping waits for the disk.
const FLUSH_LIMIT: Duration = Duration::from_secs(30);
/// While there is no step to run, how often the disk writer is given work and the vision worker is polled.
const FEED_EVERY: Duration = Duration::from_millis(2);

pub struct Options {
    pub limits: ModelLimits,
    pub footprint: Footprint,
    /// The bytes for KV pages and recurrent-state slots: at least `MemoryPlan::cache_for` the context.
    pub cache_bytes: usize,
    /// The chunk size of chunked prefill: the most prompt tokens in one step.
    pub prefill_rows: usize,
    /// Slow steps shrink the chunk size, but never below this.
    pub least_prefill_rows: usize,
    pub drafting: Drafting,
    pub disk: Option<DiskOptions>,
    pub idle_release: Option<IdleRelease>,
    pub vision: Option<Vision>,
}

pub struct IdleRelease {
    pub after: Duration,
    /// Loads the program again, or says why it is no longer the same.
    pub reload: Box<dyn FnMut() -> Result<Program, String> + Send>,
}

impl Options {
    /// With no drafters, no disk cache, no release and no images.
    pub fn new(limits: ModelLimits, footprint: Footprint, cache_bytes: usize) -> Self {
        Self {
            limits,
            footprint,
            cache_bytes,
            prefill_rows: PREFILL_ROWS,
            least_prefill_rows: 0,
            drafting: Drafting::default(),
            disk: None,
            idle_release: None,
            vision: None,
        }
    }
}

enum Message {
    Submit(Box<Sequence>),
    /// The sender is dropped when the cache is within this budget.
    LimitCache(usize, mpsc::Sender<()>),
    /// The sender is dropped when the engine has stopped.
    Stop(mpsc::Sender<()>),
}

pub struct Native {
    limits: ModelLimits,
    footprint: Footprint,
    /// `None` without vision.
    image_style: Option<ImageStyle>,
    inbox: mpsc::Sender<Message>,
    /// The statistics as of the scheduler's last tick.
    stats: Arc<Mutex<EngineStats>>,
}

impl Native {
    pub fn start(executor: Box<dyn Executor>, options: Options) -> std::io::Result<Self> {
        let Options {
            limits,
            footprint,
            cache_bytes,
            prefill_rows,
            least_prefill_rows,
            drafting,
            disk,
            idle_release,
            vision,
        } = options;
        let cache = KvCache::new(executor, footprint, cache_bytes, disk.map(Disk::start).transpose()?);
        let (clock, (inbox, messages)) = (AwakeClock::start()?, mpsc::channel());
        let time = clock.clone();
        let mut scheduler = Scheduler::new(
            cache,
            [least_prefill_rows, prefill_rows],
            drafting,
            idle_release,
            Box::new(move || time.now()),
        );
        let image_style = vision.as_ref().map(|vision| vision.style);
        scheduler.vision_worker = vision.map(VisionWorker::start).transpose()?;
        let stats = Arc::new(Mutex::new(scheduler.stats()));
        let monitor = Monitor { clock, stats: stats.clone() };
        std::thread::Builder::new().name("dewar-engine".into()).spawn(move || run(scheduler, &messages, &monitor))?;
        Ok(Self { limits, footprint, image_style, inbox, stats })
    }
}

/// Lives as long as the engine's thread.
struct Monitor {
    clock: AwakeClock,
    stats: Arc<Mutex<EngineStats>>,
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.clock.end();
        self.stats.lock().unwrap_or_else(PoisonError::into_inner).has_stopped = true;
    }
}

fn run(mut scheduler: Scheduler, messages: &mpsc::Receiver<Message>, monitor: &Monitor) {
    let mut pause = Duration::ZERO;
    let _stopped = loop {
        monitor.clock.set_busy(pause.is_zero());
        match messages.recv_timeout(std::mem::take(&mut pause)) {
            Ok(Message::Submit(sequence)) => scheduler.submit(*sequence),
            Ok(Message::LimitCache(bytes, _done)) => scheduler.limit_cache(bytes),
            Ok(Message::Stop(stopped)) => break Some(stopped),
            Err(RecvTimeoutError::Disconnected) => break None,
            Err(RecvTimeoutError::Timeout) => {
                pause = scheduler.tick_or_restart();
                *monitor.stats.lock().unwrap_or_else(PoisonError::into_inner) = scheduler.stats();
            }
        }
    };
    scheduler.stop();
    let deadline = Instant::now() + FLUSH_LIMIT;
    while !scheduler.cache.is_flushed() && Instant::now() < deadline {
        std::thread::sleep(FEED_EVERY);
    }
    // Whoever waits may need the memory for another model.
    drop(scheduler);
}

impl Engine for Native {
    fn limits(&self) -> ModelLimits {
        self.limits
    }

    fn stats(&self) -> EngineStats {
        *self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn submit(&self, request: Request, sink: Box<dyn Sink>) -> Result<(), ValidationError> {
        self.limits.check(&request)?;
        let refusal = match self.image_style {
            None => Some("the device in use has no room for images"),
            // An image takes one step, and that has logits for only a few rows.
            Some(ImageStyle::Bidirectional) if request.score_prompt => {
                Some("this model cannot score a prompt with images")
            }
            Some(_) => None,
        };
        if let Some(why) = refusal.filter(|_| !request.images.is_empty()) {
            return Err(ValidationError::Unsupported { field: "messages", why });
        }
        // If the thread is gone, the sequence is dropped and reports that itself.
        let _ = self.inbox.send(Message::Submit(Box::new(Sequence::new(request, sink, self.limits, self.footprint))));
        Ok(())
    }

    fn limit_cache(&self, bytes: usize) {
        let (done, waiter) = mpsc::channel();
        drop(self.inbox.send(Message::LimitCache(bytes, done)));
        let _ = waiter.recv();
    }

    fn stop(&self) {
        let (stopped, waiter) = mpsc::channel();
        drop(self.inbox.send(Message::Stop(stopped)));
        let _ = waiter.recv();
    }
}

impl Drop for Native {
    fn drop(&mut self) {
        self.stop();
    }
}
