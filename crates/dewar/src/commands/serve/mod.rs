//! `dewar serve`

mod check;
mod detach;
mod holdings;
mod membership;
mod signals;

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use dewar_runtime::{EngineConfig, EnginePlan, Host, PlanError, TooLarge, machine};
use dewar_server::limits::DRAIN_TIME;
use dewar_server::{App, Config, Peering};
use tokio::net::TcpListener;

use crate::args::{EngineKind, ServeArgs, Settings};
use crate::exposure::{self, Exposure};
use crate::log;
use crate::servers::Listing;
use crate::ui::progress::{self, planner};
use crate::ui::{banner, wording};
use membership::Membership;
use signals::StopSignals;

pub fn serve(args: ServeArgs, settings: Settings) -> Result<ExitCode> {
    let is_native = args.engine.engine == EngineKind::Native;
    ensure!(
        is_native || args.other_models.is_empty() && !args.on_demand,
        "several models and --on-demand need --engine native"
    );
    if args.check {
        return check::check(&args, &settings).map(|()| ExitCode::SUCCESS);
    }
    if args.detaches() {
        return detach::detach(&args);
    }
    log::keep_text_out_of_panics();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(run(args, settings));
    // A download or a load in progress is not waited for.
    runtime.shutdown_background();
    result.map(|()| ExitCode::SUCCESS)
}

/// The server listens while its model loads, so that clients hear why they must wait.
async fn run(args: ServeArgs, settings: Settings) -> Result<()> {
    let mut stop = StopSignals::new()?;
    let engine = exposure::engine(&args.model, &args.engine)?;
    let (listener, server) = Server::bind(&args)?;
    let app = server.app.clone();
    // A home that cannot be written to is no reason not to serve.
    let listing = Listing::new(server.address, args.detached_log.as_deref());
    let _listing = listing.inspect_err(|cause| tracing::debug!("`dewar ps` will not list this server: {cause:#}"));
    let listening = tokio::spawn(dewar_server::serve(listener, app.clone()));
    for &port in &args.also_port {
        tokio::spawn(dewar_server::serve(listen(SocketAddr::new(server.address.ip(), port), None)?, app.clone()));
    }
    let loading = tokio::task::spawn_blocking(move || server.load(&args, settings, &engine));
    tokio::select! {
        Err(cause) = async { loading.await? } => return Err(cause),
        Err(_) = listening => bail!("the server no longer takes connections"),
        () = stop.next() => {}
    }
    shut_down(app, stop).await;
    Ok(())
}

struct Server {
    app: Arc<App>,
    host: Arc<Host>,
    address: SocketAddr,
    exposure: Exposure,
    peering: Option<Arc<Peering>>,
}

impl Server {
    fn bind(args: &ServeArgs) -> Result<(TcpListener, Self)> {
        let (address, access) = exposure::check(args)?;
        let membership = Membership::new(args)?;
        let listener = listen(address, membership.as_ref())?;
        let address = SocketAddr::new(address.ip(), listener.local_addr()?.port());
        let mut exposure = Exposure::new(address, &access, &args.model, &args.engine)?;
        if !args.also_port.is_empty() {
            let ports = Vec::from_iter(args.also_port.iter().map(u16::to_string));
            exposure.reach += &format!(" The same holds for port {}.", ports.join(" and "));
        }
        let peering = membership.map(|member| member.join(address, &mut exposure));
        let (queue_size, request_timeout, host) = (args.queue_size, args.request_timeout, Arc::new(args.model.host()?));
        let app = App::new(Config {
            access,
            queue_size,
            request_timeout,
            peering: peering.clone(),
            allows_remote_store: args.allow_remote_store,
            resident_bytes: machine::own_memory,
            loading: Box::new(progress::of(&host)),
            is_private: args.model.private,
        });
        Ok((listener, Self { app, host, address, exposure, peering }))
    }

    fn load(&self, args: &ServeArgs, settings: Settings, engine: &EngineConfig) -> Result<()> {
        let host = self.host.clone();
        let loaded = match engine {
            EngineConfig::Native => holdings::load(args, settings, host, &self.app.models, self.address),
            _ => EnginePlan::new(planner(&host), engine, &args.model_config()).and_then(|plan| {
                let model = plan.load(&host)?;
                let line = banner::model(&model, self.address);
                self.app.models.add_loaded(model.service, model.info);
                Ok(line)
            }),
        };
        match (loaded, self.peering.as_ref().filter(|_| args.other_models.is_empty() && !args.on_demand)) {
            (Err(PlanError::TooLarge(large)), Some(peering)) => self.leave_to_peers(&large, peering),
            (lines, _) => {
                let (lines, summary) = (lines.map_err(wording::error)?, self.exposure.summary(None));
                self.app.open(summary.clone());
                tracing::info!("{}\n{lines}", banner::summary(&summary));
            }
        }
        Ok(())
    }

    fn leave_to_peers(&self, large: &TooLarge, peering: &Peering) {
        let (name, summary) = (&large.model, self.exposure.summary(Some(&large.model)));
        let lines = banner::summary(&summary);
        peering.leave_to_peers(name.clone(), summary);
        tracing::warn!("{}", wording::too_large(large));
        tracing::info!("{lines}\nServing {name} at http://{} through the peers that hold it", self.address);
    }
}

fn listen(address: SocketAddr, membership: Option<&Membership>) -> Result<TcpListener> {
    // Some systems would let peers' address be bound while another program has the clients'.
    let listener = dewar_server::listen(address).and_then(|for_clients| {
        let Some(member) = membership else { return Ok(for_clients) };
        drop(for_clients);
        dewar_server::listen(member.listening_address(address))
    });
    listener.map_err(|cause| {
        let advice = match cause.kind() {
            ErrorKind::AddrNotAvailable => "give a --host that is an address of this machine",
            ErrorKind::AddrInUse => "`dewar status` shows whether a Dewar has it, or try another",
            _ => "try another",
        };
        anyhow!("cannot listen on {address} (--port {}): {cause}; {advice}", address.port())
    })
}

/// Each further signal cuts one wait short.
async fn shut_down(app: Arc<App>, mut stop: StopSignals) {
    if !app.is_idle() {
        tracing::info!("Waiting up to {} s for requests; a second signal ends them", DRAIN_TIME.as_secs());
    }
    tokio::select! {
        () = app.drain() => {}
        () = stop.next() => {}
    }
    // Connections are still served meanwhile, so that running requests hear why they end.
    let stopping = app.clone();
    let finishing = async {
        let _ = tokio::task::spawn_blocking(move || stopping.stop_engine()).await;
        app.flush().await;
    };
    tokio::select! {
        () = finishing => {}
        () = stop.next() => {}
    }
}
