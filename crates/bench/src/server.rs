//! A server under measurement, Dewar or llama-server, in a process of its own and behind one client.

use std::fs::File;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use dewar_runtime::{Host, LoadPlan};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::children::running;
use crate::config::{BenchConfig, gpu_layers, peer_program};

const START_LIMIT: Duration = Duration::from_secs(600);

pub struct Server {
    command: Command,
    child: Option<Child>,
    url: String,
    agent: ureq::Agent,
    /// Holds its log and its disk cache, so that the user's own is left alone.
    home: TempDir,
    is_peer: bool,
}

pub struct Answer {
    pub seconds: f64,
    pub body: Value,
}

impl Answer {
    pub fn timing(&self, name: &str) -> Result<f64> {
        self.body["timings"][name].as_f64().with_context(|| format!("a reply has no `timings.{name}`"))
    }
}

impl Server {
    pub fn dewar(config: &BenchConfig, host: &Host, context: usize, drafts: bool) -> Result<Self> {
        Self::start(host, std::env::current_exe()?, false, |command, home| {
            for variable in ["DEWAR_API_KEY", "DEWAR_REQUEST_TIMEOUT", "DEWAR_QUEUE_SIZE", "DEWAR_UPSTREAM"] {
                command.env_remove(variable);
            }
            command.env("DEWAR_HOME", home).args(["serve", "--idle-release", "off", "--engine", "native"]);
            command.args(&config.server_arguments).args(["--context", &context.to_string()]);
            command.arg("--draft").arg(if drafts { &*config.draft } else { Path::new("off") });
        })
    }

    /// llama-server, with `streams` slots of `context` tokens each.
    pub fn llama(
        folder: &Path,
        host: &Host,
        plan: &LoadPlan,
        [streams, context]: [usize; 2],
        flags: &[&str],
    ) -> Result<Self> {
        Self::start(host, peer_program("--peer", folder, "llama-server", &plan.source.path)?, true, |command, home| {
            command.arg("-m").arg(&plan.source.path).arg("--slot-save-path").arg(home);
            command.args(["-t", &host.threads().to_string(), "-ngl", gpu_layers(&*plan.placement.backend)]).args(flags);
            command.args(["-np", &streams.to_string(), "-c", &(streams * context).to_string()]);
        })
    }

    fn start(
        host: &Host,
        program: PathBuf,
        is_peer: bool,
        configure: impl FnOnce(&mut Command, &Path),
    ) -> Result<Self> {
        let parent = host.home.folder()?;
        let home = std::fs::create_dir_all(parent).and_then(|()| TempDir::with_prefix_in("bench-", parent));
        let home = home.with_context(|| parent.display().to_string())?;
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let mut command = Command::new(program);
        configure(&mut command, home.path());
        command.args(["--host", "127.0.0.1", "--port", &port.to_string()]).stdin(Stdio::null()).stdout(Stdio::null());
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).max_idle_connections(0);
        let mut server = Self {
            command,
            child: None,
            url: format!("http://127.0.0.1:{port}"),
            agent: config.build().into(),
            home,
            is_peer,
        };
        server.launch()?;
        Ok(server)
    }

    fn launch(&mut self) -> Result<()> {
        let (log, name) = (self.home.path().join("log"), self.command.get_program().display().to_string());
        let spawned = self.command.stderr(File::create(&log)?).spawn();
        let child = self.child.insert(spawned.with_context(|| format!("cannot run {name}"))?);
        running().push((child.id(), self.home.path().into()));
        let (ready, began) =
            (format!("{}/{}", self.url, if self.is_peer { "health" } else { "ready" }), Instant::now());
        while !self.agent.get(&ready).call().is_ok_and(|response| response.status() == 200) {
            if child.try_wait()?.is_some() || began.elapsed() > START_LIMIT {
                bail!(
                    "{name} did not start: {}",
                    std::fs::read_to_string(log)?.lines().last().unwrap_or("it gave no reason")
                );
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    /// Stops and starts again. Returns the seconds that it then takes to have the first slot's conversation at hand:
    /// llama-server must be told to save and restore it, while Dewar does both unasked.
    pub fn restart(&mut self) -> Result<f64> {
        let slot = json!({"filename": "slot.bin"});
        if self.is_peer {
            self.post("/slots/0?action=save", &slot)?;
        }
        self.stop();
        self.launch()?;
        if self.is_peer { Ok(self.post("/slots/0?action=restore", &slot)?.seconds) } else { Ok(0.0) }
    }

    fn stop(&mut self) {
        let Some(mut child) = self.child.take() else { return };
        running().retain(|(process, _)| *process != child.id());
        if let Ok(None) = child.try_wait() {
            #[cfg(unix)]
            // SAFETY: `kill` touches no memory, and the id is still our child's, since nobody has waited for it.
            unsafe {
                libc::kill(child.id() as libc::pid_t, libc::SIGTERM)
            };
            #[cfg(not(unix))]
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    pub fn process(&self) -> Option<u32> {
        self.child.as_ref().map(Child::id)
    }

    pub fn post(&self, route: &str, body: &Value) -> Result<Answer> {
        let (url, began) = (format!("{}{route}", self.url), Instant::now());
        let mut response =
            self.agent.post(&url).content_type("application/json").send(body.to_string()).context(url.clone())?;
        let text = response.body_mut().read_to_string()?;
        ensure!(response.status() == 200, "{url} answered {}: {text}", response.status());
        Ok(Answer { seconds: began.elapsed().as_secs_f64(), body: serde_json::from_str(&text)? })
    }

    /// A greedy reply of exactly `tokens` tokens to random ones.
    pub fn complete(&self, prompt: &[u32], tokens: usize) -> Result<Answer> {
        self.post(
            "/v1/completions",
            &json!({"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": true}),
        )
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}
