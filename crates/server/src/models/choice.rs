//! Which model a request is for.

use std::sync::Arc;

use axum::http::StatusCode;

use super::{Library, Models};
use crate::card::{Capability, ModelCard, closeness};
use crate::error::{ApiError, Result};

#[derive(Clone)]
pub struct Wanted {
    pub name: Option<String>,
    pub capability: Option<Capability>,
    /// An unknown name is an error. Otherwise it means the first model that can do the job.
    pub is_strict: bool,
}

impl Models {
    /// Runs what reads the disk away from the connections' thread. Without a library, the result is empty.
    async fn ask_library<T: Default + Send + 'static>(
        self: &Arc<Self>,
        ask: impl FnOnce(&dyn Library) -> T + Send + 'static,
    ) -> Result<T> {
        let models = self.clone();
        let ask = move || models.library.get().map(|library| ask(&**library)).unwrap_or_default();
        tokio::task::spawn_blocking(ask).await.map_err(|_| ApiError::fault())
    }

    /// All that a request could get: those that were named, and then those on the disk. None is loaded for this.
    pub(crate) async fn cards(self: &Arc<Self>) -> Result<Vec<Arc<ModelCard>>> {
        let mut cards = self.at_hand();
        let known = Vec::from_iter(cards.iter().map(|card| card.name.clone()));
        let describe = move |library: &dyn Library| {
            let others = library.on_demand().into_iter().filter(|(name, _)| !known.contains(name));
            Vec::from_iter(others.filter_map(|(name, _)| library.describe(&name).ok()))
        };
        cards.extend(self.ask_library(describe).await?);
        Ok(cards)
    }

    /// Those that were named, and then those that are loaded.
    pub(crate) fn at_hand(&self) -> Vec<Arc<ModelCard>> {
        let entries = self.lock();
        entries
            .iter()
            .filter(|entry| entry.is_named || entry.loaded.is_some())
            .map(|entry| entry.card.clone())
            .collect()
    }

    pub(crate) async fn find(self: &Arc<Self>, wanted: &str) -> Result<Option<Arc<ModelCard>>> {
        let ranked = |card: Arc<ModelCard>| Some((closeness(wanted, &card.name, card.alias.as_deref())?, card));
        let nearest = self.at_hand().into_iter().filter_map(ranked).min_by_key(|(rank, _)| *rank);
        let (to_beat, wanted) = (nearest.as_ref().map_or(usize::MAX, |(rank, _)| *rank), wanted.to_owned());
        let look = move |library: &dyn Library| {
            let ranked =
                |(name, alias): (String, Option<String>)| Some((closeness(&wanted, &name, alias.as_deref())?, name));
            let (_, name) =
                library.on_demand().into_iter().filter_map(ranked).min().filter(|(rank, _)| *rank < to_beat)?;
            Some(
                library
                    .describe(&name)
                    .map_err(|cause| ApiError::invalid("model", format!("{name} cannot be used: {cause}"))),
            )
        };
        let on_disk = if to_beat == 0 { None } else { self.ask_library(look).await?.transpose()? };
        Ok(on_disk.or(nearest.map(|(_, card)| card)))
    }

    pub(crate) async fn choose(
        self: &Arc<Self>,
        Wanted { name, capability, is_strict }: &Wanted,
    ) -> Result<Arc<ModelCard>> {
        let can = |card: &Arc<ModelCard>| capability.is_none_or(|capability| card.can(capability));
        let verb = capability.map_or("answer", Capability::verb);
        let found = match name {
            Some(name) => self.find(name).await?,
            None => None,
        };
        match (found, name) {
            (Some(card), _) if can(&card) => Ok(card),
            (Some(card), _) => {
                let own = card.capabilities.first().map_or("do nothing", |own| own.verb());
                Err(ApiError::invalid("model", format!("{} cannot {verb}; it is a model to {own}", card.name)))
            }
            (None, None) if *is_strict => Err(ApiError::invalid("model", "is required")),
            (None, Some(name)) if *is_strict => {
                Err(ApiError::new(StatusCode::NOT_FOUND, format!("model '{name:.200}' not found")))
            }
            (None, _) => match self.at_hand().into_iter().find(can) {
                Some(card) => Ok(card),
                None => self.cards().await?.into_iter().find(can).ok_or_else(|| {
                    ApiError::invalid(
                        "model",
                        format!("no model here can {verb}; the server's owner can add one with --model"),
                    )
                }),
            },
        }
    }
}
