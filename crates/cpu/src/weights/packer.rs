//! Lays out the arena. The shared weights come first, in the order that a step reads them, and then a *slab* for each
//! routed expert.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use dewar_formats::{Matrix, MatrixId, Source};
use dewar_kernels::PANEL;
use dewar_program::{Experts, StepError};
use rayon::prelude::*;

use super::direct::ALIGNMENT;
use super::unit::{Packed, Unit};
use crate::memory::Memory;

/// The file's pages are let go a piece at a time, so that loading needs little more memory than serving.
const PIECE_BYTES: usize = 4 << 20;

/// Matrices whose units alternate.
type Group = Vec<(Matrix, Packed)>;

#[derive(Default)]
struct Region {
    groups: Vec<Group>,
    size: usize,
}

impl Region {
    /// Matrices of one height lie unit by unit, for a task that reads one of each.
    fn interleave<const N: usize>(&mut self, matrices: [&Matrix; N]) -> [Packed; N] {
        let units = matrices.map(Unit::of);
        if units.iter().any(|unit| unit.panels() != units[0].panels()) {
            return matrices.map(|matrix| self.interleave([matrix])[0]);
        }
        let (panels, stride) = (matrices[0].rows().div_ceil(PANEL), units.iter().map(Unit::size).sum());
        let mut start = self.size;
        self.size += panels.div_ceil(units[0].panels()) * stride;
        let placed = matrices.map(|matrix| {
            assert_eq!(matrix.rows(), matrices[0].rows());
            let packed = Packed { unit: Unit::of(matrix), panels, start, stride };
            start += packed.unit.size();
            packed
        });
        self.groups.push(matrices.into_iter().cloned().zip(placed).collect());
        placed
    }

    fn padded_size(&self) -> usize {
        self.size.next_multiple_of(ALIGNMENT)
    }
}

fn unit_count(group: &Group) -> usize {
    group[0].1.panels.div_ceil(group[0].1.unit.panels())
}

/// Where an expert's matrices lie in its slab.
#[derive(Clone, Copy)]
pub struct PackedExpert {
    pub slab: usize,
    pub gate: Option<Packed>,
    pub up: Packed,
    pub down: Packed,
}

/// A run of the arena that is packed and checked as one: a few MiB of the shared weights, or a slab.
pub struct Piece<'a> {
    pub range: Range<usize>,
    /// Where the offsets of its matrices count from.
    base: usize,
    units: Vec<(&'a Group, Range<usize>)>,
}

impl Piece<'_> {
    /// `out` is zeroed.
    fn pack(&self, out: &mut [u8]) {
        for (group, units) in &self.units {
            for (matrix, packed) in *group {
                for index in units.clone() {
                    let start = self.base + packed.range(index).start - self.range.start;
                    packed.unit.pack(matrix, index, &mut out[start..][..packed.unit.size()]);
                }
                matrix.release_rows(packed.unit.rows(matrix, units.clone()));
            }
        }
    }

    /// Packs consecutive pieces in parallel, from the start of `out`, and returns what `finish` makes of each.
    pub fn pack_all<T: Send>(pieces: &[Self], mut out: &mut [u8], finish: impl Fn(&[u8]) -> T + Sync) -> Vec<T> {
        let outs = pieces.iter().map(|piece| out.split_off_mut(..piece.range.len()).expect("there is room"));
        let pack = |(piece, out): (&Self, &mut [u8])| {
            piece.pack(out);
            finish(out)
        };
        pieces.par_iter().zip(Vec::from_iter(outs)).map(pack).collect()
    }
}

/// Assigns all offsets before it packs anything, so that the arena is allocated once.
#[derive(Default)]
pub struct Packer {
    shared: Region,
    slabs: Vec<Region>,
    known: HashMap<MatrixId, Packed>,
    /// By all of an expert's matrices. A drafter's are in its pass as well as in the model's program.
    known_experts: HashMap<Vec<MatrixId>, PackedExpert>,
    /// The most experts that a token takes in one layer.
    top_k: usize,
}

impl Packer {
    pub fn place(&mut self, matrix: &Matrix) -> Packed {
        self.interleave([matrix])[0]
    }

    /// Matrices that were placed before, as a tied head is, keep their places.
    pub fn interleave<const N: usize>(&mut self, matrices: [&Matrix; N]) -> [Packed; N] {
        let known = matrices.map(|matrix| self.known.get(&matrix.id()));
        if known.iter().all(Option::is_some) {
            return known.map(|known| *known.expect("it was found"));
        }
        let placed = self.shared.interleave(matrices);
        matrices.iter().zip(placed).for_each(|(matrix, packed)| _ = self.known.entry(matrix.id()).or_insert(packed));
        placed
    }

    pub fn place_experts(&mut self, Experts { routing, gates, ups, downs, .. }: &Experts) -> Vec<PackedExpert> {
        self.top_k = self.top_k.max(routing.top_k);
        let place = |index: usize| {
            let (gate, up, down) = (gates.as_ref().map(|gates| &gates[index]), &ups[index], &downs[index]);
            let ids = gate.into_iter().chain([up, down]).map(Matrix::id).collect();
            *self.known_experts.entry(ids).or_insert_with(|| {
                let mut slab = Region::default();
                let (gate, up) = match gate.map(|gate| slab.interleave([gate, up])) {
                    Some([gate, up]) => (Some(gate), up),
                    None => (None, slab.interleave([up])[0]),
                };
                let down = slab.interleave([down])[0];
                self.slabs.push(slab);
                PackedExpert { slab: self.slabs.len() - 1, gate, up, down }
            })
        };
        (0..ups.len()).map(place).collect()
    }

    pub fn top_k(&self) -> usize {
        self.top_k
    }

    pub fn shared_size(&self) -> usize {
        self.shared.padded_size()
    }

    /// Where each slab lies in the arena.
    pub fn slabs(&self) -> Vec<Range<usize>> {
        let mut end = self.shared_size();
        let next = |slab: &Region| {
            end += slab.padded_size();
            end - slab.padded_size()..end
        };
        self.slabs.iter().map(next).collect()
    }

    pub fn size(&self) -> usize {
        self.shared_size() + self.slabs.iter().map(Region::padded_size).sum::<usize>()
    }

    fn matrices(&self) -> impl Iterator<Item = &(Matrix, Packed)> {
        [&self.shared].into_iter().chain(&self.slabs).flat_map(|region| region.groups.iter().flatten())
    }

    /// The most working memory that a thread needs for any of the matrices.
    pub fn scratch_size(&self, rows: usize) -> usize {
        self.matrices().map(|(_, packed)| packed.unit.scratch_size(rows)).max().unwrap_or(0)
    }

    pub fn sources(&self) -> Vec<Source> {
        Source::distinct(self.matrices().flat_map(|(matrix, _)| matrix.sources()))
    }

    /// Names the arena's bytes, without reading more than a few of the weights.
    pub fn key(&self) -> blake3::Hash {
        let (mut hasher, mut formats) = (blake3::Hasher::new(), HashSet::new());
        for (matrix, packed) in self.matrices() {
            hasher.update(&matrix.identity()).update(bytemuck::cast_slice(&[packed.start, packed.stride]));
            // With one unit of each format, a release that packs or quantizes it in another way has other keys.
            if formats.insert((matrix.format(), matrix.encoding())) {
                let mut sample = vec![0u32; packed.unit.size().div_ceil(4)];
                packed.unit.pack(matrix, 0, &mut bytemuck::cast_slice_mut(&mut sample)[..packed.unit.size()]);
                hasher.update(bytemuck::cast_slice(&sample));
            }
        }
        hasher.finalize()
    }

    /// They cover the arena in order. The last ones are the slabs.
    pub fn pieces(&self) -> Vec<Piece<'_>> {
        let mut pieces = Vec::new();
        for group in &self.shared.groups {
            let (Packed { start, stride, .. }, count) = (group[0].1, unit_count(group));
            for first in (0..count).step_by(PIECE_BYTES.div_ceil(stride)) {
                let units = first..count.min(first + PIECE_BYTES.div_ceil(stride));
                let range = start + units.start * stride..start + units.end * stride;
                pieces.push(Piece { range, base: 0, units: vec![(group, units)] });
            }
        }
        pieces.last_mut().into_iter().for_each(|last| last.range.end = self.shared_size());
        for (slab, range) in self.slabs.iter().zip(self.slabs()) {
            let units = slab.groups.iter().map(|group| (group, 0..unit_count(group))).collect();
            pieces.push(Piece { base: range.start, range, units });
        }
        pieces
    }

    pub fn pack(&self) -> Result<Memory, StepError> {
        let mut arena = Memory::new(self.size())?;
        Piece::pack_all(&self.pieces(), arena.all(), |_| ());
        Ok(arena)
    }
}
