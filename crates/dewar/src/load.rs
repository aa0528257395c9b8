//! From the model options to a running engine.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use dewar_chat::Chat;
use dewar_cpu::{Cpu, Kernels};
use dewar_engine::{Capacity, Native, Options};
use dewar_formats::{Checkpoint, Quant};
use dewar_models::Model;
use dewar_program::Executor;
use dewar_program::reference::Reference;
use dewar_server::Service;

use crate::cli::{Device, ModelArgs, Quantize};
use crate::download;

/// A model whose headers have been checked, and whose weights have not been read.
pub struct Opened {
    pub name: String,
    pub path: PathBuf,
    pub model: Model,
    pub stored_bytes: usize,
    pub threads: usize,
    pub capacity: Capacity,
    device: Device,
    checkpoint: Checkpoint,
}

impl Opened {
    pub fn new(args: &ModelArgs) -> Result<Self> {
        let (name, path) = download::locate(args.model.as_deref())?;
        let checkpoint = Checkpoint::open(&path)?;
        let quant = match args.quant {
            Quantize::None => None,
            Quantize::Bits8 => Some(Quant::Bits8),
            Quantize::Bits4 => Some(Quant::Bits4),
        };
        let model = dewar_models::load(&checkpoint, quant)?;
        if quant.is_some() && checkpoint.is_quantized() {
            eprintln!("{name} is already quantized, and --quant changes only weights that are stored as floats.");
        }
        let context = args.context.unwrap_or(model.context);
        ensure!(context <= model.context, "--context {context} is more than the {} tokens of {name}", model.context);
        let threads = args.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
        let capacity = Capacity { vocab_size: model.vocab_size, context };
        let stored_bytes = checkpoint.stored_bytes();
        Ok(Self { name, path, model, stored_bytes, threads, capacity, device: args.device, checkpoint })
    }

    pub fn device_name(&self) -> String {
        match self.device {
            Device::Auto | Device::Cpu => format!("cpu ({})", Kernels::best().tier().name()),
            Device::Reference => "reference".into(),
        }
    }

    pub fn start(self) -> Result<Service> {
        let Self { name, path, model, threads, capacity, device, checkpoint, .. } = self;
        rayon::ThreadPoolBuilder::new().num_threads(threads).build_global().context("cannot start --threads")?;
        let executor = || -> Result<Box<dyn Executor>> {
            Ok(match device {
                Device::Auto | Device::Cpu => Box::new(Cpu::new(&model.program, Kernels::best(), threads)?),
                Device::Reference => Box::new(Reference::new(model.program)),
            })
        };
        let (chat, executor) = rayon::join(move || Chat::load(&checkpoint), executor);
        let (chat, executor) = (chat?, executor.with_context(|| path.display().to_string())?);
        let engine = Native::start(executor, Options::new(capacity)).context("cannot start the engine's thread")?;
        Ok(Service { name, chat, engine: Box::new(engine) })
    }
}
