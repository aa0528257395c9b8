use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use dewar_cpu::{Cpu, Kernels, KvDtype};
use dewar_engine::{Engine, Event, ModelLimits, Native, Options, Request, TokenLogprobs};
use dewar_formats::Checkpoint;
use dewar_models::Model;
use dewar_program::Footprint;
use dewar_program::reference::Reference;
use serde_json::Value;
use tempfile::TempDir;

pub fn fixture(name: &str) -> PathBuf {
    // The GPU kit runs these tests on another machine.
    let moved = std::env::var_os("DEWAR_TEST_FIXTURES").map(PathBuf::from);
    moved.unwrap_or_else(|| Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures")).join(name)
}

/// What the outside reference computed. A GGUF file was made from the folder of its name.
pub fn expected(name: &str) -> Value {
    read_json(&fixture(name.trim_end_matches(".gguf")).join("expected.json"))
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

pub fn edit_json(path: &Path, edit: impl FnOnce(&mut Value)) {
    let mut value = read_json(path);
    edit(&mut value);
    std::fs::write(path, value.to_string()).unwrap();
}

pub fn list<T: serde::de::DeserializeOwned>(value: &Value) -> Vec<T> {
    serde_json::from_value(value.clone()).unwrap()
}

/// A fixture folder that a test may change.
pub fn copy_of(name: &str) -> TempDir {
    let folder = tempfile::Builder::new().prefix("modèle copié ").tempdir().unwrap();
    for entry in fixture(name).read_dir().unwrap().flatten() {
        std::fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    folder
}

pub const FIRST_MODELS: [&str; 3] = ["llama", "qwen3_5", "qwen3_5-mlx-4bit"];
/// With those, every family and every kind of kernel.
const LATER_MODELS: [&str; 26] = [
    "qwen3_5_moe-mlx-mixed",
    "qwen4_exp-mlx-4bit",
    "nemotron_h",
    "nemotron_h_moe-modelopt",
    "flint-mlx-4bit",
    "llama-exl3",
    "qwen3",
    "smollm3",
    "granitemoe-mlx-4bit",
    "qwen2",
    "qwen3_moe",
    "qwen3_next",
    "qwen4",
    "gemma3",
    "gemma4",
    "gemma4_moe",
    "gpt_oss-mxfp4",
    "ministral3",
    "phi3",
    "glm4_moe_lite",
    "deepseek_v2",
    "muse_glimmer",
    "laguna",
    "minimax_m2",
    "lfm2_moe",
    "granitemoehybrid",
];

/// With the cache that `serve` would give the model.
pub fn as_served(kernels: Kernels, name: &str) -> Kernels {
    kernels.with_kv_dtype(if name.contains('-') { KvDtype::Int8 } else { KvDtype::F16 })
}

pub fn each_kind() -> impl Iterator<Item = &'static str> {
    FIRST_MODELS.into_iter().chain(LATER_MODELS)
}

pub fn load(name: &str) -> Model {
    dewar_models::load(&Checkpoint::open(&fixture(name)).unwrap(), None).unwrap()
}

/// With ample memory and no disk.
pub fn options(model: &Model, footprint: Footprint) -> Options {
    let limits = ModelLimits {
        vocab_size: model.vocab_size,
        context: model.context,
        needs_checkpoints: footprint.needs_checkpoints(),
    };
    Options::new(limits, footprint, 1 << 30)
}

pub fn cpu_footprint(model: &Model) -> Footprint {
    Cpu::footprint(&model.program, Kernels::best(), 1, 1, 1)
}

pub fn cpu_engine(model: &Model, kernels: Kernels, threads: usize, prefill_rows: usize) -> Native {
    let executor = Box::new(Cpu::new(&model.program, kernels, threads).unwrap());
    Native::start(executor, Options { prefill_rows, ..options(model, cpu_footprint(model)) }).unwrap()
}

pub fn reference_engine(model: &Model) -> Native {
    let footprint = Reference::footprint(&model.program, 1, 1);
    Native::start(Box::new(Reference::new(model.program.clone())), options(model, footprint)).unwrap()
}

#[derive(Debug, Default, PartialEq)]
pub struct Answer {
    pub prompt_scores: Vec<TokenLogprobs>,
    pub tokens: Vec<u32>,
    pub scores: Vec<TokenLogprobs>,
}

pub fn ask(engine: &dyn Engine, request: Request) -> Answer {
    gather(dewar_engine::events(engine, request).unwrap()).0
}

/// The answer, and the tokens that were reused for it.
pub fn gather(events: impl Iterator<Item = Event>) -> (Answer, usize) {
    let (mut answer, mut reused) = (Answer::default(), 0);
    for event in events {
        match event {
            Event::Prefilled { scores, cached, .. } => (answer.prompt_scores, reused) = (scores, cached),
            Event::Token { id, score, .. } => {
                answer.tokens.push(id);
                answer.scores.extend(score);
            }
            Event::Finished(_) | Event::Progress { .. } | Event::SelectedLogits(_) => {}
            Event::Failed(failure) => panic!("{failure}"),
        }
    }
    (answer, reused)
}

/// The binary, with nothing from the environment and a home of its own.
pub fn dewar(home: &TempDir) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dewar"));
    command.env_clear().env("DEWAR_HOME", home.path()).env("HF_HOME", home.path().join("hf")).stdin(Stdio::null());
    command.env("HOME", home.path()).env("OLLAMA_MODELS", home.path().join("ollama"));
    // So that a machine's GPU changes no result.
    command.env("DEWAR_DEVICE", "cpu");
    command
}

/// The one message of a command that fails with `status`.
#[track_caller]
pub fn failure(command: &mut Command, status: i32) -> String {
    let output = command.output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(status), "{message}");
    assert!(output.stdout.is_empty() && (status == 2 || message.lines().count() == 1), "{message}");
    message
}

/// It takes any status as an answer.
pub fn agent() -> ureq::Agent {
    ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().into()
}

pub struct Server {
    pub child: Child,
    pub url: String,
    pub banner: String,
    pub key: Option<&'static str>,
    _home: Option<TempDir>,
}

impl Server {
    pub fn start(model: &Path, flags: &[&str]) -> Self {
        let home = tempfile::tempdir().unwrap();
        let mut server = Self::start_in(&home, model, flags);
        server._home = Some(home);
        server
    }

    pub fn start_in(home: &TempDir, model: &Path, flags: &[&str]) -> Self {
        Self::start_with(dewar(home), model, flags)
    }

    pub fn start_with(mut command: Command, model: &Path, flags: &[&str]) -> Self {
        command.args(["serve", "--port", "0", "--model"]).arg(model).args(flags).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (mut said, mut lines) = (String::new(), BufReader::new(child.stderr.as_mut().unwrap()));
        while !said.contains("Serving") {
            assert!(lines.read_line(&mut said).unwrap() > 0, "{said}");
        }
        let url = said.split_whitespace().rfind(|word| word.starts_with("http://")).unwrap().to_owned();
        let mut server = Self::of(child, url);
        server.banner = said;
        server
    }

    pub fn of(child: Child, url: String) -> Self {
        Self { child, url, banner: String::new(), key: None, _home: None }
    }

    /// Sends SIGTERM, and expects a clean exit.
    #[cfg(unix)]
    pub fn terminate(mut self) {
        // SAFETY: `kill` touches no memory, and the id is our child's.
        unsafe { libc::kill(self.child.id() as libc::pid_t, libc::SIGTERM) };
        assert!(self.child.wait().unwrap().success());
    }

    /// A POST if there is a body, and otherwise a GET.
    pub fn send(&self, route: &str, body: Option<&str>) -> (u16, String) {
        let (agent, url, key) = (agent(), format!("{}{route}", self.url), self.key.unwrap_or("none"));
        let mut response = body
            .map_or_else(
                || agent.get(&url).header("x-api-key", key).call(),
                |body| agent.post(&url).header("x-api-key", key).send(body),
            )
            .unwrap();
        (response.status().as_u16(), response.body_mut().read_to_string().unwrap())
    }

    #[track_caller]
    pub fn get(&self, route: &str) -> Value {
        let (status, text) = self.send(route, None);
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    /// The status and the body of a request that fails.
    #[track_caller]
    pub fn refusal(&self, route: &str, body: &Value) -> String {
        let (status, text) = self.send(route, Some(&body.to_string()));
        format!("{status} {text}")
    }

    #[track_caller]
    pub fn post(&self, route: &str, body: &Value) -> Value {
        let (status, text) = self.send(route, Some(&body.to_string()));
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    #[track_caller]
    pub fn stream(&self, route: &str, body: &Value) -> Vec<Value> {
        let (_, text) = self.send(route, Some(&with(body, serde_json::json!({"stream": true})).to_string()));
        let events = text.strip_suffix("data: [DONE]\n\n").expect(&text).split_terminator("\n\n");
        events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// An object with more fields.
pub fn with(base: &Value, more: Value) -> Value {
    let mut merged = base.clone();
    merged.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    merged
}

/// One field of each object in a list.
pub fn each<'a>(objects: &'a Value, pointer: &str) -> Vec<&'a str> {
    objects.as_array().unwrap().iter().map(|object| object.pointer(pointer).unwrap().as_str().unwrap()).collect()
}

pub fn tokens(rng: &mut fastrand::Rng, len: usize) -> Vec<u32> {
    (0..len).map(|_| rng.u32(..512)).collect()
}
