//! Where a model runs, and how it fits there.

use std::sync::Arc;

use anyhow::{Result, bail};
use dewar_cpu::{Cpu, Kernels, KvDtype};
use dewar_engine::{MemoryPlan, STEP_OUTPUTS, STEP_ROWS, Shortfall};
use dewar_gpu::{Limits, Needs, Share};
use dewar_models::Model;
use dewar_program::reference::Reference;
use dewar_program::{Footprint, Op, SplitShape};

use crate::cli::{Device, KvCache, ModelArgs};
use crate::gpu::{self, Found};
use crate::{choice, machine, vision};

/// A GPU's two pools take this part more than the pages and slots in them, so that they seldom need moving.
pub const POOL_SLACK: usize = 8;

#[derive(Clone)]
pub enum Target {
    Reference,
    Cpu(Kernels),
    Gpu(Arc<dewar_gpu::Device>, Limits),
}

impl Target {
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Reference => "reference",
            Self::Cpu(_) => "cpu",
            Self::Gpu(..) => "gpu",
        }
    }

    pub fn kernels(&self) -> Option<String> {
        match self {
            Self::Reference => None,
            Self::Cpu(kernels) => Some(kernels.tier().name().into()),
            Self::Gpu(device, _) => Some(format!("{}, {}", device.name, device.traits.method.name())),
        }
    }

    pub fn name(&self) -> String {
        self.kernels().map_or(self.kind().into(), |kernels| format!("{} ({kernels})", self.kind()))
    }

    /// The bytes of one cached key or value.
    pub fn kv_element_bytes(&self) -> usize {
        match self {
            Self::Reference => 4,
            Self::Cpu(kernels) if kernels.kv_dtype == KvDtype::Int8 => 1,
            _ => 2,
        }
    }
}

#[derive(Clone)]
pub struct Placement {
    pub target: Target,
    pub footprint: Footprint,
    pub plan: MemoryPlan,
    /// What the plan leaves for a vision tower. Zero if it has none.
    pub tower_bytes: usize,
    /// Why a split that was asked for is not planned.
    pub no_split: &'static str,
}

pub struct Placed {
    pub chosen: Placement,
    /// Under `--device auto`, where to go on if the GPU fails.
    pub fallback: Option<Placement>,
}

/// The outer error is for a device that cannot be had at all.
pub fn place(
    args: &ModelArgs,
    model: &Model,
    is_quantized: bool,
    notes: &mut Vec<String>,
) -> Result<Result<Placed, Shortfall>> {
    let found = if matches!(args.device, Device::Auto | Device::Gpu) { gpu::find(args)? } else { None };
    choose(args, model, on_host(args, model, is_quantized), found, notes)
}

fn choose(
    args: &ModelArgs,
    model: &Model,
    on_host: Result<Placement, Shortfall>,
    found: Option<&Found>,
    notes: &mut Vec<String>,
) -> Result<Result<Placed, Shortfall>> {
    let alone = |placement: Result<Placement, _>| Ok(placement.map(|chosen| Placed { chosen, fallback: None }));
    let Some(found) = found else { return alone(on_host) };
    let on_gpu = on_gpu(args, model, found);
    if args.device == Device::Gpu {
        return alone(on_gpu?);
    }
    let host_context = on_host.as_ref().map_or(0, |host| host.plan.context);
    match on_gpu {
        Ok(Ok(chosen)) if choice::is_roomy(args, chosen.plan.context, model.context.min(host_context)) => {
            Ok(Ok(Placed { chosen, fallback: on_host.ok() }))
        }
        other => {
            let why = other.err().map_or("it has too little memory for this model".into(), |cause| cause.to_string());
            notes.push(format!("{} is not used, since {why}.", found.device.name));
            alone(on_host)
        }
    }
}

fn on_host(args: &ModelArgs, model: &Model, is_quantized: bool) -> Result<Placement, Shortfall> {
    let cells = match args.kv_cache {
        KvCache::Auto if is_quantized => KvDtype::Int8,
        KvCache::Bits8 => KvDtype::Int8,
        KvCache::Auto | KvCache::F16 => KvDtype::F16,
    };
    let (program, kernels, threads) =
        (&model.program, Kernels::best().with_kv_dtype(cells), machine::threads(args.threads));
    let (target, footprint) = match args.device {
        Device::Reference => (Target::Reference, Reference::footprint(program, STEP_ROWS, STEP_OUTPUTS)),
        _ => (Target::Cpu(kernels), Cpu::footprint(program, kernels, threads, STEP_ROWS, STEP_OUTPUTS)),
    };
    let shape = (model.vocab_size, model.context);
    let plan = |more| {
        let footprint = Footprint { scratch: footprint.scratch + more, ..footprint };
        MemoryPlan::new(footprint, shape, args.context, args.memory.limit(), machine::memory())
    };
    let (plan, tower_bytes) = with_tower(args, model, &target, plan)?;
    Ok(Placement { target, footprint, plan, tower_bytes, no_split: "the model does not run on a GPU" })
}

/// `plan` is given further bytes to leave free. The tower yields to a context that was chosen, or that an agent needs.
fn with_tower(
    args: &ModelArgs,
    model: &Model,
    target: &Target,
    plan: impl Fn(usize) -> Result<MemoryPlan, Shortfall>,
) -> Result<(MemoryPlan, usize), Shortfall> {
    let (without, size) =
        (plan(0)?, model.tower.as_ref().map(|tower| vision::size(tower, target, machine::threads(args.threads))));
    let with = size.and_then(|size| Some((plan(size).ok()?, size)));
    Ok(with.filter(|(plan, _)| choice::is_roomy(args, plan.context, without.context)).unwrap_or((without, 0)))
}

fn on_gpu(args: &ModelArgs, model: &Model, found: &Found) -> Result<Result<Placement, Shortfall>> {
    if model.program.ops().iter().any(|op| matches!(op, Op::Experts { experts, .. } if experts.routing.chosen > 128)) {
        bail!("a GPU routes a token to at most 128 experts");
    }
    let shape = SplitShape::of(&model.program);
    let units = shape.map_or(1, |shape| shape.inner / shape.unit);
    let most_units = match args.ffn_split {
        None => 0,
        Some(Share::Auto) => units - 1,
        Some(Share::Fixed(share)) => ((share * units as f64).ceil() as usize).min(units - 1),
    };
    let with_units = |units: usize| {
        let (context, split_channels) =
            (args.context.unwrap_or(model.context), shape.map_or(0, |shape| units * shape.unit));
        // Guesses may reach a little beyond the context.
        let limits = Limits { rows: STEP_ROWS, outputs: STEP_OUTPUTS, context: context + STEP_OUTPUTS, split_channels };
        let needs = Needs::of(&model.program, found.device.traits, limits);
        let target = Target::Gpu(found.device.clone(), limits);
        let (plan, tower_bytes) =
            with_tower(args, model, &target, |more| plan_on_gpu(args, model, (&needs, more), found.own_memory))?;
        let no_split = shape.err().unwrap_or("the context needs its memory");
        Ok(Placement { target, footprint: needs.footprint, plan, tower_bytes, no_split })
    };
    // The split's buffers yield to the tower, and to a context that was chosen, or else to one that an agent needs.
    let alone = with_units(0);
    let tower_bytes = alone.as_ref().map_or(0, |alone| alone.tower_bytes);
    let is_roomy = |placement: &Placement| {
        choice::is_roomy(args, placement.plan.context, model.context) && placement.tower_bytes >= tower_bytes
    };
    let with_split = (1..=most_units).rev().find_map(|units| with_units(units).ok().filter(is_roomy));
    Ok(with_split.map_or(alone, Ok))
}

/// A card's memory is all for the taking, less what its driver and a desktop need. Shared memory is planned as the
/// CPU's is, within the two thirds that a Mac lets its GPU hold.
fn plan_on_gpu(
    args: &ModelArgs,
    model: &Model,
    (needs, more): (&Needs, usize),
    own_memory: Option<usize>,
) -> Result<MemoryPlan, Shortfall> {
    // While a pool moves, its largest part is there twice.
    let Footprint { page, slot, .. } = needs.footprint;
    let [with_page, with_slot] = [(page, needs.largest_parts[0]), (slot, needs.largest_parts[1])]
        .map(|(size, part)| size + size.div_ceil(POOL_SLACK) + part);
    let padded =
        Footprint { page: with_page, slot: with_slot, scratch: needs.footprint.scratch + more, ..needs.footprint };
    // Pages set the rate, since there are far more of them.
    let rate = if page > 0 { with_page as f64 / page as f64 } else { with_slot as f64 / slot.max(1) as f64 };
    let usable = own_memory.map(|bytes| bytes.saturating_sub((bytes / 10).max(512 << 20)));
    let plan = |limit| {
        MemoryPlan::new(padded, (model.vocab_size, model.context), args.context, limit, machine::memory() / 3 * 2)
    };
    let mut found = plan(args.memory.limit().or(usable))?;
    let most = (rate * needs.most_cache as f64) as usize;
    if found.cache > most {
        found = plan(Some(found.limit - found.cache + most))?;
    }
    let cache = ((found.cache as f64 / rate) as usize).max(MemoryPlan::cache_for(needs.footprint, found.context));
    Ok(MemoryPlan { cache, ..found })
}

/// `auto` never takes software Vulkan, so these hand it over as if it were a card.
#[cfg(test)]
mod tests {
    use std::path::{Path, PathBuf};

    use dewar_engine::{Event, Request};
    use dewar_formats::{Checkpoint, Float, Matrix};
    use dewar_program::{Linear, Program};

    use super::*;
    use crate::cli::Draft;
    use crate::drafters::Drafters;
    use crate::start::Starter;

    fn fixture() -> (PathBuf, Checkpoint, Model) {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/llama");
        let checkpoint = Checkpoint::open(&path).unwrap();
        let model = dewar_models::load(&checkpoint, None).unwrap();
        (path, checkpoint, model)
    }

    fn card(own_memory: usize) -> Found {
        Found {
            own_memory: Some(own_memory),
            ..gpu::open(&ModelArgs { device: Device::Gpu, ..ModelArgs::default() }).unwrap().unwrap()
        }
    }

    fn placed(args: &ModelArgs, model: &Model, found: &Found) -> (Placed, Vec<String>) {
        let mut notes = Vec::new();
        (choose(args, model, on_host(args, model, false), Some(found), &mut notes).unwrap().unwrap(), notes)
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn auto_takes_a_card_only_if_it_holds_the_model() {
        let model = fixture().2;
        let (roomy, notes) = placed(&ModelArgs::default(), &model, &card(1 << 30));
        assert!(roomy.chosen.target.kind() == "gpu" && roomy.chosen.plan.limit <= 512 << 20 && notes.is_empty());
        let (cramped, notes) = placed(&ModelArgs::default(), &model, &card(520 << 20));
        assert!(cramped.chosen.target.kind() == "cpu" && notes[0].contains("too little memory"));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_splits_buffers_count_in_the_plan_and_yield_to_a_chosen_context() {
        let mut model = fixture().2;
        let linear = |rows: usize, cols: usize| Linear {
            weight: Matrix::from_floats(Float::F16, cols, vec![0; 2 * rows * cols]),
            bias: None,
        };
        (model.program, model.context) = (Program::default(), 1 << 20);
        let input = model.program.push(Op::InputEmbeddings(256));
        let output = model.program.push(Op::GatedMlp {
            input,
            gate: linear(4096, 256),
            up: linear(4096, 256),
            down: linear(256, 4096),
        });
        let shape = dewar_program::Attention { heads: 1, kv_heads: 1, head_dim: 256, mask: Default::default() };
        model.program.push(Op::attention([output; 3], shape));
        let found = card(712 << 20);
        let plan = |ffn_split: bool, context| {
            let ffn_split = ffn_split.then_some(Share::Auto);
            let Placement { target, plan, .. } =
                placed(&ModelArgs { device: Device::Gpu, ffn_split, context, ..ModelArgs::default() }, &model, &found)
                    .0
                    .chosen;
            let Target::Gpu(_, limits) = target else { panic!("it was asked for") };
            (plan.context, limits.split_channels)
        };
        let ((longest, none), (shorter, most)) = (plan(false, None), plan(true, None));
        assert!(shorter < longest && [none, most] == [0, 3584]);
        assert!((1..most).contains(&plan(true, Some(shorter.midpoint(longest))).1));
        assert_eq!(plan(true, Some(longest)), (longest, 0));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn the_cpu_takes_over_from_a_gpu_that_is_lost_at_the_start_or_later() {
        for is_lost_at_start in [true, false] {
            let ((path, checkpoint, mut model), found) = (fixture(), card(1 << 30));
            let drafters =
                Drafters::attach(&Draft::Off, None, (&mut model, &checkpoint), None, &mut Vec::new()).unwrap();
            let (name, vocab_size, placed) =
                ("llama".into(), model.vocab_size, placed(&ModelArgs::default(), &model, &found).0);
            let starter = Starter {
                watch: Default::default(),
                released: Default::default(),
                tower: None,
                name,
                path,
                quant: None,
                drafters,
                vocab_size,
                threads: 1,
                disk_quota: None,
                idle_release: None,
                ffn_split: None,
            };
            if is_lost_at_start {
                found.device.lose();
            }
            let started =
                crate::native::serve(Arc::new(starter), (model.program, checkpoint, Default::default()), placed)
                    .unwrap();
            // Whether a request is answered, and where the model is then.
            let ask = || {
                let request = Request { prompt: vec![1, 2], max_tokens: 2, ..Request::default() };
                let last = dewar_engine::events(&*started.service.engine, request).unwrap().last();
                (matches!(last, Some(Event::Finished(_))), (started.about.device)().device)
            };
            if !is_lost_at_start {
                assert_eq!(ask(), (true, "gpu"));
                found.device.lose();
                // This one may be the first to find out.
                ask();
            }
            assert_eq!(ask(), (true, "cpu"));
        }
    }
}
