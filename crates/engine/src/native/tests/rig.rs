use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use dewar_program::*;

use crate::cache::KvCache;
use crate::disk::{Disk, DiskOptions};
use crate::draft::{DraftToken, Drafter, Drafting, Reply};
use crate::native::IdleRelease;
use crate::native::scheduler::Scheduler;
use crate::native::sequence::Sequence;
use crate::{DraftCounts, Event, ModelLimits, Request, Sink};

pub const VOCAB: usize = 64;
/// A token that makes all later logits NaN.
pub const POISON: u32 = VOCAB as u32;
pub const PAGE: usize = 8 * PAGE_TOKENS;
pub const SLOT: usize = 3 * PAGE;
pub const WINDOW_PAGE: usize = 2 * PAGE;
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
    pub time_per_step: Duration,
    pub time_per_row: Duration,
    /// A drafter's pass gives the model's own logits, times this.
    pub pass_factor: f32,
    pub time_per_pass: Duration,
    pub passes: usize,
    pub released: bool,
    /// Window pages repeat the keys of this many tokens, and a step checks them.
    window: usize,
    /// The next step panics, once it has written its state.
    pub has_fault: bool,
}

impl World {
    fn bytes(&mut self, id: StateId, slot: usize) -> &mut Vec<u8> {
        self.memory.entry(id).or_insert_with(|| vec![0; [PAGE, slot, WINDOW_PAGE][id.locate().0]]);
        self.peak_bytes = self.peak_bytes.max(self.memory.values().map(Vec::len).sum());
        self.memory.get_mut(&id).unwrap()
    }

    /// All keys, and the state, after these rows of a segment.
    fn read(&self, segment: &Segment, rows: &[usize], recurrent: bool) -> (Vec<u64>, u64) {
        let words = |id| self.memory[&id].as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        let pages = &segment.pages[..segment.start.div_ceil(PAGE_TOKENS)];
        let mut keys: Vec<u64> =
            pages.iter().flat_map(|&page| words(StateId::Page(page))).take(segment.start).collect();
        let in_window = |at: usize| words(segment.page_at(WINDOW_PAGES, at)).nth(at % PAGE_TOKENS).unwrap();
        assert!((segment.start.saturating_sub(self.window)..segment.start).all(|at| in_window(at) == keys[at]));
        let mut state =
            if recurrent && segment.start > 0 { words(StateId::Slot(segment.slot)).next().unwrap() } else { 0 };
        for &row in rows {
            keys.push(key(keys.last().copied().unwrap_or(1), segment.tokens[row]));
            state = if recurrent { mix(state, segment.tokens[row].into()) } else { 0 };
        }
        (keys, state)
    }

    fn write(&mut self, chain: &Segment, slot: usize) {
        let (keys, state) = self.read(chain, &chain.path(chain.tokens.len() - 1), slot > 0);
        chain.fresh_state().for_each(|id| self.bytes(id, slot).fill(0));
        let kinds = if self.window > 0 { &[PAGES, WINDOW_PAGES][..] } else { &[PAGES] };
        let mut put = |id, index: usize, word: u64| {
            self.memory.get_mut(&id).unwrap()[index * WORD..][..WORD].copy_from_slice(&word.to_le_bytes())
        };
        for &kind in kinds {
            (chain.start..chain.end()).for_each(|at| put(chain.page_at(kind, at), at % PAGE_TOKENS, keys[at]));
        }
        if slot > 0 {
            put(StateId::Slot(chain.slot), 0, state);
        }
    }
}

/// Knows the right reply, and spoils each token of its three runs by chance.
pub struct Scripted {
    pub recurrent: bool,
    pub accuracy: f64,
    /// The acceptance probability that it claims, if not the true one.
    pub claimed: Option<f64>,
    pub rng: fastrand::Rng,
}

impl Drafter for Scripted {
    fn propose(&mut self, reply: Reply, depth: usize) -> Vec<Vec<DraftToken>> {
        let (right, chance) = (plain_reply(reply.tokens, depth, self.recurrent), self.claimed.unwrap_or(self.accuracy));
        let mut spoil = |&token: &u32| {
            let error = if self.rng.f64() < self.accuracy { 0 } else { self.rng.u32(1..POISON) };
            DraftToken { token: (token + error) % POISON, chance }
        };
        (0..3).map(|_| right.iter().map(&mut spoil).collect()).collect()
    }

    fn finish(&mut self, _: Reply) {}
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
        world.elapsed = world.elapsed + world.time_per_step + world.time_per_row * step.tokens().count() as u32;
        self.logits.clear();
        for segment in step.segments {
            for row in segment.tokens.len() - segment.outputs..segment.tokens.len() {
                let (keys, state) = world.read(segment, &segment.path(row), self.slot > 0);
                self.logits.extend(logits(keys.into_iter(), state));
            }
            if segment.parents.is_none() {
                world.write(segment, self.slot);
            }
        }
        if std::mem::take(&mut world.has_fault) {
            drop(world);
            panic!("a fault");
        }
        Ok(Logits { values: &self.logits, width: VOCAB, stride: VOCAB })
    }

    fn commit(&mut self, step: Step, last_accepted: &[usize]) -> Result<(), StepError> {
        let mut world = self.world.lock().unwrap();
        step.with_accepted(last_accepted, |chains| {
            chains.segments.iter().for_each(|chain| world.write(chain, self.slot))
        });
        Ok(())
    }

    fn run_pass(&mut self, _: usize, step: Step) -> Result<Logits<'_>, StepError> {
        let mut world = self.world.lock().unwrap();
        (world.elapsed, world.passes) = (world.elapsed + world.time_per_pass, world.passes + 1);
        self.logits.clear();
        for segment in step.segments {
            let (keys, state) = world.read(segment, &segment.path(segment.tokens.len() - 1), self.slot > 0);
            let mut row = logits(keys.into_iter(), state);
            row.iter_mut().for_each(|logit| *logit *= world.pass_factor);
            self.logits.extend(row);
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

    pub fn drafts(&self) -> DraftCounts {
        self.find(|event| if let Event::Token { drafts, .. } = event { Some(*drafts) } else { None }).pop().unwrap()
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
    /// Zero for no sliding window.
    pub window: usize,
    pub budget: usize,
    pub rows: usize,
    pub drafting: Drafting,
    pub disk: Option<DiskOptions>,
    pub idle_release: Option<IdleRelease>,
}

impl Setup {
    pub fn new(recurrent: bool) -> Self {
        Self {
            recurrent,
            window: 0,
            budget: usize::MAX / 2,
            rows: 256,
            drafting: Drafting::default(),
            disk: None,
            idle_release: None,
        }
    }

    pub fn footprint(&self) -> Footprint {
        let &Self { recurrent, window, rows, .. } = self;
        let [slot, window_page] = [usize::from(recurrent) * SLOT, window.min(1) * WINDOW_PAGE];
        Footprint { weights: 0, scratch: 0, page: PAGE, slot, window_page, window, rows }
    }

    pub fn start(self) -> Rig {
        let footprint @ Footprint { slot, .. } = self.footprint();
        let Self { recurrent, window, budget, rows, drafting, disk, idle_release } = self;
        let (world, began) = (Arc::new(Mutex::new(World { window, ..World::default() })), Instant::now());
        let executor = Box::new(Hasher { world: world.clone(), slot, logits: Vec::new() });
        let cache = KvCache::new(executor, footprint, budget, disk.map(|options| Disk::start(options).unwrap()));
        let time = world.clone();
        let scheduler = Scheduler::new(
            cache,
            [0, rows],
            drafting,
            idle_release,
            Box::new(move || began + time.lock().unwrap().elapsed),
        );
        Rig { scheduler, world, footprint, recurrent }
    }
}

pub fn disk_options(folder: &Path) -> DiskOptions {
    let (model, numerics_version) = ("hasher".into(), "test 1".into());
    DiskOptions { folder: folder.join("cache"), quota: 1 << 30, model, fingerprint: [7; 32], numerics_version }
}

pub struct Rig {
    pub scheduler: Scheduler,
    world: Arc<Mutex<World>>,
    footprint: Footprint,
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
        let (events, limits) =
            (Arc::default(), ModelLimits { vocab_size: VOCAB, context: 1 << 20, needs_checkpoints: true });
        self.scheduler.submit(Sequence::new(request.clone(), Box::new(Arc::clone(&events)), limits, self.footprint));
        Client { request, events }
    }

    pub fn ticks(&mut self, count: usize) {
        for _ in 0..count {
            self.scheduler.tick();
            self.scheduler.cache.write_some();
        }
    }

    /// Ticks until the client is done, and checks its reply.
    #[track_caller]
    pub fn finish(&mut self, client: &Client) {
        for _ in 0..100_000 {
            if client.is_done() {
                break;
            }
            self.ticks(1);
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
