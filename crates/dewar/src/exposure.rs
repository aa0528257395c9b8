//! Who can reach a server, where its requests go and what it keeps: the rules for its options, and the same in words.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use anyhow::{Context, Result, bail, ensure};
use dewar_engine::disk::{MAX_AGE, MIN_TOKENS};
use dewar_runtime::{EngineConfig, Home, LoadedModel};
use dewar_server::{Access, App, Summary, host_name};
use indicatif::HumanBytes;
use ureq::http::Uri;

use crate::args::{EngineArgs, EngineKind, ModelArgs, ServeArgs};

pub const KEPT_DAYS: u64 = MAX_AGE.as_secs() / (24 * 60 * 60);

/// Where to listen, and whom to let in.
pub fn check(args: &ServeArgs) -> Result<(SocketAddr, Access)> {
    let (host, key) = (args.host.trim_matches(['[', ']']), args.key.api_key.as_deref());
    let beyond = || format!("--private keeps the server on this machine, and --host {host} is not a loopback address");
    // Even looking a name up would leave the machine.
    ensure!(!args.model.private || host == "localhost" || host.parse::<IpAddr>().is_ok(), beyond());
    let mut found = (host, args.port)
        .to_socket_addrs()
        .with_context(|| format!("--host {host} must be an address of this machine"))?;
    let address = found.next().with_context(|| format!("--host {host} has no address"))?;
    ensure!(!(args.no_auth && key.is_some()), "--no-auth and --api-key exclude each other");
    if !address.ip().is_loopback() {
        ensure!(!args.model.private, beyond());
        ensure!(
            key.is_some() || args.no_auth,
            "--host {host} is not a loopback address, so other machines can reach it; give --api-key, or --no-auth to let anyone in"
        );
    }
    let hosts = args.allowed_host.iter().cloned().chain(host_name(host)).collect();
    Ok((address, Access::new(key, hosts, args.allowed_origin.clone())))
}

/// No name is looked up, since that would itself leave the machine.
fn is_loopback(url: &str) -> bool {
    let is_local = |host: &str| {
        host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    };
    url.parse::<Uri>().is_ok_and(|url| url.host().is_some_and(is_local))
}

/// Where requests run if that is an upstream, in plain words. It fails if `--private` forbids that.
pub fn upstream(args: &ModelArgs, engine: &EngineArgs) -> Result<Option<String>> {
    let distant: Vec<_> = engine.upstream.iter().filter(|url| !is_loopback(url)).collect();
    let how = match distant.first() {
        _ if engine.engine != EngineKind::Upstream => return Ok(None),
        Some(url) if args.private => {
            bail!("--private keeps requests on this machine, and --upstream {url} is not a loopback address")
        }
        None => "on this machine",
        Some(_) if distant.iter().all(|url| url.starts_with("https:")) => "so prompts and replies leave this machine",
        Some(_) => "so prompts and replies leave this machine, unencrypted",
    };
    Ok(Some(format!("At {}, {how}. What is kept there is up to that server.", engine.upstream.join(" or "))))
}

/// The engine that the options name, if they allow requests to go there.
pub fn engine(args: &ModelArgs, engine: &EngineArgs) -> Result<EngineConfig> {
    upstream(args, engine)?;
    engine.config(args)
}

/// The parts of a server's `Summary`.
pub struct Exposure {
    pub reach: String,
    upstream: Option<String>,
    has_distant_upstream: bool,
    /// Where the peers are that requests may go to.
    pub peers: Option<String>,
    on_disk: String,
}

impl Exposure {
    pub fn new(address: SocketAddr, access: &Access, args: &ModelArgs, engine: &EngineArgs) -> Result<Self> {
        let who = match (address.ip().is_loopback(), access.has_key()) {
            (true, false) => "Any program on this machine, and no other machine,",
            (true, true) => "Only programs on this machine that have the key",
            (false, false) => "Anyone on the network, without a key or encryption,",
            (false, true) => "Anyone on the network who has the key, which travels unencrypted,",
        };
        let pages = match access.origins() {
            [] => "Other sites' web pages cannot.".into(),
            origins if origins.iter().any(|origin| origin == "*") => {
                "So can every web page that is opened there.".into()
            }
            origins => format!("So can web pages from {}.", origins.join(", ")),
        };
        let home = Home::from_environment();
        let on_disk = match (args.disk.cache_disk.map(HumanBytes), engine.engine) {
            (Some(quota), EngineKind::Splash) if engine.splash_persistent_cache => {
                format!(
                    "what Splash caches of conversations, up to {quota} for each model in {}",
                    home.splash_cache()?.display()
                )
            }
            (Some(quota), EngineKind::Native) => format!(
                "conversations of {MIN_TOKENS} tokens or more, unencrypted, for {KEPT_DAYS} days after their last use, \
                 up to {quota} in {}",
                home.disk_cache()?.display()
            ),
            _ => "no conversation".into(),
        };
        let packed = args
            .disk
            .packed_quota()
            .filter(|_| engine.engine == EngineKind::Native)
            .and_then(|it| home.packed(it).ok());
        let on_disk = on_disk
            + &packed.map_or(String::new(), |store| format!("; and packed weights, in {}", store.folder.display()));
        Ok(Self {
            reach: format!("{who} can reach http://{address} and use it. {pages}"),
            upstream: upstream(args, engine)?,
            has_distant_upstream: !engine.upstream.iter().all(|url| is_loopback(url)),
            peers: None,
            on_disk,
        })
    }

    /// `unheld` is the server's model, if only its peers can hold that.
    pub fn summary(&self, unheld: Option<&str>) -> Summary {
        let here = match (&self.upstream, unheld) {
            (Some(upstream), _) => upstream.clone(),
            (None, Some(model)) => format!("Not on this machine, which cannot hold {model}."),
            (None, None) => "On this machine.".into(),
        };
        let runs = match &self.peers {
            Some(peers) => format!(
                "{here} A request for a peer's model goes, encrypted, to a machine that proves the cluster's secret: {peers}."
            ),
            None if self.upstream.is_some() => here,
            None => format!("{here} Nothing is sent anywhere else."),
        };
        let keeps = match unheld {
            Some(_) => vec!["Nothing on this machine. Each peer keeps what its own `dewar status` says.".into()],
            None => vec![
                "In memory: recent conversations, until the room is needed or the server stops.".into(),
                format!("On disk: {}.", self.on_disk),
                "In the log: no prompts, replies or keys.".into(),
            ],
        };
        Summary { reach: self.reach.clone(), runs, keeps, may_leave: self.has_distant_upstream || self.peers.is_some() }
    }

    /// Hands a model to the server that this describes.
    pub fn serve(&self, model: LoadedModel, app: &App) {
        app.load(model.service, model.info, self.summary(None));
    }
}
