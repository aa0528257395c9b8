//! Speed never changes the answer.

use dewar_cpu::{Cpu, Kernels, KvDtype, Tier};
use dewar_engine::disk::DiskOptions;
use dewar_engine::draft::{Drafting, PromptLookup};
use dewar_engine::{MemoryPlan, Native, Options, PREFILL_ROWS, Priority, Request, Sampling};
use dewar_program::reference::{self, Reference};
use dewar_program::{Executor, Footprint, PageId, Program, RecurrentSlot, Segment, StateId, Step, Tower};
use fastrand::Rng;

use crate::support::*;
use crate::vision;

#[test]
fn threads_and_chunks_change_no_bit() {
    let mut rng = Rng::with_seed(1);
    for (name, model) in each_kind().map(|name| (name, load(name))) {
        for kernels in Kernels::available().map(|kernels| as_served(kernels, name)) {
            let sampling = Sampling {
                temperature: 0.8,
                top_p: 0.9,
                frequency_penalty: 0.1,
                seed: rng.u64(..),
                ..Sampling::default()
            };
            let prompt = tokens(&mut rng, 290);
            let request = Request {
                prompt,
                max_tokens: 12,
                sampling,
                logprobs: Some(3),
                score_prompt: true,
                ..Request::default()
            };
            let start = |threads, rows| cpu_engine(&model, kernels, threads, rows);
            let plain = ask(&start(1, 1), request.clone());
            for _ in 0..4 {
                let engine = start(rng.usize(1..6), [rng.usize(2..17), rng.usize(17..400)][rng.usize(..2)]);
                let unscored = ask(&engine, Request { score_prompt: false, ..request.clone() });
                assert!((&unscored.tokens, &unscored.scores) == (&plain.tokens, &plain.scores));
                assert!(ask(&engine, request.clone()) == plain);
            }
        }
    }
}

#[test]
fn other_segments_in_a_step_change_no_bit() {
    let mut rng = Rng::with_seed(2);
    for name in each_kind() {
        let mut cpu = Cpu::new(&load(name).program, as_served(Kernels::best(), name), 2).unwrap();
        let sequences = [70, 33, 100].map(|len| tokens(&mut rng, len));
        let pages = [0, 1, 2].map(|index| [0, 3, 6, 9].map(|page| PageId(page + index)));
        let segment = |index: usize, start: usize, len: usize| {
            Segment::chain(&sequences[index][start..start + len], start, &pages[index], RecurrentSlot(index), len)
        };
        let alone = [0, 1, 2].map(|index| -> Vec<Vec<f32>> {
            let logits = cpu.run(Step { segments: &[segment(index, 0, sequences[index].len())] }).unwrap();
            logits.rows().map(<[f32]>::to_vec).collect()
        });
        let mut together: [Vec<Vec<f32>>; 3] = Default::default();
        while together.iter().zip(&alone).any(|(done, all)| done.len() < all.len()) {
            let mut segments: Vec<_> = (0..3)
                .map(|index| (index, together[index].len()))
                .map(|(index, done)| segment(index, done, rng.usize(..12).min(sequences[index].len() - done)))
                .filter(|segment| !segment.tokens.is_empty())
                .collect();
            rng.shuffle(&mut segments);
            let mut rows = cpu.run(Step { segments: &segments }).unwrap().rows();
            for segment in &segments {
                together[segment.slot.0].extend(rows.by_ref().take(segment.outputs).map(<[f32]>::to_vec));
            }
        }
        assert!(together == alone);
    }
}

/// Conversations that go on from each other, part from each other, and repeat. Each comes with its answer from an
/// engine that has seen nothing else.
fn conversations(rng: &mut Rng, tower: Option<&Tower>, fresh: impl Fn() -> Native) -> Vec<(Request, Answer)> {
    let (mut histories, mut cases) = (vec![Request::default()], Vec::new());
    for _ in 0..2 {
        histories[0].prompt.extend(tokens(rng, 265));
        tower.iter().for_each(|tower| vision::add_image(rng, &mut histories[0], tower));
    }
    for _ in 0..12 {
        let mut base = histories[rng.usize(..histories.len())].clone();
        let (len, more) = (base.prompt.len(), rng.usize(..40));
        let mut kept = [len, rng.usize(1..=len)][rng.usize(..2)].min(if tower.is_some() { 650 } else { 700 });
        // Some part from the others just where those have an image.
        let parts_at_image = tower.is_some() && rng.bool();
        while let Some((start, _)) = base.images.pop_if(|(start, image)| *start + image.tokens() >= kept) {
            kept = kept.min(start - 1);
        }
        kept = base.images.pop_if(|_| parts_at_image).map_or(kept, |(start, _)| start - 1);
        base.prompt.truncate(kept);
        tower.iter().filter(|_| parts_at_image).for_each(|tower| vision::add_image(rng, &mut base, tower));
        let request = Request {
            prompt: [base.prompt, tokens(rng, more)].concat(),
            images: base.images,
            max_tokens: rng.usize(1..40),
            sampling: Sampling {
                temperature: rng.u8(..2).into(),
                repetition_penalty: 1.1,
                seed: rng.u64(..),
                ..Sampling::default()
            },
            logprobs: Some(2),
            score_prompt: rng.u8(..8) == 0 && tower.is_none_or(|tower| tower.indivisible_rows() == 1),
            ..Request::default()
        };
        let answer = ask(&fresh(), request.clone());
        histories.push(Request { prompt: [&request.prompt[..], &answer.tokens].concat(), ..request.clone() });
        cases.push((request, answer));
    }
    cases
}

#[test]
fn neighbours_arrival_order_caches_eviction_and_restarts_change_no_bit() {
    for (seed, name) in (0..).zip(each_kind()) {
        let kernels = as_served(Kernels::best(), name);
        check_everything(seed, name, 8, |program, threads| {
            (Box::new(Cpu::new(program, kernels, threads).unwrap()), Cpu::footprint(program, kernels, 1, 64, 1))
        });
    }
    for (seed, name) in (10..).zip(["qwen3_5", "qwen4_exp", "gemma3"]) {
        check_everything(seed, name, 3, |program, _| {
            (Box::new(Reference::new(program.clone())), Reference::footprint(program, 64, 1))
        });
    }
}

/// `start` is given a count of threads. A model that has a vision tower gets images.
pub fn check_everything(
    seed: u64,
    name: &str,
    restarts: usize,
    start: impl Fn(&Program, usize) -> (Box<dyn Executor>, Footprint),
) {
    let (mut rng, model, folder) = (Rng::with_seed(seed), load(name), tempfile::tempdir().unwrap());
    let tower = vision::tower(name);
    let vision = |threads| tower.as_ref().map(|tower| vision::vision(tower, |program| start(program, threads).0));
    let fresh = || {
        let (executor, footprint) = start(&model.program, 1);
        Native::start(executor, Options { vision: vision(1), ..options(&model, footprint) }).unwrap()
    };
    let (mut cases, mut reused_at_start) = (conversations(&mut rng, tower.as_ref(), fresh), 0);
    for restart in 0..restarts {
        let (executor, footprint) = start(&model.program, rng.usize(1..4));
        let disk = (restart % 4 != 3).then(|| DiskOptions {
            folder: folder.path().into(),
            quota: 1 << 30,
            model: name.into(),
            fingerprint: model.program.fingerprint(),
            numerics_version: String::new(),
        });
        let drafting =
            Drafting::new(if restart % 2 == 1 { vec![Box::<PromptLookup>::default()] } else { vec![] }).always();
        let cache_bytes = MemoryPlan::cache_for(footprint, 780) * [4, 1, 2][restart % 3];
        let options = Options {
            disk,
            drafting,
            cache_bytes,
            vision: vision(1 + restart % 3),
            prefill_rows: rng.usize(7..=PREFILL_ROWS),
            ..options(&model, footprint)
        };
        let engine = Native::start(executor, options).unwrap();
        rng.shuffle(&mut cases);
        for (wave, cases) in cases.chunks(rng.usize(2..7)).enumerate() {
            let mut submit = |request: &Request| {
                let priority = [Priority::Foreground, Priority::Normal, Priority::Background][rng.usize(..3)];
                let state_checkpoints = vec![rng.usize(..request.prompt.len())];
                dewar_engine::events(&engine, Request { priority, state_checkpoints, ..request.clone() }).unwrap()
            };
            // One more is cancelled at once.
            drop(submit(&cases[0].0));
            let running: Vec<_> = cases.iter().map(|(request, _)| submit(request)).collect();
            for (events, (_, expected)) in running.into_iter().zip(cases) {
                let (answer, reused) = gather(events);
                assert!(answer == *expected, "{name}, restart {restart}, wave {wave}");
                reused_at_start += if wave == 0 && restart > 0 { reused } else { 0 };
            }
        }
    }
    assert!(reused_at_start > 500, "{name}: {reused_at_start}");
}

/// Disk caches outlive releases. If a hash of state changes here, raise that executor's `NUMERICS_VERSION` as well. A
/// fingerprint must never change, since that would orphan every cache.
#[test]
fn cached_bits_change_only_with_the_numerics_version() {
    // Under an emulator, a feature that went undetected would leave its tier untested.
    if let Ok(name) = std::env::var("DEWAR_TEST_TIER") {
        assert_eq!(Kernels::best().tier().name(), name);
    }
    let short = |bytes: &[u8]| blake3::hash(bytes).to_hex()[..12].to_owned();
    let models = FIRST_MODELS.map(load);
    assert_eq!(
        models.each_ref().map(|model| short(&model.program.fingerprint())),
        ["2deed949585f", "47c55a174614", "29cf0d8cb9e6"]
    );
    let state = |start: &dyn Fn(&dewar_models::Model) -> Box<dyn Executor>| {
        let (tokens, pages): (Vec<u32>, Vec<_>) = ((0..300).collect(), (0..10).map(PageId).collect());
        let mut bytes = Vec::new();
        for model in &models {
            let mut executor = start(model);
            executor.run(Step { segments: &[Segment::chain(&tokens, 0, &pages, RecurrentSlot(0), 1)] }).unwrap();
            for id in [StateId::Page(PageId(9)), StateId::Slot(RecurrentSlot(0))] {
                bytes.extend_from_slice((*executor.export(id)).as_ref());
            }
        }
        short(&bytes)
    };
    let found = state(&|model| Box::new(Reference::new(model.program.clone())));
    assert_eq!((reference::NUMERICS_VERSION, &*found), ("reference, f32 cache, arithmetic 1", "992ae7c0257b"));
    let on = |kernels: Kernels| {
        assert!(Cpu::numerics_version(kernels).ends_with("arithmetic 4"));
        let start =
            |kv_dtype| state(&|model| Box::new(Cpu::new(&model.program, kernels.with_kv_dtype(kv_dtype), 1).unwrap()));
        [KvDtype::F16, KvDtype::Int8].map(start)
    };
    // The vector tiers do the same sums in the same order, except with bf16 instructions.
    let expected = |kernels: Kernels| match kernels.tier() {
        Tier::Portable => ["e95cb7d76600", "b49024ced3ec"],
        Tier::Avx512Bf16 => ["5a34edb773ba", "c3e7411515eb"],
        Tier::NeonBf16 => ["7bbb8d457cc0", "456fe3057812"],
        _ => ["a5598d4e481d", "6a5f684fb176"],
    };
    assert_eq!(Vec::from_iter(Kernels::available().map(on)), Vec::from_iter(Kernels::available().map(expected)));
}
