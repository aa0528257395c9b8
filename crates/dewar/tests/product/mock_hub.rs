//! A hub on loopback, whose repositories are folders.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::dewar;

#[derive(Default)]
struct State {
    folders: HashMap<String, PathBuf>,
    ignores_ranges: bool,
    /// The weights files that were asked for without an end.
    downloads: Vec<String>,
    requests: usize,
    /// That of the last request.
    token: Option<String>,
}

pub struct Hub {
    pub url: String,
    state: Arc<Mutex<State>>,
    pub home: TempDir,
}

impl Hub {
    pub fn start() -> Self {
        let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<State>>::default());
        let (url, shared) = (format!("http://{}", listener.local_addr().unwrap()), state.clone());
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| _ = answer(stream, &shared)));
        Self { url, state, home: tempfile::tempdir().unwrap() }
    }

    /// At every revision, whichever the `name` has.
    pub fn serve(&self, name: &str, folder: &Path) {
        self.state.lock().unwrap().folders.insert(name.split(['@', ':']).next().unwrap().into(), folder.into());
    }

    pub fn ignore_ranges(&self) {
        self.state.lock().unwrap().ignores_ranges = true;
    }

    pub fn downloads(&self) -> Vec<String> {
        self.state.lock().unwrap().downloads.clone()
    }

    pub fn requests(&self) -> usize {
        self.state.lock().unwrap().requests
    }

    pub fn token(&self) -> Option<String> {
        self.state.lock().unwrap().token.clone()
    }

    pub fn dewar(&self, arguments: &[&str]) -> Command {
        let mut command = dewar(&self.home);
        command.env("HF_ENDPOINT", &self.url).args(arguments);
        command
    }

    /// The standard output and error of a command that succeeds.
    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> (String, String) {
        let output = self.dewar(arguments).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        (String::from_utf8_lossy(&output.stdout).into(), String::from_utf8(output.stderr).unwrap())
    }

    #[track_caller]
    pub fn report(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.run(&[arguments, &["--json"]].concat()).0).unwrap()
    }

    pub fn stored(&self) -> Vec<String> {
        let models = self.report(&["list"])["models"].take();
        models.as_array().unwrap().iter().map(|model| model["name"].as_str().unwrap().into()).collect()
    }
}

fn tree(folder: &Path, prefix: &str) -> Vec<Value> {
    let describe = |entry: std::fs::DirEntry| {
        let (path, found) = (format!("{prefix}{}", entry.file_name().display()), entry.metadata().unwrap());
        let kind = if found.is_dir() { "directory" } else { "file" };
        let own = json!({"type": kind, "path": path, "size": found.len()});
        [vec![own], tree(&entry.path(), &format!("{path}/"))].concat()
    };
    folder.read_dir().into_iter().flatten().flatten().flat_map(describe).collect()
}

/// The hub is its own SOCKS 5 proxy, for any host that is given by name.
fn answer_socks(stream: &mut TcpStream) -> io::Result<()> {
    let mut first = [0];
    if stream.peek(&mut first)? == 0 || first != [5] {
        return Ok(());
    }
    // The greeting and the request each have a length after their head, and the request ends with a port.
    for (head, tail, reply) in [(2, 0, &[5, 0][..]), (5, 2, &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])] {
        let mut bytes = vec![0; head];
        stream.read_exact(&mut bytes)?;
        stream.read_exact(&mut vec![0; usize::from(bytes[head - 1]) + tail])?;
        stream.write_all(reply)?;
    }
    Ok(())
}

fn answer(mut stream: TcpStream, state: &Mutex<State>) -> io::Result<()> {
    answer_socks(&mut stream)?;
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let mut send = |status: u16, len: u64, body: &mut dyn Read| {
        write!(stream, "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {len}\r\n\r\n")?;
        io::copy(&mut body.take(len), &mut stream).map(drop)
    };
    let mut state = state.lock().unwrap();
    state.requests += 1;
    state.token = head.iter().find_map(|line| line.strip_prefix("authorization: Bearer ")).map(Into::into);
    let path = head[0].split(' ').nth(1).unwrap();
    let parts: Vec<_> = path.trim_start_matches("/api/models").splitn(6, '/').collect();
    let Some(folder) = state.folders.get(&parts[1..3].join("/")).cloned() else {
        return send(404, 0, &mut io::empty());
    };
    if parts[3] != "resolve" {
        let commit = std::fs::read_to_string(folder.join("COMMIT")).unwrap_or("c0ffee".into());
        let reply = if parts[3] == "tree" { json!(tree(&folder, "")) } else { json!({"sha": commit}) }.to_string();
        return send(200, reply.len() as u64, &mut reply.as_bytes());
    }
    let mut file = File::open(folder.join(parts[5]))?;
    let range = head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
    if range.is_none_or(|(_, last)| last.is_empty()) && (path.ends_with(".gguf") || path.ends_with(".safetensors")) {
        state.downloads.push(parts[5].into());
    }
    let (size, range) = (file.metadata()?.len(), range.filter(|_| !state.ignores_ranges));
    let Some((first, last)) = range else { return send(200, size, &mut file) };
    let start = file.seek(SeekFrom::Start(first.parse().unwrap()))?;
    send(206, last.parse().map_or(size, |last: u64| last + 1) - start, &mut file)
}
