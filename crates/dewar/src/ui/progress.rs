//! What the terminal shows while a model is found, planned, downloaded and loaded.

use std::any::Any;
use std::io::IsTerminal;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use dewar_hub::{Progress, Repo};
use dewar_runtime::{EnginePlan, Host, LoadedModel, Notice, Observer, Planner};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle, WeakProgressBar};

use super::{terminal, wording};

/// In a terminal, a larger download needs a yes unless the user named it.
const UNASKED_BYTES: u64 = 2_000_000_000;

pub fn planner(host: &Host) -> Planner<'_> {
    Planner { host, observer: &Terminal }
}

/// The file that is being downloaded, and its bar.
static DOWNLOAD: Mutex<Option<(String, WeakProgressBar)>> = Mutex::new(None);

/// What the host is downloading or loading, and how far that has come.
pub fn of(host: &Host) -> impl Fn() -> Option<String> + Send + Sync + use<> {
    let (loading, download) = (host.loading.clone(), || {
        let (file, bar) = DOWNLOAD.lock().unwrap_or_else(PoisonError::into_inner).clone()?;
        bar.upgrade()
            .map(|bar| format!("downloading {file}, {}%", 100 * bar.position() / bar.length().unwrap_or(0).max(1)))
    });
    move || loading.describe().or_else(download)
}

/// A spinner that shows what `progress` says, until it is dropped.
pub struct Waiting {
    _stop: mpsc::Sender<()>,
    spinner: ProgressBar,
}

impl Waiting {
    pub fn start(first: String, progress: impl Fn() -> Option<String> + Send + 'static) -> Self {
        let (spinner, (_stop, stopped)) = (terminal::spinner(first), mpsc::channel());
        let shown = spinner.downgrade();
        std::thread::spawn(move || {
            while stopped.recv_timeout(Duration::from_millis(200)) == Err(RecvTimeoutError::Timeout) {
                if let Some(spinner) = shown.upgrade().filter(|spinner| !spinner.is_hidden())
                    && let Some(text) = progress()
                {
                    spinner.set_message(terminal::sentence(&terminal::harmless(&text)));
                }
            }
        });
        Self { _stop, spinner }
    }

    pub fn show(&self, text: String) {
        self.spinner.set_message(text);
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.spinner.finish_and_clear();
    }
}

pub fn load(plan: EnginePlan, host: &Host) -> anyhow::Result<LoadedModel> {
    let name = if let EnginePlan::Native(plan) = &plan { &plan.source.name } else { "the model" };
    let _waiting = Waiting::start(format!("Loading {name}"), of(host));
    plan.load(host)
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
        let question = format!("Download {} ({})?", names.join(" and "), HumanBytes(bytes));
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
        *DOWNLOAD.lock().unwrap_or_else(PoisonError::into_inner) = Some((file.into(), bar.downgrade()));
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
