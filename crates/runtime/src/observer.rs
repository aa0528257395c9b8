//! What the planner tells its caller along the way, and the one question that it asks.

use std::any::Any;

use dewar_hub::{Entry, Progress, Repo};

use crate::error::{PlanError, Warning};

pub trait Observer {
    fn notice(&self, notice: Notice);

    /// The hub is being asked for a model's headers, until the result is dropped.
    fn checking(&self, repo: &Repo) -> Box<dyn Any>;

    fn download_progress(&self, repo: &Repo) -> Box<dyn Progress>;

    /// Asked before any download of models that the user did not name.
    fn may_download(&self, names: &[&str], bytes: u64) -> std::io::Result<bool>;
}

pub enum Notice<'a> {
    Warning(&'a Warning),
    /// No model was named, so this one is tried.
    Chose(DefaultModel),
    FallingBack {
        failed: &'static Entry,
        cause: &'a PlanError,
        next: DefaultModel,
    },
}

#[derive(Clone, Copy)]
pub enum DefaultModel {
    /// The best of those that are on this machine.
    BestStored(&'static Entry),
    /// The best by the catalog's figures, with the rough size of its download if it needs one.
    FromCatalog { entry: &'static Entry, download: Option<u64>, is_for_gpu: bool },
}
