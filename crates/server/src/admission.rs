//! Admission control: receives a request's body, takes a place in the bounded queue, and parses the body off the
//! connection thread.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::extract::{FromRequest, Request};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use crate::body::Body;
use crate::error::{ApiError, Result};
use crate::fields::Fields;
use crate::request_log::RequestLog;
use crate::{App, Service};

pub struct ApiRequest {
    app: Arc<App>,
    body: Body,
    log: Arc<RequestLog>,
}

/// A request's right to use the engine. Its place in the queue is free again once every copy is dropped.
#[derive(Clone)]
pub struct AdmissionPermit {
    pub service: Arc<Service>,
    pub log: Arc<RequestLog>,
    pub deadline: Option<Instant>,
    pub queue_permit: Arc<OwnedSemaphorePermit>,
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
        app.ready()?;
        // A request from within the process has passed no middleware.
        let log = request.extensions().get().cloned();
        let log = log.unwrap_or_else(|| RequestLog::new(&app.metrics, request.method(), "internal"));
        Ok(Self { body: Body::receive(request, &app.body_budget).await?, app: app.clone(), log })
    }
}

impl ApiRequest {
    /// Admits a request that needs the engine. The body is whole by now, so a slow upload holds no place in the queue.
    pub async fn start<T: Send + 'static>(self, read: fn(&AdmissionPermit, &Fields) -> Result<T>) -> Result<T> {
        let app = &self.app;
        let (service, queue_permit) = (app.ready()?, Arc::new(app.join_queue()?));
        let group = app.next_group.fetch_add(1, Ordering::Relaxed);
        let permit = AdmissionPermit { service, log: self.log.clone(), deadline: None, queue_permit, group }
            .within(app.config.request_timeout);
        in_time(permit.deadline, self.prepare(move |fields| read(&permit, fields))).await?
    }

    /// Answers a request that needs no engine, and so no place in the queue.
    pub async fn answer<T: Send + 'static>(self, read: fn(&Service, &Fields) -> Result<T>) -> Result<T> {
        let service = self.app.ready()?;
        self.prepare(move |fields| read(&service, fields)).await
    }

    async fn prepare<T: Send + 'static>(self, read: impl FnOnce(&Fields) -> Result<T> + Send + 'static) -> Result<T> {
        let work = move |body: Body| {
            let (values, _charge) = body.parse()?;
            read(&Fields::root(&values))
        };
        self.app.prepare(self.body, work).await
    }
}
