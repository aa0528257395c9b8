//! The order of things: a model is found, planned from its headers, and only then downloaded.

mod default_model;

use std::ops::Deref;
use std::path::Path;

use dewar_engine::MemoryPlan;
use dewar_hub::{Entry, Repo, Source};

use crate::config::{Draft, ModelConfig, NoDownloads};
use crate::error::{PlanError, Warning};
use crate::host::Host;
use crate::observer::{Notice, Observer};
use crate::plan::{LoadPlan, Placement, plan};
use crate::source::ModelSource;
use crate::speed::USABLE_SPEED;

#[derive(Clone, Copy)]
pub struct Planner<'a> {
    pub host: &'a Host,
    pub observer: &'a dyn Observer,
}

/// A plan whose weights are on this machine. Only such a plan can be loaded, since headers alone read as zeros.
pub struct LocalPlan(pub(crate) LoadPlan);

impl Deref for LocalPlan {
    type Target = LoadPlan;

    fn deref(&self) -> &LoadPlan {
        &self.0
    }
}

impl LocalPlan {
    /// Leaves room for one sequence of `context` tokens, with no disk cache and no fallback device.
    pub fn for_one_sequence(mut self, context: usize) -> Self {
        let Placement { memory, footprint, .. } = &mut self.0.placement;
        (memory.context, memory.cache) = (context, MemoryPlan::cache_for(*footprint, context));
        (self.0.config.cache_disk, self.0.fallback) = (None, None);
        self
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Weights {
    Download,
    Leave,
}

impl Planner<'_> {
    /// The plan that `fetch` would make, with no weights downloaded.
    pub fn preview(self, config: &ModelConfig) -> Result<LoadPlan, PlanError> {
        self.prepare(config, Weights::Leave)
    }

    pub fn fetch(self, config: &ModelConfig) -> Result<LocalPlan, PlanError> {
        self.prepare(config, Weights::Download).map(LocalPlan)
    }

    /// Finds an alias, a repository, a path or a model of another program's. No weights are downloaded.
    pub fn resolve(self, model: &Path, no_downloads: Option<NoDownloads>) -> Result<ModelSource, PlanError> {
        if let Some(found) = ModelSource::of_ollama(model, &self.host.home) {
            return ModelSource::from_other(found);
        }
        match Source::parse(model)? {
            Source::Local(path) => Ok(ModelSource::local(&path)),
            Source::Hub(repo) => ModelSource::in_place(&repo, &self.host.home)?
                .map_or_else(|| self.resolve_repo(&repo, no_downloads), Ok),
        }
    }

    pub fn resolve_repo(self, repo: &Repo, no_downloads: Option<NoDownloads>) -> Result<ModelSource, PlanError> {
        ModelSource::resolve(repo, no_downloads, &self.host.home, self.observer)
    }

    fn prepare(self, config: &ModelConfig, weights: Weights) -> Result<LoadPlan, PlanError> {
        let open = |entry: Option<&Entry>, source| self.with_source(&config.as_in(entry), &source, weights);
        let mut plan = match &config.model {
            Some(model) => {
                let entry = Entry::aliased(&model.to_string_lossy()).filter(|_| !model.exists());
                open(entry, self.resolve(model, config.no_downloads)?)
            }
            None => self.open_default(config, |entry, source| open(Some(entry), source)),
        };
        plan.iter_mut().for_each(|plan| plan.warnings.extend(self.slowness(plan)));
        // A GPU that was passed over may be the very reason why there is no plan.
        let about_gpu: Vec<_> = self.host.unused_gpus().cloned().map(Warning::GpuNotUsed).collect();
        let about_plan = plan.iter().flat_map(|plan| &plan.warnings);
        about_gpu.iter().chain(about_plan).for_each(|warning| self.observer.notice(Notice::Warning(warning)));
        plan
    }

    fn slowness(self, plan: &LoadPlan) -> Option<Warning> {
        let bytes =
            Some(plan.token_bytes()).filter(|bytes| plan.check_generates().is_ok() && !bytes.is_surely_usable())?;
        let speed = bytes.speed(self.host).filter(|&speed| speed < USABLE_SPEED)?;
        Some(Warning::Slow { model: plan.source.name.clone(), speed, is_streamed: bytes.disk > 0 })
    }

    fn with_source(self, config: &ModelConfig, model: &ModelSource, weights: Weights) -> Result<LoadPlan, PlanError> {
        let mut warnings = Vec::new();
        // A model can do without the catalog's drafter, but not without one that was asked for.
        let mut or_without = |drafter: Result<ModelSource, PlanError>| match drafter {
            Err(cause) if config.draft == Draft::Auto => {
                warnings.push(Warning::NoDrafter { model: model.name.clone(), cause });
                Ok(None)
            }
            drafter => drafter.map(Some).map_err(|cause| PlanError::NoDrafter(Box::new(cause))),
        };
        let drafter = self.resolve_drafter(config, model).map_or(Ok(None), &mut or_without)?;
        let mut planned = plan(self.host, config, model, drafter.as_ref())?;
        if weights == Weights::Download && planned.missing_bytes.is_some() {
            let mut drafter = drafter.filter(|_| planned.drafters.named_file().is_some());
            let unnamed = drafter.iter().filter(|_| config.draft == Draft::Auto);
            if config.model.is_none() && !self.may_download([model].into_iter().chain(unnamed.clone()))? {
                return Err(PlanError::Declined);
            } else if config.model.is_some() && !self.may_download(unnamed)? {
                drafter = None;
            }
            let model = model.download(self.observer)?;
            let drafter = drafter.map_or(Ok(None), |drafter| or_without(drafter.download(self.observer)))?;
            // The second plan will not meet a drafter that the first one left out.
            let is_lost = |warning: &Warning| matches!(warning, Warning::DrafterLeftOut { is_mtp_head: false, .. });
            warnings.extend(planned.warnings.into_iter().filter(is_lost));
            planned = plan(self.host, config, &model, drafter.as_ref())?;
        }
        planned.warnings.splice(..0, warnings);
        Ok(planned)
    }

    /// The drafter that the configuration or the catalog names, if either does.
    fn resolve_drafter(self, config: &ModelConfig, model: &ModelSource) -> Option<Result<ModelSource, PlanError>> {
        match &config.draft {
            Draft::Model(named) => Some(self.resolve(named, config.no_downloads)),
            Draft::Auto => Some(self.resolve_repo(&Entry::named(&model.name)?.drafter_repo()?, config.no_downloads)),
            _ => None,
        }
    }

    fn may_download<'a>(self, unnamed: impl Iterator<Item = &'a ModelSource>) -> std::io::Result<bool> {
        let missing = unnamed.map(|source| (&*source.name, source.missing_bytes())).filter(|&(_, bytes)| bytes > 0);
        let (names, sizes): (Vec<_>, Vec<_>) = missing.unzip();
        if names.is_empty() { Ok(true) } else { self.observer.may_download(&names, sizes.iter().sum()) }
    }
}
