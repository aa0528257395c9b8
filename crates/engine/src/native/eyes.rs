//! Encodes images on a thread of its own, so that replies go on meanwhile, and remembers the latest.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak, mpsc};

use dewar_program::{Encoder, Image};

use super::batch::LANES;
use crate::Failure;
use crate::key::Key;

/// The rows that are remembered take as much room as this many of the largest image's.
pub const REMEMBERED_IMAGES: usize = LANES;

pub struct Vision {
    /// Called at first use, and after a release.
    pub load: Box<dyn FnMut() -> Result<Encoder, String> + Send>,
    pub largest_rows: usize,
}

/// An answer to come. Dropping it withdraws the question.
pub type Pending<T> = Arc<OnceLock<Result<T, Failure>>>;
type Asker<T> = Weak<OnceLock<Result<T, Failure>>>;

enum Task {
    Identify(Asker<[u8; 32]>),
    Encode(Key, Arc<Image>, Asker<Arc<[f32]>>),
    Release,
}

#[derive(Default)]
struct Shared {
    identity: OnceLock<[u8; 32]>,
    encoded: AtomicUsize,
}

pub struct Eyes {
    tasks: mpsc::Sender<Task>,
    shared: Arc<Shared>,
}

impl Eyes {
    pub fn start(vision: Vision) -> std::io::Result<Self> {
        let ((tasks, inbox), shared) = (mpsc::channel(), Arc::<Shared>::default());
        let mut worker = Worker { vision, encoder: None, remembered: VecDeque::new(), shared: shared.clone() };
        let work = move || inbox.into_iter().for_each(|task| worker.carry_out(task));
        std::thread::Builder::new().name("dewar-vision".into()).spawn(work)?;
        Ok(Self { tasks, shared })
    }

    fn ask<T>(&self, task: impl FnOnce(Asker<T>) -> Task) -> Pending<T> {
        let pending = Pending::default();
        if self.tasks.send(task(Arc::downgrade(&pending))).is_err() {
            pending.get_or_init(|| Err(Failure::Stopped));
        }
        pending
    }

    pub fn identity(&self) -> Pending<[u8; 32]> {
        self.shared.identity.get().map_or_else(|| self.ask(Task::Identify), |&known| Arc::new(Ok(known).into()))
    }

    /// Requests with different roots share nothing.
    pub fn encode(&self, root: Key, image: Arc<Image>) -> Pending<Arc<[f32]>> {
        self.ask(|asker| Task::Encode(root, image, asker))
    }

    pub fn release(&self) {
        let _ = self.tasks.send(Task::Release);
    }

    pub fn encoded(&self) -> usize {
        self.shared.encoded.load(Ordering::Relaxed)
    }
}

/// A root, and an image's digest.
type Name = (Key, [u8; 32]);

struct Worker {
    vision: Vision,
    encoder: Option<Encoder>,
    /// The latest first.
    remembered: VecDeque<(Name, Arc<[f32]>)>,
    shared: Arc<Shared>,
}

impl Worker {
    fn carry_out(&mut self, task: Task) {
        match task {
            Task::Identify(asker) => self.answer(&asker, |this| this.encoder().map(|encoder| Some(encoder.identity))),
            Task::Encode(root, image, asker) => {
                self.answer(&asker, |this| this.rows(root, &image, &|| asker.strong_count() > 0));
            }
            Task::Release => self.encoder = None,
        }
    }

    fn answer<T>(&mut self, asker: &Asker<T>, work: impl FnOnce(&mut Self) -> Result<Option<T>, Failure>) {
        if asker.strong_count() == 0 {
            return;
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| work(self))).unwrap_or(Err(Failure::Restarted));
        self.encoder.take_if(|_| outcome.is_err());
        if let Some((outcome, pending)) = outcome.transpose().zip(asker.upgrade()) {
            pending.get_or_init(|| outcome);
        }
    }

    fn encoder(&mut self) -> Result<&mut Encoder, Failure> {
        let encoder = self.encoder.take().map_or_else(&mut self.vision.load, Ok).map_err(Failure::Tower)?;
        if *self.shared.identity.get_or_init(|| encoder.identity) != encoder.identity {
            return Err(Failure::Tower("its files have changed; restart the server".into()));
        }
        Ok(self.encoder.insert(encoder))
    }

    fn rows(&mut self, root: Key, image: &Image, is_wanted: &dyn Fn() -> bool) -> Result<Option<Arc<[f32]>>, Failure> {
        let name = (root, image.digest);
        let known = self.remembered.iter().position(|(known, _)| *known == name);
        let rows: Arc<[f32]> = match known.and_then(|index| self.remembered.remove(index)) {
            Some((_, rows)) => rows,
            None => {
                let Some(rows) = self.encoder()?.encode(image, is_wanted)? else { return Ok(None) };
                self.shared.encoded.fetch_add(1, Ordering::Relaxed);
                rows.into()
            }
        };
        self.remembered.push_front((name, rows.clone()));
        let mut room = Some(REMEMBERED_IMAGES * self.vision.largest_rows);
        self.remembered.retain(|(_, rows)| {
            room = room.and_then(|room| room.checked_sub(size_of_val(&**rows)));
            room.is_some()
        });
        Ok(Some(rows))
    }
}
