//! How a matrix is repacked into panels, and where they lie.

use std::ops::Range;
use std::sync::LazyLock;

use dewar_formats::{self as formats, Encoding, IqBlock, IqType, Matrix, QuantRow, Scheme};
use dewar_kernels::{
    Codebook, Codes, Float, HADAMARD_SIZE, IqCodebook, IqGroup, Kernels, Layout, Levels, PANEL, Panel, RowParts,
    SubScales, TrellisGroup,
};

const _: () = assert!(HADAMARD_SIZE == formats::HADAMARD_SIZE);

/// How a run of outputs lies in the arena.
#[derive(Clone, Copy)]
pub enum Unit {
    Panel(Panel),
    /// IQ1, IQ2 or IQ3 weights, which expand to the given panel when they are used.
    IqCodebook(&'static IqCodebook, Panel),
    Trellis(TrellisGroup),
}

impl Unit {
    pub fn of(matrix: &Matrix) -> Self {
        let cols = matrix.cols();
        let panel = match matrix.encoding() {
            Encoding::Float(stored) => Panel::new(Layout::Float(float(stored)), cols),
            Encoding::Quantized(scheme) => Panel::new(layout(scheme), cols),
            Encoding::Trellis(code) => {
                let codebook = match code.codebook {
                    formats::Codebook::Default => Codebook::Default,
                    formats::Codebook::Mcg => Codebook::Mcg,
                    formats::Codebook::Mul1 => Codebook::Mul1,
                };
                return Self::Trellis(TrellisGroup { codebook, tile_words: code.tile_words, cols });
            }
        };
        match matrix.iq_type() {
            Some(iq) => Self::IqCodebook(iq_codebook(iq), panel),
            None => Self::Panel(panel),
        }
    }

    pub(super) fn size(&self) -> usize {
        match self {
            Self::Panel(panel) => panel.size(),
            Self::IqCodebook(codebook, panel) => codebook.size(panel),
            Self::Trellis(group) => group.size(),
        }
    }

    /// How many panels' worth of outputs it has.
    pub fn panels(&self) -> usize {
        if matches!(self, Self::Trellis(_)) { HADAMARD_SIZE / PANEL } else { 1 }
    }

    pub(super) fn rows(&self, matrix: &Matrix, units: Range<usize>) -> Range<usize> {
        units.start * self.panels() * PANEL..matrix.rows().min(units.end * self.panels() * PANEL)
    }

    /// `None` if it multiplies floats.
    pub fn codes(&self) -> Option<Codes> {
        let (Self::Panel(panel) | Self::IqCodebook(_, panel)) = self else { return None };
        if let Layout::Codes(codes) = panel.layout() { Some(codes) } else { None }
    }

    /// The bytes of working memory that a thread needs to multiply by it.
    pub fn scratch_size(&self, rows: usize) -> usize {
        match self {
            Self::Panel(_) => 0,
            Self::IqCodebook(_, panel) => panel.size(),
            Self::Trellis(_) => TrellisGroup::scratch_len(rows) * size_of::<f32>(),
        }
    }

    /// Packs the unit of `matrix` with this index. `out` is zeroed.
    pub(super) fn pack(&self, matrix: &Matrix, index: usize, out: &mut [u8]) {
        let rows = self.rows(matrix, index..index + 1);
        match (self, matrix.encoding()) {
            (Self::Trellis(shape), _) => {
                let (trellis, group) = matrix.trellis_group(rows.start);
                shape.pack(
                    [trellis.input_scales(), trellis.output_scales(group)],
                    |run| trellis.tiles(group, run),
                    out,
                );
            }
            (Self::IqCodebook(codebook, _), _) => {
                let iq = matrix.iq_type().expect("only such a matrix has this unit");
                for (lane, row) in rows.enumerate() {
                    for (group, block) in matrix.stored_row(row).chunks(iq.size()).enumerate() {
                        let IqBlock { scale, ref indexes, signs, sub_scales } = iq.read(block);
                        codebook.pack(lane, group, &IqGroup { scale, indexes, signs, sub_scales }, out);
                    }
                }
            }
            (Self::Panel(panel), Encoding::Quantized(scheme)) => {
                let mut parts = QuantRow::new(scheme, matrix.cols());
                for (lane, row) in rows.enumerate() {
                    matrix.unpack_row(row, &mut parts);
                    let QuantRow { codes, scales, biases, sub_scales } = &parts;
                    panel.pack_codes(lane, &RowParts { codes, scales, biases, sub_scales }, out);
                }
            }
            (Self::Panel(panel), _) => {
                rows.enumerate().for_each(|(lane, row)| panel.pack_floats(lane, &matrix.stored_row(row), out))
            }
        }
    }
}

fn iq_codebook(iq: IqType) -> &'static IqCodebook {
    static CODEBOOKS: LazyLock<[IqCodebook; IqType::ALL.len()]> = LazyLock::new(|| {
        IqType::ALL.map(|iq| {
            let Layout::Codes(codes) = layout(iq.scheme()) else { unreachable!("IQ types expand to codes") };
            IqCodebook::new(iq.ranks(), iq.width(), iq.unit(), codes)
        })
    });
    &CODEBOOKS[iq as usize]
}

fn float(stored: formats::Float) -> Float {
    match stored {
        formats::Float::F32 => Float::F32,
        formats::Float::F16 => Float::F16,
        formats::Float::Bf16 => Float::Bf16,
    }
}

fn layout(scheme: Scheme) -> Layout {
    let (group_size, float) = (scheme.group_size, float(scheme.float));
    let levels = match scheme.levels {
        formats::Levels::Affine => Levels::Affine,
        formats::Levels::Centred => Levels::Centred,
        formats::Levels::Table(table) => Levels::table(table),
        formats::Levels::Fp8 => return Layout::Fp8 { group_size, float },
    };
    let sub_scales = match scheme.sub_scales {
        formats::SubScales::None => SubScales::None,
        formats::SubScales::Whole => SubScales::Whole,
        formats::SubScales::Halves => SubScales::Halves,
        formats::SubScales::Fp8Halves => SubScales::Fp8Halves,
        formats::SubScales::NibbleHalves => SubScales::NibbleHalves,
    };
    Layout::Codes(Codes { bits: scheme.bits, levels, group_size, float, sub_scales })
}

/// Where a matrix lies in the arena, or in its expert's slab. Its last panel is padded with zeros.
#[derive(Clone, Copy)]
pub struct Packed {
    pub unit: Unit,
    pub panels: usize,
    pub(super) start: usize,
    /// The distance between units.
    pub(super) stride: usize,
}

impl Packed {
    pub(super) fn range(&self, unit: usize) -> Range<usize> {
        let start = self.start + unit * self.stride;
        start..start + self.unit.size()
    }

    pub fn bytes<'a>(&self, arena: &'a [u8], unit: usize) -> &'a [u8] {
        &arena[self.range(unit)]
    }

    pub fn decode_row(&self, kernels: Kernels, arena: &[u8], row: usize, out: &mut [f32]) {
        assert!(row < self.panels * PANEL);
        match self.unit {
            Unit::Panel(panel) => panel.decode_lane(self.bytes(arena, row / PANEL), row % PANEL, out),
            Unit::IqCodebook(codebook, panel) => {
                let mut words = vec![0u32; panel.size() / 4];
                let expanded = bytemuck::cast_slice_mut(&mut words);
                kernels.expand(codebook, self.bytes(arena, row / PANEL), expanded);
                panel.decode_lane(expanded, row % PANEL, out);
            }
            Unit::Trellis(_) => unreachable!("`Program::push` takes no such table"),
        }
    }
}
