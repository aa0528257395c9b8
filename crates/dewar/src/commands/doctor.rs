//! `dewar doctor`: what this machine can do, and how a model would fit it.

use std::io::{self, Write};

use anyhow::Result;
use dewar_cpu::{Arithmetic, Limits};
use dewar_gpu::Adapter;
use dewar_runtime::{DeviceMemory, ESTIMATED_TOKENS, Host, LoadPlan, Placement, USABLE_SPEED, UnusedGpu, machine};
use indicatif::HumanBytes;
use serde::Serialize;

use crate::args::{DoctorArgs, Given, ModelArgs, Settings};
use crate::ui::layout::{self, Holding};
use crate::ui::progress::planner;
use crate::ui::{terminal, wording};

/// The share of the peak for its arithmetic that `dewar bench` has measured for prefill.
const PREFILL_SHARE: f64 = 0.5;

#[derive(Serialize)]
struct Machine {
    cpu: String,
    kernels: &'static str,
    threads: usize,
    memory_bytes: usize,
    /// Without software renderers.
    gpus: Vec<String>,
    /// The one that models run on if they fit it, and why the others are not.
    chosen_gpu: Option<ChosenGpu>,
    unused_gpus: Vec<Unused>,
    /// Bytes a second.
    read_bandwidth: f64,
    /// Multiply-adds a second.
    int8_peak: f64,
}

#[derive(Serialize)]
struct ChosenGpu {
    name: String,
    usable_bytes: usize,
}

#[derive(Serialize)]
struct Unused {
    name: String,
    reason: String,
}

#[derive(Serialize)]
struct Fit {
    name: String,
    device: String,
    drafters: Vec<String>,
    /// What is not on this machine yet.
    download_bytes: u64,
    context: usize,
    own_context: usize,
    weight_bytes: usize,
    scratch_bytes: usize,
    vision_bytes: usize,
    cache_bytes: usize,
    other_bytes: usize,
    limit_bytes: usize,
    /// What lies where, unless one memory holds it all.
    layout: Vec<Holding>,
    /// Bytes a second, if its experts are read from the disk.
    disk_bandwidth: Option<f64>,
    /// Tokens a second, without drafting. A model that is all on a GPU has no estimate.
    estimated_prefill: Option<f64>,
    estimated_decode: Option<f64>,
}

#[derive(Serialize)]
struct Report {
    machine: Machine,
    model: Option<Fit>,
    config_file: Option<String>,
    options: Vec<Given>,
}

impl Fit {
    fn new(plan: &LoadPlan, host: &Host, limits: &mut Limits) -> Self {
        let Placement { backend, footprint, memory, vision_bytes, streamed, .. } = &plan.placement;
        let (on_cpu, disk_bandwidth) = (plan.cpu_part(), streamed.and_then(|_| host.disk_bandwidth()));
        let prefill = on_cpu.as_ref().map(|part| {
            let peak = PREFILL_SHARE * limits.peak(Arithmetic::of(part, host.kernels().tier()));
            let computing = part.prefill_macs(ESTIMATED_TOKENS) as f64 / peak;
            // The two overlap.
            let reading = streamed.zip(disk_bandwidth).map_or(0.0, |(it, rate)| (it.bytes - it.cached) as f64 / rate);
            ESTIMATED_TOKENS as f64 / computing.max(reading)
        });
        Self {
            name: plan.source.name.clone(),
            device: backend.info().name(),
            drafters: plan.drafters.names(),
            download_bytes: plan.missing_bytes.unwrap_or(0),
            context: plan.context(),
            own_context: plan.model.context,
            weight_bytes: footprint.weights,
            scratch_bytes: footprint.scratch,
            vision_bytes: *vision_bytes,
            cache_bytes: memory.cache,
            other_bytes: memory.limit - footprint.weights - footprint.scratch - vision_bytes - memory.cache,
            limit_bytes: memory.limit,
            layout: layout::of(&plan.placement),
            disk_bandwidth,
            estimated_prefill: prefill,
            estimated_decode: on_cpu.as_ref().and_then(|_| plan.token_bytes().speed(host)),
        }
    }
}

pub fn doctor(args: &DoctorArgs, settings: &Settings) -> Result<()> {
    let host = args.model.host()?;
    let plan = args.model.model.as_ref().map(|_| planner(&host).preview(&args.model.config()));
    report(&host, plan.transpose().map_err(wording::error)?, (settings, &args.model), args.json)
}

pub fn report(
    host: &Host,
    plan: Option<LoadPlan>,
    (settings, args): (&Settings, &ModelArgs),
    as_json: bool,
) -> Result<()> {
    let (kernels, threads) = (host.kernels(), host.threads());
    let chosen_gpu = host.gpu().map(|gpu| {
        let DeviceMemory { own, shared, .. } = DeviceMemory::of(&**gpu, machine::memory());
        ChosenGpu { name: gpu.info().device, usable_bytes: own.unwrap_or(shared) }
    });
    let unused = |UnusedGpu { gpu, why }: &UnusedGpu| Unused { name: gpu.clone(), reason: wording::why_unused(why) };
    let mut limits = Limits::new(kernels, threads, machine::memory() / 4)?;
    let machine = Machine {
        cpu: machine::cpu_name(),
        kernels: kernels.tier().name(),
        threads,
        memory_bytes: machine::memory(),
        gpus: Adapter::all().iter().filter(|adapter| !adapter.is_software()).map(Adapter::name).collect(),
        chosen_gpu,
        unused_gpus: host.unused_gpus().map(unused).collect(),
        read_bandwidth: limits.read_bandwidths().into_iter().fold(0.0, f64::max),
        int8_peak: limits.peak(Arithmetic::Int8),
    };
    let fit = |plan: LoadPlan| Fit::new(&plan, host, &mut limits);
    let (config_file, mut options) =
        (settings.file().map(|path| path.to_string_lossy().into()), settings.given(args.model.as_deref()));
    // The first argument may have taken its place.
    options.retain(|given| {
        given.name != "model" || args.model.iter().all(|model| given.value.starts_with(&*model.to_string_lossy()))
    });
    let (report, mut out) = (Report { model: plan.map(fit), machine, config_file, options }, io::stdout().lock());
    Ok(if as_json { writeln!(out, "{}", serde_json::to_string_pretty(&report)?) } else { report.print(&mut out) }?)
}

impl Report {
    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let (Machine { cpu, kernels, threads, .. }, size) = (&self.machine, |bytes: usize| HumanBytes(bytes as u64));
        writeln!(out, "Machine   {cpu}, {kernels} kernels, {threads} threads, {}", size(self.machine.memory_bytes))?;
        let Machine { gpus, chosen_gpu, unused_gpus, .. } = &self.machine;
        if let Some(ChosenGpu { name, usable_bytes }) = chosen_gpu {
            writeln!(out, "GPU       {name}, with {} for a model", size(*usable_bytes))?;
        }
        for Unused { name, reason } in unused_gpus {
            writeln!(out, "GPU       {name} is not used, since {reason}")?;
        }
        let judged: Vec<_> =
            chosen_gpu.iter().map(|gpu| &gpu.name).chain(unused_gpus.iter().map(|gpu| &gpu.name)).collect();
        gpus.iter().filter(|name| !judged.contains(name)).try_for_each(|name| writeln!(out, "GPU       {name}"))?;
        let (bandwidth, peak) = (size(self.machine.read_bandwidth as usize), self.machine.int8_peak / 1e9);
        writeln!(out, "Measured  reads {bandwidth}/s, and does {peak:.0} billion 8-bit multiply-adds a second")?;
        writeln!(out, "Config    {}", self.config_file.as_deref().unwrap_or("no file"))?;
        for (index, Given { name, value, source }) in self.options.iter().enumerate() {
            let line = terminal::harmless(&format!("--{name} {value}, from {source}")).replace('\n', " ");
            writeln!(out, "{:10}{line}", if index == 0 { "Options" } else { "" })?;
        }
        writeln!(
            out,
            "{}",
            if self.options.is_empty() {
                "Options   all have their defaults"
            } else {
                "          the others have their defaults"
            }
        )?;
        let Some(fit) = &self.model else { return writeln!(out, "With --model, this also shows how a model fits.") };
        writeln!(
            out,
            "Model     {}\nDevice    {}\nContext   {} tokens, of the model's own {}",
            fit.name, fit.device, fit.context, fit.own_context
        )?;
        if fit.download_bytes > 0 {
            writeln!(out, "Download  {}, which `dewar pull` fetches", HumanBytes(fit.download_bytes))?;
        }
        let [limit, weights, scratch, caches, other] =
            [fit.limit_bytes, fit.weight_bytes, fit.scratch_bytes, fit.cache_bytes, fit.other_bytes].map(size);
        writeln!(
            out,
            "Memory    at most {limit}: weights {weights}, scratch {scratch}, caches {caches}, other {other}"
        )?;
        if fit.vision_bytes > 0 {
            writeln!(
                out,
                "Vision    {} more of that once an image comes; --language-only saves it",
                size(fit.vision_bytes)
            )?;
        }
        write!(out, "{}", layout::lines(&fit.layout))?;
        fit.disk_bandwidth.iter().try_for_each(|&rate| writeln!(out, "Disk      reads {}/s", size(rate as usize)))?;
        let Some((prefill, decode)) = fit.estimated_prefill.zip(fit.estimated_decode) else { return Ok(()) };
        let (digits, verdict) = if decode < USABLE_SPEED { (1, ", which is too slow to work with") } else { (0, "") };
        writeln!(
            out,
            "Estimate  about {prefill:.0} tok/s for a short prompt, and {decode:.digits$} for a reply before drafting{verdict}"
        )
    }
}
