//! `dewar run` with pipes, and in a pseudo-terminal.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use tempfile::TempDir;

use crate::support::*;

fn run(home: &TempDir) -> Command {
    let mut command = dewar(home);
    command.args(["run", "--max-tokens=12", "--temperature=0"]).env("DEWAR_MODEL", fixture("qwen3"));
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[test]
fn piped_text_comes_before_the_prompt_and_a_silent_pipe_is_given_up_aloud() {
    let home = tempfile::tempdir().unwrap();
    let [both, alone] = ["Plum.\n\nWhich?", "Which?"].map(|prompt| run(&home).arg(prompt).output().unwrap().stdout);
    assert_ne!(both, alone);
    let start = |flags: &[&str]| {
        let mut child = run(&home).args(flags).arg("Which?").stdin(Stdio::piped()).spawn().unwrap();
        (child.stdin.take().unwrap(), child)
    };
    let [mut prompt, mut begun, mut awaited, silent] = [&[][..], &[], &["--wait-for-input"], &[]].map(start);
    prompt.0.write_all(b"Plum.\r\n").and_then(|()| begun.0.write_all(b"Pl")).unwrap();
    drop(prompt.0);
    let output = silent.1.wait_with_output().unwrap();
    assert!(output.stdout == alone && String::from_utf8(output.stderr).unwrap().contains("nothing was piped in"));
    std::thread::sleep(Duration::from_millis(500));
    begun.0.write_all(b"um.").and_then(|()| awaited.0.write_all(b"Plum.")).unwrap();
    drop((begun.0, awaited.0));
    for child in [prompt.1, begun.1, awaited.1] {
        assert_eq!(child.wait_with_output().unwrap().stdout, both);
    }
}

#[test]
fn a_first_argument_that_is_plainly_a_model_picks_it() {
    let (home, llama) = (tempfile::tempdir().unwrap(), fixture("llama"));
    let answer = |command: &mut Command| command.output().unwrap().stdout;
    let expected = answer(run(&home).arg("--model").arg(&llama).arg("Who?"));
    assert_eq!(answer(run(&home).arg(&llama).arg("Who?")), expected);
    assert!(failure(run(&home).args(["--offline", "smol:135m", "Who?"]), 1).contains("SmolLM2-135M"));
    assert!(failure(run(&home).args(["--offline", "hf.co/o/r:Q4_0", "Who?"]), 1).contains("o/r:Q4_0"));
    assert_eq!(answer(run(&home).args(["flint", "is", "hard"])), answer(run(&home).arg("flint is hard")));
    assert_eq!(answer(run(&home).arg("-m").arg(&llama).args(["4b", "?"])), answer(run(&home).arg(&llama).arg("4b ?")));
}

#[cfg(target_os = "linux")]
#[test]
fn ctrl_c_stops_a_reply_or_a_line_and_not_the_chat_and_no_key_is_logged() {
    // Without an end token, only Ctrl-C ends a reply before the context does.
    let (home, model) = (tempfile::tempdir().unwrap(), copy_of("llama"));
    edit_json(&model.path().join("config.json"), |config| config["max_position_embeddings"] = 100_000.into());
    for name in ["config.json", "generation_config.json", "tokenizer_config.json"].map(|name| model.path().join(name)) {
        edit_json(&name, |config| config.as_object_mut().unwrap().retain(|key, _| !key.starts_with("eos_token")));
    }
    std::fs::write(model.path().join("chat_template.jinja"), "{{ messages[-1].content }}").unwrap();
    let line = format!("exec '{}' run --temperature 0 --draft off -vv", env!("CARGO_BIN_EXE_dewar"));
    // `script` gives its command a terminal.
    let mut command = Command::new("/usr/bin/timeout");
    command.env_clear().envs(dewar(&home).get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.env("DEWAR_LOG_FILE", home.path().join("log"));
    command.env("TERM", "xterm").env("DEWAR_MODEL", model.path()).args([
        "60",
        "/usr/bin/script",
        "-qec",
        &line,
        "/dev/null",
    ]);
    let mut chat = Server::of(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap(), String::new());
    let (mut keys, mut screen) = (chat.child.stdin.take().unwrap(), chat.child.stdout.take().unwrap());
    let mut press = |pressed: &str, is_enough: &dyn Fn(&str) -> bool| {
        keys.write_all(pressed.as_bytes()).unwrap();
        let (mut shown, mut more) = (String::new(), [0; 4096]);
        while !is_enough(&shown) {
            let count = screen.read(&mut more).unwrap();
            shown += &String::from_utf8_lossy(&more[..count]);
            assert!(count > 0 && shown.len() < 40_000, "{shown}");
        }
    };
    // The editor turns bracketed paste on for each line.
    let prompts = |shown: &str| shown.split_once("\x1B[?2004h").is_some_and(|(_, after)| after.contains("> "));
    press("", &prompts);
    for _ in 0..2 {
        press("half a line", &|shown| shown.contains("ne"));
        press("\x03", &prompts);
        press("Who?\r", &|shown| shown.len() > 600 && !prompts(shown));
        press("\x03", &prompts);
    }
    press("\x04", &|_| true);
    assert!(chat.child.wait().unwrap().success());
    let log = std::fs::read_to_string(home.path().join("log")).unwrap();
    let requests = log.matches("outcome=cancelled").count();
    assert!(
        log.lines().count() == 1 + requests && log.contains("the engine has started") && !log.contains("Who"),
        "{log}"
    );
}
