//! The codec against Splash's and Kapitsa's recorded frames, which are not the project's to hold.

use std::path::{Path, PathBuf};
use std::time::Duration;

use dewar_engine::{Priority, Sampling};
use dewar_splash::wire::*;
use serde_json::Value;

fn recorded(list: &str) -> Vec<Value> {
    let usual = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/data/splash-frames.json");
    let file = std::env::var_os("DEWAR_TEST_FRAMES").map_or(usual, PathBuf::from);
    serde_json::from_slice::<Value>(&std::fs::read(file).unwrap()).unwrap()[list].as_array().unwrap().clone()
}

fn bytes(hex: &Value) -> Vec<u8> {
    let digits = hex.as_str().unwrap().as_bytes().chunks(2);
    digits.map(|pair| u8::from_str_radix(std::str::from_utf8(pair).unwrap(), 16).unwrap()).collect()
}

struct Fields<'a>(&'a Value);

impl Fields<'_> {
    fn number<T: TryFrom<u64>>(&self, key: &str) -> T {
        self.0[key].as_u64().expect(key).try_into().ok().unwrap()
    }

    fn float(&self, key: &str) -> f32 {
        self.0[key].as_f64().unwrap() as f32
    }

    fn time(&self, key: &str) -> Duration {
        Duration::from_micros(self.number(key))
    }

    fn text(&self, key: &str) -> String {
        self.0[key].as_str().unwrap().into()
    }

    fn words(&self, key: &str) -> Vec<u32> {
        self.0[key].as_array().into_iter().flatten().map(|word| word.as_u64().unwrap() as u32).collect()
    }

    fn halves(&self, stem: &str) -> [u8; 16] {
        (self.number::<u128>(&format!("{stem}_hi")) << 64 | self.number::<u128>(&format!("{stem}_lo"))).to_le_bytes()
    }

    fn job(&self) -> Job {
        let image = |span: Fields| Image {
            offset: span.number("offset"),
            grid: ["grid_height", "grid_width"].map(|key| span.number(key)),
            digest: span.halves("digest"),
            rgb: bytes(&self.0["image_pixels_hex"]),
        };
        let (budget, flags): (u32, u32) = (self.number("thinking_budget_tokens"), self.number("flags"));
        Job {
            id: self.number("request_id"),
            priority: [Priority::Foreground, Priority::Normal, Priority::Background][self.number::<usize>("priority")],
            is_masked: self.number::<u8>("constraint") == 1,
            deadlines: ["absolute_deadline_unix_micros", "remaining_deadline_micros"].map(|key| self.number(key)),
            most_tokens: self.number("logical_max_output_tokens"),
            sampling: Sampling {
                temperature: self.float("temperature"),
                top_k: self.number("top_k"),
                top_p: self.float("top_p"),
                min_p: self.float("min_p"),
                repetition_penalty: self.float("repetition_penalty"),
                presence_penalty: self.float("presence_penalty"),
                frequency_penalty: self.float("frequency_penalty"),
                seed: self.number("seed"),
            },
            opening_tokens: self.number("generation_prompt_tokens"),
            ignores_end: flags & 1 != 0,
            reports_progress: flags & 2 != 0,
            salt: self.halves("cache_salt"),
            thinking: (budget != u32::MAX).then(|| Thinking {
                budget,
                ending: self.words("thinking_end_tokens"),
                also_ends: self.number("thinking_also_ends"),
            }),
            prompt: self.words("prompt_tokens"),
            images: self.0["image_spans"].as_array().unwrap().iter().map(Fields).map(image).collect(),
            scored: self.words("score_tokens"),
        }
    }

    fn command(&self, kind: &str) -> Command {
        match kind {
            "REQUEST" => Command::Request(Box::new(self.job())),
            "CANCEL" => Command::Cancel(self.number("request_id")),
            "STOP" => Command::Stop(self.number("request_id")),
            "MASK_RESPONSE" => Command::Mask {
                id: self.number("request_id"),
                query: self.number("mask_request_id"),
                words: self.words("mask_words"),
            },
            "STATUS_REQUEST" => Command::Status(self.number("correlation_id")),
            "RELEASE_REQUEST" => Command::Release(self.number("correlation_id")),
            _ => panic!("{kind}"),
        }
    }

    fn event(&self, kind: &str) -> Event {
        let id = self.0["request_id"].as_u64().unwrap_or(0);
        let fault = || Fault {
            is_retryable: self.number::<u8>("retryable") == 1,
            code: self.text("code"),
            message: self.text("message"),
        };
        match kind {
            "WARMING" => Event::Warming { done: self.number("steps_done"), steps: self.number("steps") },
            "START_FAILED" => Event::StartFailed(self.text("message")),
            "READY" => Event::Ready(Ready {
                max_num_seqs: self.number("max_concurrent_requests"),
                context: self.number("max_context_tokens"),
                has_vision: self.number::<u8>("vision") == 1,
                vocab_size: self.0.get("vocabulary_size").map(|_| self.number("vocabulary_size")),
                stop_tokens: self.words("stop_tokens"),
            }),
            "START" => Event::Start(id, self.number("matched_prompt_tokens")),
            "PROMPT_PROGRESS" => Event::Progress(id, self.number("processed_tokens"), self.time("elapsed_micros")),
            "TOKENS" => Event::Tokens(id, self.number("sequence_offset"), self.words("tokens")),
            "MASK_REQUEST" => {
                let parents = self.0.get("parents").map_or(vec![u32::MAX, 0, 1], |_| self.words("parents"));
                let parents = parents.into_iter().map(|parent| (parent != u32::MAX).then_some(parent as usize));
                let draft_tokens = self.words("simulation_tokens").into_iter().zip(parents).collect();
                Event::Mask(
                    id,
                    MaskQuery {
                        query: self.number("mask_request_id"),
                        words: self.number("words_per_mask"),
                        draft_tokens,
                    },
                )
            }
            "DONE" => Event::Done(
                id,
                Done {
                    ending: [Ending::Stop, Ending::Length, Ending::Cancelled, Ending::Bounded]
                        [self.number::<usize>("reason") + 2 * self.number::<usize>("bounded")],
                    prompt_tokens: self.number("prompt_tokens"),
                    reply_tokens: self.number("completion_tokens"),
                    prefill_time: self.time("prefill_micros"),
                    decode_time: self.time("decode_micros"),
                    drafted: self.number("drafted_tokens"),
                    accepted: self.number("accepted_draft_tokens"),
                    logits: self.0["option_logits"]
                        .as_array()
                        .unwrap()
                        .iter()
                        .map(|logit| logit.as_f64().unwrap() as f32)
                        .collect(),
                },
            ),
            "ERROR" if id == 0 => Event::Fatal(fault()),
            "ERROR" => Event::Failed(id, fault()),
            "STATUS_JSON" => Event::Status(self.text("json").into()),
            _ => panic!("{kind}"),
        }
    }
}

#[test]
#[ignore = "needs the recorded frames"]
fn every_recorded_frame_is_written_or_read_exactly() {
    for (version, frames) in [(11, recorded("frames")), (14, recorded("version_14_frames"))] {
        assert!(frames.len() >= 5);
        for frame in frames {
            let (fields, kind, wire) =
                (Fields(&frame["fields"]), frame["type"].as_str().unwrap(), bytes(&frame["hex"]));
            if frame["direction"] == "client_to_engine" {
                assert!(fields.command(kind).encode(version) == wire, "{}", frame["name"]);
                continue;
            }
            assert_eq!(read_event(&mut &wire[..]), Ok(Some((version, fields.event(kind)))), "{}", frame["name"]);
            assert!(
                (1..wire.len()).all(|len| read_event(&mut &wire[..len]) == Err(WireError::Broken("truncated_frame")))
            );
        }
    }
}

#[test]
#[ignore = "needs the recorded frames"]
fn every_invalid_frame_is_refused_for_splashs_own_reason() {
    let frames = recorded("invalid_event_frames");
    assert!(frames.len() >= 20);
    for frame in frames {
        let reason = match read_event(&mut &bytes(&frame["hex"])[..]).unwrap_err() {
            WireError::Broken(reason) => reason,
            WireError::Version(_) => "unsupported_version",
        };
        assert_eq!(reason, frame["expected_issue"], "{}", frame["name"]);
    }
}

#[test]
#[ignore = "needs the recorded frames"]
fn salts_hash_as_in_splash() {
    let salts = recorded("cache_salts");
    assert!(
        !salts.is_empty()
            && salts.iter().all(|salt| salt_digest(&Fields(salt).text("cache_salt"))[..] == bytes(&salt["digest_hex"]))
    );
}
