//! Drafting never changes the answer.

use dewar_cpu::{Cpu, Kernels};
use dewar_engine::draft::{DraftToken, Drafter, Drafting, Reply};
use dewar_engine::{Native, Options, Request, Sampling};
use dewar_program::reference::Reference;
use dewar_program::{Executor, PageId, Program, RecurrentSlot, Segment, Step};
use fastrand::Rng;
use serde_json::json;

use crate::support::*;

fn logits(executor: &mut dyn Executor, segments: &[Segment]) -> Vec<Vec<f32>> {
    executor.run(Step { segments }).unwrap().rows().map(<[f32]>::to_vec).collect()
}

/// Two sequences grow by random paths of random trees. Each row must equal the last row of a chain to it.
pub fn check_trees(rng: &mut Rng, start: impl Fn() -> Box<dyn Executor>, first_lens: [usize; 2], steps: usize) {
    let (mut executor, mut plain) = (start(), start());
    let pages: [Vec<_>; 2] = [0, 1].map(|index| (0..16).map(|page| PageId(2 * page + index)).collect());
    let mut sequences = first_lens.map(|len| tokens(rng, len));
    logits(
        &mut *executor,
        &[0, 1].map(|index| Segment::chain(&sequences[index], 0, &pages[index], RecurrentSlot(index), 0)),
    );
    for _ in 0..steps {
        let trees = [0, 1].map(|_| {
            let (len, bushy) = (rng.usize(1..20), rng.usize(1..8));
            let parents: Vec<_> = (0..len)
                .map(|row: usize| if rng.usize(..bushy) == 0 { rng.usize(..row.max(1)) } else { row.saturating_sub(1) })
                .collect();
            (tokens(rng, len), parents)
        });
        let segments = [0, 1].map(|index| {
            Segment::tree(&trees[index].0, &trees[index].1, sequences[index].len(), &pages[index], RecurrentSlot(index))
        });
        let mut found = logits(&mut *executor, &segments).into_iter();
        let tips = segments.map(|tree| rng.usize(..tree.tokens.len()));
        executor.commit(Step { segments: &segments }, &tips).unwrap();
        for ((tree, sequence), tip) in segments.iter().zip(&mut sequences).zip(tips) {
            let through =
                |row| [sequence.clone(), tree.path(row).into_iter().map(|row| tree.tokens[row]).collect()].concat();
            for row in 0..tree.tokens.len() {
                let expected = logits(&mut *plain, &[Segment::chain(&through(row), 0, &pages[0], RecurrentSlot(0), 1)]);
                assert!(found.next().unwrap() == expected[0], "row {row} of {:?} after {}", tree.parents, tree.start);
            }
            *sequence = through(tip);
        }
    }
}

#[test]
fn a_row_of_a_tree_equals_a_chain_to_it() {
    let mut rng = Rng::with_seed(1);
    for (name, program) in each_kind().map(|name| (name, load(name).program)) {
        let reference = |program: &Program| Box::new(Reference::new(program.clone()));
        check_trees(&mut rng, || reference(&program), [1, 26], 3);
        for kernels in Kernels::available().map(|kernels| as_served(kernels, name)) {
            // They cross the opening tokens, the edges of pages, and a span of keys.
            check_trees(&mut rng, || Box::new(Cpu::new(&program, kernels, 2).unwrap()), [2, 246], 6);
        }
    }
}

/// Knows the plain reply, and spoils each token of its runs by chance.
struct Scripted(Vec<u32>, f64, Rng);

impl Drafter for Scripted {
    fn propose(&mut self, reply: Reply, depth: usize) -> Vec<Vec<DraftToken>> {
        let Self(plain, accuracy, rng) = self;
        let right = &plain[reply.tokens.len() - reply.prompt_len..][..depth];
        let mut spoil = |&token: &u32| DraftToken {
            token: if rng.f64() < *accuracy { token } else { (token + rng.u32(1..4)) % 512 },
            chance: 0.8,
        };
        (0..3).map(|_| right.iter().map(&mut spoil).collect()).collect()
    }

    fn finish(&mut self, _: Reply) {}
}

#[test]
fn a_drafter_that_is_right_wrong_or_partly_right_changes_no_bit() {
    let mut rng = Rng::with_seed(2);
    for (model, kernels) in each_kind().map(|name| (load(name), as_served(Kernels::best(), name))) {
        for temperature in [0.0, 0.9] {
            let sampling = Sampling {
                temperature,
                top_p: 0.9,
                repetition_penalty: 1.2,
                frequency_penalty: 0.2,
                seed: 5,
                ..Sampling::default()
            };
            let request = Request {
                prompt: tokens(&mut rng, 25),
                max_tokens: 80,
                sampling,
                logprobs: Some(3),
                ..Request::default()
            };
            let plain = ask(&cpu_engine(&model, kernels, 2, 256), request.clone());
            for accuracy in [0.0, 0.6, 1.0] {
                let drafting =
                    Drafting::new(vec![Box::new(Scripted(plain.tokens.clone(), accuracy, rng.fork()))]).always();
                let executor = Box::new(Cpu::new(&model.program, kernels, 2).unwrap());
                let engine =
                    Native::start(executor, Options { drafting, ..options(&model, cpu_footprint(&model)) }).unwrap();
                assert!(ask(&engine, request.clone()) == plain, "{accuracy} at {temperature}");
            }
        }
    }
}

#[test]
fn lookup_drafts_a_repeated_reply_and_the_timings_say_so() {
    let [plain, drafted] = ["off", "lookup"].map(|draft| Server::start(&fixture("qwen3_5"), &["--draft", draft]));
    let body = json!({"prompt": "The keeper", "max_tokens": 90, "seed": 1, "logprobs": 2, "ignore_eos": true});
    let expected = plain.post("/v1/completions", &body);
    let accepted = |more| {
        let body = with(&body, more);
        let reply = drafted.post("/v1/completions", &body);
        assert_eq!(reply["choices"], plain.post("/v1/completions", &body)["choices"]);
        let [checked, accepted] = ["draft_n", "draft_n_accepted"].map(|name| reply["timings"][name].as_u64().unwrap());
        assert!(accepted <= checked);
        accepted
    };
    let stop: String = expected["choices"][0]["text"].as_str().unwrap().chars().skip(90).take(6).collect();
    let [first, again, salted, stopped] =
        [json!({}), json!({}), json!({"cache_salt": "x"}), json!({"stop": stop})].map(accepted);
    assert!(first < 20 && again > 40 && salted < 20 && stopped > 5, "{:?}", [first, again, salted, stopped]);
    assert_eq!(expected["timings"]["draft_n"], 0);
}
