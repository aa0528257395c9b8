//! Speed never changes the answer.

use dewar_cpu::{Cpu, Kernels};
use dewar_engine::{Request, Sampling};
use dewar_program::{Executor, PageId, Segment, SlotId, Step};
use fastrand::Rng;

use crate::support::*;

const MODELS: [&str; 3] = ["llama", "qwen3_5", "qwen3_5-mlx-4bit"];

fn tokens(rng: &mut Rng, len: usize) -> Vec<u32> {
    (0..len).map(|_| rng.u32(..512)).collect()
}

#[test]
fn threads_and_chunks_change_no_bit() {
    let mut rng = Rng::with_seed(1);
    for model in MODELS.map(load) {
        for kernels in Kernels::available() {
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
            let start = |threads, rows| engine(&model, Cpu::new(&model.program, kernels, threads).unwrap(), rows);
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
    for model in MODELS.map(load) {
        let mut cpu = Cpu::new(&model.program, Kernels::best(), 2).unwrap();
        let sequences = [70, 33, 100].map(|len| tokens(&mut rng, len));
        let pages = [0, 1, 2].map(|index| [0, 3, 6, 9].map(|page| PageId(page + index)));
        let segment = |index: usize, start: usize, len: usize| {
            Segment::chain(&sequences[index][start..start + len], start, &pages[index], SlotId(index), len)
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
