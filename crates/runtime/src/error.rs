//! What planning can go wrong with, or warn of. These types have no `Display`, so the caller must word them.

use std::path::PathBuf;

use dewar_engine::Shortfall;

use crate::config::NoDownloads;

#[derive(Debug)]
pub enum PlanError {
    TooLarge(Box<TooLarge>),
    ContextTooLong {
        model: String,
        asked: usize,
        own: usize,
    },
    /// The files are damaged, or hold a model that Dewar does not run.
    BadModel(String),
    /// It embeds or reranks, and text was asked of it.
    GeneratesNothing {
        model: String,
    },
    NoMtpHead {
        model: String,
    },
    /// The drafter that was asked for could not be found or downloaded.
    NoDrafter(Box<Self>),
    BadDrafter {
        model: String,
        drafter: String,
        is_mtp_head: bool,
        cause: String,
    },
    /// A GPU was asked for, and no driver offers one.
    NoGpu,
    BadGpu {
        gpu: String,
        cause: String,
    },
    /// The device that was asked for cannot run one of the model's ops.
    Unsupported(&'static str),
    DownloadForbidden {
        repo: String,
        by: NoDownloads,
    },
    Download {
        repo: String,
        cause: anyhow::Error,
    },
    /// The observer did not allow a download.
    Declined,
    /// An error of another crate, or of the system, which has its own words.
    Other(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for PlanError {
    fn from(cause: E) -> Self {
        Self::Other(cause.into())
    }
}

#[derive(Debug)]
pub struct TooLarge {
    pub model: String,
    pub shortfall: Shortfall,
    pub limit: MemoryLimit,
    /// Why its experts cannot be read from the disk, if it would run then.
    pub no_streaming: Option<NoStreaming>,
    /// The alias of the catalog's best entry that would fit.
    pub smaller: Option<&'static str>,
}

#[derive(Debug)]
pub enum NoStreaming {
    Off,
    NoRoom { needed: u64, room: u64, folder: PathBuf },
}

/// What sets the most memory that a model may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryLimit {
    Configured,
    Gpu,
    Machine,
}

#[derive(Debug)]
pub enum Warning {
    /// Another program has these files and the store has not, so their checksums are unknown.
    Unverified {
        path: PathBuf,
    },
    UnknownSettings {
        model: String,
        keys: Vec<String>,
    },
    /// Of a model of Ollama's: its Go template, or a parameter.
    ModelfileUnused {
        model: String,
        parts: Vec<String>,
    },
    AlreadyQuantized {
        model: String,
    },
    BadVisionTower {
        cause: String,
    },
    NoMemoryForVision,
    /// The catalog's drafter could not be found or downloaded.
    NoDrafter {
        model: String,
        cause: PlanError,
    },
    /// A drafter is left out, for want of memory if there is no other `cause`.
    DrafterLeftOut {
        drafter: String,
        is_mtp_head: bool,
        cause: Option<String>,
    },
    DrafterIsLarger {
        drafter: String,
    },
    GpuNotUsed(UnusedGpu),
    /// Layers were asked for on a GPU, or experts on the CPU, and there are none.
    NoGpuForLayers,
    NoExperts {
        model: String,
    },
    /// Its replies are expected at this many tokens a second.
    Slow {
        model: String,
        speed: f64,
        is_streamed: bool,
    },
    /// Another of the GPU's back ends takes the model.
    NotOnCuda {
        gpu: String,
        why: &'static str,
    },
    /// A model in the store was passed over in the choice of a default.
    StoredModelUnusable {
        alias: &'static str,
        cause: PlanError,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct UnusedGpu {
    pub gpu: String,
    pub why: WhyUnused,
}

#[derive(Clone, Debug, PartialEq)]
pub enum WhyUnused {
    NoDriver(CardKind),
    /// It could not be opened, or failed its check.
    Failed(String),
    /// Its speeds over the CPU's, of which at least one is too low.
    Slower {
        prefill: f64,
        decode: f64,
    },
    TooSmall {
        held_by_others: usize,
    },
    Unsupported(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CardKind {
    Nvidia,
    Amd,
    /// An NVIDIA card that Windows lends to WSL 2.
    Wsl,
}
