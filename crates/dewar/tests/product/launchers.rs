//! The launchers, with shell scripts as agents. `tests/suites` runs the real ones.
#![cfg(unix)]

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::support::*;

const AGENTS: [&str; 7] = ["claude", "codex", "opencode", "pi", "hermes", "aider", "goose"];
const SHOW_ALL: &str = r#"printf '[%s]\n' "$@"; env | grep -v '^_=\|^SHLVL=' | sort"#;

/// `dewar AGENT`, where the agent is this script.
fn launcher(home: &TempDir, agent: &str, script: &str) -> Command {
    // By a program of its own, since a file that a forking test still holds open cannot be run.
    let path = home.path().join(agent);
    let write =
        Command::new("/bin/sh").args(["-c", r#"printf '#!/bin/sh\n%s\n' "$1" > "$0""#]).arg(&path).arg(script).status();
    assert!(write.unwrap().success());
    std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    let mut command = dewar(home);
    command.env("PATH", format!("{}:/usr/bin:/bin", home.path().display())).arg(agent);
    command
}

fn port(url: &str) -> &str {
    url.trim().rsplit(':').next().unwrap()
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn an_agent_gets_the_running_server_its_context_and_its_own_arguments() {
    let (home, server) = (
        tempfile::Builder::new().prefix("it's é ").tempdir().unwrap(),
        Server::start(&fixture("llama"), &["--context", "777"]),
    );
    for agent in AGENTS {
        let command = |flags: &[&str]| {
            let mut command = launcher(&home, agent, SHOW_ALL);
            command.args(["--port", port(&server.url)]).args(flags).args(["--", "--model", "a 'b' $c"]);
            command
        };
        let shown = output(&mut command(&[]));
        let files = home.path().join("agents").read_dir().into_iter().flatten().flatten();
        let named = files.filter(|folder| shown.contains(folder.file_name().to_str().unwrap()));
        let named = named.flat_map(|folder| folder.path().read_dir().unwrap().flatten());
        let told = named.fold(shown.clone(), |told, file| told + &std::fs::read_to_string(file.path()).unwrap());
        assert!(shown.contains("[--model]\n[a 'b' $c]\n") && told.contains(&server.url), "{told}");
        assert!(told.contains("777"), "{told}");

        let mut printing = command(&["--print"]);
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &output(&mut printing)]).env_clear();
        assert_eq!(output(shell.envs(printing.get_envs().filter_map(|(name, value)| Some((name, value?))))), shown);
    }
}

#[test]
fn the_users_settings_are_kept_but_not_their_keys_for_other_services() {
    let (home, server) = (tempfile::tempdir().unwrap(), Server::start(&fixture("llama"), &[]));
    let shown = |agent, variables: &[(&str, &str)], arguments: &[&str]| {
        let mut command = launcher(&home, agent, SHOW_ALL);
        output(command.envs(variables.iter().copied()).args(["--port", port(&server.url), "--"]).args(arguments))
    };
    let own = [("ANTHROPIC_API_KEY", "secret"), ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", "5"), ("no_proxy", "corp")];
    let claude = shown("claude", &own, &[]);
    assert!(!claude.contains("secret") && claude.contains("OUTPUT_TOKENS=5\n") && claude.contains("=corp,127.0.0.1\n"));
    let config = [("OPENCODE_CONFIG_CONTENT", r#"{"theme": "dark", "provider": {"mine": {}}}"#)];
    assert!(shown("opencode", &config, &[]).contains(r#"{"theme":"dark","provider":{"mine":{},"dewar":"#));
    assert!(shown("pi", &[], &["list"]).starts_with("[list]\n"));
    let codex = shown("codex", &[], &["exec", "-c", "a=1", "--config=b=2", "--", "-c"]);
    assert!(codex.contains("[-c]\n[a=1]\n[--config=b=2]\n[exec]\n[--]\n[-c]\n"), "{codex}");
}

#[test]
fn a_server_of_its_own_outlives_ctrl_c_and_ends_with_the_agent() {
    let home = tempfile::tempdir().unwrap();
    for (ending, status) in [(None, 7), (Some(libc::SIGTERM), 128 + libc::SIGTERM)] {
        let mut command = launcher(&home, "goose", "echo $OPENAI_HOST; read status; exit $status");
        command.args(["--port", "0", "--model"]).arg(fixture("llama"));
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let mut server = Server::of(child, String::new());
        BufReader::new(server.child.stdout.as_mut().unwrap()).read_line(&mut server.url).unwrap();
        server.url.pop();
        let (mut input, id) = (server.child.stdin.take().unwrap(), server.child.id());
        // SAFETY: `kill` touches no memory, and the id is our child's.
        let signal = |signal| _ = unsafe { libc::kill(id as libc::pid_t, signal) };
        signal(libc::SIGINT);
        server.post("/v1/completions", &serde_json::json!({"prompt": "Hello"}));
        ending.map_or_else(|| writeln!(input, "7").unwrap(), signal);
        assert_eq!(server.child.wait().unwrap().code(), Some(status));
        assert!(TcpStream::connect(server.url.trim_start_matches("http://")).is_err());
    }
}

#[test]
fn what_stands_in_the_way_is_named() {
    let home = tempfile::tempdir().unwrap();
    let missing = failure(dewar(&home).env("PATH", home.path()).arg("codex"), 1);
    assert!(missing.contains("npm install -g @openai/codex"));

    let server = Server::start(&fixture("llama"), &[]);
    let other = failure(launcher(&home, "pi", "").args(["--port", port(&server.url), "--model", "smol"]), 1);
    assert!(other.contains("serves llama") && other.contains("--port"), "{other}");

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = listener.local_addr().unwrap().port().to_string();
    std::thread::spawn(move || {
        listener.incoming().for_each(|stream| _ = stream.unwrap().write_all(b"SSH-2.0\r\n\r\n"))
    });
    let foreign = failure(launcher(&home, "pi", "").args(["--port", &taken]), 1);
    assert!(foreign.contains("another program") && foreign.contains("--port"), "{foreign}");
}

#[test]
fn a_key_reaches_the_agents_environment_and_nothing_else() {
    let (home, server) = (tempfile::tempdir().unwrap(), Server::start(&fixture("llama"), &["--api-key", "sesame"]));
    assert!(failure(launcher(&home, "pi", "").args(["--port", port(&server.url)]), 1).contains("DEWAR_API_KEY"));
    for agent in AGENTS {
        let script = r#"echo "$@"; grep -r sesame "$DEWAR_HOME/agents"; echo ===; env | grep -v ^DEWAR_API_KEY"#;
        let mut command = launcher(&home, agent, script);
        let shown = output(command.env("DEWAR_API_KEY", "sesame").args(["--port", port(&server.url)]));
        let (elsewhere, environment) = shown.split_once("===").unwrap();
        assert!(!elsewhere.contains("sesame") && environment.contains("=sesame\n"), "{shown}");
        let printed = output(command.arg("--print"));
        assert!(!printed.contains("sesame") && printed.contains(r#"="$DEWAR_API_KEY""#));
    }
}

#[test]
fn the_first_prompts_time_is_said_before_the_agent_starts() {
    let home = tempfile::tempdir().unwrap();
    let mut command = launcher(&home, "claude", "echo started >&2");
    let said = command.args(["--port", "0", "--model"]).arg(fixture("llama")).output().unwrap().stderr;
    let said = String::from_utf8(said).unwrap();
    assert!(said.contains("tokens, and takes about ") && said.ends_with("unless it is cached.\nstarted\n"), "{said}");
}

#[test]
fn a_flag_that_the_running_server_lacks_is_refused() {
    let (home, server) = (tempfile::tempdir().unwrap(), Server::start(&fixture("llama"), &["--top-k", "5"]));
    let command = |flag: &str| {
        let mut command = launcher(&home, "pi", "");
        command.args(["--port", port(&server.url), flag]);
        command
    };
    output(&mut command("--top-k=5"));
    for flag in
        ["--top-k=6", "--thinking=off", "--coaching=on", "--stop-loops=on", "--date=today", "--tool-format=hermes"]
    {
        assert!(failure(&mut command(flag), 1).contains(flag.split('=').next().unwrap()));
    }
}

#[test]
fn an_option_for_loading_that_the_running_server_lacks_is_a_warning() {
    let (home, server) = (tempfile::tempdir().unwrap(), Server::start(&fixture("llama"), &["--context", "777"]));
    let said = |flags: &[&str]| {
        let ran = launcher(&home, "pi", "").args(["--port", port(&server.url)]).args(flags).output().unwrap();
        assert!(ran.status.success());
        String::from_utf8(ran.stderr).unwrap()
    };
    assert!(!said(&["--context=777", "--model", fixture("llama").to_str().unwrap()]).contains("all the same"));
    assert!(said(&["--context=778"]).contains("not started with this --context, and is used all the same"));
    assert!(said(&["--kv-cache=f16"]).contains("not started with this --kv-cache"));
}

#[test]
fn a_version_that_is_unknown_is_a_warning_and_opencode_2_stands_alone_or_not_at_all() {
    let (home, server) = (tempfile::tempdir().unwrap(), Server::start(&fixture("llama"), &[]));
    let launch = |agent, version: &str, models: &str, arguments: &[&str]| {
        let script = format!(r#"case $1 in --version) echo {version};; models) echo {models};; *) echo "$@";; esac"#);
        let output =
            launcher(&home, agent, &script).args(["--port", port(&server.url), "--"]).args(arguments).output().unwrap();
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap())
    };
    for agent in AGENTS {
        assert!(
            launch(agent, "v9.0.1", "dewar/m", &[])[1].contains(&format!("warning: version 9 of {agent} is unknown"))
        );
    }
    let [ran, said] = launch("opencode", "v2.2.5", "dewar/m", &["run", "hi"]);
    assert!(ran == "--standalone run hi\n" && !said.contains("unknown"), "{said}");
    assert_eq!(launch("opencode", "1.19.5", "", &["run", "hi"])[0], "run hi\n");
    let [ran, said] = launch("opencode", "v2.2.5", "own/x", &["run", "hi"]);
    assert!(ran.is_empty() && said.contains("enabled_providers"), "{said}");
    assert!(launch("claude", "2.1.358", "", &["--cloud"])[1].contains("with `--cloud`, claude may use another server"));
}
