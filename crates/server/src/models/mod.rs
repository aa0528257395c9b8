//! A server's models: which one a request gets, and which are in memory.

mod choice;
mod library;
mod memory;

use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

pub use choice::Wanted;
pub use library::{Library, Load, PullProgress};

use crate::error::{ApiError, Result};
use crate::response_store::Store;
use crate::{ModelCard, ModelInfo, Service};

pub struct Loaded {
    pub service: Arc<Service>,
    pub info: ModelInfo,
}

/// A model that was named at the start, or has been loaded since.
#[derive(Clone)]
pub struct Entry {
    pub card: Arc<ModelCard>,
    pub is_named: bool,
    pub loaded: Option<Arc<Loaded>>,
    pub is_loading: bool,
    /// They outlive an eviction.
    pub responses: Arc<Store>,
    pub requests: u64,
    pub loads: u64,
    leases: usize,
    last_used: Instant,
    /// How long after its last use it is unloaded, if a request has said so.
    keep_alive: Option<Duration>,
    /// It is to make room, so new requests for it wait their turn.
    is_leaving: bool,
}

impl Entry {
    fn new(card: Arc<ModelCard>, is_named: bool) -> Self {
        Self {
            card,
            is_named,
            loaded: None,
            is_loading: false,
            responses: Arc::default(),
            requests: 0,
            loads: 0,
            leases: 0,
            last_used: Instant::now(),
            keep_alive: None,
            is_leaving: false,
        }
    }

    fn hold(&mut self, mut service: Service, info: ModelInfo) {
        service.responses = self.responses.clone();
        self.card = Arc::new(service.card(&info));
        (self.loaded, self.loads) = (Some(Arc::new(Loaded { service: Arc::new(service), info })), self.loads + 1);
    }

    /// `None` if it stays until its memory is needed.
    pub fn time_left(&self) -> Option<Duration> {
        let idle = if self.leases > 0 { Duration::ZERO } else { self.last_used.elapsed() };
        Some(self.keep_alive.filter(|_| self.loaded.is_some())?.saturating_sub(idle))
    }

    pub fn has_expired(&self) -> bool {
        self.leases == 0 && self.time_left() == Some(Duration::ZERO)
    }

    /// In the words of llama.cpp's router.
    pub fn state(&self) -> &'static str {
        match &self.loaded {
            Some(loaded) if loaded.service.engine.stats().has_released_weights => "sleeping",
            Some(_) => "loaded",
            None if self.is_loading => "loading",
            None => "unloaded",
        }
    }
}

#[derive(Default)]
pub struct Models {
    /// Those that were named come first, in their order. None is ever removed, so an index stays good.
    entries: Mutex<Vec<Entry>>,
    changed: Condvar,
    /// Without one, what has been added stays.
    pub(crate) library: OnceLock<Box<dyn Library>>,
    /// Loads and evictions happen one at a time, in the order that they were asked for.
    turn: Arc<tokio::sync::Mutex<()>>,
    reaper: OnceLock<()>,
}

/// Keeps a model in memory.
pub struct Lease {
    models: Arc<Models>,
    index: usize,
    pub service: Arc<Service>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        let entry = &mut self.models.lock()[self.index];
        (entry.leases, entry.last_used) = (entry.leases - 1, Instant::now());
        self.models.changed.notify_all();
    }
}

impl Models {
    fn lock(&self) -> MutexGuard<'_, Vec<Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// As they are now.
    pub(crate) fn entries(&self) -> Vec<Entry> {
        self.lock().clone()
    }

    /// Comes after the named models have been added.
    pub fn attach(&self, library: Box<dyn Library>) {
        self.library.get_or_init(|| library);
        self.share_caches(None);
    }

    /// A named model that loads when it is first asked for.
    pub fn add(&self, card: Arc<ModelCard>) {
        self.lock().push(Entry::new(card, true));
    }

    /// A named model that has been loaded.
    pub fn add_loaded(&self, service: Service, info: ModelInfo) {
        let mut entry = Entry::new(Arc::new(service.card(&info)), true);
        entry.hold(service, info);
        self.lock().push(entry);
    }

    fn lease_if_loaded(self: &Arc<Self>, entries: &mut [Entry], name: &str) -> Option<Lease> {
        let (index, entry) = entries.iter_mut().enumerate().find(|(_, entry)| entry.card.name == name)?;
        let service = entry.loaded.as_ref().filter(|_| !entry.is_leaving)?.service.clone();
        (entry.leases, entry.requests) = (entry.leases + 1, entry.requests + 1);
        Some(Lease { models: self.clone(), index, service })
    }

    /// Loads the model if need be, once others have made room.
    pub(crate) async fn lease(self: &Arc<Self>, card: Arc<ModelCard>) -> Result<Lease> {
        if let Some(lease) = self.lease_if_loaded(&mut self.lock(), &card.name) {
            return Ok(lease);
        }
        let (turn, models, wanted) = (self.turn.clone().lock_owned().await, self.clone(), Arc::new(()));
        // A load that has begun is finished even if its client leaves, so it takes the turn along.
        let waiter = Arc::downgrade(&wanted);
        let load = move || (models.load(card, &|| waiter.strong_count() > 0), turn).0;
        tokio::task::spawn_blocking(load).await.map_err(|_| ApiError::fault())?
    }

    fn load(self: &Arc<Self>, card: Arc<ModelCard>, is_wanted: &dyn Fn() -> bool) -> Result<Lease> {
        let name = &card.name.clone();
        if let Some(lease) = self.lease_if_loaded(&mut self.lock(), name) {
            return Ok(lease);
        }
        let failed = |cause| ApiError::internal(format!("{name} could not be loaded: {cause}"));
        let (memory, load) = self.library.get().ok_or_else(ApiError::fault)?.plan(name).map_err(failed)?;
        self.make_room(memory, is_wanted).ok_or_else(|| ApiError::busy("the request was given up"))?;
        let index = {
            let mut entries = self.lock();
            let index = entries.iter().position(|entry| entry.card.name == *name).unwrap_or(entries.len());
            if index == entries.len() {
                entries.push(Entry::new(card, false));
            }
            entries[index].is_loading = true;
            index
        };
        self.share_caches(Some(memory));
        let outcome = load();
        let mut entries = self.lock();
        entries[index].is_loading = false;
        let lease = outcome.map_err(failed).and_then(|(service, info)| {
            entries[index].hold(service, info);
            self.lease_if_loaded(&mut entries, name).ok_or_else(ApiError::fault)
        });
        drop(entries);
        self.share_caches(None);
        lease
    }

    /// Sets how long a loaded model stays after its last use. `None` is for as long as there is room.
    pub(crate) fn keep_alive(self: &Arc<Self>, name: &str, time: Option<Duration>) {
        let time = time.filter(|_| self.library.get().is_some());
        let mut entries = self.lock();
        let named = entries.iter_mut().filter(|entry| entry.card.name == name && entry.loaded.is_some());
        named.for_each(|entry| entry.keep_alive = time);
        self.changed.notify_all();
        if time.is_some() {
            let models = self.clone();
            let reaper = std::thread::Builder::new().name("dewar-keep-alive".into());
            self.reaper.get_or_init(|| _ = reaper.spawn(move || models.unload_as_they_expire()));
        }
    }

    /// Ends all requests, and returns once what they leave is on disk.
    pub(crate) fn stop(&self) {
        self.entries().iter().filter_map(|entry| entry.loaded.as_ref()).for_each(|loaded| loaded.service.engine.stop());
    }
}
