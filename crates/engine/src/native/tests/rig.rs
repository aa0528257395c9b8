use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use dewar_program::*;

use crate::cache::Cache;
use crate::disk::{Disk, DiskOptions};
use crate::native::IdleRelease;
use crate::native::scheduler::Scheduler;
use crate::native::sequence::Sequence;
use crate::{Capacity, Event, Request, Sink};

const VOCAB: usize = 64;
/// A token that makes all later logits NaN.
pub const POISON: u32 = VOCAB as u32;
pub const PAGE: usize = 8 * PAGE_TOKENS;
pub const SLOT: usize = 3 * PAGE;
/// A slot's first word is its state.
const WORD: usize = 8;

fn mix(state: u64, value: u64) -> u64 {
    (state ^ value).wrapping_add(0x9E37_79B9).wrapping_mul(0xBF58_476D_1CE4_E5B9).rotate_left(29)
}

fn logits(keys: impl Iterator<Item = u64>, state: u64) -> Vec<f32> {
    let mut poisoned = false;
    let sum = keys.inspect(|&key| poisoned |= key == 0).fold(state, mix);
    (0..VOCAB).map(|token| if poisoned { f32::NAN } else { (mix(sum, token as u64) >> 44) as f32 / 1e5 }).collect()
}

/// Like a real key, it depends on all that came before.
fn key(previous: u64, token: u32) -> u64 {
    if token == POISON { 0 } else { mix(previous, token.into()) }
}

/// The greedy reply, worked out without pages or slots.
pub fn plain_reply(prompt: &[u32], len: usize, recurrent: bool) -> Vec<u32> {
    let mut tokens = prompt.to_vec();
    for _ in 0..len {
        let keys = tokens.iter().scan(1, |last, &token| {
            *last = key(*last, token);
            Some(*last)
        });
        let state = tokens.iter().fold(0, |state, &token| if recurrent { mix(state, token.into()) } else { 0 });
        let logits = logits(keys, state);
        tokens.push((0..VOCAB).rev().max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as u32);
    }
    tokens.split_off(prompt.len())
}

#[derive(Default)]
pub struct World {
    pub memory: HashMap<StateId, Vec<u8>>,
    pub peak_bytes: usize,
    /// The lengths of each step's segments.
    pub steps: Vec<Vec<usize>>,
    pub elapsed: Duration,
    pub time_per_row: Duration,
    pub released: bool,
}

impl World {
    fn bytes(&mut self, id: StateId, slot: usize) -> &mut Vec<u8> {
        self.memory.entry(id).or_insert_with(|| vec![0; if matches!(id, StateId::Page(_)) { PAGE } else { slot }]);
        self.peak_bytes = self.peak_bytes.max(self.memory.values().map(Vec::len).sum());
        self.memory.get_mut(&id).unwrap()
    }

    fn word(&self, id: StateId, index: usize) -> u64 {
        self.memory[&id].as_chunks().0.get(index).map_or(0, |word| u64::from_le_bytes(*word))
    }
}

/// Its logits depend on every key in a sequence's pages and on its slot, so any mix-up changes the reply.
struct Hasher {
    world: Arc<Mutex<World>>,
    slot: usize,
    logits: Vec<f32>,
}

impl Executor for Hasher {
    fn run(&mut self, step: Step) -> Result<Logits<'_>, StepError> {
        let mut world = self.world.lock().unwrap();
        assert!(!world.released);
        world.steps.push(step.segments.iter().map(|segment| segment.tokens.len()).collect());
        world.elapsed = world.elapsed + world.time_per_row * step.tokens().count() as u32;
        self.logits.clear();
        for segment in step.segments {
            segment.fresh_state().for_each(|id| world.bytes(id, self.slot).fill(0));
            let (slot, page) =
                (StateId::Slot(segment.slot), |at: usize| StateId::Page(segment.pages[at / PAGE_TOKENS]));
            for (at, &token) in (segment.start..).zip(segment.tokens) {
                let previous = at.checked_sub(1).map_or(1, |at| world.word(page(at), at % PAGE_TOKENS));
                let place = at % PAGE_TOKENS * WORD;
                world.memory.get_mut(&page(at)).unwrap()[place..][..WORD]
                    .copy_from_slice(&key(previous, token).to_le_bytes());
                let mut state = 0;
                if self.slot > 0 {
                    state = mix(world.word(slot, 0), token.into());
                    world.memory.get_mut(&slot).unwrap()[..WORD].copy_from_slice(&state.to_le_bytes());
                }
                if segment.end() - at <= segment.outputs {
                    self.logits.extend(logits((0..=at).map(|at| world.word(page(at), at % PAGE_TOKENS)), state));
                }
            }
        }
        Ok(Logits { values: &self.logits, width: VOCAB, stride: VOCAB })
    }

    fn copy(&mut self, from: StateId, to: StateId) -> Result<(), StepError> {
        let source = self.export(from);
        self.import(&[to], &|_, bytes| bytes.copy_from_slice((*source).as_ref()))
    }

    fn discard(&mut self, id: StateId) {
        self.world.lock().unwrap().memory.remove(&id);
    }

    fn export(&self, id: StateId) -> Snapshot {
        Box::new(self.world.lock().unwrap().memory[&id].clone())
    }

    fn import(&mut self, ids: &[StateId], fill: &Fill) -> Result<(), StepError> {
        ids.iter().enumerate().for_each(|(index, &id)| fill(index, self.world.lock().unwrap().bytes(id, self.slot)));
        Ok(())
    }

    fn release_weights(&mut self) {
        self.world.lock().unwrap().released = true;
    }

    fn load_weights(&mut self, _: &Program) -> Result<(), StepError> {
        self.world.lock().unwrap().released = false;
        Ok(())
    }
}

/// A client. Dropping it cancels its request.
pub struct Client {
    pub request: Request,
    events: Arc<Mutex<Vec<Event>>>,
}

impl Sink for Arc<Mutex<Vec<Event>>> {
    fn send(&mut self, event: Event) {
        self.lock().unwrap().push(event);
    }

    fn is_closed(&self) -> bool {
        Arc::strong_count(self) == 1
    }
}

impl Client {
    fn find<T>(&self, pick: impl FnMut(&Event) -> Option<T>) -> Vec<T> {
        self.events.lock().unwrap().iter().filter_map(pick).collect()
    }

    pub fn reply(&self) -> Vec<u32> {
        self.find(|event| if let Event::Token { id, .. } = event { Some(*id) } else { None })
    }

    /// The prompt and the reply.
    pub fn history(&self) -> Vec<u32> {
        [self.request.prompt.clone(), self.reply()].concat()
    }

    pub fn cached(&self) -> usize {
        self.find(|event| if let Event::Prefilled { cached, .. } = event { Some(*cached) } else { None })[0]
    }

    pub fn scored(&self) -> usize {
        self.find(|event| if let Event::Prefilled { scores, .. } = event { Some(scores.len()) } else { None })[0]
    }

    pub fn failure(&self) -> Option<String> {
        self.find(|event| if let Event::Failed(failure) = event { Some(failure.to_string()) } else { None }).pop()
    }

    pub fn is_done(&self) -> bool {
        matches!(self.events.lock().unwrap().last(), Some(Event::Finished(_) | Event::Failed(_)))
    }
}

pub struct Setup {
    pub recurrent: bool,
    pub budget: usize,
    pub rows: usize,
    pub disk: Option<DiskOptions>,
    pub idle_release: Option<IdleRelease>,
}

impl Setup {
    pub fn new(recurrent: bool) -> Self {
        Self { recurrent, budget: usize::MAX / 2, rows: 256, disk: None, idle_release: None }
    }

    pub fn start(self) -> Rig {
        let Self { recurrent, budget, rows, disk, idle_release } = self;
        let (world, slot, began) = (Arc::<Mutex<World>>::default(), if recurrent { SLOT } else { 0 }, Instant::now());
        let executor = Box::new(Hasher { world: world.clone(), slot, logits: Vec::new() });
        let footprint = Footprint { weights: 0, scratch: 0, page: PAGE, slot };
        let cache = Cache::new(executor, footprint, budget, disk.map(|options| Disk::start(options).unwrap()));
        let time = world.clone();
        let scheduler =
            Scheduler::new(cache, rows, idle_release, Box::new(move || began + time.lock().unwrap().elapsed));
        Rig { scheduler, world, recurrent }
    }
}

pub fn disk_options(folder: &Path) -> DiskOptions {
    let (model, arithmetic) = ("hasher".into(), "test 1".into());
    DiskOptions { folder: folder.join("cache"), quota: 1 << 30, model, fingerprint: [7; 32], arithmetic, warn: |_| {} }
}

pub struct Rig {
    pub scheduler: Scheduler,
    world: Arc<Mutex<World>>,
    pub recurrent: bool,
}

impl Rig {
    pub fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock().unwrap()
    }

    pub fn rows_run(&self) -> usize {
        self.world().steps.iter().flatten().sum()
    }

    pub fn submit(&mut self, request: Request) -> Client {
        let (events, capacity) =
            (Arc::default(), Capacity { vocab_size: VOCAB, context: 1 << 20, recurrent: self.recurrent });
        self.scheduler.submit(Sequence::new(request.clone(), Box::new(Arc::clone(&events)), capacity));
        Client { request, events }
    }

    pub fn turns(&mut self, count: usize) {
        for _ in 0..count {
            self.scheduler.turn();
            self.scheduler.cache.write_some();
        }
    }

    /// Turns until the client is done, and checks its reply.
    #[track_caller]
    pub fn finish(&mut self, client: &Client) {
        for _ in 0..100_000 {
            if client.is_done() {
                break;
            }
            self.turns(1);
        }
        assert_eq!(client.reply(), plain_reply(&client.request.prompt, client.request.max_tokens, self.recurrent));
    }

    #[track_caller]
    pub fn ask(&mut self, request: Request) -> Client {
        let client = self.submit(request);
        self.finish(&client);
        client
    }

    /// As SIGTERM does.
    pub fn stop(mut self) {
        self.scheduler.stop();
        while !self.scheduler.cache.is_flushed() {
            std::thread::yield_now();
        }
    }
}

/// Texts with different seeds differ from their first token.
pub fn text(seed: u64, len: usize) -> Vec<u32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|at| if at == 0 { seed as u32 % POISON } else { rng.u32(..POISON) }).collect()
}

pub fn request(parts: &[&[u32]], max_tokens: usize) -> Request {
    Request { prompt: parts.concat(), max_tokens, ..Request::default() }
}
