//! `dewar doctor`: what this machine can do, and how a model would fit it.

use std::io::{self, Write};

use anyhow::Result;
use dewar_cpu::{Kernels, Limits};
use dewar_gpu::Adapter;
use indicatif::HumanBytes;
use serde::Serialize;

use crate::cli::DoctorArgs;
use crate::load::Opened;
use crate::machine;
use crate::placement::{Placement, Target};

/// The shares of the machine's limits that `dewar bench` has measured. Float weights read a prompt in f32.
const DECODE_SHARE: f64 = 0.7;
const PREFILL_SHARE: f64 = 0.45;
const FLOAT_PREFILL_SHARE: f64 = PREFILL_SHARE / 3.0;
/// The prompt that the estimates are for.
const PROMPT_TOKENS: usize = 256;

#[derive(Serialize)]
struct Machine {
    cpu: String,
    kernels: &'static str,
    threads: usize,
    memory_bytes: usize,
    /// Without software renderers.
    gpus: Vec<String>,
    /// Bytes a second.
    read_bandwidth: f64,
    /// Multiply-adds a second.
    int8_peak: f64,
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
    /// Tokens a second, without drafting. Only the CPU has an estimate.
    estimated_prefill: Option<f64>,
    estimated_decode: Option<f64>,
}

#[derive(Serialize)]
struct Report {
    machine: Machine,
    model: Option<Fit>,
}

impl Fit {
    fn new(opened: &Opened, machine: &Machine) -> Self {
        let (program, Placement { target, footprint, plan, tower_bytes, .. }) =
            (&opened.model.program, &opened.placement);
        let is_on_cpu = matches!(target, Target::Cpu(_));
        let share = if opened.has_float_weights() { FLOAT_PREFILL_SHARE } else { PREFILL_SHARE };
        let prompts = share * machine.int8_peak / program.prefill_macs(PROMPT_TOKENS) as f64;
        let tokens = DECODE_SHARE * machine.read_bandwidth / opened.decode_bytes(PROMPT_TOKENS) as f64;
        Self {
            name: opened.name.clone(),
            device: target.name(),
            drafters: opened.drafters.names(),
            download_bytes: opened.missing_bytes.unwrap_or(0),
            context: opened.context(),
            own_context: opened.model.context,
            weight_bytes: footprint.weights,
            scratch_bytes: footprint.scratch,
            vision_bytes: *tower_bytes,
            cache_bytes: plan.cache,
            other_bytes: plan.limit - footprint.weights - footprint.scratch - tower_bytes - plan.cache,
            limit_bytes: plan.limit,
            estimated_prefill: is_on_cpu.then_some(prompts * PROMPT_TOKENS as f64),
            estimated_decode: is_on_cpu.then_some(tokens),
        }
    }
}

pub fn doctor(args: &DoctorArgs) -> Result<()> {
    report(args.model.model.as_ref().map(|_| Opened::preview(&args.model)).transpose()?, args)
}

pub fn report(opened: Option<Opened>, args: &DoctorArgs) -> Result<()> {
    let (kernels, threads) = (Kernels::best(), machine::threads(args.model.threads));
    let mut limits = Limits::new(kernels, threads)?;
    let machine = Machine {
        cpu: machine::cpu_name(),
        kernels: kernels.tier().name(),
        threads,
        memory_bytes: machine::memory(),
        gpus: Adapter::all().iter().filter(|adapter| !adapter.is_software()).map(Adapter::name).collect(),
        read_bandwidth: limits.read_bandwidth(),
        int8_peak: limits.int8_peak(),
    };
    let (report, mut out) =
        (Report { model: opened.map(|opened| Fit::new(&opened, &machine)), machine }, io::stdout().lock());
    Ok(if args.json { writeln!(out, "{}", serde_json::to_string_pretty(&report)?) } else { report.print(&mut out) }?)
}

impl Report {
    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let (Machine { cpu, kernels, threads, .. }, size) = (&self.machine, |bytes: usize| HumanBytes(bytes as u64));
        writeln!(out, "Machine   {cpu}, {kernels} kernels, {threads} threads, {}", size(self.machine.memory_bytes))?;
        self.machine.gpus.iter().try_for_each(|name| writeln!(out, "GPU       {name}"))?;
        let [bandwidth, peak] = [self.machine.read_bandwidth, self.machine.int8_peak].map(|rate| rate / 1e9);
        writeln!(out, "Measured  reads {bandwidth:.1} GB/s, and does {peak:.0} billion 8-bit multiply-adds a second")?;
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
        let Some((prefill, decode)) = fit.estimated_prefill.zip(fit.estimated_decode) else { return Ok(()) };
        writeln!(
            out,
            "Estimate  about {prefill:.0} tok/s for a short prompt, and {decode:.0} for a reply before drafting"
        )
    }
}
