//! Agents' runs, as `tools/agent_bench.py` records them.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use dewar_formats::read_text;
use serde::Deserialize;
use serde_json::{Map, Value, json};

pub const ROUTE: &str = "/v1/chat/completions";
const VERSION: u64 = 1;

#[derive(Deserialize)]
pub struct Run {
    pub task: String,
    pub turns: Vec<Turn>,
}

#[derive(Deserialize)]
pub struct Turn {
    route: String,
    pub request: Map<String, Value>,
    /// `None` if the request failed, the agent left it, or the server gave no count.
    pub reply_tokens: Option<usize>,
}

impl Turn {
    /// Whether the client has done no more than add messages.
    pub fn extends(&self, earlier: &Self) -> bool {
        let [ours, theirs] = [self, earlier].map(|turn| turn.request.get("messages").and_then(Value::as_array));
        ours.zip(theirs).is_some_and(|(ours, theirs)| ours.starts_with(theirs))
            && self.request.iter().all(|(key, value)| key == "messages" || earlier.request.get(key) == Some(value))
            && self.request.len() == earlier.request.len()
    }
}

/// In the order of their names, without the turns whose length is not known.
pub fn read(folder: &Path) -> Result<Vec<Run>> {
    let entries = folder.read_dir().with_context(|| format!("--runs {}", folder.display()))?;
    let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    // macOS leaves a hidden twin of each file on other systems' disks.
    let is_hidden = |path: &Path| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "json") && !is_hidden(path));
    paths.sort();
    let runs = paths.iter().map(|path| parse(&read_text(path)?).with_context(|| path.display().to_string()));
    let runs = runs.collect::<Result<Vec<_>>>()?;
    ensure!(
        runs.iter().any(|run| !run.turns.is_empty()),
        "--runs {} holds no answered request; `tools/agent_bench.py --out` records some",
        folder.display()
    );
    Ok(runs)
}

fn parse(text: &str) -> Result<Run> {
    let file: Value = serde_json::from_str(text)?;
    ensure!(file["version"] == VERSION, "this is not a recorded run of version {VERSION}");
    let mut run: Run = serde_json::from_value(file)?;
    ensure!(run.turns.iter().all(|turn| turn.route == ROUTE), "only runs on {ROUTE} can be replayed");
    run.turns.retain(|turn| turn.reply_tokens.is_some_and(|tokens| tokens > 0));
    Ok(run)
}

/// Each is kept as its last state, in which every message of the assistant's was one turn.
pub fn built_in() -> Vec<Run> {
    #[derive(Deserialize)]
    struct File {
        system: String,
        tools: Value,
        runs: Vec<Transcript>,
    }
    #[derive(Deserialize)]
    struct Transcript {
        task: String,
        reply_tokens: Vec<usize>,
        messages: Vec<Value>,
    }
    let File { system, tools, runs } = serde_json::from_str(include_str!("prompts/agent.json")).expect("it is ours");
    let unfold = |Transcript { task, reply_tokens, mut messages }| {
        messages.insert(0, json!({"role": "system", "content": system}));
        let replies = (0..messages.len()).filter(|&index| messages[index]["role"] == "assistant");
        let turns = replies.zip(reply_tokens).map(|(index, tokens)| Turn {
            route: ROUTE.into(),
            request: Map::from_iter([("messages".into(), messages[..index].into()), ("tools".into(), tools.clone())]),
            reply_tokens: Some(tokens),
        });
        Run { task, turns: turns.collect() }
    };
    runs.into_iter().map(unfold).collect()
}
