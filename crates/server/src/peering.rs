//! The server's state as a member of a cluster. `proxy` routes requests by it.

use std::sync::{Arc, OnceLock};

use dewar_cluster::{Cluster, Member, ServedModel};
use serde_json::{Value, json};

use crate::Summary;

pub struct Peering {
    pub(crate) cluster: Arc<Cluster>,
    /// The address that clients must use, if the server listens on all for its peers' sake.
    pub(crate) clients_address: Option<std::net::IpAddr>,
    /// The model that this machine was asked to serve but cannot hold, so that its requests go to peers.
    pub(crate) absent: OnceLock<(String, Summary)>,
}

impl Peering {
    pub fn new(cluster: Arc<Cluster>, clients_address: Option<std::net::IpAddr>) -> Self {
        Self { cluster, clients_address, absent: OnceLock::new() }
    }

    /// Serves `model` through peers instead of loading it.
    pub fn leave_to_peers(&self, model: String, summary: Summary) {
        self.absent.get_or_init(|| (model, summary));
    }

    pub fn status(&self) -> Value {
        let peer =
            |(peer, hello): Member| json!({"machine": hello.machine, "address": peer.address, "model": hello.model});
        self.cluster.members().into_iter().map(peer).collect()
    }

    /// The peers' models, each once. The one that this machine leaves to its peers comes first.
    pub(crate) fn models(&self) -> Vec<ServedModel> {
        let mut models: Vec<_> =
            self.cluster.members().into_iter().flat_map(|(_, hello)| Vec::from_iter(hello.models().cloned())).collect();
        let is_other = |served: &ServedModel| self.absent.get().is_none_or(|(name, _)| *name != served.name);
        // A request may go to any holder, so the shortest context counts.
        models.sort_by_key(|served| (is_other(served), served.name.clone(), served.context));
        models.dedup_by_key(|served| served.name.clone());
        models
    }
}
