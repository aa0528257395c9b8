//! The words for what planning finds, with the flags that would cure it.

use anyhow::anyhow;
use dewar_engine::Shortfall;
use dewar_hub::Entry;
use dewar_runtime::{
    CardKind, DefaultModel, MemoryLimit, NoDownloads, NoStreaming, Notice, PlanError, TooLarge, UnusedGpu, Warning,
    WhyUnused,
};
use indicatif::HumanBytes;
use tracing::{info, warn};

use super::terminal;

const OTHERS: &str = "--model picks another from `dewar list --catalog`.";

pub fn error(error: PlanError) -> anyhow::Error {
    match error {
        // It is passed on whole, since `main` has advice for some of the system's errors.
        PlanError::Other(cause) => cause,
        error => anyhow!(describe(&error)),
    }
}

pub fn describe(error: &PlanError) -> String {
    match error {
        PlanError::TooLarge(large) => too_large(large),
        PlanError::ContextTooLong { model, asked, own } => {
            format!("--context {asked} is more than the {own} tokens of {model}")
        }
        PlanError::BadModel(cause) => cause.clone(),
        PlanError::GeneratesNothing { model } => {
            format!(
                "{model} embeds or reranks, and generates no text; `dewar serve` offers it at /v1/embeddings or /v1/rerank"
            )
        }
        PlanError::NoMtpHead { model } => {
            format!("--draft mtp needs an MTP head, and {model} has none; try --draft auto")
        }
        PlanError::NoDrafter(cause) => format!("--draft: {}", describe(cause)),
        PlanError::BadDrafter { drafter, is_mtp_head: true, cause, .. } => format!("{drafter} cannot be used: {cause}"),
        PlanError::BadDrafter { model, drafter, cause, .. } => format!("{drafter} cannot draft for {model}: {cause}"),
        PlanError::NoGpu => {
            "--device gpu found no GPU with a CUDA, Vulkan, Metal or DirectX 12 driver; try --device cpu".into()
        }
        PlanError::BadGpu { gpu, cause } => format!("{gpu} cannot be used: {cause}; try --device cpu"),
        PlanError::Unsupported(why) => format!("{why}; try --device cpu"),
        PlanError::DownloadForbidden { repo, by } => {
            let flag = match by {
                NoDownloads::Private => "--private",
                NoDownloads::Offline => "--offline",
                NoDownloads::HubVariable => return format!("HF_HUB_OFFLINE forbids downloading {repo}"),
            };
            let short = Entry::named(repo).map_or(repo.as_str(), |entry| entry.alias);
            format!("{flag} forbids downloading {repo}; first run `dewar pull {short}`")
        }
        PlanError::Download { repo, cause } => format!("cannot download {repo}: {cause:#}"),
        PlanError::Declined => {
            "nothing was downloaded; --model picks a model from `dewar list --catalog`, a folder or a .gguf file".into()
        }
        PlanError::Other(cause) => format!("{cause:#}"),
    }
}

pub fn too_large(TooLarge { model, shortfall, limit: source, no_streaming, smaller }: &TooLarge) -> String {
    let Shortfall { needed, limit, context, fits } = *shortfall;
    let (needed, limit) = (needed.div_ceil(1 << 20), limit >> 20);
    let source = match source {
        MemoryLimit::Configured => "--max-memory allows",
        MemoryLimit::Gpu => "the GPU can hold",
        MemoryLimit::Machine => "this machine has",
    };
    let remedies = match (smaller.map(|alias| format!("a model that fits, such as {alias}")), fits) {
        (Some(other), 0) => format!("{other}, or --quant"),
        (None, 0) => "a smaller model or --quant".into(),
        (Some(other), _) => format!("--context {fits}, or {other}"),
        (None, _) => format!("--context {fits}"),
    };
    let streaming = match no_streaming {
        None => String::new(),
        Some(NoStreaming::Off) => ". With --packed-disk auto, it would read its experts from the disk".into(),
        Some(NoStreaming::NoRoom { needed, room, folder }) => format!(
            ". To read its experts from the disk it needs {} MiB in {}, where the disk and --packed-disk leave {} MiB",
            needed.div_ceil(1 << 20),
            folder.display(),
            room >> 20
        ),
    };
    format!(
        "{model} needs {needed} MiB for a context of {context} tokens, and {source} {limit} MiB; \
         try {remedies}, or --max-memory {needed}MiB{streaming}"
    )
}

pub fn log(notice: Notice) {
    match notice {
        Notice::Warning(warning) => log_warning(warning),
        Notice::Chose(chosen) => {
            let is_for_gpu = matches!(chosen, DefaultModel::FromCatalog { is_for_gpu: true, .. });
            let holder = if is_for_gpu { "the GPU" } else { "this machine" };
            let model = default_model(chosen, &format!("the best for {holder}'s memory and speed"));
            info!("No --model was given, so this is {model}. {OTHERS}");
        }
        Notice::FallingBack { failed, cause, next } => {
            warn!("{} cannot be used: {}", failed.alias, describe(cause));
            info!("Going on with {}.", default_model(next, "since no other model that fits is stored"));
        }
    }
}

/// `why` is the reason for an entry that was not picked among the stored ones.
fn default_model(chosen: DefaultModel, why: &str) -> String {
    match chosen {
        DefaultModel::BestStored(Entry { alias, name, .. }) => {
            format!("{alias} ({name}), the best stored model that fits")
        }
        DefaultModel::FromCatalog { entry: Entry { alias, name, .. }, download, .. } => {
            let size = download.map_or(String::new(), |bytes| format!(", a download of about {}", HumanBytes(bytes)));
            format!("{alias} ({name}{size}), {why}")
        }
    }
}

fn log_warning(warning: &Warning) {
    match warning {
        Warning::Unverified { path } => info!("Using {}, which cannot be checked against the hub.", path.display()),
        Warning::UnknownSettings { model, keys } => {
            let keys = terminal::harmless(&keys.join("`, `"));
            warn!("{model} has settings that Dewar does not know, and runs without: `{keys}`");
        }
        Warning::ModelfileUnused { model, parts } => {
            let parts = terminal::harmless(&parts.join(", "));
            warn!("{model} runs with the chat template of its GGUF file, and without these of Ollama's: {parts}");
        }
        Warning::AlreadyQuantized { model } => {
            info!("{model} is already quantized, and --quant changes only weights that are stored as floats.");
        }
        Warning::BadVisionTower { cause } => warn!("the vision tower is left out: {cause}"),
        Warning::NoMemoryForVision => warn!(
            "the vision tower is left out, since there is no memory for it; a lower --context or --max-image-pixels \
             makes room"
        ),
        Warning::NoDrafter { model, cause } => warn!("the drafter of {model} is left out: {}", describe(cause)),
        Warning::DrafterLeftOut { drafter, cause: Some(cause), .. } => warn!("{drafter} is left out: {cause}"),
        Warning::DrafterLeftOut { drafter, .. } => warn!("{drafter} is left out, since there is no memory for it"),
        Warning::DrafterIsLarger { drafter } => {
            warn!("{drafter} is larger than the model, so drafting with it will be slower")
        }
        Warning::GpuNotUsed(UnusedGpu { gpu, why: why @ (WhyUnused::Failed(_) | WhyUnused::NoDriver(_)) }) => {
            warn!("{gpu} is not used, since {}", why_unused(why));
        }
        Warning::GpuNotUsed(UnusedGpu { gpu, why }) => info!("{gpu} is not used, since {}.", why_unused(why)),
        Warning::NoGpuForLayers => warn!("--gpu-layers has no effect, since no GPU is in use"),
        Warning::NoExperts { model } => warn!("--cpu-moe has no effect, since {model} has no experts"),
        Warning::Slow { model, speed, is_streamed } => {
            let cure = if *is_streamed {
                "a smaller model, more memory or a faster disk"
            } else {
                "a smaller model or --quant"
            };
            warn!("{model} will be too slow to work with: expect about {speed:.1} tokens a second; try {cure}");
        }
        Warning::NotOnCuda { gpu, why } => info!("The GPU is {gpu}, since {why}."),
        Warning::StoredModelUnusable { alias, cause } => {
            warn!("{alias} is stored, but cannot be used: {}", describe(cause))
        }
    }
}

/// With the cure.
pub fn why_unused(why: &WhyUnused) -> String {
    const SMALLER: &str = "it has too little memory for this model; try a lower --context or a smaller model";
    match why {
        WhyUnused::NoDriver(CardKind::Nvidia) => "no driver offers it; install NVIDIA's driver 525 or later, and \
            libvulkan1 if it is older than an RTX 30, or give a container the card with NVIDIA_DRIVER_CAPABILITIES=all"
            .into(),
        WhyUnused::NoDriver(CardKind::Amd) => "it has no Vulkan driver; install mesa-vulkan-drivers, and let this \
            user or container open /dev/dri"
            .into(),
        WhyUnused::NoDriver(CardKind::Wsl) => {
            "WSL has only CUDA for it, which needs an RTX 30 or later and driver 525; --upstream can use another server"
                .into()
        }
        WhyUnused::Failed(cause) => format!("{cause}; a newer driver may cure that"),
        WhyUnused::Slower { prefill, decode } => format!(
            "it was measured at {prefill:.2}x the CPU's speed for prompts and {decode:.2}x for replies; \
             --device gpu takes it anyway"
        ),
        &WhyUnused::TooSmall { held_by_others: held } if held >= 1 << 30 => {
            format!("{SMALLER}, or close the programs that hold {} of it", HumanBytes(held as u64))
        }
        WhyUnused::TooSmall { .. } => SMALLER.into(),
        WhyUnused::Unsupported(why) => (*why).into(),
    }
}
