//! Which of the machine's GPUs is used, if any, and why the others are not.

mod cards;
mod race;

use std::sync::Arc;

pub use cards::{Card, cards};
pub use race::{Speedup, WIDTH as RACE_WIDTH, fill_random_q4_0, race};

use crate::backend::Backend;
use crate::error::{UnusedGpu, WhyUnused};

/// A GPU that a driver offers.
pub struct Offered<'a> {
    pub name: String,
    pub vendor: u32,
    pub is_software: bool,
    pub is_cuda: bool,
    /// Opens it and runs its check.
    pub open: Box<dyn Fn() -> Result<Arc<dyn Backend>, String> + 'a>,
}

#[derive(Default)]
pub struct Choice {
    pub gpu: Option<Arc<dyn Backend>>,
    /// Its place among those offered, and its speed if it was raced.
    pub index: usize,
    pub speedup: Option<Speedup>,
    pub unused: Vec<UnusedGpu>,
}

impl Choice {
    fn with_driverless(offered: &[Offered], cards: Vec<Card>) -> Self {
        let driverless = cards.into_iter().filter(|card| offered.iter().all(|gpu| gpu.vendor != card.vendor));
        let unused = driverless.map(|card| UnusedGpu { gpu: card.name, why: WhyUnused::NoDriver(card.kind) });
        Self { unused: unused.collect(), ..Self::default() }
    }

    fn consider(&mut self, offered: &Offered, verdict: Result<Arc<dyn Backend>, WhyUnused>) {
        self.gpu = verdict.map_err(|why| self.unused.push(UnusedGpu { gpu: offered.name.clone(), why })).ok();
    }

    /// The first GPU, whatever its speed. If CUDA fails, Vulkan may still run the card.
    pub fn first(offered: &[Offered], cards: Vec<Card>) -> Self {
        let mut choice = Self::with_driverless(offered, cards);
        for (index, offered) in offered.iter().enumerate() {
            choice.index = index;
            choice.consider(offered, (offered.open)().map_err(WhyUnused::Failed));
            if choice.gpu.is_some() || !offered.is_cuda {
                break;
            }
        }
        choice
    }

    /// The first real GPU that passes its check and beats the CPU.
    pub fn auto(offered: &[Offered], cards: Vec<Card>, race: impl Fn(&dyn Backend) -> Result<Speedup, String>) -> Self {
        let mut choice = Self::with_driverless(offered, cards);
        let judge = |offered: &Offered| {
            let gpu = (offered.open)().map_err(WhyUnused::Failed)?;
            let speedup @ Speedup { prefill, decode } = race(&*gpu).map_err(WhyUnused::Failed)?;
            if speedup.is_worth_it() { Ok((gpu, speedup)) } else { Err(WhyUnused::Slower { prefill, decode }) }
        };
        for (index, offered) in offered.iter().enumerate().filter(|(_, offered)| !offered.is_software) {
            let verdict = judge(offered);
            (choice.index, choice.speedup) = (index, verdict.as_ref().ok().map(|&(_, speedup)| speedup));
            choice.consider(offered, verdict.map(|(gpu, _)| gpu));
            if choice.gpu.is_some() {
                break;
            }
        }
        choice
    }
}
