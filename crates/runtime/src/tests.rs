//! Where the default model runs on all kinds of machines, whose GPUs are fakes.

use std::sync::Arc;

use anyhow::{Result, bail};
use dewar_cpu::KvDtype;
use dewar_gpu::Memory;
use dewar_program::{Executor, Footprint, PAGE_TOKENS, Program};

use crate::backend::{Backend, BackendInfo, MemoryNeeds, ReferenceBackend, StepLimits};
use crate::gpus::{Card, Choice, Offered};
use crate::plan::place;
use crate::testing::{host, host_with_card, llama, source};
use crate::*;

const GIB: usize = 1 << 30;
const NVIDIA: u32 = 0x10DE;
const FASTER: Speedup = Speedup { prefill: 20.0, decode: 6.0 };

/// It takes any program for a model of `footprint`.
#[derive(Clone)]
struct Fake {
    name: &'static str,
    memory: Option<Memory>,
    footprint: Footprint,
}

impl Backend for Fake {
    fn info(&self) -> BackendInfo {
        BackendInfo { device: self.name.into(), ..BackendInfo::default() }
    }

    fn numerics_version(&self) -> String {
        self.name.into()
    }

    fn memory(&self) -> Option<Memory> {
        self.memory
    }

    fn needs(&self, _: &Program, _: StepLimits) -> MemoryNeeds {
        let (footprint, page) = (self.footprint, self.footprint.page / 32 * 39);
        let padded = if self.memory.is_some() { Footprint { page, ..footprint } } else { footprint };
        MemoryNeeds { footprint, padded, most_cache: usize::MAX, step_fits: true, streamable: None }
    }

    fn executor(&self, _: &Program, _: StepLimits, _: usize) -> Result<Box<dyn Executor>> {
        bail!("a fake runs nothing")
    }

    fn for_encoder(&self, _: &Program, _: StepLimits) -> Arc<dyn Backend> {
        Arc::new(self.clone())
    }
}

fn fake(name: &'static str, memory: Option<Memory>) -> Fake {
    Fake { name, memory, footprint: Footprint::default() }
}

fn offer(name: &'static str, vendor: u32, memory: Memory) -> Offered<'static> {
    let open = move || -> Result<Arc<dyn Backend>, String> {
        if name == "broken" { Err("it is off".into()) } else { Ok(Arc::new(fake(name, Some(memory)))) }
    };
    Offered { name: name.into(), vendor, is_software: name == "software", is_cuda: false, open: Box::new(open) }
}

fn card(gib: usize, held_mib: usize) -> Memory {
    Memory::Own { size: gib * GIB, budget: Some(gib * GIB - (held_mib << 20)) }
}

/// What Metal recommends: two thirds of a small Mac's memory, and three quarters of a large one's.
fn mac(gib: usize) -> Memory {
    Memory::Shared { budget: Some(if gib <= 32 { gib * GIB / 3 * 2 } else { gib * GIB / 4 * 3 }) }
}

fn machine(ram_gib: usize, gpu: Memory, speedup: Speedup) -> Host {
    let host = Host { memory: ram_gib * GIB, ..host(Device::Auto) };
    host.gpu.get_or_init(|| Choice::auto(&[offer("gpu", NVIDIA, gpu)], Vec::new(), |_| Ok(speedup)));
    host
}

/// The device that gets a model of an entry's size, and any warning.
fn placed(host: &Host, alias: &str) -> (String, Option<Warning>) {
    let needs = dewar_hub::Entry::aliased(alias).unwrap().needs.unwrap();
    let (weights, page) = (needs.resident as usize, needs.cache_per_token as usize * PAGE_TOKENS);
    let footprint = Footprint { weights, scratch: 300 << 20, page, slot: 60 << 20, ..Footprint::default() };
    let sized = |name, memory| -> Arc<dyn Backend> { Arc::new(Fake { name, memory, footprint }) };
    let mut backends = host.backends(KvDtype::F16).unwrap();
    backends.fallback = backends.fallback.map(|_| sized("cpu", None));
    backends.preferred = sized(if host.gpu().is_some() { "gpu" } else { "cpu" }, backends.preferred.memory());
    let mut model = llama(&self::host(Device::Cpu)).0.model;
    (model.context, model.vocab_size) = (262_144, 248_320);
    let placed = place(&backends, &ModelConfig::default(), &model, &source("llama")).unwrap();
    assert!(placed.chosen.memory.context >= AGENT_CONTEXT, "{alias} gets {}", placed.chosen.memory.context);
    (placed.chosen.backend.info().device, placed.warning)
}

#[test]
fn the_best_model_in_one_memory_follows_the_memory_that_will_hold_it() {
    let (integrated, level) = (Memory::Shared { budget: Some(16 * GIB) }, Speedup { prefill: 3.0, decode: 0.9 });
    let unbudgeted = Memory::Own { size: 16 * GIB, budget: None };
    for (ram, gpu, speedup, expected) in [
        (32, card(8, 500), FASTER, ["4b", "gpu"]),
        (32, card(16, 500), FASTER, ["9b", "gpu"]),
        (32, unbudgeted, FASTER, ["9b", "gpu"]),
        (32, card(24, 500), FASTER, ["35b", "gpu"]),
        (16, card(24, 500), FASTER, ["35b", "gpu"]),
        (32, card(24, 10_000), FASTER, ["9b", "gpu"]),
        (48, card(24, 22_000), FASTER, ["35b", "cpu"]),
        (48, card(2, 300), FASTER, ["35b", "cpu"]),
        (48, integrated, level, ["35b", "cpu"]),
        (48, integrated, FASTER, ["9b", "gpu"]),
        (16, mac(16), FASTER, ["4b", "gpu"]),
        (24, mac(24), FASTER, ["9b", "gpu"]),
        (32, mac(32), FASTER, ["9b", "gpu"]),
        (36, mac(36), FASTER, ["35b", "gpu"]),
        (64, mac(64), FASTER, ["35b", "gpu"]),
        (64, mac(64), Speedup { prefill: 0.5, decode: 1.2 }, ["35b", "cpu"]),
        (128, mac(128), FASTER, ["flash-next", "gpu"]),
    ] {
        let host = machine(ram, gpu, speedup);
        let alias = MemoryBudget::new(&host, &ModelConfig::default()).best().unwrap().alias;
        assert_eq!([alias, &placed(&host, alias).0], expected, "{ram} GiB and {gpu:?}");
    }
}

#[test]
fn a_model_that_fills_a_macs_share_still_gets_an_agents_context_there() {
    assert_eq!(placed(&machine(17, mac(17), FASTER), "9b").0, "gpu");
}

#[test]
fn a_card_that_is_too_busy_for_a_model_says_how_much_others_hold() {
    let (device, warning) = placed(&machine(64, card(24, 10_240), FASTER), "35b");
    let Some(Warning::GpuNotUsed(UnusedGpu { why, .. })) = warning else { panic!("{warning:?}") };
    assert_eq!((&*device, why), ("cpu", WhyUnused::TooSmall { held_by_others: 10 * GIB }));
}

#[test]
fn auto_takes_the_first_gpu_that_works_and_is_faster_and_names_the_others() {
    let offered = ["broken", "slow", "fast", "faster", "software"].map(|name| offer(name, 1, card(8, 0)));
    let slow = Speedup { prefill: 0.3, decode: 2.0 };
    let race = |gpu: &dyn Backend| Ok(if gpu.info().device == "slow" { slow } else { FASTER });
    let cards = || vec![Card { name: "card".into(), kind: CardKind::Nvidia, vendor: NVIDIA }];
    let summary = |Choice { gpu, unused, .. }| {
        (gpu.map(|gpu| gpu.info().device), Vec::from_iter(unused.into_iter().map(|unused| (unused.gpu, unused.why))))
    };
    let no_driver = ("card".to_owned(), WhyUnused::NoDriver(CardKind::Nvidia));
    let broken = ("broken".to_owned(), WhyUnused::Failed("it is off".into()));
    let slower = ("slow".to_owned(), WhyUnused::Slower { prefill: 0.3, decode: 2.0 });
    let passed_over = vec![no_driver.clone(), broken.clone(), slower];
    assert_eq!(summary(Choice::auto(&offered, cards(), race)), (Some("fast".into()), passed_over));
    assert_eq!(summary(Choice::auto(&offered[4..], cards(), race)), (None, vec![no_driver]));
    assert_eq!(summary(Choice::auto(&[offer("fast", NVIDIA, card(8, 0))], cards(), race)).1, []);
    assert_eq!(summary(Choice::first(&offered, Vec::new())), (None, vec![broken.clone()]));
    let both = [Offered { is_cuda: true, ..offer("broken", NVIDIA, card(8, 0)) }, offer("slow", NVIDIA, card(8, 0))];
    assert_eq!(summary(Choice::first(&both, Vec::new())), (Some("slow".into()), vec![broken]));
    assert_eq!(summary(Choice::first(&offered[1..], Vec::new())), (Some("slow".into()), Vec::new()));
}

#[test]
fn a_race_is_run_once_for_each_device() {
    let folder = tempfile::tempdir().unwrap();
    let host = Host { home: Home::at(folder.path()), ..host(Device::Auto) };
    let first = host.speedup(&ReferenceBackend(host.pool.clone()), 512).unwrap();
    assert!(first.prefill > 0.0 && first.decode > 0.0);
    assert_eq!(host.speedup(&ReferenceBackend(host.pool.clone()), 512), Ok(first));
    assert_eq!(host.speedup(&fake("another", None), 512), Err("a fake runs nothing".into()));
}

#[test]
#[ignore = "needs a GPU"]
fn a_reply_from_shortlists_equals_one_from_whole_rows() {
    use dewar_engine::{Event, Request, Sampling};
    let host = host_with_card(GIB).0;
    let model = llama(&host).load(&host).unwrap();
    let warm = Sampling { temperature: 0.9, top_k: 12, presence_penalty: 0.5, seed: 3, ..Sampling::default() };
    for sampling in [Sampling::default(), warm] {
        let [short, whole] = [None, Some(1)].map(|logprobs| {
            let request =
                Request { prompt: [1, 2, 3].repeat(4), max_tokens: 40, sampling, logprobs, ..Request::default() };
            let events = dewar_engine::events(&*model.service.engine, request).unwrap();
            Vec::from_iter(events.filter_map(|event| if let Event::Token { id, .. } = event { Some(id) } else { None }))
        });
        assert!(short == whole && short.len() == 40, "{short:?} {whole:?}");
    }
}
