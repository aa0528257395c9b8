//! Runs the `llama-bench` of llama.cpp or of ik_llama.cpp on the same work.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::speed_report::{Speeds, Work};

pub struct LlamaBench {
    program: PathBuf,
    model: PathBuf,
    threads: usize,
}

impl LlamaBench {
    pub fn new(flag: &str, folder: &Path, model: &Path, threads: usize) -> Result<Self> {
        Ok(Self {
            program: crate::config::peer_program(flag, folder, "llama-bench", model)?,
            model: model.to_owned(),
            threads,
        })
    }

    pub fn measure(&self, work: &Work) -> Result<Speeds> {
        let [prompt, decode] = [work.prompt_tokens, work.decode_tokens].map(|tokens| tokens.to_string());
        let ([prefill], [decode]) =
            (self.run(&["-p", &prompt, "-n", "0"])?, self.run(&["-p", "0", "-n", &decode, "-d", &prompt])?);
        Ok(Speeds { prefill, decode })
    }

    /// ik_llama.cpp with its repacking and without. Each phase counts at its better speed.
    pub fn measure_ik(&self, work: &Work) -> Result<Speeds> {
        let (prompt, both) = (work.prompt_tokens.to_string(), format!("{},{}", work.prompt_tokens, work.decode_tokens));
        let [plain, repacked] =
            ["0", "1"].map(|repack| self.run::<2>(&["-p", &prompt, "-n", "0", "-gp", &both, "-rtr", repack]));
        let (plain, repacked) = (plain?, repacked?);
        Ok(Speeds { prefill: plain[0].max(repacked[0]), decode: plain[1].max(repacked[1]) })
    }

    /// Tokens a second, for each test that the flags ask for.
    fn run<const TESTS: usize>(&self, flags: &[&str]) -> Result<[f64; TESTS]> {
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
        command.args(flags);
        let name = self.program.display();
        let output = command.output().with_context(|| format!("cannot run {name}"))?;
        let complaints = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{name} failed: {}", complaints.lines().last().unwrap_or("it gave no reason"));
        let tests: Option<Vec<Test>> = serde_json::from_slice(&output.stdout).ok();
        let speeds = tests.and_then(|tests| tests.iter().map(|test| test.avg_ts).collect::<Vec<_>>().try_into().ok());
        speeds.with_context(|| format!("{name} gave no result"))
    }
}
