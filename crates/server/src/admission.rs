//! Admission control: receives a request's body, takes a place in the bounded queue, parses the body off the
//! connection thread, and leases the model that it asks for.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::extract::{FromRequest, Request};
use serde_json::{Map, Value};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use crate::body::Body;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::models::Lease;
use crate::request_log::RequestLog;
use crate::{App, Service, paths};

pub struct ApiRequest {
    app: Arc<App>,
    body: Body,
    log: Arc<RequestLog>,
    route: &'static str,
}

/// A request whose body has been parsed.
pub struct Parsed {
    pub app: Arc<App>,
    pub values: Map<String, Value>,
    log: Arc<RequestLog>,
    route: &'static str,
    size_class: usize,
    deadline: Option<Instant>,
    queue_permit: Option<OwnedSemaphorePermit>,
    _charge: OwnedSemaphorePermit,
}

/// What a request holds while an engine works for it.
pub struct Place {
    _queue_permit: Option<OwnedSemaphorePermit>,
    _lease: Lease,
}

/// A request's right to use the engine. Its place in the queue is free again once every copy is dropped.
#[derive(Clone)]
pub struct AdmissionPermit {
    pub service: Arc<Service>,
    pub log: Arc<RequestLog>,
    pub deadline: Option<Instant>,
    pub place: Arc<Place>,
    /// A unique id, under which the scheduler groups this request's sequences.
    pub group: u64,
}

impl AdmissionPermit {
    pub fn within(&self, limit: Option<Duration>) -> Self {
        let own = limit.and_then(|limit| Instant::now().checked_add(limit));
        Self { deadline: [self.deadline, own].into_iter().flatten().min(), ..self.clone() }
    }
}

/// The outcome of `work`, unless the deadline comes first.
pub async fn in_time<T>(deadline: Option<Instant>, work: impl Future<Output = T>) -> Result<T> {
    match deadline {
        Some(deadline) if Instant::now() >= deadline => Err(ApiError::timed_out()),
        Some(deadline) => tokio::time::timeout_at(deadline, work).await.map_err(|_| ApiError::timed_out()),
        None => Ok(work.await),
    }
}

impl FromRequest<Arc<App>> for ApiRequest {
    type Rejection = ApiError;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self> {
        app.takes_work()?;
        let route = paths::pattern(request.uri().path());
        // A request from within the process has passed no middleware.
        let log = request.extensions().get().cloned();
        let log = log.unwrap_or_else(|| RequestLog::new(&app.metrics, request.method(), "internal"));
        Ok(Self { body: Body::receive(request, &app.body_budget).await?, app: app.clone(), log, route })
    }
}

impl ApiRequest {
    /// Admits a request that needs the engine.
    pub async fn start<T: Send + 'static>(self, read: fn(&AdmissionPermit, &Fields) -> Result<T>) -> Result<T> {
        self.admit().await?.start(read).await
    }

    /// Answers a request that needs no engine, and so no place in the queue.
    pub async fn answer<T: Send + 'static>(self, read: fn(&Service, &Fields) -> Result<T>) -> Result<T> {
        self.parse().await?.start(move |permit, fields| read(&permit.service, fields)).await
    }

    /// The body is whole by now, so a slow upload holds no place in the queue.
    pub async fn admit(self) -> Result<Parsed> {
        self.app.takes_work()?;
        let (queue_permit, limit) = (Some(self.app.join_queue()?), self.app.config.request_timeout);
        let deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
        Ok(Parsed { queue_permit, deadline, ..in_time(deadline, self.parse()).await?? })
    }

    pub async fn parse(self) -> Result<Parsed> {
        let Self { app, body, log, route } = self;
        let size_class = body.size_class();
        let (values, _charge) = app.prepare(size_class, move || body.parse()).await?;
        Ok(Parsed { app, values, log, route, size_class, deadline: None, queue_permit: None, _charge })
    }
}

impl Parsed {
    /// Runs `read` once the model is in memory.
    pub async fn start<T: Send + 'static>(
        self,
        read: impl FnOnce(&AdmissionPermit, &Fields) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let Self { app, values, log, route, size_class, deadline, queue_permit, _charge: charge } = self;
        let wanted = paths::wanted(route, &Fields::root(&values))?;
        let work = async {
            let lease = app.models.lease(app.models.choose(&wanted).await?).await?;
            let (service, group) = (lease.service.clone(), app.next_group.fetch_add(1, Ordering::Relaxed));
            service.ready()?;
            let place = Arc::new(Place { _queue_permit: queue_permit, _lease: lease });
            let permit = AdmissionPermit { service, log, deadline, place, group };
            app.prepare(size_class, move || (read(&permit, &Fields::root(&values)), charge).0).await
        };
        in_time(deadline, work).await?
    }
}
