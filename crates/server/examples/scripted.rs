//! A server whose replies another program writes, for the suites with real clients: `scripted FOLDER CONTEXT`.
//! It takes `DEWAR_API_KEY`.
//!
//! It prints its port. For each request it then prints `{"prompt", "tokens"}`, and reads `{"text", "silence", "pace"}`.

#[path = "../tests/protocols/scripted.rs"]
mod scripted;

use std::io::stdin;
use std::sync::Arc;
use std::time::Duration;

use dewar_server::{Access, Config};
use serde_json::{Value, json};

fn main() {
    let [_, folder, context] = std::env::args().collect::<Vec<_>>().try_into().expect("a folder and a context");
    let script = |prompt: String, tokens: &[u32]| {
        let mut replies = stdin().lock();
        println!("{}", json!({"prompt": prompt, "tokens": tokens}));
        let reply: Value = serde_json::Deserializer::from_reader(&mut replies).into_iter().next().unwrap().unwrap();
        let [silence, pace] =
            ["silence", "pace"].map(|key| Duration::from_secs_f64(reply[key].as_f64().unwrap_or(0.0)));
        scripted::Line { text: reply["text"].as_str().map(Into::into), silence, pace }
    };
    let service = scripted::service(folder.as_ref(), context.parse().unwrap(), Arc::new(script));
    let access = Access::new(std::env::var("DEWAR_API_KEY").ok().as_deref(), Vec::new(), Vec::new());
    println!("{}", scripted::serve(scripted::app(Config { access, ..Config::default() }, service)).port());
    loop {
        std::thread::park();
    }
}
