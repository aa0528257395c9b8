//! The models that have a short name.

use crate::Repo;

pub struct Entry {
    pub alias: &'static str,
    /// `owner/repo[:variant][@revision]`
    pub name: &'static str,
    /// Its name before the repository was renamed, under which stores may still hold it.
    pub former_name: Option<&'static str>,
    pub drafter: Option<&'static str>,
    /// `None` where no size has been reported.
    pub needs: Option<Needs>,
    /// Whether Dewar has run these very weights.
    pub was_run: bool,
    /// The bits that its float weights are quantized to on loading.
    pub bits: Option<u8>,
    pub for_agents: Option<ForAgents>,
}

/// The defaults with which an agent solved most on this model.
#[derive(Clone, Copy)]
pub struct ForAgents {
    /// The weights that a token meets. They tell the model in any file, whatever that is called.
    pub active_weights: u64,
    pub temperature: f64,
    pub thinking: bool,
    pub parallel_calls: bool,
    pub coaching: bool,
}

impl ForAgents {
    pub fn of(active_weights: u64) -> Option<Self> {
        CATALOG.iter().filter_map(|entry| entry.for_agents).find(|known| known.active_weights == active_weights)
    }
}

/// In bytes, and rough: enough to choose an entry before the hub is asked about it.
#[derive(Clone, Copy)]
pub struct Needs {
    /// With the drafter.
    pub download: u64,
    /// The part of that which is held in memory.
    pub resident: u64,
    /// The weights that a token reads.
    pub active: u64,
    /// The part of `resident` that is routed experts, and the part of `active` that is.
    pub experts: u64,
    pub active_experts: u64,
    pub cache_per_token: u64,
    /// The model's own, where that is shorter than an agent wants.
    pub short_context: Option<u64>,
    /// With this many tokens it is still better than the entries after it.
    pub least_context: Option<u64>,
}

const MB: u64 = 1_000_000;

const QWEN_4B_DRAFTER: &str = "z-lab/Qwen3.5-4B-DFlash@9a1996c";
const QWEN_9B_DRAFTER: &str = "z-lab/Qwen3.5-9B-DFlash@5fc3b3d";
const QWEN_27B_DRAFTER: &str = "nace-ai/Qwen3.8-27B-DFlash2-Kapitsa@4f95046";
const QWEN_35B_DRAFTER: &str = "incoai/Qwen3.6-35B-A3B-DFlash2@51ef7b6";

const SMOL3: Entry = Entry {
    for_agents: Some(ForAgents {
        active_weights: 3_074_949_120,
        temperature: 0.0,
        thinking: false,
        parallel_calls: false,
        coaching: true,
    }),
    ..entry("", "HuggingFaceTB/SmolLM3-3B").sized(6_168, 39).run()
};

/// The best comes first, as far as that is known. Those after `9b` that are larger have not been compared with it.
pub const CATALOG: &[Entry] = &[
    // Its n-gram table stays on disk.
    entry("flash-next", "nace-ai/Qwen3.8-Flash-Next-MLX-4bit@5d423f9")
        .sized(105_860, 31)
        .mapping(32_000)
        .routing(68_000, [10, 512])
        .reading(4_000),
    entry("35b", "nace-ai/Qwen3.6-35B-A3B-MLX@37e804f")
        .formerly("nace-ai/Qwen3.6-35B-A3B-MLX-4bit-KQuant@f99516b")
        .drafted(QWEN_35B_DRAFTER)
        .sized(22_070, 22)
        .routing(18_100, [8, 256])
        .reading(2_000),
    entry("35b:bf16", "mlx-community/Qwen3.6-35B-A3B-bf16").drafted(QWEN_35B_DRAFTER),
    entry("35b:8bit", "mlx-community/Qwen3.6-35B-A3B-8bit").drafted(QWEN_35B_DRAFTER),
    entry("35b:6bit", "mlx-community/Qwen3.6-35B-A3B-6bit").drafted(QWEN_35B_DRAFTER),
    entry("35b:5bit", "mlx-community/Qwen3.6-35B-A3B-5bit").drafted(QWEN_35B_DRAFTER),
    entry("35b:16gb", "unsloth/Qwen3.6-35B-A3B-GGUF:UD-IQ2_XXS").drafted(QWEN_35B_DRAFTER),
    entry("27b", "lmstudio-community/Qwen3.8-27B-MLX-4bit@6067b15")
        .drafted(QWEN_27B_DRAFTER)
        .sized(20_170, 68)
        .reading(14_400),
    entry("27b:bf16", "mlx-community/Qwen3.8-27B-bf16").drafted(QWEN_27B_DRAFTER),
    entry("27b:8bit", "lmstudio-community/Qwen3.8-27B-MLX-8bit").drafted(QWEN_27B_DRAFTER),
    entry("27b:6bit", "lmstudio-community/Qwen3.8-27B-MLX-6bit").drafted(QWEN_27B_DRAFTER),
    entry("27b:5bit", "lmstudio-community/Qwen3.8-27B-MLX-5bit").drafted(QWEN_27B_DRAFTER),
    entry("flint", "RecursiveSI/flint-int4@3b93f90").sized(22_580, 28).routing(19_500, [6, 256]).reading(2_900),
    entry("flint:16gb", "unsloth/flint-GGUF:UD-IQ2_XXS@20468ed"),
    entry("lightning", "nvidia/NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4@bee7596")
        .sized(22_930, 6)
        .routing(16_500, [6, 128])
        .reading(3_500),
    entry("9b", "nace-ai/Qwen3.5-9B-MLX-4bit@867adaa")
        .formerly("nace-ai/Qwen3.5-9B-MLX-4bit-KQuant@867adaa")
        .drafted(QWEN_9B_DRAFTER)
        .sized(9_050, 36)
        .reading(4_600),
    entry("gpt-oss:120b", "ggml-org/gpt-oss-120b-GGUF:mxfp4")
        .sized(63_390, 36)
        .routing(60_900, [4, 128])
        .reading(3_700),
    entry("coder-next", "unsloth/Qwen3-Coder-Next-GGUF:Q4_K_M")
        .sized(48_500, 24)
        .routing(46_500, [10, 512])
        .reading(2_600),
    // Gemma's sizes count the mmproj, and its cache the sliding layers' windows, spread over 32,768 tokens.
    entry("gemma4:31b", "unsloth/gemma-4-31B-it-GGUF:Q4_K_M").sized(19_520, 112),
    entry("gemma4", "unsloth/gemma-4-26B-A4B-it-GGUF:UD-Q4_K_XL")
        .sized(18_210, 28)
        .routing(14_400, [8, 128])
        .reading(3_400),
    entry("glm-flash", "unsloth/GLM-4.7-Flash-GGUF:Q4_K_M").sized(18_200, 53).routing(16_800, [4, 64]).reading(2_300),
    entry("coder", "unsloth/Qwen3-Coder-30B-A3B-Instruct-GGUF:Q4_K_M")
        .sized(18_560, 96)
        .routing(17_550, [8, 128])
        .reading(1_950),
    entry("gpt-oss", "ggml-org/gpt-oss-20b-GGUF:mxfp4").sized(12_110, 24).routing(10_150, [4, 32]).reading(2_600),
    entry("gemma4:e4b", "unsloth/gemma-4-E4B-it-qat-GGUF:Q4_K_XL"),
    entry("4b", "nace-ai/Qwen3.5-4B-MLX@9f7d327")
        .formerly("nace-ai/Qwen3.5-4B-MLX-4bit-KQuant@9f7d327")
        .drafted(QWEN_4B_DRAFTER)
        .sized(4_570, 36)
        .reading(2_500),
    entry("4b:bf16", "mlx-community/Qwen3.5-4B-bf16").drafted(QWEN_4B_DRAFTER),
    entry("4b:8bit", "lmstudio-community/Qwen3.5-4B-MLX-8bit").drafted(QWEN_4B_DRAFTER),
    entry("4b:6bit", "mlx-community/Qwen3.5-4B-6bit").drafted(QWEN_4B_DRAFTER),
    entry("nano-9b", "nvidia/NVIDIA-Nemotron-Nano-9B-v2-NVFP4").sized(7_850, 16),
    entry("nano-4b", "nvidia/NVIDIA-Nemotron-3-Nano-4B-FP8@3fe6dab").sized(5_290, 16),
    entry("nano-4b:bf16", "nvidia/NVIDIA-Nemotron-3-Nano-4B-BF16"),
    SMOL3.called("smol3").quantized(8, 3_270),
    SMOL3.called("smol3:4bit").quantized(4, 1_865).least_context(8192),
    entry("smol", "HuggingFaceTB/SmolLM2-1.7B-Instruct").sized(3_425, 192).context(8192).run(),
    entry("smol:360m", "HuggingFaceTB/SmolLM2-360M-Instruct").sized(726, 40).context(8192).run(),
    entry("smol:135m", "HuggingFaceTB/SmolLM2-135M-Instruct").sized(271, 23).context(8192).run(),
];

impl Repo {
    /// What a catalog entry was called before this.
    pub(crate) fn formerly(&self) -> Option<Self> {
        Entry::named(&self.to_string())?.former_name.map(Self::unchecked).filter(|former| former != self)
    }
}

const fn entry(alias: &'static str, name: &'static str) -> Entry {
    Entry { alias, name, former_name: None, drafter: None, needs: None, was_run: false, bits: None, for_agents: None }
}

impl Entry {
    /// `name` may have a revision.
    pub fn aliased(name: &str) -> Option<&'static Self> {
        let alias = name.split_once('@').map_or(name, |(alias, _)| alias);
        CATALOG.iter().find(|entry| entry.alias.eq_ignore_ascii_case(alias))
    }

    /// The first entry with just this repository, variant and revision. The store keeps a variant in lower case.
    pub fn named(name: &str) -> Option<&'static Self> {
        CATALOG.iter().find(|entry| entry.name.eq_ignore_ascii_case(name) || entry.former_name == Some(name))
    }

    pub fn repo(&self) -> Repo {
        Repo::unchecked(self.name)
    }

    pub fn drafter_repo(&self) -> Option<Repo> {
        self.drafter.map(Repo::unchecked)
    }

    const fn formerly(self, name: &'static str) -> Self {
        Self { former_name: Some(name), ..self }
    }

    const fn drafted(self, drafter: &'static str) -> Self {
        Self { drafter: Some(drafter), ..self }
    }

    const fn sized(self, megabytes: u64, kib_per_token: u64) -> Self {
        let (download, cache_per_token) = (megabytes * MB, kib_per_token << 10);
        Self {
            needs: Some(Needs {
                download,
                resident: download,
                active: download,
                experts: 0,
                active_experts: 0,
                cache_per_token,
                short_context: None,
                least_context: None,
            }),
            ..self
        }
    }

    const fn mapping(self, megabytes: u64) -> Self {
        let needs = self.needs.expect("it has a size");
        Self { needs: Some(Needs { resident: needs.download - megabytes * MB, ..needs }), ..self }
    }

    const fn reading(self, megabytes: u64) -> Self {
        Self { needs: Some(Needs { active: megabytes * MB, ..self.needs.expect("it has a size") }), ..self }
    }

    /// A token takes `top_k` of each layer's `count` experts.
    const fn routing(self, megabytes: u64, [top_k, count]: [u64; 2]) -> Self {
        let (experts, active_experts) = (megabytes * MB, megabytes * MB * top_k / count);
        Self { needs: Some(Needs { experts, active_experts, ..self.needs.expect("it has a size") }), ..self }
    }

    const fn context(self, tokens: u64) -> Self {
        Self { needs: Some(Needs { short_context: Some(tokens), ..self.needs.expect("it has a size") }), ..self }
    }

    const fn least_context(self, tokens: u64) -> Self {
        Self { needs: Some(Needs { least_context: Some(tokens), ..self.needs.expect("it has a size") }), ..self }
    }

    const fn called(self, alias: &'static str) -> Self {
        Self { alias, ..self }
    }

    const fn quantized(self, bits: u8, megabytes: u64) -> Self {
        let needs = Needs { resident: megabytes * MB, active: megabytes * MB, ..self.needs.expect("it has a size") };
        Self { bits: Some(bits), needs: Some(needs), ..self }
    }

    const fn run(self) -> Self {
        Self { was_run: true, ..self }
    }
}
