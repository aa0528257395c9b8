//! `dewar cluster`, and a server's way into one.

use std::io::{self, IsTerminal, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use dewar_cluster::{Cluster, Secret};
use dewar_server::{Peering, Summary};
use serde_json::{Value, json};

use crate::cli::{ClusterAction, ClusterArgs, ServeArgs};
use crate::terminal::say;
use crate::{download, terminal};

const NO_MDNS: &str = "cannot use mDNS; name the other machines with --peer HOST:PORT";

fn secret_file() -> Result<PathBuf> {
    Ok(download::home()?.join("cluster-secret"))
}

fn secret() -> Result<Secret> {
    let missing =
        "this machine is in no cluster; run `dewar cluster init` on one, and `dewar cluster join` on the others";
    Secret::read(&secret_file()?)?.context(missing)
}

pub fn cluster(args: &ClusterArgs) -> Result<()> {
    let file = secret_file()?;
    match &args.action {
        None => return list(args),
        Some(ClusterAction::Init { replace }) => {
            let known = if *replace { None } else { Secret::read(&file)? };
            match known {
                Some(_) => {
                    say!("This machine is in a cluster already, with this secret. --replace makes another.")
                }
                None => Secret::generate().write(&file)?,
            }
            writeln!(io::stdout(), "{}", secret()?.reveal())?;
            say!("Give it to `dewar cluster join` on your other machines. Whoever has it can read their prompts.");
        }
        Some(ClusterAction::Join { secret, replace }) => {
            let secret: Secret = secret.clone().map_or_else(ask_for_secret, Ok)?.parse()?;
            let is_free = *replace || Secret::read(&file)?.is_none_or(|known| known == secret);
            ensure!(is_free, "this machine is in another cluster; --replace leaves that one");
            secret.write(&file)?;
            say!("Joined. `dewar serve --cluster` finds the others.");
        }
        Some(ClusterAction::Leave) => {
            ensure!(file.exists(), "this machine is in no cluster");
            std::fs::remove_file(&file).with_context(|| file.display().to_string())?;
            say!("Left. A server that runs stays in the cluster until it stops.");
        }
    }
    Ok(())
}

fn ask_for_secret() -> Result<String> {
    if !io::stdin().is_terminal() {
        return io::read_to_string(io::Read::take(io::stdin(), 4096)).context("the secret is not UTF-8 text");
    }
    write!(io::stderr(), "Paste the secret that `dewar cluster init` shows: ")?;
    Ok(io::stdin().lines().next().transpose()?.unwrap_or_default())
}

fn list(args: &ClusterArgs) -> Result<()> {
    ensure!(!args.private, "--private sends nothing off this machine, so it cannot look for peers");
    let (secret, runtime) = (secret()?, tokio::runtime::Builder::new_current_thread().enable_all().build()?);
    let cluster = runtime.block_on(async {
        let cluster = Cluster::new(&secret, String::new(), &args.peers.peer);
        cluster.discover(None).unwrap_or_else(|cause| say!("warning: {NO_MDNS} ({cause})"));
        let _spinner = terminal::spinner("Looking for peers".into());
        cluster.settled().await;
        cluster
    });
    runtime.shutdown_background();
    let (peers, outsiders) = (Peering::new(cluster.clone(), None).status(), cluster.outsiders());
    if args.json {
        let others: Value =
            outsiders.iter().map(|(at, why)| json!({"address": at, "reason": why.to_string()})).collect();
        return Ok(writeln!(io::stdout(), "{:#}", json!({"peers": peers, "others": others}))?);
    }
    outsiders.iter().for_each(|(address, why)| say!("{address} is no peer: {why}"));
    Ok(writeln!(io::stdout(), "{}", in_lines(&peers).join("\n"))?)
}

/// `peers` is as in `/status`.
pub fn in_lines(peers: &Value) -> Vec<String> {
    let line = |peer: &Value| {
        let text = |path| peer.pointer(path).and_then(Value::as_str).unwrap_or_default().replace(char::is_control, " ");
        let model = match text("/model/engine").as_str() {
            "" => "no model".into(),
            "upstream" => format!("{}, through an upstream that sees the prompts too", text("/model/name")),
            _ => format!("{}, context {}", text("/model/name"), peer["model"]["context"]),
        };
        format!("{} at {}: {model}", text("/machine"), text("/address"))
    };
    let lines: Vec<_> = peers.as_array().into_iter().flatten().map(line).collect();
    let none =
        "None found. Each needs `dewar serve --cluster`; where mDNS is blocked, name them with --peer HOST:PORT.";
    if lines.is_empty() { vec![none.into()] } else { lines }
}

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

    /// It needs a runtime.
    pub fn join(&self, clients: SocketAddr, summary: &mut Summary) -> Arc<Peering> {
        let (ServeArgs { cluster: is_open, peers, .. }, port) = (self.args, clients.port());
        let host =
            sysinfo::System::host_name().unwrap_or_default().replace(|letter: char| !letter.is_ascii_graphic(), "-");
        let cluster = Cluster::new(&self.secret, format!("{host}:{port}"), &peers.peer);
        if *is_open {
            cluster.discover(Some(port)).unwrap_or_else(|cause| say!("warning: {NO_MDNS} ({cause})"));
            summary.reach += &format!(" Machines with the cluster's secret can use port {port} too, and need no key.");
        }
        let found = is_open.then(|| "found on the local network".to_owned());
        let places: Vec<_> =
            found.into_iter().chain(peers.peer.iter().map(|address| format!("at {address}"))).collect();
        summary.may_leave = true;
        summary.runs = format!(
            "{} A request for a peer's model goes, encrypted, to a machine that proves the cluster's secret: {}.",
            summary.runs.replace(crate::exposure::NOTHING_LEAVES, "").trim_end(),
            places.join(", or ")
        );
        Arc::new(Peering::new(cluster, is_open.then_some(clients.ip())))
    }
}
