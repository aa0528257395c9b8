//! The vision encoder worker and its LRU encoder cache. It has a thread of its own, so decoding goes on while an image
//! is encoded.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak, mpsc};

use dewar_program::{Encoder, Image, ImageStyle};

use super::batch::MAX_NUM_SEQS;
use crate::Failure;
use crate::key::Key;

/// The encoder cache holds as many bytes as the embeddings of this many images of the largest size.
pub const ENCODER_CACHE_IMAGES: usize = MAX_NUM_SEQS;

pub struct Vision {
    /// Loads the encoder. It is called at first use, and again after an idle release.
    pub load: Box<dyn FnMut() -> Result<Encoder, String> + Send>,
    /// The bytes of the largest image's embeddings.
    pub largest_rows: usize,
    pub style: ImageStyle,
}

/// A result that the worker will fill in. Dropping it cancels the task.
pub type Pending<T> = Arc<OnceLock<Result<T, Failure>>>;
type Requester<T> = Weak<OnceLock<Result<T, Failure>>>;

enum Task {
    Identify(Requester<[u8; 32]>),
    Encode(Key, Arc<Image>, Requester<Arc<[f32]>>),
    Release,
}

#[derive(Default)]
struct Shared {
    identity: OnceLock<[u8; 32]>,
    encoded: AtomicUsize,
}

pub struct VisionWorker {
    pub style: ImageStyle,
    tasks: mpsc::Sender<Task>,
    shared: Arc<Shared>,
}

impl VisionWorker {
    pub fn start(vision: Vision) -> std::io::Result<Self> {
        let ((tasks, inbox), shared) = (mpsc::channel(), Arc::<Shared>::default());
        let style = vision.style;
        let mut worker =
            EncoderThread { vision, encoder: None, encoder_cache: VecDeque::new(), shared: shared.clone() };
        let work = move || inbox.into_iter().for_each(|task| worker.run(task));
        std::thread::Builder::new().name("dewar-vision".into()).spawn(work)?;
        Ok(Self { style, tasks, shared })
    }

    fn ask<T>(&self, task: impl FnOnce(Requester<T>) -> Task) -> Pending<T> {
        let pending = Pending::default();
        if self.tasks.send(task(Arc::downgrade(&pending))).is_err() {
            pending.get_or_init(|| Err(Failure::Stopped));
        }
        pending
    }

    pub fn identity(&self) -> Pending<[u8; 32]> {
        self.shared.identity.get().map_or_else(|| self.ask(Task::Identify), |&known| Arc::new(Ok(known).into()))
    }

    /// Requests with different salt hashes share no entry of the encoder cache.
    pub fn encode(&self, salt_hash: Key, image: Arc<Image>) -> Pending<Arc<[f32]>> {
        self.ask(|requester| Task::Encode(salt_hash, image, requester))
    }

    pub fn release(&self) {
        let _ = self.tasks.send(Task::Release);
    }

    pub fn encoded(&self) -> usize {
        self.shared.encoded.load(Ordering::Relaxed)
    }
}

/// A salt hash, and an image's digest.
type EncoderCacheKey = (Key, [u8; 32]);

struct EncoderThread {
    vision: Vision,
    encoder: Option<Encoder>,
    /// Image embeddings, most recently used first.
    encoder_cache: VecDeque<(EncoderCacheKey, Arc<[f32]>)>,
    shared: Arc<Shared>,
}

impl EncoderThread {
    fn run(&mut self, task: Task) {
        match task {
            Task::Identify(requester) => {
                self.answer(&requester, |this| this.encoder().map(|encoder| Some(encoder.identity)))
            }
            Task::Encode(salt_hash, image, requester) => {
                self.answer(&requester, |this| this.rows(salt_hash, &image, &|| requester.strong_count() > 0));
            }
            Task::Release => self.encoder = None,
        }
    }

    fn answer<T>(&mut self, requester: &Requester<T>, work: impl FnOnce(&mut Self) -> Result<Option<T>, Failure>) {
        if requester.strong_count() == 0 {
            return;
        }
        let outcome = catch_unwind(AssertUnwindSafe(|| work(self))).unwrap_or(Err(Failure::Restarted));
        self.encoder.take_if(|_| outcome.is_err());
        if let Some((outcome, pending)) = outcome.transpose().zip(requester.upgrade()) {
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

    fn rows(
        &mut self,
        salt_hash: Key,
        image: &Image,
        is_wanted: &dyn Fn() -> bool,
    ) -> Result<Option<Arc<[f32]>>, Failure> {
        let key = (salt_hash, image.digest);
        let known = self.encoder_cache.iter().position(|(known, _)| *known == key);
        let rows: Arc<[f32]> = match known.and_then(|index| self.encoder_cache.remove(index)) {
            Some((_, rows)) => rows,
            None => {
                let Some(rows) = self.encoder()?.encode(image, is_wanted)? else { return Ok(None) };
                self.shared.encoded.fetch_add(1, Ordering::Relaxed);
                rows.into()
            }
        };
        self.encoder_cache.push_front((key, rows.clone()));
        let mut room = Some(ENCODER_CACHE_IMAGES * self.vision.largest_rows);
        self.encoder_cache.retain(|(_, rows)| {
            room = room.and_then(|room| room.checked_sub(size_of_val(&**rows)));
            room.is_some()
        });
        Ok(Some(rows))
    }
}
