//! Failover: an engine that can be replaced, once, when its device fails.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dewar_engine::{Engine, EngineStats, Event, Failure, ModelLimits, Request, Sink, ValidationError};

/// Starts the engine that takes over, after being told why. `None` if it could not.
pub type Replace = Box<dyn FnOnce(String) -> Option<Box<dyn Engine>> + Send>;

/// Says why the first engine's device can serve no more.
pub type FaultCheck = Box<dyn Fn() -> Option<String> + Send>;

struct Inner {
    /// `None` while it is being replaced, and if that failed.
    engine: Option<Arc<dyn Engine>>,
    limits: ModelLimits,
    watched: Option<(FaultCheck, Option<Replace>)>,
    /// `Some` while the engine is being replaced.
    waiting: Option<Vec<(Request, Box<dyn Sink>)>>,
}

pub struct Failover(Arc<Mutex<Inner>>);

fn lock(inner: &Mutex<Inner>) -> MutexGuard<'_, Inner> {
    inner.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Failover {
    /// Without a replacement, a fault only shows as an engine that has stopped.
    pub fn new(engine: Box<dyn Engine>, fault: FaultCheck, replace: Option<Replace>) -> Self {
        let (limits, watched) = (engine.limits(), Some((fault, replace)));
        Self(Arc::new(Mutex::new(Inner { engine: Some(engine.into()), limits, watched, waiting: None })))
    }

    /// Loading takes long, so it happens on a thread of its own while requests wait.
    fn checked(&self) -> MutexGuard<'_, Inner> {
        let mut inner = lock(&self.0);
        let Some((fault, replace @ Some(_))) = &mut inner.watched else { return inner };
        let Some((why, replace)) = fault().and_then(|why| Some((why, replace.take()?))) else { return inner };
        let (failed, shared) = (inner.engine.take(), self.0.clone());
        (inner.watched, inner.waiting) = (None, Some(Vec::new()));
        let thread = std::thread::Builder::new().name("dewar-failover".into()).spawn(move || {
            let take_over = || {
                failed.into_iter().for_each(|engine| engine.stop());
                replace(why)
            };
            let engine = catch_unwind(AssertUnwindSafe(take_over)).unwrap_or(None).map(Arc::<dyn Engine>::from);
            let mut inner = lock(&shared);
            // The server may have been stopped meanwhile.
            let Some(waiting) = inner.waiting.take() else { return };
            for (request, mut sink) in waiting {
                match engine.as_ref().filter(|engine| engine.limits().check(&request).is_ok()) {
                    Some(engine) => _ = engine.submit(request, sink),
                    None => sink.send(Event::Failed(Failure::Stopped)),
                }
            }
            inner.limits = engine.as_ref().map_or(inner.limits, |engine| engine.limits());
            inner.engine = engine;
        });
        inner.waiting.take_if(|_| thread.is_err());
        inner
    }
}

impl Engine for Failover {
    fn limits(&self) -> ModelLimits {
        lock(&self.0).limits
    }

    fn stats(&self) -> EngineStats {
        let inner = self.checked();
        let is_lost = inner.watched.as_ref().is_some_and(|(fault, replace)| replace.is_none() && fault().is_some());
        match (inner.engine.as_ref().map(|engine| engine.stats()), &inner.waiting) {
            (Some(stats), _) => EngineStats { has_stopped: stats.has_stopped || is_lost, ..stats },
            (None, Some(waiting)) => EngineStats { waiting: waiting.len(), ..EngineStats::default() },
            (None, None) => EngineStats { has_stopped: true, ..EngineStats::default() },
        }
    }

    fn submit(&self, request: Request, mut sink: Box<dyn Sink>) -> Result<(), ValidationError> {
        let Inner { engine, limits, waiting, .. } = &mut *self.checked();
        limits.check(&request)?;
        match (engine, waiting) {
            (Some(engine), _) => return engine.submit(request, sink),
            (None, Some(waiting)) => waiting.push((request, sink)),
            (None, None) => sink.send(Event::Failed(Failure::Stopped)),
        }
        Ok(())
    }

    fn limit_cache(&self, bytes: usize) {
        // The budget is of the first device's memory.
        let inner = lock(&self.0);
        let engine = inner.engine.clone().filter(|_| inner.watched.is_some());
        drop(inner);
        engine.into_iter().for_each(|engine| engine.limit_cache(bytes));
    }

    fn stop(&self) {
        let mut inner = lock(&self.0);
        let (engine, waiting) = (inner.engine.clone(), inner.waiting.take());
        inner.watched = None;
        drop(inner);
        waiting.into_iter().flatten().for_each(|(_, mut sink)| sink.send(Event::Failed(Failure::Stopped)));
        engine.into_iter().for_each(|engine| engine.stop());
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::sync::mpsc;

    use dewar_engine::events;

    use super::*;

    /// Fails each request with its own name.
    struct Named(&'static str, usize);

    impl Engine for Named {
        fn limits(&self) -> ModelLimits {
            ModelLimits { vocab_size: 10, context: self.1, needs_checkpoints: false }
        }

        fn stats(&self) -> EngineStats {
            EngineStats::default()
        }

        fn submit(&self, _: Request, mut sink: Box<dyn Sink>) -> Result<(), ValidationError> {
            sink.send(Event::Failed(Failure::Reload(self.0.into())));
            Ok(())
        }

        fn stop(&self) {}
    }

    fn start(replace: Option<Replace>) -> (Failover, Arc<AtomicBool>) {
        let (is_lost, seen) = [Arc::new(AtomicBool::new(false))].map(|flag| (flag.clone(), flag))[0].clone();
        let fault = move || seen.load(Ordering::Relaxed).then(|| "lost".into());
        (Failover::new(Box::new(Named("first", 100)), Box::new(fault), replace), is_lost)
    }

    fn ask(engine: &Failover, len: usize) -> impl FnOnce() -> &'static str + use<> {
        let mut events = events(engine, Request { prompt: vec![1; len], ..Request::default() }).unwrap();
        move || match events.next() {
            Some(Event::Failed(Failure::Reload(name))) => name.leak(),
            Some(Event::Failed(Failure::Stopped)) => "nobody",
            _ => panic!("no engine says that"),
        }
    }

    #[test]
    fn requests_wait_for_the_replacement_and_those_too_long_for_it_fail() {
        let (go_on, go_ahead) = mpsc::channel::<()>();
        let (engine, is_lost) = start(Some(Box::new(move |why| {
            assert!(why == "lost" && go_ahead.recv().is_err());
            Some(Box::new(Named("second", 50)))
        })));
        assert_eq!(ask(&engine, 5)(), "first");
        is_lost.store(true, Ordering::Relaxed);
        let (short, long) = (ask(&engine, 5), ask(&engine, 70));
        assert_eq!((engine.stats().waiting, engine.stats().has_stopped), (2, false));
        drop(go_on);
        assert_eq!([short(), long(), ask(&engine, 5)()], ["second", "nobody", "second"]);
        assert_eq!((engine.limits().context, engine.stats().has_stopped), (50, false));
    }

    #[test]
    fn with_nothing_to_take_over_the_engine_counts_as_stopped() {
        let [fails, panics]: [Replace; 2] = [Box::new(|_| None), Box::new(|_| panic!("a fault in taking over"))];
        for (replace, answerer) in [(None, "first"), (Some(fails), "nobody"), (Some(panics), "nobody")] {
            let (engine, is_lost) = start(replace);
            assert!(!engine.stats().has_stopped);
            is_lost.store(true, Ordering::Relaxed);
            assert_eq!((ask(&engine, 5)(), engine.stats().has_stopped), (answerer, true));
        }
    }
}
