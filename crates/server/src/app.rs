//! The server's shared state: its configuration, the loaded model, and the semaphores of admission control.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use dewar_chat::Waiter;
use dewar_cluster::ServedModel;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::access::Access;
use crate::body::Body;
use crate::error::{ApiError, Result};
use crate::limits::{DRAIN_TIME, PREPARATIONS, SHARED_BODY_BYTES};
use crate::metrics::Metrics;
use crate::{ModelInfo, Peering, Service};

pub struct Config {
    pub access: Access,
    /// The most requests that run or wait.
    pub queue_size: usize,
    pub request_timeout: Option<Duration>,
    pub peering: Option<Arc<Peering>>,
}

impl Config {
    pub const DEFAULT_QUEUE_SIZE: usize = 256;
}

/// For a server on loopback, with no key.
impl Default for Config {
    fn default() -> Self {
        Self { access: Access::default(), queue_size: Self::DEFAULT_QUEUE_SIZE, request_timeout: None, peering: None }
    }
}

/// A server. It listens while its model loads.
pub struct App {
    pub(crate) config: Config,
    pub(crate) model: OnceLock<(Arc<Service>, ModelInfo)>,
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
            model: OnceLock::new(),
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

    pub fn load(&self, service: Service, info: ModelInfo) {
        self.model.get_or_init(|| (Arc::new(service), info));
    }

    pub(crate) fn is_draining(&self) -> bool {
        self.is_draining.load(Ordering::Relaxed)
    }

    pub(crate) fn loaded(&self) -> Result<Arc<Service>> {
        self.model.get().map(|(service, _)| service.clone()).ok_or_else(|| ApiError::busy("the model is still loading"))
    }

    pub(crate) fn served_model(&self) -> Option<ServedModel> {
        let (service, info) = self.model.get()?;
        let (name, engine, vision) =
            (service.name.clone(), (info.device)().engine.into(), service.media.image_config.is_some());
        Some(ServedModel { name, alias: info.alias.clone(), context: service.context(), engine, vision })
    }

    /// The service, or a 503 if the server takes no new work.
    pub(crate) fn ready(&self) -> Result<Arc<Service>> {
        match self.loaded()? {
            _ if self.is_draining() => Err(ApiError::busy("the server is stopping")),
            service if service.engine.stats().has_stopped => Err(ApiError::busy("the engine has stopped")),
            service if service.engine.stats().is_restarting => Err(ApiError::busy("the engine is starting again")),
            service => Ok(service),
        }
    }

    /// Why requests would fail at present. They are still admitted, since the cause may pass before they run.
    pub(crate) async fn health_error(self: &Arc<Self>) -> Option<String> {
        let app = self.clone();
        let look = tokio::task::spawn_blocking(move || (app.model.get()?.1.health_error)());
        look.await.unwrap_or_else(|_| Some(ApiError::fault().message))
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
        body: Body,
        work: impl FnOnce(Body) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permit = self.preparations[body.size_class()].clone().acquire_owned().await;
        let waiter = Waiter::default();
        tokio::task::spawn_blocking(waiter.watch(move || (work(body), permit).0))
            .await
            .map_err(|_| ApiError::fault())?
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
        self.model.get().into_iter().for_each(|(service, _)| service.engine.stop());
    }
}

const POLL_EVERY: Duration = Duration::from_millis(20);

async fn wait_until(limit: Duration, is_done: impl Fn() -> bool) {
    let began = Instant::now();
    while !is_done() && began.elapsed() < limit {
        tokio::time::sleep(POLL_EVERY).await;
    }
}
