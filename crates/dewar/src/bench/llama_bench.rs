//! Runs llama.cpp's `llama-bench` on the same work.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::speed_report::{Speeds, Work};

pub struct LlamaBench {
    program: PathBuf,
    model: PathBuf,
    threads: usize,
}

impl LlamaBench {
    pub fn new(folder: &Path, model: &Path, threads: usize) -> Result<Self> {
        Ok(Self { program: super::peer_program(folder, "llama-bench", model)?, model: model.to_owned(), threads })
    }

    pub fn measure(&self, work: &Work) -> Result<Speeds> {
        let prefill = self.run([work.prompt_tokens, 0, 0])?;
        Ok(Speeds { prefill, decode: self.run([0, work.decode_tokens, work.prompt_tokens])? })
    }

    /// Tokens a second, for a prompt's length, the tokens to decode, and the tokens before both.
    fn run(&self, lengths: [usize; 3]) -> Result<f64> {
        #[derive(Deserialize)]
        struct Test {
            avg_ts: f64,
        }
        let mut command = Command::new(&self.program);
        command.arg("-m").arg(&self.model).args([
            "-t",
            &self.threads.to_string(),
            "-ngl",
            "0",
            "-r",
            "1",
            "-o",
            "json",
        ]);
        for (flag, length) in ["-p", "-n", "-d"].into_iter().zip(lengths) {
            command.args([flag, &length.to_string()]);
        }
        let name = self.program.display();
        let output = command.output().with_context(|| format!("cannot run {name}"))?;
        let complaints = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{name} failed: {}", complaints.lines().last().unwrap_or("it gave no reason"));
        let [test]: [Test; 1] =
            serde_json::from_slice(&output.stdout).with_context(|| format!("{name} gave no result"))?;
        Ok(test.avg_ts)
    }
}
