//! MTP heads, DFlash and smaller models. A fault in one would only lower acceptance, so their drafts are compared
//! with the outside references directly.

use std::path::Path;

use dewar_cpu::{Cpu, Kernels, KvDtype};
use dewar_engine::draft::{DraftRequest, Drafter, Neural, Reply};
use dewar_formats::Checkpoint;
use dewar_models::{Model, drafters};
use dewar_program::reference::Reference;
use dewar_program::{DraftStyle, Executor, PageId, RecurrentSlot, Segment, Step};
use serde_json::{Value, json};

use crate::support::*;
use crate::tensors::*;

const TARGET: &str = "qwen3_5-mtp";
const HEADED: [&str; 4] = [TARGET, "qwen3_5_moe", "qwen4_exp", "nemotron_h_moe"];
const ASSISTANT: &str = "gemma4_assistant";
const PACK: &str = "qwen3_5-mtp-mlx";
const PAGES: [PageId; 8] = [PageId(3), PageId(0), PageId(7), PageId(1), PageId(2), PageId(4), PageId(5), PageId(6)];
const SLOT: RecurrentSlot = RecurrentSlot(1);

/// Without a `drafter`, the model's own head.
fn attached(model: &Path, drafter: Option<&Path>) -> (Model, DraftStyle) {
    let own = Checkpoint::open(model).unwrap();
    let mut model = dewar_models::load(&own, None).unwrap();
    let open = |path: &Path| match path.extension().is_some_and(|found| found == "safetensors") {
        true => Checkpoint::tensors_from_headers(path, &[]).unwrap(),
        false => Checkpoint::open(path).unwrap(),
    };
    let style = match drafter {
        None => drafters::attach_head(&mut model, &own, &own, None),
        Some(drafter) => drafters::attach(&mut model, &own, &open(drafter), None),
    };
    (model, style.unwrap())
}

#[derive(Clone, Copy)]
pub enum Tolerance {
    /// Every draft token is the reference's, and each log-probability is this close.
    Each(f32),
    /// An 8-bit cache moves these random drafters' scores far enough to swap a few tokens.
    Int8Cache,
}

impl Tolerance {
    fn allows(self, errors: &[f32], swapped_share: f32) -> bool {
        match self {
            Self::Each(most) => swapped_share == 0.0 && errors.iter().all(|&error| error < most),
            Self::Int8Cache => swapped_share <= 0.15 && errors.iter().sum::<f32>() <= 0.06 * errors.len() as f32,
        }
    }
}

fn executors(model: &Model) -> Vec<(Box<dyn Executor>, Tolerance)> {
    let cpu = |kernels| Box::new(Cpu::new(&model.program, kernels, 2).unwrap()) as Box<dyn Executor>;
    let mut executors = vec![
        (cpu(Kernels::best().with_kv_dtype(KvDtype::Int8)), Tolerance::Int8Cache),
        (Box::new(Reference::new(model.program.clone())), Tolerance::Each(2e-3)),
    ];
    // Bf16 activations swap a few of these random drafters' tokens.
    let in_f32 = Kernels::available().filter(|kernels| !kernels.tier().has_bf16());
    executors.extend(in_f32.map(|kernels| (cpu(kernels), Tolerance::Each(0.03))));
    executors
}

fn logprob(row: &[f32], token: u32) -> f32 {
    -row[..512].iter().map(|logit| (logit - row[token as usize]).exp()).sum::<f32>().ln()
}

/// Runs `tokens[start..end]` as the accepted path of a tree, or as a chain if it is the first.
fn advance(executor: &mut dyn Executor, tokens: &[u32], start: usize, end: usize) {
    let rows = [&tokens[start..end], &[7]].concat();
    let parents: Vec<_> =
        (0..rows.len()).map(|row| if row == end - start { 0 } else { row.saturating_sub(1) }).collect();
    let segment = match start {
        0 => Segment::chain(&tokens[..end], 0, &PAGES, SLOT, 0),
        _ => Segment::tree(&rows, &parents, start, &PAGES, SLOT),
    };
    executor.run(Step { segments: &[segment] }).unwrap();
    executor.commit(Step { segments: &[segment] }, &[end - start - 1]).unwrap();
}

/// The largest error in the head's log-probabilities over a prompt.
fn head_error(model: &Model, reference: &str) -> f32 {
    let (want, mut executor) = (expected(reference), Reference::new(model.program.clone()));
    let (tokens, wanted) = (list::<u32>(&want["prompt_ids"]), list::<f32>(&want["mtp"]["next_logprobs"]));
    let error = |(at, wanted): (usize, f32)| {
        advance(&mut executor, &tokens, at - 1, at);
        let segment = Segment::tree(&tokens[at..=at], &[0], at, &PAGES, SLOT);
        let row = executor.run_pass(0, Step { segments: &[segment] }).unwrap().rows().next().unwrap();
        (logprob(row, tokens[at + 1]) - wanted).abs()
    };
    (1..).zip(wanted).map(error).max_by(f32::total_cmp).unwrap()
}

/// A copy of a fixture, with each of its head's tensors changed and then saved in `file`.
fn with_head(name: &str, file: &str, change: impl FnMut(&mut Tensor)) -> tempfile::TempDir {
    let folder = copy_of(name);
    let (mut head, mut body): (Vec<_>, Vec<_>) =
        take_tensors(folder.path()).into_iter().partition(|t| t.0.contains("mtp."));
    head.iter_mut().for_each(change);
    if file == "model.safetensors" {
        body.append(&mut head);
    }
    save(&folder.path().join(file), &head);
    save(&folder.path().join("model.safetensors"), &body);
    folder
}

#[test]
fn the_head_agrees_with_the_outside_references_in_each_layout() {
    let others = HEADED.into_iter().flat_map(|name| [name.into(), format!("{name}.gguf")]);
    for name in others.chain([PACK.into()]) {
        let error = head_error(&attached(&fixture(&name), None).0, &name);
        assert!(error < 2e-3, "{name}: {error}");
    }
    let old_pack = with_head(PACK, "model.safetensors", |tensor| {
        if ["q_norm", "k_norm", "mtp.norm", "post_attention_layernorm"].iter().any(|name| tensor.0.contains(name)) {
            add_to(tensor, -1.0);
        }
    });
    assert!(head_error(&attached(old_pack.path(), None).0, PACK) < 2e-3);

    let as_trained = with_head(TARGET, "head.safetensors", |_| {});
    let converted = with_head(TARGET, "head.safetensors", |tensor| {
        tensor.0 = tensor.0.replace("mtp.", "");
        if tensor.0.contains("norm") {
            add_to(tensor, 1.0);
        }
    });
    for folder in [as_trained, converted] {
        for model in [folder.path(), &fixture("qwen3_5-mtp.gguf")] {
            assert!(head_error(&attached(model, Some(&folder.path().join("head.safetensors"))).0, TARGET) < 2e-3);
        }
    }
}

#[test]
fn drafters_propose_what_the_outside_references_do() {
    check_drafts(executors);
}

pub fn check_drafts(executors: impl Fn(&Model) -> Vec<(Box<dyn Executor>, Tolerance)>) {
    let apart = [(TARGET, "dflash"), (TARGET, "dflash2"), ("gemma4", ASSISTANT), ("gemma4", "gemma4_assistant.gguf")];
    for (target, name) in HEADED.map(|name| (name, name)).into_iter().chain(apart) {
        let tokens = list::<u32>(&expected(target)["prompt_ids"]);
        let (model, style) = attached(&fixture(target), (name != target).then(|| fixture(name)).as_deref());
        for (mut executor, tolerance) in executors(&model) {
            let (mut done, mut errors, mut agreements) = (0, vec![], vec![]);
            for want in list::<Value>(&read_json(&fixture(name.trim_end_matches(".gguf")).join("drafts.json"))) {
                let (start, wanted) = (want["start"].as_u64().unwrap() as usize, list::<u32>(&want["tokens"]));
                advance(&mut *executor, &tokens, std::mem::replace(&mut done, start), start);
                let reply = Reply {
                    forced_tokens: &[],
                    id: 0,
                    salt: [0; 32],
                    tokens: &tokens[..=start],
                    prompt_len: 1,
                    sampling: Default::default(),
                };
                let (mut drafter, depth) = (Neural::new(style, Box::new(|| panic!("damaged"))), wanted.len());
                drafter.propose(reply, depth);
                while drafter.forecast(reply, depth).is_some() {
                    drafter
                        .draft_round(
                            &[DraftRequest {
                                reply,
                                depth,
                                pages: &PAGES,
                                window_pages: &PAGES,
                                slot: SLOT,
                                image_spans: &[],
                            }],
                            &mut *executor,
                        )
                        .unwrap();
                }
                let proposed: Vec<_> = drafter.propose(reply, depth)[0].iter().map(|draft| draft.token).collect();
                assert_eq!(proposed.len(), depth, "{name} after {start}");
                agreements.extend(proposed.iter().zip(&wanted).map(|(found, wanted)| found == wanted));

                if name.starts_with(ASSISTANT) {
                    let segment = Segment::tree(&tokens[start..=start], &[0], start, &PAGES, SLOT);
                    let row = executor.run_pass(0, Step { segments: &[segment] }).unwrap().rows().next().unwrap();
                    errors.push((logprob(row, wanted[0]) - list::<f32>(&want["top1_logprobs"])[0]).abs());
                }
                let DraftStyle::Block { mask_token, .. } = style else { continue };
                let block = [vec![tokens[start]], vec![mask_token; depth]].concat();
                let parents: Vec<_> = (0..=depth).map(|row| row.saturating_sub(1)).collect();
                let segment = Segment::tree(&block, &parents, start, &PAGES, SLOT);
                let rows = executor.run_pass(0, Step { segments: &[segment] }).unwrap().rows().skip(1);
                for ((row, id), wanted) in rows.zip(list(&want["top1_ids"])).zip(list::<f32>(&want["top1_logprobs"])) {
                    errors.push((logprob(row, id) - wanted).abs());
                }
            }
            let swapped = agreements.iter().filter(|&&agrees| !agrees).count() as f32 / agreements.len() as f32;
            assert!(tolerance.allows(&errors, swapped), "{name}: {agreements:?}, {errors:?}");
        }
    }
}

/// The first token that is drafted after `tokens`.
fn first_draft(model: &Model, executor: &mut dyn Executor, style: DraftStyle, tokens: &[u32]) -> u32 {
    advance(executor, tokens, 0, tokens.len() - 1);
    let reply = Reply { id: 0, salt: [0; 32], tokens, prompt_len: 1, sampling: Default::default(), forced_tokens: &[] };
    let mut drafter =
        Neural::new(style, Box::new(|| panic!("damaged"))).with_short_head(model.program.short_head().cloned());
    drafter.propose(reply, 1);
    let ask = DraftRequest { reply, depth: 1, pages: &PAGES, window_pages: &PAGES, slot: SLOT, image_spans: &[] };
    drafter.draft_round(&[ask], executor).unwrap();
    drafter.propose(reply, 1)[0][0].token
}

#[test]
fn a_short_head_drafts_among_its_tokens_until_the_text_leaves_them() {
    check_short_head(|model| Box::new(Cpu::new(&model.program, Kernels::best(), 2).unwrap()));
}

pub fn check_short_head(start: impl Fn(&Model) -> Box<dyn Executor>) {
    let rng = &mut fastrand::Rng::with_seed(3);
    for drafter in [None, Some("dflash"), Some("dflash2"), Some("llama")] {
        let [(whole, style), (mut short, _)] =
            [(); 2].map(|()| attached(&fixture(TARGET), drafter.map(fixture).as_deref()));
        drafters::attach_short_head(&mut short, (1..512).step_by(2).collect());
        assert_eq!(short.program.fingerprint(), whole.program.fingerprint());
        let (mut executors, mut agreements) = ([&short, &whole].map(|model| (model, start(model))), 0);
        let mut drafts = |tokens: &[u32]| {
            executors.each_mut().map(|(model, executor)| first_draft(model, &mut **executor, style, tokens))
        };
        for _ in 0..8 {
            let [odd, even] = [1, 0].map(|bit| (0..20).map(|_| 2 * rng.u32(..256) + bit).collect::<Vec<_>>());
            let [found, wanted] = drafts(&odd);
            // DFlash2 rescores its best few, which are others here.
            assert!(
                found % 2 == 1 && (found == wanted || wanted % 2 == 0 || drafter == Some("dflash2")),
                "{drafter:?}"
            );
            agreements += usize::from(found == wanted);
            let [found, wanted] = drafts(&even);
            assert_eq!(found, wanted, "{drafter:?}");
        }
        assert!((1..8).contains(&agreements), "{drafter:?}: {agreements}");
    }
}

/// The drafter is the model itself with half its ids in reverse, so it is right only if every token is translated.
#[test]
fn a_drafter_with_another_tokenizer_is_translated() {
    let reversed = copy_of("llama");
    let mut tensors = take_tensors(reversed.path());
    for tensor in tensors.iter_mut().filter(|tensor| tensor.0.contains("embed_tokens") || tensor.0.contains("lm_head"))
    {
        let (bytes, row) = (&mut tensor.3, 2 * 64);
        let rows: Vec<u8> = bytes[..256 * row].chunks(row).rev().flatten().copied().collect();
        bytes[..256 * row].copy_from_slice(&rows);
    }
    save(&reversed.path().join("model.safetensors"), &tensors);
    edit_json(&reversed.path().join("tokenizer.json"), |tokenizer| {
        let ids = tokenizer["model"]["vocab"].as_object_mut().unwrap().values_mut();
        ids.filter(|id| id.as_u64() < Some(256)).for_each(|id| *id = json!(255 - id.as_u64().unwrap()));
    });
    let server = Server::start(&fixture("llama"), &["--draft", reversed.path().to_str().unwrap()]);
    let rng = &mut fastrand::Rng::with_seed(2);
    let right = (0..12).filter(|_| {
        let body = json!({"prompt": tokens(rng, 20), "max_tokens": 3, "temperature": 0, "ignore_eos": true});
        counts(&server.post("/v1/completions", &body))[1] == 1
    });
    assert!(right.count() >= 9);
}

fn counts(reply: &Value) -> [u64; 2] {
    ["draft_n", "draft_n_accepted"].map(|name| reply["timings"][name].as_u64().unwrap())
}

#[test]
fn no_drafter_changes_a_bit_alone_or_among_other_replies() {
    let path = |name| fixture(name).display().to_string();
    for (model, drafters) in [
        (TARGET, vec!["auto".into(), "mtp".into(), path("dflash"), path("dflash2"), path("llama.gguf")]),
        (PACK, vec!["mtp".into()]),
        ("llama", vec![path("qwen3_5"), path("dflash2")]),
    ] {
        let bodies = [0.0, 0.8, 1.0].map(|temperature| {
            json!({"prompt": "The keeper of the light", "max_tokens": 50, "seed": 1, "logprobs": 2, "ignore_eos": true,
                "temperature": temperature, "repetition_penalty": 1.1})
        });
        let plain = Server::start(&fixture(model), &["--draft", "off"]);
        let wanted = bodies.each_ref().map(|body| plain.post("/v1/completions", body));
        for draft in drafters {
            let server = &Server::start(&fixture(model), &["--draft", &draft]);
            let check = |(body, wanted): (&Value, &Value)| {
                let reply = server.post("/v1/completions", body);
                assert_eq!(reply["choices"], wanted["choices"], "{model} with {draft}");
                counts(&reply)[0]
            };
            assert!(check((&bodies[0], &wanted[0])) > 10 || draft == "auto", "{model} with {draft}");
            std::thread::scope(|scope| {
                bodies.iter().zip(&wanted).for_each(|pair| _ = scope.spawn(move || check(pair)))
            });
        }
    }
}

/// A model that drafts for itself is always right, but only if all its state came back with the prefix.
#[cfg(unix)]
#[test]
fn a_drafters_state_is_restored_from_memory_and_from_disk() {
    let (home, model) = (tempfile::tempdir().unwrap(), fixture("qwen3_5"));
    let prompt = tokens(&mut fastrand::Rng::with_seed(1), 600);
    let ask = |server: &Server, least_cached: u64| {
        // So short a reply leaves room for one draft token, and nothing for lookup to find next time.
        let right = (1..12).filter(|&token| {
            let prompt = [&prompt[..], &[token + least_cached as u32]].concat();
            let reply = server.post("/v1/completions", &json!({"prompt": prompt, "max_tokens": 3, "temperature": 0}));
            assert!(reply["timings"]["cache_n"].as_u64().unwrap() >= least_cached || token == 1 && least_cached == 0);
            counts(&reply)[1] == 1
        });
        assert!(right.count() >= 9);
    };
    let flags = ["--draft", model.to_str().unwrap(), "--idle-release", "0"];
    let server = Server::start_in(&home, &model, &flags);
    ask(&server, 0);
    ask(&server, 300);
    server.terminate();
    ask(&Server::start_in(&home, &model, &flags), 400);
}

#[test]
fn a_drafter_that_does_not_fit_is_refused_with_both_names() {
    let home = tempfile::tempdir().unwrap();
    let refusal = |model: &str, draft: &Path, parts: &[&str]| {
        let message =
            failure(dewar(&home).args(["run", "hi", "--model"]).arg(fixture(model)).arg("--draft").arg(draft), 1);
        assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    };
    refusal("qwen3_5", "mtp".as_ref(), &["--draft mtp", "qwen3_5 has none"]);
    refusal("qwen3_5", "lokup".as_ref(), &["--draft", "unknown model `lokup`"]);
    for (key, value, cause) in [
        ("hidden_size", json!(128), "width is 128, and the model's is 64"),
        ("architectures", json!(["DSparkDraftModel"]), "`DSparkDraftModel` is not supported"),
        ("vocab_size", json!(600), "vocabulary is 600, and the model's is 512"),
        ("num_target_layers", json!(32), "is 32, and the model's is 2"),
        ("dflash_config", json!({"mask_token_id": 1, "target_layer_ids": [2]}), "`target_layer_ids`"),
        ("dflash_config", json!({"mask_token_id": 512}), "`mask_token_id`"),
    ] {
        let folder = copy_of("dflash");
        edit_json(&folder.path().join("config.json"), |config| config[key] = value);
        refusal(TARGET, folder.path(), &["modèle copié", "cannot draft for qwen3_5-mtp", cause]);
    }
    let sidecar = with_head(TARGET, "mtp.safetensors", |_| {});
    refusal("llama", &sidecar.path().join("mtp.safetensors"), &["mtp cannot draft for llama", "Qwen3.5"]);
}

#[test]
fn under_auto_a_damaged_head_is_reported_once_and_left_out() {
    let home = tempfile::tempdir().unwrap();
    let run = |model: &Path, draft| {
        let flags = ["run", "hi", "--max-tokens", "40", "--seed", "1", "--draft", draft, "--model"];
        let output = dewar(&home).args(flags).arg(model).output().unwrap();
        (output.status.success(), output.stdout, String::from_utf8(output.stderr).unwrap())
    };
    let plain = run(&fixture(TARGET), "off").1;
    let incomplete = with_head(TARGET, "model.safetensors", |tensor| tensor.0 = tensor.0.replace("up_proj", "lost"));
    let not_numbers = with_head(TARGET, "mtp.safetensors", |tensor| {
        if tensor.0.contains("fc.") {
            add_to(tensor, f32::NAN);
        }
    });
    let cut_short = with_head(TARGET, "mtp.safetensors", |_| {});
    std::fs::File::options().write(true).open(cut_short.path().join("mtp.safetensors")).unwrap().set_len(9000).unwrap();
    let among_shards = with_head(TARGET, "mtp.safetensors", |_| {});
    std::fs::rename(among_shards.path().join("model.safetensors"), among_shards.path().join("model-1.safetensors"))
        .unwrap();
    std::fs::remove_file(among_shards.path().join("model.safetensors.index.json")).unwrap();
    std::fs::copy(cut_short.path().join("mtp.safetensors"), among_shards.path().join("mtp.safetensors")).unwrap();
    for (folder, cause) in [
        (&incomplete, "up_proj.weight` is missing"),
        (&not_numbers, "not finite"),
        (&cut_short, "cut short"),
        (&among_shards, "cut short"),
    ] {
        let (succeeded, text, message) = run(folder.path(), "auto");
        assert!(succeeded && text == plain && message.lines().count() == 1 && message.contains(cause), "{message}");
    }
    assert!(!run(incomplete.path(), "mtp").0);
}

#[test]
fn under_auto_a_head_is_left_out_if_only_the_model_fits() {
    let home = tempfile::tempdir().unwrap();
    let run = |draft, memory: &str| {
        let mut command = dewar(&home);
        command.args(["run", "hi", "--max-tokens", "1", "--context", "4096", "--draft", draft, "--max-memory", memory]);
        let output = command.arg("--model").arg(fixture(TARGET)).output().unwrap();
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    };
    let hint = run("off", "1MiB").1;
    let least = hint.split_whitespace().last().unwrap();
    let (succeeded, message) = run("auto", least);
    assert!(succeeded && message.contains("no memory for it") && !run("mtp", least).0, "{message}");
}

#[test]
fn gemmas_drafter_changes_no_answer_and_fits_only_its_model() {
    let body = json!({"prompt": tokens(&mut fastrand::Rng::with_seed(4), 90), "max_tokens": 60, "seed": 1, "logprobs": 1,
        "ignore_eos": true});
    let (model, drafter) = (fixture("gemma4"), fixture(ASSISTANT));
    let flags = ["--draft", drafter.to_str().unwrap()];
    let [plain, drafted] =
        [["--draft", "off"], flags].map(|flags| Server::start(&model, &flags).post("/v1/completions", &body));
    assert!(plain["choices"] == drafted["choices"] && counts(&drafted)[0] > 0);
    for (other, cause) in
        [("gemma4_moe", "`backbone_hidden_size` is 32, and the model's is 64"), ("llama", "only models of")]
    {
        let mut run = dewar(&tempfile::tempdir().unwrap());
        let message = failure(run.args(["run", "hi", "--model"]).arg(fixture(other)).args(flags), 1);
        assert!(message.contains(cause), "{message}");
    }
}
