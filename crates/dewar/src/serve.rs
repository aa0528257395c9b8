//! `dewar serve`

use std::io::{ErrorKind, Write};
use std::net::SocketAddr;

use anyhow::{Result, anyhow, bail};
use dewar_server::limits::DRAIN_TIME;
use dewar_server::{App, Config, Peering, Summary};

use crate::cli::{DoctorArgs, EngineKind, ServeArgs};
use crate::cluster::Membership;
use crate::engines::Clients;
use crate::load::TooLarge;
use crate::terminal::say;
use crate::{doctor, engines, exposure, splash, upstream};

pub fn serve(args: ServeArgs) -> Result<()> {
    if args.check {
        return check(args);
    }
    keep_text_out_of_panics();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(run(args));
    // A download or a load in progress is not waited for.
    runtime.shutdown_background();
    result
}

fn check(args: ServeArgs) -> Result<()> {
    exposure::check(&args)?;
    Membership::new(&args)?;
    match args.engine.engine {
        EngineKind::Native => doctor::report(
            Some(crate::load::Opened::preview(&args.model)?),
            &DoctorArgs { model: args.model, json: false },
        ),
        EngineKind::Upstream => {
            let (service, runs) = (
                upstream::start(&args.engine, &args.model)?.service,
                upstream::whereabouts(&args.engine, &args.model)?,
            );
            Ok(writeln!(
                std::io::stdout(),
                "Runs      {runs}\nModel     {}, context {}",
                service.name,
                service.context()
            )?)
        }
        EngineKind::Splash => {
            Ok(splash::Found::new(&args.engine, &args.model, args.idle_release)?.report(&mut std::io::stdout())?)
        }
    }
}

/// A panic's message may quote a prompt, so only its place is logged.
pub fn keep_text_out_of_panics() {
    std::panic::set_hook(Box::new(|panic| {
        let place = panic.location().map_or("an unknown place".into(), ToString::to_string);
        say!("error: Dewar met a fault of its own at {place}");
    }));
}

async fn run(args: ServeArgs) -> Result<()> {
    let mut stop = StopSignals::new()?;
    let (address, access) = exposure::check(&args)?;
    let membership = Membership::new(&args)?;
    // Some systems would let peers' address be bound while another program has the clients'.
    let listener = dewar_server::listen(address).and_then(|for_clients| {
        let Some(member) = &membership else { return Ok(for_clients) };
        drop(for_clients);
        dewar_server::listen(member.listening_address(address))
    });
    let listener = listener.map_err(|cause| {
        let advice = match cause.kind() {
            ErrorKind::AddrNotAvailable => "give a --host that is an address of this machine",
            ErrorKind::AddrInUse => "`dewar status` shows whether a Dewar has it, or try another",
            _ => "try another",
        };
        anyhow!("cannot listen on {address} (--port {}): {cause}; {advice}", args.port)
    })?;
    let address = SocketAddr::new(address.ip(), listener.local_addr()?.port());
    let mut summary = exposure::summary(address, &access, &args.model, &args.engine)?;
    let peering = membership.map(|member| member.join(address, &mut summary));
    let (queue_size, request_timeout) = (args.queue_size, args.request_timeout);
    let app = App::new(Config { access, queue_size, request_timeout, peering: peering.clone() });
    let mut listening = tokio::spawn(dewar_server::serve(listener, app.clone()));

    let loaded = app.clone();
    let loading = tokio::task::spawn_blocking(move || -> Result<()> {
        let started = match (engines::start(&args.engine, &args.model, args.idle_release), peering) {
            (Err(cause), Some(peering)) => return leave_to_peers(cause.downcast()?, &peering, address, summary),
            (started, _) => started?,
        };
        let exposure = exposure::in_lines(&summary);
        say!(
            "{exposure}\n{}",
            started.load_into(&loaded, (address, summary), (&args.model, args.replies), Clients::Any)
        );
        Ok(())
    });
    tokio::select! {
        Err(cause) = async { loading.await? } => return Err(cause),
        Err(_) = &mut listening => bail!("the server no longer takes connections"),
        () = stop.next() => {}
    }

    if !app.is_idle() {
        let seconds = DRAIN_TIME.as_secs();
        say!("Waiting up to {seconds} s for requests; a second signal ends them");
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
    Ok(())
}

fn leave_to_peers(large: TooLarge, peering: &Peering, address: SocketAddr, mut summary: Summary) -> Result<()> {
    let name = &large.name;
    summary.runs =
        summary.runs.replace(exposure::RUNS_HERE, &format!("Not on this machine, which cannot hold {name}."));
    summary.keeps = vec!["Nothing on this machine. Each peer keeps what its own `dewar status` says.".into()];
    let banner = exposure::in_lines(&summary);
    peering.leave_to_peers(name.clone(), summary);
    say!("warning: {large}\n{banner}\nServing {name} at http://{address} through the peers that hold it");
    Ok(())
}

/// SIGTERM and Ctrl-C.
#[cfg(unix)]
struct StopSignals([tokio::signal::unix::Signal; 2]);

#[cfg(unix)]
impl StopSignals {
    fn new() -> std::io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

#[cfg(not(unix))]
struct StopSignals;

#[cfg(not(unix))]
impl StopSignals {
    fn new() -> std::io::Result<Self> {
        Ok(Self)
    }

    async fn next(&mut self) {
        let _ = tokio::signal::ctrl_c().await;
    }
}
