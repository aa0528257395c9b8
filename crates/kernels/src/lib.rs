//! SIMD kernels. Each has one generic body, and each instruction set a thin file under `isa/`.
//!
//! The kernels are batch-invariant: integer sums are exact, and an output's float terms are added in one fixed order,
//! whatever the tile's shape.
//!
//! Internal to Dewar: this API may change in any release.

#![no_std]
#![allow(clippy::needless_range_loop, reason = "counted loops over small arrays are what unrolls into registers")]

/// Calls a generic function with this tier's instruction set. The function enters the set where it needs to.
macro_rules! with_isa {
    ($kernels:expr, |$isa:ident| $body:expr) => {
        match $kernels.isa {
            $crate::isa::Any::Portable($isa) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Any::Avx2($isa) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Any::Avx512($isa) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Any::AvxVnni($isa) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::isa::Any::Neon($isa) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::isa::Any::NeonDotprod($isa) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::isa::Any::NeonI8mm($isa) => $body,
        }
    };
}

/// Compiles `body` with the instruction set enabled. What it calls must be `#[inline(always)]`.
macro_rules! enter {
    ($isa:expr, $body:expr) => {
        $crate::isa::Isa::enter(
            $isa,
            #[inline(always)]
            move || $body,
        )
    };
}

macro_rules! vectorized {
    ($kernels:expr, |$isa:ident| $body:expr) => {
        with_isa!($kernels, |$isa| enter!($isa, $body))
    };
}

/// Repeats `body` for each listed value. A plain loop this large is not always unrolled, and then its sums leave
/// their registers.
macro_rules! unrolled {
    ($name:ident in [$($value:literal),*] $body:block) => {$({
        let $name: usize = $value;
        $body
    })*};
}

mod activations;
mod attention;
mod codes;
mod dot;
mod elementwise;
mod float;
mod iq;
mod isa;
mod layout;
mod limits;
mod math;
mod matmul;
mod recurrent;
mod sizes;
mod trellis;
mod view;

pub use activations::{Block, InputFormat};
pub use attention::{
    AttentionJob, KEYS_PER_PAGE, KV_PARTITIONS, KvDtype, MAX_QUERIES, attention_scratch_len, partial_len,
    partitions_for, result_len,
};
pub use codes::{Codes, Levels, RowParts, SubScales};
pub use float::Float;
pub use iq::{IqCodebook, IqGroup};
pub use layout::{Layout, Panel};
pub use limits::READ_STREAMS;
pub use matmul::Input;
pub use recurrent::{DeltaToken, MambaToken, delta_state_len, mamba_state_len};
pub use sizes::{BLOCK, LANES, PANEL};
pub use trellis::{Codebook, HADAMARD_SIZE, TrellisGroup};
pub use view::{MatrixView, MatrixViewMut};

/// An ISA level, for which each kernel is compiled and which is picked at run time. The slowest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Portable,
    Avx2,
    AvxVnni,
    Avx512Vnni,
    Avx512Bf16,
    Neon,
    NeonDotprod,
    NeonI8mm,
    NeonBf16,
}

impl Tier {
    pub const ALL: [Self; 9] = [
        Self::Portable,
        Self::Avx2,
        Self::AvxVnni,
        Self::Avx512Vnni,
        Self::Avx512Bf16,
        Self::Neon,
        Self::NeonDotprod,
        Self::NeonI8mm,
        Self::NeonBf16,
    ];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Avx2 => "AVX2",
            Self::Avx512Vnni => "AVX-512 VNNI",
            Self::Avx512Bf16 => "AVX-512 BF16",
            Self::AvxVnni => "AVX-VNNI",
            Self::Neon => "NEON",
            Self::NeonDotprod => "NEON dotprod",
            Self::NeonI8mm => "NEON i8mm",
            Self::NeonBf16 => "NEON bf16",
        }
    }

    /// Whether bf16 weights are multiplied by activations that are rounded to bf16. Otherwise the tier is the one
    /// before it.
    pub const fn has_bf16(self) -> bool {
        matches!(self, Self::Avx512Bf16 | Self::NeonBf16)
    }
}

/// The kernels of one ISA level. A value exists only if the CPU supports that level.
#[derive(Clone, Copy)]
pub struct Kernels {
    isa: isa::Any,
    /// The data type of the KV cache.
    pub kv_dtype: KvDtype,
}

impl Kernels {
    /// `None` if this CPU lacks the tier.
    pub fn new(tier: Tier) -> Option<Self> {
        isa::Any::detect(tier).map(|isa| Self { isa, kv_dtype: KvDtype::F16 })
    }

    /// Every tier that this CPU can run, slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Tier::ALL.into_iter().filter_map(Self::new)
    }

    /// The fastest tier that keeps float weights' activations in f32. Rounding them to bf16 moves logits ten times as far
    /// from the reference's or more, so it must be asked for.
    pub fn best() -> Self {
        Self::available()
            .filter(|kernels| !kernels.tier().has_bf16())
            .last()
            .expect("the portable tier runs everywhere")
    }

    pub fn with_kv_dtype(self, kv_dtype: KvDtype) -> Self {
        Self { kv_dtype, ..self }
    }

    pub fn tier(self) -> Tier {
        with_isa!(self, |isa| isa::Isa::tier(isa))
    }
}
