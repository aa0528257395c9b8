//! A server's way into its cluster.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use dewar_cluster::{Cluster, Secret};
use dewar_server::Peering;

use crate::args::ServeArgs;
use crate::commands::cluster::{NO_MDNS, secret};
use crate::exposure::Exposure;

/// A server's options for peers, once they are known to be allowed.
pub struct Membership<'a> {
    secret: Secret,
    args: &'a ServeArgs,
}

impl<'a> Membership<'a> {
    pub fn new(args: &'a ServeArgs) -> Result<Option<Self>> {
        let Some(flag) = args.cluster.then_some("--cluster").or(args.peers.peer.first().map(|_| "--peer")) else {
            return Ok(None);
        };
        ensure!(!args.model.private, "--private keeps requests on this machine, so it excludes {flag}");
        Ok(Some(Self { secret: secret().context(flag)?, args }))
    }

    /// Peers come from any network, whatever address the clients have.
    pub fn listening_address(&self, clients: SocketAddr) -> SocketAddr {
        match (self.args.cluster, clients) {
            (false, _) => clients,
            (true, SocketAddr::V4(_)) => (Ipv4Addr::UNSPECIFIED, clients.port()).into(),
            (true, SocketAddr::V6(_)) => (Ipv6Addr::UNSPECIFIED, clients.port()).into(),
        }
    }

    /// It must be called inside a tokio runtime.
    pub fn join(&self, clients: SocketAddr, exposure: &mut Exposure) -> Arc<Peering> {
        let (ServeArgs { cluster: is_open, peers, .. }, port) = (self.args, clients.port());
        let host =
            sysinfo::System::host_name().unwrap_or_default().replace(|letter: char| !letter.is_ascii_graphic(), "-");
        let cluster = Cluster::new(&self.secret, format!("{host}:{port}"), &peers.peer);
        if *is_open {
            cluster.discover(Some(port)).unwrap_or_else(|cause| tracing::warn!("{NO_MDNS} ({cause})"));
            exposure.reach += &format!(" Machines with the cluster's secret can use port {port} too, and need no key.");
        }
        let found = is_open.then(|| "found on the local network".to_owned());
        let places: Vec<_> =
            found.into_iter().chain(peers.peer.iter().map(|address| format!("at {address}"))).collect();
        exposure.peers = Some(places.join(", or "));
        Arc::new(Peering::new(cluster, is_open.then_some(clients.ip())))
    }
}
