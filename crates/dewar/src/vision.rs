//! A model's vision tower: what it would take of a device, and how it is loaded when an image first comes.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dewar_cpu::{Cpu, Kernels, KvDtype};
use dewar_engine::{REMEMBERED_IMAGES, Vision};
use dewar_formats::{Checkpoint, Quant};
use dewar_gpu::{Gpu, Limits, Needs};
use dewar_media::{Media, PdfReader};
use dewar_program::reference::Reference;
use dewar_program::{Encoder, Executor, Footprint, ImageConfig, PAGE_TOKENS, Tower};

use crate::placement::Target;
use crate::{machine, watch};

/// A screenshot of 1440 by 900, which is 1,280 tokens at most.
pub const DEFAULT_PIXELS: usize = 1280 << 10;

fn limits(tower: &Tower) -> Limits {
    Limits { rows: tower.most_patches(), outputs: 0, context: tower.most_patches(), split_channels: 0 }
}

/// The model's device, unless that cannot hold an image's values. Keys and values are never cut to 8 bits.
fn place(tower: &Tower, target: &Target) -> Target {
    match target {
        Target::Gpu(device, _) if Needs::of(&tower.program, device.traits, limits(tower)).values_fit => target.clone(),
        Target::Gpu(..) | Target::Cpu(_) => Target::Cpu(Kernels::best().with_kv_dtype(KvDtype::F16)),
        Target::Reference => Target::Reference,
    }
}

/// With the bytes for the largest image's pages.
fn footprint(tower: &Tower, target: &Target, threads: usize) -> (Footprint, usize) {
    let (program, rows) = (&tower.program, tower.most_patches());
    let footprint = match target {
        Target::Reference => Reference::footprint(program, rows, 0),
        Target::Cpu(kernels) => Cpu::footprint(program, *kernels, threads, rows, 0),
        Target::Gpu(device, _) => Needs::of(program, device.traits, limits(tower)).footprint,
    };
    (footprint, rows.div_ceil(PAGE_TOKENS) * footprint.page)
}

/// All that it takes once it is in use.
pub fn size(tower: &Tower, target: &Target, threads: usize) -> usize {
    let (Footprint { weights, scratch, .. }, pages) = footprint(tower, &place(tower, target), threads);
    weights + scratch + pages + tower.host_size() + REMEMBERED_IMAGES * tower.output_size()
}

/// A tower that has been planned. It holds nothing of its file.
#[derive(Clone)]
pub struct Planned {
    pub image_config: ImageConfig,
    path: PathBuf,
    quant: Option<Quant>,
    stamp: [u8; 32],
    output_size: usize,
}

impl Planned {
    pub fn new(tower: &Tower, path: &Path, quant: Option<Quant>) -> Self {
        Self {
            image_config: tower.image_config,
            path: path.into(),
            quant,
            stamp: tower.stamp(),
            output_size: tower.output_size(),
        }
    }

    pub fn on(self, target: Target, threads: usize) -> Vision {
        let largest_rows = self.output_size;
        Vision {
            load: Box::new(move || self.load(&target, threads).map_err(|cause| format!("{cause:#}"))),
            largest_rows,
        }
    }

    fn load(&self, target: &Target, threads: usize) -> Result<Encoder> {
        let tower =
            dewar_models::vision::load(&Checkpoint::open(&self.path)?, self.quant, self.image_config.most_pixels)?;
        let has_changed = || format!("{} has changed; restart the server to use it", self.path.display());
        let tower = &tower.filter(|tower| tower.stamp() == self.stamp).with_context(has_changed)?;
        let (program, target) = (&tower.program, &place(tower, target));
        let executor: Box<dyn Executor> = match target {
            Target::Reference => Box::new(Reference::new(program.clone())),
            Target::Cpu(kernels) => Box::new(Cpu::new(program, *kernels, threads)?),
            Target::Gpu(device, _) => {
                Box::new(Gpu::new(program, device.clone(), limits(tower), footprint(tower, target, threads).1)?)
            }
        };
        let encoder = Encoder::new(tower, executor);
        watch::check(&program.sources())?;
        Ok(encoder)
    }
}

/// PDFs are read by this same program, on Linux even if an upgrade has replaced its file.
pub fn media(image_config: Option<ImageConfig>) -> Media {
    let own =
        if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe().unwrap_or_default() };
    Media::new(
        image_config,
        PdfReader { command: vec![own.into(), "read-pdf".into()], resident_bytes: machine::resident_memory },
    )
}
