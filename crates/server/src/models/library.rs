//! Where a server gets the models that it loads while it runs.

use std::sync::Arc;

use crate::{ModelCard, ModelInfo, ModelMemory, Service};

pub type Load<'a> = Box<dyn FnOnce() -> Result<(Service, ModelInfo), String> + 'a>;

/// A file of a download, the bytes that are here, and its size.
pub type PullProgress = Arc<dyn Fn(&str, u64, u64) + Send + Sync>;

/// Every method may take a while. Errors are in words for a client.
pub trait Library: Send + Sync {
    /// For all models together, in the machine's memory or in a card's.
    fn budget(&self, is_on_card: bool) -> usize;

    /// The names and aliases of the models on the disk that a request may load. Some may prove unusable.
    fn on_demand(&self) -> Vec<(String, Option<String>)>;

    /// Reads no weights.
    fn describe(&self, name: &str) -> Result<Arc<ModelCard>, String>;

    /// The memory that a model needs, and what loads it once there is room.
    fn plan(&self, name: &str) -> Result<(ModelMemory, Load<'_>), String>;

    /// A model has just been dropped.
    fn has_unloaded(&self);

    fn pull(&self, name: &str, progress: PullProgress) -> Result<(), String>;

    /// Returns whether the store had it.
    fn remove(&self, name: &str) -> Result<bool, String>;
}
