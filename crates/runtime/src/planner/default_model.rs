//! Which of the catalog's entries runs when no model is named.

use dewar_hub::{CATALOG, Entry};

use super::Planner;
use crate::budget::MemoryBudget;
use crate::config::{Draft, ModelConfig};
use crate::error::{PlanError, Warning};
use crate::observer::{DefaultModel, Notice};
use crate::plan::{LoadPlan, plan};
use crate::source::{self, ModelSource};

impl Planner<'_> {
    /// Gives `open` the best entry that fits. If that fails, it gets a stored one, or else one that is known to run.
    pub(super) fn open_default(
        self,
        config: &ModelConfig,
        open: impl Fn(&Entry, ModelSource) -> Result<LoadPlan, PlanError>,
    ) -> Result<LoadPlan, PlanError> {
        let budget = MemoryBudget::new(self.host, config);
        let fetch = |entry: &Entry| open(entry, self.resolve_repo(&entry.repo(), config.no_downloads)?);
        let (mut tried, observer) = (budget.default_entry(self.host), self.observer);
        if config.no_downloads.is_some() {
            let Some((entry, source)) = self.best_stored(config, None) else { return fetch(tried) };
            observer.notice(Notice::Chose(DefaultModel::BestStored(entry)));
            return open(entry, source);
        }
        observer.notice(Notice::Chose(self.described(tried, budget)));
        let mut resorts = budget.last_resorts(tried).into_iter();
        loop {
            let (failed, cause) = match fetch(tried) {
                Err(cause) if !matches!(cause, PlanError::Declined) => (tried, cause),
                outcome => return outcome,
            };
            if let Some((entry, source)) = self.best_stored(config, Some(failed)) {
                observer.notice(Notice::FallingBack { failed, cause: &cause, next: DefaultModel::BestStored(entry) });
                return open(entry, source);
            }
            let Some(next) = resorts.next() else { return Err(cause) };
            observer.notice(Notice::FallingBack { failed, cause: &cause, next: self.described(next, budget) });
            tried = next;
        }
    }

    fn described(self, entry: &'static Entry, budget: MemoryBudget) -> DefaultModel {
        let store = source::store(&self.host.home);
        let is_stored = store.is_ok_and(|store| matches!(store.find(&entry.repo()), Ok(Some(_))));
        let download = entry.needs.filter(|_| !is_stored).map(|needs| needs.download);
        DefaultModel::FromCatalog { entry, download, is_for_gpu: budget.fits_gpu(entry) }
    }

    /// Stored models have their headers here, so the real plan decides. One with a short context is better than none.
    fn best_stored(self, config: &ModelConfig, except: Option<&Entry>) -> Option<(&'static Entry, ModelSource)> {
        let (alone, mut cramped) = (ModelConfig { draft: Draft::Off, ..config.clone() }, None);
        for entry in CATALOG.iter().filter(|entry| except.is_none_or(|except| except.alias != entry.alias)) {
            let Ok(Some(source)) = ModelSource::cached(&entry.repo(), &self.host.home) else { continue };
            match plan(self.host, &alone.as_in(Some(entry)), &source, None) {
                Ok(plan) if config.is_enough_context(plan.context(), plan.model.context) => {
                    return Some((entry, source));
                }
                Ok(_) => cramped = cramped.or(Some((entry, source))),
                Err(cause) => {
                    self.observer.notice(Notice::Warning(&Warning::StoredModelUnusable { alias: entry.alias, cause }))
                }
            }
        }
        cramped
    }
}
