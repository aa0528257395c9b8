//! Who can reach a server and what it keeps: the rules for its options, and the same in plain words.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};

use anyhow::{Context, Result, ensure};
use dewar_engine::disk::MIN_TOKENS;
use dewar_server::{Access, Summary, host_name};
use indicatif::HumanBytes;

use crate::cli::{EngineArgs, EngineKind, ModelArgs, ServeArgs};
use crate::{cache, splash, upstream};

pub const RUNS_HERE: &str = "On this machine.";
pub const NOTHING_LEAVES: &str = "Nothing is sent anywhere else.";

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

pub fn runs(args: &ModelArgs, engine: &EngineArgs) -> Result<String> {
    if engine.engine == EngineKind::Upstream {
        return upstream::whereabouts(engine, args);
    }
    ensure!(engine.upstream.is_empty(), "--upstream needs --engine upstream");
    Ok(format!("{RUNS_HERE} {NOTHING_LEAVES}"))
}

pub fn summary(address: SocketAddr, access: &Access, args: &ModelArgs, engine: &EngineArgs) -> Result<Summary> {
    let who = match (address.ip().is_loopback(), access.has_key()) {
        (true, false) => "Any program on this machine, and no other machine,",
        (true, true) => "Only programs on this machine that have the key",
        (false, false) => "Anyone on the network, without a key or encryption,",
        (false, true) => "Anyone on the network who has the key, which travels unencrypted,",
    };
    let pages = match access.origins() {
        [] => "Other sites' web pages cannot.".into(),
        origins if origins.iter().any(|origin| origin == "*") => "So can every web page that is opened there.".into(),
        origins => format!("So can web pages from {}.", origins.join(", ")),
    };
    let is_splash = engine.engine == EngineKind::Splash;
    let disk = match args
        .disk
        .cache_disk
        .filter(|_| engine.engine == EngineKind::Native || is_splash && engine.splash_persistent_cache)
    {
        Some(quota) if is_splash => format!(
            "On disk: what Splash caches of conversations, up to {} for each model in {}.",
            HumanBytes(quota),
            splash::cache_folder()?.display()
        ),
        None => "On disk: no conversation.".into(),
        Some(quota) => format!(
            "On disk: conversations of {MIN_TOKENS} tokens or more, unencrypted, for {} days after their last use, up to {} in {}.",
            cache::KEPT_DAYS,
            HumanBytes(quota),
            cache::folder()?.display()
        ),
    };
    let memory = "In memory: recent conversations, until the room is needed or the server stops.";
    Ok(Summary {
        reach: format!("{who} can reach http://{address} and use it. {pages}"),
        runs: runs(args, engine)?,
        may_leave: !engine.upstream.iter().all(|url| upstream::is_loopback(url)),
        keeps: vec![memory.into(), disk, "In the log: no prompts, replies or keys.".into()],
    })
}

/// The first lines of the start-up banner, and of `dewar status`.
pub fn in_lines(Summary { reach, runs, keeps, .. }: &Summary) -> String {
    format!("Reach     {reach}\nRuns      {runs}\nKeeps     {}", keeps.join("\n          "))
}
