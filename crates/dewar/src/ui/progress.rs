//! What the terminal shows while a model is found, planned and downloaded.

use std::any::Any;
use std::io::IsTerminal;

use dewar_hub::{Progress, Repo};
use dewar_runtime::{Host, Notice, Observer, Planner};
use indicatif::{DecimalBytes, HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

use super::{terminal, wording};

/// In a terminal, a larger download needs a yes unless the user named it.
const UNASKED_BYTES: u64 = 2_000_000_000;

pub fn planner(host: &Host) -> Planner<'_> {
    Planner { host, observer: &Terminal }
}

pub struct Terminal;

impl Observer for Terminal {
    fn notice(&self, notice: Notice) {
        wording::log(notice);
    }

    fn checking(&self, repo: &Repo) -> Box<dyn Any> {
        Box::new(terminal::spinner(format!("Checking {repo}")))
    }

    fn download_progress(&self, repo: &Repo) -> Box<dyn Progress> {
        Box::new(Bars { repo: repo.clone(), bar: None })
    }

    fn may_download(&self, names: &[&str], bytes: u64) -> std::io::Result<bool> {
        let question = format!("Download {} ({})?", names.join(" and "), DecimalBytes(bytes));
        Ok(bytes <= UNASKED_BYTES || terminal::confirm(&question)?.unwrap_or(true))
    }
}

struct Bars {
    repo: Repo,
    bar: Option<ProgressBar>,
}

impl Progress for Bars {
    fn begin(&mut self, file: &str, size: u64) {
        const TEMPLATE: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
        if self.bar.take().is_none() {
            tracing::info!("Downloading {}", self.repo);
        }
        if !std::io::stderr().is_terminal() {
            tracing::info!("  {file} ({})", HumanBytes(size));
        }
        let bar = ProgressBar::new(size).with_style(ProgressStyle::with_template(TEMPLATE).expect("a valid template"));
        self.bar = Some(bar.with_message(file.to_owned()).with_finish(ProgressFinish::AndClear));
    }

    fn reach(&mut self, bytes: u64) {
        let Some(bar) = &self.bar else { return };
        let resumed = bar.position() == 0;
        bar.set_position(bytes);
        if resumed {
            bar.reset_eta();
        }
    }

    fn wait(&mut self) {
        tracing::info!("Waiting for another download of {}", self.repo);
    }
}
