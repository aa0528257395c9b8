//! The log: which `tracing` events go to the standard error and to `--log-file`, and in what form.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result};
use dewar_server::REQUEST_TARGET;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level};
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{DefaultFields, Format, Writer};
use tracing_subscriber::fmt::{self, FmtContext, FormatEvent, FormatFields, MakeWriter};
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Layer, Registry};

use crate::args::{LogArgs, LogFormat};
use crate::ui::stderr::{self, Stderr};

/// The lines that may wait for a slow reader. Later ones are dropped.
const QUEUED_LINES: usize = 4096;
const FLUSH_TIME: Duration = Duration::from_secs(2);
/// These are heard down to the debug level, where they quote no prompt or key. Others may: the line editor logs each
/// key that is pressed.
const DISCREET_LIBRARIES: [&str; 5] = ["mdns_sd", "naga", "rustls", "ureq", "wgpu"];

/// Dropping it gives the queued lines a moment to be written.
#[derive(Default)]
pub struct Log(Vec<WorkerGuard>);

impl Log {
    fn queue(&mut self, out: impl Write + Send + 'static) -> NonBlocking {
        let (queue, guard) =
            NonBlockingBuilder::default().buffered_lines_limit(QUEUED_LINES).thread_name("dewar-log").finish(out);
        self.0.push(guard);
        queue
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        // A guard whose queue is stuck complains on the standard output, which may be stuck too.
        let (guards, (flushed, waiter)) = (std::mem::take(&mut self.0), mpsc::channel::<()>());
        if !guards.is_empty() && std::thread::Builder::new().spawn(move || drop((guards, flushed))).is_ok() {
            let _ = waiter.recv_timeout(FLUSH_TIME);
        }
    }
}

/// A server shows its requests, and never waits for whoever reads them. The log works even without its file.
pub fn start(args: &LogArgs, is_server: bool) -> (Log, Result<()>) {
    let mut log = Log::default();
    if is_server {
        stderr::queue_on(log.queue(std::io::stderr()));
    }
    let terminal = match args.log_format {
        LogFormat::Text => plain(|| Stderr).event_format(ForPeople(Format::default())).boxed(),
        LogFormat::Json => layer(LogFormat::Json, || Stderr),
    };
    let mut layers = vec![terminal.with_filter(targets(args.verbose, is_server, LevelFilter::OFF)).boxed()];
    let opened = args.log_file.as_deref().map_or(Ok(()), |path| {
        let file = layer(args.log_format, log.queue(open(path)?));
        layers.push(file.with_filter(targets(args.verbose, true, LevelFilter::WARN)).boxed());
        Ok(())
    });
    tracing_subscriber::registry().with(layers).init();
    (log, opened)
}

/// A panic's message may quote a prompt, so only its place is logged.
pub fn keep_text_out_of_panics() {
    std::panic::set_hook(Box::new(|panic| {
        let place = panic.location().map_or("an unknown place".into(), ToString::to_string);
        tracing::error!("Dewar met a fault of its own at {place}");
    }));
}

fn open(path: &Path) -> Result<File> {
    crate::files::owner_only().append(true).open(path).with_context(|| format!("--log-file {}", path.display()))
}

fn targets(verbose: u8, has_requests: bool, quiet_libraries: LevelFilter) -> Targets {
    let (own, libraries) = match verbose {
        0 => (LevelFilter::INFO, quiet_libraries),
        1 => (LevelFilter::DEBUG, LevelFilter::INFO),
        _ => (LevelFilter::DEBUG, LevelFilter::DEBUG),
    };
    let requests = match verbose {
        0 if !has_requests => LevelFilter::OFF,
        0 | 1 => LevelFilter::INFO,
        _ => LevelFilter::DEBUG,
    };
    let others = Targets::new().with_default(libraries.min(LevelFilter::WARN));
    others
        .with_targets(DISCREET_LIBRARIES.map(|name| (name, libraries)))
        .with_target("dewar", own)
        .with_target(REQUEST_TARGET, requests)
}

/// A layer without colours. It does not report its own failures, since that would panic on a closed standard error.
fn plain<W: for<'a> MakeWriter<'a> + 'static>(out: W) -> fmt::Layer<Registry, DefaultFields, Format, W> {
    fmt::layer().with_writer(out).with_ansi(false).log_internal_errors(false)
}

fn layer<W>(format: LogFormat, out: W) -> Box<dyn Layer<Registry> + Send + Sync>
where
    W: for<'a> MakeWriter<'a> + Send + Sync + 'static,
{
    match format {
        LogFormat::Text => plain(out).boxed(),
        LogFormat::Json => plain(out).json().flatten_event(true).boxed(),
    }
}

/// Dewar's own messages are plain sentences. Requests, details and libraries' lines get a time and a source.
struct ForPeople(Format);

impl<N: for<'a> FormatFields<'a> + 'static> FormatEvent<Registry, N> for ForPeople {
    fn format_event(&self, context: &FmtContext<Registry, N>, mut out: Writer, event: &Event) -> std::fmt::Result {
        let (target, level) = (event.metadata().target(), *event.metadata().level());
        let prefix = match level {
            _ if !target.starts_with("dewar") || target == REQUEST_TARGET => None,
            Level::ERROR => Some("error: "),
            Level::WARN => Some("warning: "),
            Level::INFO => Some(""),
            _ => None,
        };
        let Some(prefix) = prefix else { return self.0.format_event(context, out, event) };
        out.write_str(prefix)?;
        context.format_fields(out.by_ref(), event)?;
        writeln!(out)
    }
}
