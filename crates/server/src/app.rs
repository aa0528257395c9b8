//! The server's shared state: its configuration, its models, and the semaphores of admission control.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use dewar_chat::Waiter;
use dewar_cluster::ServedModel;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::access::Access;
use crate::error::{ApiError, Result};
use crate::limits::{DRAIN_TIME, PREPARATIONS, SHARED_BODY_BYTES};
use crate::metrics::Metrics;
use crate::models::Models;
use crate::{ModelInfo, Peering, Service, Summary};

pub struct Config {
    pub access: Access,
    /// The most requests that run or wait.
    pub queue_size: usize,
    pub request_timeout: Option<Duration>,
    pub peering: Option<Arc<Peering>>,
    /// Whether other machines may download and remove models.
    pub allows_remote_store: bool,
    /// The process's memory.
    pub resident_bytes: fn() -> Option<usize>,
    /// What is being downloaded or loaded just now, and how far that has come.
    pub loading: Box<dyn Fn() -> Option<String> + Send + Sync>,
    /// The page then keeps no conversation.
    pub is_private: bool,
}

impl Config {
    pub const DEFAULT_QUEUE_SIZE: usize = 256;
}

/// For a server on loopback, with no key.
impl Default for Config {
    fn default() -> Self {
        Self {
            access: Access::default(),
            queue_size: Self::DEFAULT_QUEUE_SIZE,
            request_timeout: None,
            peering: None,
            allows_remote_store: false,
            resident_bytes: || None,
            loading: Box::new(|| None),
            is_private: false,
        }
    }
}

/// A server. It listens while its first models load.
pub struct App {
    pub(crate) config: Config,
    pub models: Arc<Models>,
    /// Set once requests are taken.
    summary: OnceLock<Summary>,
    pub(crate) queue: Arc<Semaphore>,
    /// One semaphore for each `Body::size_class`, which limits the bodies being parsed at once.
    preparations: [Arc<Semaphore>; 4],
    pub(crate) body_budget: Arc<Semaphore>,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) connections: AtomicUsize,
    /// Requests whose answers have not all been sent.
    pub(crate) answering: AtomicUsize,
    pub(crate) next_group: AtomicU64,
    pub(crate) started: Instant,
    is_draining: AtomicBool,
}

impl App {
    pub fn new(config: Config) -> Arc<Self> {
        let [queue, body_budget] =
            [config.queue_size, SHARED_BODY_BYTES].map(|permits| Arc::new(Semaphore::new(permits)));
        Arc::new(Self {
            config,
            models: Arc::default(),
            summary: OnceLock::new(),
            queue,
            preparations: std::array::from_fn(|_| Arc::new(Semaphore::new(PREPARATIONS))),
            body_budget,
            metrics: Arc::default(),
            connections: AtomicUsize::new(0),
            answering: AtomicUsize::new(0),
            next_group: AtomicU64::new(0),
            started: Instant::now(),
            is_draining: AtomicBool::new(false),
        })
    }

    /// Begins to take requests, for the models that have been added.
    pub fn open(&self, summary: Summary) {
        self.summary.get_or_init(|| summary);
    }

    /// The same for one model alone.
    pub fn load(&self, service: Service, info: ModelInfo, summary: Summary) {
        self.models.add_loaded(service, info);
        self.open(summary);
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::Relaxed)
    }

    pub(crate) fn opened(&self) -> Result<&Summary> {
        let progress = || (self.config.loading)().map_or(String::new(), |progress| format!(" ({progress})"));
        self.summary.get().ok_or_else(|| ApiError::busy(format!("the model is still loading{}", progress())))
    }

    /// What peers are told of.
    pub(crate) fn served_models(&self) -> Vec<ServedModel> {
        self.models.at_hand().iter().filter(|_| self.opened().is_ok()).map(|card| card.served()).collect()
    }

    /// A 503 if the server takes no new work.
    pub(crate) fn takes_work(&self) -> Result<()> {
        self.opened()?;
        if self.is_draining() { Err(ApiError::busy("the server is stopping")) } else { Ok(()) }
    }

    /// The same, also if a loaded model's engine takes none.
    pub(crate) fn ready(&self) -> Result<()> {
        self.takes_work()?;
        self.models.entries().iter().filter_map(|entry| entry.loaded.as_ref()).try_for_each(|it| it.service.ready())
    }

    /// Why requests would fail at present. They are still admitted, since the cause may pass before they run.
    pub(crate) async fn health_error(&self) -> Option<String> {
        let entries = self.models.entries();
        let look = move || entries.iter().find_map(|entry| (entry.loaded.as_ref()?.info.health_error)());
        tokio::task::spawn_blocking(look).await.unwrap_or_else(|_| Some(ApiError::fault().message))
    }

    pub(crate) fn join_queue(&self) -> Result<OwnedSemaphorePermit> {
        let size = self.config.queue_size;
        let full = |_| {
            ApiError::busy(format!("{size} requests are running or waiting, which is all that --queue-size allows"))
        };
        self.queue.clone().try_acquire_owned().map_err(full)
    }

    /// Parsing and tokenizing can take a while, so they run off the thread that serves connections. Dropping the
    /// future cuts the work short.
    pub(crate) async fn prepare<T: Send + 'static>(
        &self,
        size_class: usize,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.preparations[size_class].clone().acquire_owned().await;
        let waiter = Waiter::default();
        tokio::task::spawn_blocking(waiter.watch(move || (work(), permit).0)).await.map_err(|_| ApiError::fault())?
    }

    pub(crate) fn queued(&self) -> usize {
        self.config.queue_size - self.queue.available_permits()
    }

    pub fn is_idle(&self) -> bool {
        self.queued() + self.answering.load(Ordering::Relaxed) == 0
    }

    /// Refuses new work, and gives the work in hand some time to finish.
    pub async fn drain(&self) {
        self.is_draining.store(true, Ordering::Relaxed);
        wait_until(DRAIN_TIME, || self.is_idle()).await;
    }

    /// Gives the last answers a moment to leave.
    pub async fn flush(&self) {
        wait_until(Duration::from_secs(2), || self.answering.load(Ordering::Relaxed) == 0).await;
    }

    /// Ends all requests, and returns once what they leave is on disk.
    pub fn stop_engine(&self) {
        self.models.stop();
    }
}

const POLL_EVERY: Duration = Duration::from_millis(20);

async fn wait_until(limit: Duration, is_done: impl Fn() -> bool) {
    let began = Instant::now();
    while !is_done() && began.elapsed() < limit {
        tokio::time::sleep(POLL_EVERY).await;
    }
}
