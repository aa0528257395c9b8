//! `dewar cluster`

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use dewar_cluster::{Cluster, Secret};
use dewar_runtime::Home;
use dewar_server::Peering;
use serde_json::{Value, json};

use crate::args::{ClusterAction, ClusterArgs};
use crate::ui::stderr::say;
use crate::ui::{banner, terminal};

pub const NO_MDNS: &str = "cannot use mDNS; name the other machines with --peer HOST:PORT";

fn secret_file() -> Result<PathBuf> {
    Ok(Home::from_environment().folder()?.join("cluster-secret"))
}

pub fn secret() -> Result<Secret> {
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
        cluster.discover(None).unwrap_or_else(|cause| tracing::warn!("{NO_MDNS} ({cause})"));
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
    Ok(writeln!(io::stdout(), "{}", banner::peers(&peers).join("\n"))?)
}
