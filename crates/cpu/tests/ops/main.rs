//! Each op on each tier that this CPU has, against the reference executor.

mod eight_bits;
mod same_bits;
mod sizes;
mod tiers;

#[path = "../../../../tests/ops/attention.rs"]
mod attention;
#[path = "../../../../tests/ops/eight_bit_cache.rs"]
mod eight_bit_cache;
#[path = "../../../../tests/ops/linear.rs"]
mod linear;
#[path = "../../../../tests/ops/recurrent.rs"]
mod recurrent;
#[path = "../../../../tests/ops/rows.rs"]
mod rows;
#[path = "../../../../tests/ops/support.rs"]
mod support;

use dewar_cpu::{Cpu, Kernels, Tier};
use dewar_program::{Executor, Program};

/// Emulation is slow, so `DEWAR_TEST_TIER` narrows them to the one that it names, and any with bf16.
fn tiers() -> impl Iterator<Item = Kernels> {
    let is_named = |tier: Tier| std::env::var("DEWAR_TEST_TIER").ok().is_none_or(|name| name == tier.name());
    Kernels::available().filter(move |kernels| is_named(kernels.tier()) || kernels.tier().has_bf16())
}

fn on(program: &Program, kernels: Kernels) -> (String, Box<dyn Executor>) {
    (kernels.tier().name().into(), Box::new(Cpu::new(program, kernels, 2).unwrap()))
}

fn executors(program: &Program) -> Vec<(String, Box<dyn Executor>)> {
    tiers().map(|kernels| on(program, kernels)).collect()
}

/// As a part of the largest result.
fn tolerance(_executor: &str, _: &Program) -> f32 {
    5e-6
}

fn rounds_weights(_executor: &str) -> bool {
    false
}

fn runs_everything() -> bool {
    true
}
