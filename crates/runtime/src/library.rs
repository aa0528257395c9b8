//! A server's models: those that it was started with, and those on the disk. They share one memory plan.

use std::any::Any;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use dewar_cpu::Quota;
use dewar_hub::{CATALOG, Entry, Progress, Repo, Source};
use dewar_server::{Library, Load, ModelCard, ModelMemory, PullProgress};

use crate::budget::MemoryBudget;
use crate::config::{AGENT_CONTEXT, ModelConfig, NoDownloads};
use crate::engines::LoadedModel;
use crate::error::PlanError;
use crate::host::Host;
use crate::machine;
use crate::observer::{Notice, Observer};
use crate::plan::LoadPlan;
use crate::planner::{LocalPlan, Planner};
use crate::source::{self, ModelSource};

type Described = (Option<SystemTime>, PathBuf, Result<Arc<ModelCard>, String>);

/// The configuration of a model other than the first, given its name.
pub type Configure = Box<dyn Fn(&Path) -> ModelConfig + Send + Sync>;

pub struct ModelLibrary {
    host: Arc<Host>,
    configure: Configure,
    named: Vec<(String, ModelConfig)>,
    is_on_demand: bool,
    budgets: [usize; 2],
    observer: &'static (dyn Observer + Sync),
    describe_error: fn(&PlanError) -> String,
    /// A card takes the model's tokenizer to make, so it is kept until the files change.
    cards: Mutex<HashMap<String, Described>>,
}

/// What a server is told to hold.
pub struct Holdings<'a> {
    /// Its `model` is the first.
    pub config: &'a ModelConfig,
    pub others: &'a [PathBuf],
    pub configure: Configure,
    pub is_on_demand: bool,
}

impl ModelLibrary {
    /// Downloads the named models, and returns their plans in order.
    pub fn new(
        host: Arc<Host>,
        Holdings { config, others, configure, is_on_demand }: Holdings,
        observer: &'static (dyn Observer + Sync),
        describe_error: fn(&PlanError) -> String,
    ) -> Result<(Self, Vec<LocalPlan>), PlanError> {
        let (planner, is_shared) = (Planner { host: &host, observer }, is_on_demand || !others.is_empty());
        let budgets = if is_shared { MemoryBudget::shared(&host, config) } else { [usize::MAX; 2] };
        let first = ModelConfig { context_cap: is_shared.then_some(AGENT_CONTEXT), ..config.clone() };
        let others = others.iter().map(|model| configure(model));
        let mut plans = Vec::<LocalPlan>::new();
        for config in (config.model.is_some() || !is_on_demand).then_some(first).into_iter().chain(others) {
            let plan = planner.fetch(&config)?;
            if plans.iter().any(|known| known.source.name == plan.source.name) {
                return Err(anyhow::anyhow!("two of the models are called {}; name each once", plan.source.name).into());
            }
            plans.push(plan);
        }
        if is_shared {
            lengthen_first(&host, &mut plans, budgets);
        }
        let own = |plan: &LocalPlan| {
            // A default model stays the one that was chosen.
            let model = plan.config.model.clone().or(Some(plan.source.name.clone().into()));
            (plan.source.name.clone(), ModelConfig { model, ..plan.config.clone() })
        };
        let (named, cards) = (plans.iter().map(own).collect(), Mutex::default());
        Ok((Self { host, configure, named, is_on_demand, budgets, observer, describe_error, cards }, plans))
    }

    /// Never one that downloads.
    fn config_of(&self, name: &str) -> ModelConfig {
        let named = self.named.iter().find(|(known, _)| known == name).map(|(_, config)| config.clone());
        let config = named.unwrap_or_else(|| (self.configure)(Path::new(name)));
        ModelConfig { no_downloads: config.no_downloads.or(Some(NoDownloads::Offline)), ..config }
    }

    fn hub_repo(name: &str) -> Result<Repo, String> {
        match Source::parse(Path::new(name)) {
            Ok(Source::Hub(repo)) => Ok(repo),
            _ => Err(format!(
                "{name:.200} is no alias from `dewar list --catalog` and no hf.co/owner/repo:variant; Dewar downloads from \
                 Hugging Face, and not from Ollama's library"
            )),
        }
    }
}

/// The first model that generates gets as long a context as fits beside the other named ones, if that is longer.
fn lengthen_first(host: &Host, plans: &mut [LocalPlan], budgets: [usize; 2]) {
    let Some(index) = plans.iter().position(|plan| plan.check_generates().is_ok()) else { return };
    let (own, planner) = (plans[index].memory(), Planner { host, observer: &Quiet(None) });
    let beside = plans.iter().map(|plan| plan.memory()).filter(|memory| memory.is_on_card == own.is_on_card);
    let room = budgets[usize::from(own.is_on_card)]
        .saturating_sub(beside.map(ModelMemory::least).sum::<usize>() - own.least());
    let config = ModelConfig { no_downloads: Some(NoDownloads::Offline), ..plans[index].config.clone() };
    if plans[index].placement.streamed.is_some() && !own.is_on_card {
        // It would take all of the budget, so it leaves the others theirs if it still has its context then.
        let smaller = planner.fetch(&ModelConfig { max_memory: Some(room), ..config });
        if let Some(smaller) = smaller.ok().filter(|plan| plan.context() >= plans[index].context().min(AGENT_CONTEXT)) {
            plans[index] = smaller;
        }
        return;
    }
    let longest =
        planner.preview(&ModelConfig { context_cap: Some(usize::MAX), max_memory: Some(room), ..config.clone() });
    let is_longer = |plan: &LoadPlan| {
        plan.context() > plans[index].context()
            && plan.placement.is_whole()
            && plan.memory().is_on_card == own.is_on_card
    };
    let context_cap = longest.ok().filter(is_longer).map(|plan| plan.context());
    if let Some(Ok(longer)) = context_cap.map(|_| planner.fetch(&ModelConfig { context_cap, ..config })) {
        plans[index] = longer;
    }
}

/// An alias that quantizes is a model of its own.
fn alias(name: &str) -> Option<String> {
    Entry::named(name).filter(|entry| entry.bits.is_none()).map(|entry| entry.alias.into())
}

impl Library for ModelLibrary {
    fn budget(&self, is_on_card: bool) -> usize {
        self.budgets[usize::from(is_on_card)]
    }

    fn on_demand(&self) -> Vec<(String, Option<String>)> {
        if !self.is_on_demand {
            return Vec::new();
        }
        let stored = source::store(&self.host.home).map(|store| store.list()).unwrap_or_default();
        let stored = stored.into_iter().filter(|model| model.path.is_ok()).map(|model| model.name);
        let mut names = Vec::<String>::new();
        for name in stored.chain(source::other_stores().list().into_iter().map(|model| model.name)) {
            if !names.iter().any(|known| known.eq_ignore_ascii_case(&name)) {
                let quantized = CATALOG.iter().filter(|entry| entry.name == name && entry.bits.is_some());
                let aliases = Vec::from_iter(quantized.map(|entry| entry.alias.into()));
                names.extend([name].into_iter().chain(aliases));
            }
        }
        names.into_iter().map(|name| (name.clone(), alias(&name))).collect()
    }

    fn describe(&self, name: &str) -> Result<Arc<ModelCard>, String> {
        let (config, planner) = (self.config_of(name), Planner { host: &self.host, observer: &Quiet(None) });
        let model = config.model.as_deref().unwrap_or(Path::new(name));
        let path = planner.resolve(model, config.no_downloads).map_err(|cause| (self.describe_error)(&cause))?.path;
        let modified = path.metadata().and_then(|found| found.modified()).ok();
        let mut cards = self.cards.lock().unwrap_or_else(PoisonError::into_inner);
        if cards.get(name).is_none_or(|known| (known.0, &known.1) != (modified, &path)) {
            let made = planner.preview(&config).and_then(|plan| plan.card());
            let made = made.map(|card| Arc::new(ModelCard { name: name.into(), alias: alias(name), ..card }));
            cards.insert(name.into(), (modified, path, made.map_err(|cause| (self.describe_error)(&cause))));
            machine::return_freed_memory();
        }
        cards[name].2.clone()
    }

    fn plan(&self, name: &str) -> Result<(ModelMemory, Load<'_>), String> {
        let plan = Planner { host: &self.host, observer: self.observer }.fetch(&self.config_of(name));
        let (mut plan, name) = (plan.map_err(|cause| (self.describe_error)(&cause))?, name.to_owned());
        plan.0.source.name.clone_from(&name);
        let (memory, is_named) = (plan.memory(), self.named.iter().any(|(known, _)| *known == name));
        let load = move || {
            let LoadedModel { service, mut info, place, .. } =
                plan.load(&self.host).map_err(|cause| format!("{cause:#}"))?;
            tracing::info!("Loaded {name} on {place}, with a context of {} tokens", service.context());
            machine::return_freed_memory();
            info.alias = if is_named { info.alias } else { alias(&name) };
            Ok((service, info))
        };
        Ok((memory, Box::new(load)))
    }

    fn has_unloaded(&self) {
        machine::return_freed_memory();
    }

    fn pull(&self, name: &str, progress: PullProgress) -> Result<(), String> {
        let (repo, home, observer) = (Self::hub_repo(name)?, &self.host.home, &Quiet(Some(progress)));
        let config = (self.configure)(Path::new(name));
        let (planner, no_downloads) = (Planner { host: &self.host, observer }, config.no_downloads);
        let pull = || {
            let source = match no_downloads.is_none() && ModelSource::is_outdated(&repo, home)? {
                true => ModelSource::on_hub(&repo, home, observer)?,
                false => planner.resolve_repo(&repo, no_downloads)?,
            };
            crate::plan::plan(&self.host, &config.as_in(Entry::aliased(name)), &source, None)?;
            source.download(observer).map(drop)
        };
        pull().map_err(|cause| (self.describe_error)(&cause))
    }

    fn remove(&self, name: &str) -> Result<bool, String> {
        let Ok(repo) = Self::hub_repo(name) else { return Ok(false) };
        if self.named.iter().any(|(known, _)| known.eq_ignore_ascii_case(&repo.to_string())) {
            return Err(format!("{repo} is one of the models that this server was started with"));
        }
        let store = source::store(&self.host.home).map_err(|cause| cause.to_string())?;
        let freed = store.remove(&repo, &mut dewar_hub::Silent).map_err(|cause| cause.to_string())?;
        let packed = self.host.home.packed(Quota::Auto).map_err(|cause| cause.to_string())?;
        packed.prune().map(|_| freed.is_some()).map_err(|cause| format!("{}: {cause}", packed.folder.display()))
    }
}

/// Says nothing, but for a download's progress if someone waits for that.
struct Quiet(Option<PullProgress>);

impl Observer for Quiet {
    fn notice(&self, _: Notice) {}

    fn checking(&self, _: &Repo) -> Box<dyn Any> {
        Box::new(())
    }

    fn download_progress(&self, _: &Repo) -> Box<dyn Progress> {
        Box::new(Reported { report: self.0.clone(), file: String::new(), size: 0 })
    }

    fn may_download(&self, _: &[&str], _: u64) -> std::io::Result<bool> {
        Ok(false)
    }
}

struct Reported {
    report: Option<PullProgress>,
    file: String,
    size: u64,
}

impl Progress for Reported {
    fn begin(&mut self, file: &str, size: u64) {
        (self.file, self.size) = (file.into(), size);
    }

    fn reach(&mut self, bytes: u64) {
        self.report.iter().for_each(|report| report(&self.file, bytes, self.size));
    }

    fn wait(&mut self) {}
}
