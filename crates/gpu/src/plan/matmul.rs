//! Plans matmuls and embedding lookups. Matrices with one input and one layout are fused into one dispatch.

use std::ops::Range;

use dewar_formats::{HADAMARD_SIZE, Matrix};
use dewar_program::Linear;

use super::experts::Route;
use super::launch::PER_FLOAT;
use super::rows::{InputFormat, Instruction, Opcode, numbers};
use super::{Compiler, Dispatch, Feed, Launch, Params, Rows, Var, Work, cuda};
use crate::Method;
use crate::kernel::{CUDA_THREADS, CudaKernel, Kernel};
use crate::layout::{BLOCK, LANES, Layout};
use crate::shader::{Shader, files};
use crate::tuning::Tuning;
use crate::weights::Bank;

/// A narrow matrix keeps the shader for few rows up to here, since a few tall tiles would leave the device idle.
const MOST_FEW_ROWS: usize = 64;

/// For the feed-forward split, the side of the matrix whose last channels may be offloaded.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cut {
    None,
    Outputs,
    Inputs,
}

/// A matrix, or one for each expert.
#[derive(Clone, Copy)]
pub struct Projection<'a> {
    pub matrices: &'a [Matrix],
    pub bias: Option<&'a [f32]>,
    pub cut: Cut,
}

impl<'a> Projection<'a> {
    pub fn of(linear: &'a Linear) -> Self {
        Self { matrices: std::slice::from_ref(&linear.weight), bias: linear.bias.as_deref(), cut: Cut::None }
    }

    fn layouts(&self) -> impl Iterator<Item = Layout> {
        self.matrices.iter().map(Layout::of)
    }

    fn stacks_with(&self, other: &Self) -> bool {
        self.layouts().eq(other.layouts()) && !self.layouts().any(Layout::is_trellis)
    }
}

/// A workgroup's rows and panels, and the counts of a step's rows that it is for.
#[derive(Clone)]
pub struct Tile {
    pub height: usize,
    pub panels: usize,
    pub rows: Range<usize>,
}

/// What decides the tiles of a product.
#[derive(Clone, Copy)]
pub enum Reach {
    /// Every row meets a matrix of this many panels.
    Dense(usize),
    /// One in this many rows meets each expert.
    Routed(usize),
}

impl Compiler<'_> {
    pub(super) fn tiles(&self, reach: Reach, cut: Cut) -> Vec<Tile> {
        let Tuning { tile_rows, tile_panels, enough_workgroups, .. } = self.traits.tuning;
        // A split's units are whole tiles of four panels.
        let wide = if cut == Cut::Outputs { 4 } else { tile_panels };
        let (rarity, mut first) = (if let Reach::Routed(rarity) = reach { rarity } else { 1 }, 1);
        let filled = |height: usize| height.max(height * rarity * 2 / 3);
        let shapes = match (self.traits.method, reach) {
            (Method::Cuda, _) => cuda::tile_shapes(reach, self.traits.tuning),
            (Method::Cooperative, _) => vec![(8, 1, filled(8)), (32, 4, 1 << 30)],
            (Method::Integer, Reach::Routed(_)) => {
                vec![(1, 1, 1), (4, 1, filled(4)), (16, wide, filled(16)), (tile_rows, wide, 1 << 30)]
            }
            (Method::Integer, Reach::Dense(panels)) => {
                let idle = enough_workgroups.div_ceil(panels.div_ceil(wide)).saturating_sub(1) * tile_rows;
                vec![(1, 1, 1), (4, 1, 4), (16, 1, idle.clamp(16, MOST_FEW_ROWS)), (tile_rows, wide, 1 << 30)]
            }
        };
        let tile = |(height, panels, most): (usize, usize, usize)| Tile {
            height,
            panels,
            rows: std::mem::replace(&mut first, most + 1)..most + 1,
        };
        shapes.into_iter().map(tile).collect()
    }

    /// Prepares an input early, so that this joins the row-wise ops before it.
    pub(super) fn operand_for(&mut self, input: Var, layout: Layout) -> Var {
        self.operand(input, self.input_format(layout))
    }

    fn input_format(&self, layout: Layout) -> InputFormat {
        match self.traits.method {
            Method::Cooperative => InputFormat::Halves,
            Method::Integer if layout.is_integer() && self.traits.tuning.float_dots => InputFormat::FloatBlocks,
            Method::Integer | Method::Cuda if layout.is_integer() => InputFormat::Blocks,
            Method::Integer | Method::Cuda => InputFormat::Floats,
        }
    }

    pub(super) fn matmuls(&mut self, input: Var, projections: &[Projection], route: Option<&Route>) -> Vec<Var> {
        for layout in projections.iter().flat_map(Projection::layouts).filter(|layout| !layout.is_trellis()) {
            self.operand_for(input, layout);
        }
        let (mut outs, rows) = (vec![None; projections.len()], route.map_or(input.rows, |route| route.routes.rows));
        while let Some(first) = outs.iter().position(Option::is_none) {
            let joins = |&index: &usize| index == first || projections[first].stacks_with(&projections[index]);
            let members: Vec<usize> = (first..projections.len()).filter(joins).collect();
            let width = |index: usize| projections[index].matrices[0].rows();
            let out = self.var(rows, members.iter().map(|&index| width(index).next_multiple_of(LANES)).sum());
            self.stack(input, &members.iter().map(|&index| projections[index]).collect::<Vec<_>>(), route, out);
            let mut column = 0;
            for index in members {
                outs[index] = Some(out.columns(column..column + width(index)));
                column += width(index).next_multiple_of(LANES);
            }
        }
        let outs = outs.into_iter().flatten().zip(projections);
        outs.map(|(out, projection)| projection.bias.map_or(out, |bias| self.bias(out, bias))).collect()
    }

    /// Multiplies by matrices that lie one after another, for each run of experts with one layout.
    fn stack(&mut self, input: Var, projections: &[Projection], route: Option<&Route>, out: Var) {
        let (layouts, mut first): (Vec<_>, _) = (projections[0].layouts().collect(), 0);
        for run in layouts.chunk_by(PartialEq::eq) {
            let (layout, experts) = (run[0], first..first + run.len());
            first = experts.end;
            if !layout.is_trellis() {
                let operand = self.operand_for(input, layout);
                self.multiply(operand, projections, route, experts, out);
                continue;
            }
            let matrices = &projections[0].matrices[experts.clone()];
            let rotation = |from: Var, to: Var, are_inputs: bool| {
                let (route_of, count) = route.map_or((from, 0), |route| (route.routes, experts.len()));
                let more =
                    numbers([from.width, are_inputs.into(), to.rows.times / from.rows.times, experts.start, count]);
                let scales: Vec<u8> = matrices.iter().flat_map(|matrix| trellis_scales(matrix, are_inputs)).collect();
                let scales = scales.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word));
                Instruction::new(Opcode::Rotate, to, &[from, route_of], more.words(scales))
            };
            let widths = [layout.blocks * BLOCK, matrices[0].rows().next_multiple_of(HADAMARD_SIZE)];
            let [rotated, raw] = widths.map(|width| self.var(out.rows, width));
            self.push(rotation(input, rotated, true));
            let operand = self.operand_for(rotated, layout);
            self.multiply(operand, projections, route, experts.clone(), raw);
            self.push(rotation(raw, out, false));
        }
    }

    /// The most panels in one bank: whole tiles that fit a buffer, and no more than a dispatch's width allows.
    fn most_panels(&self, layout: Layout) -> usize {
        (self.traits.largest_buffer / layout.panel_size()).clamp(4, 65_535) / 4 * 4
    }

    fn multiply(
        &mut self,
        input: Var,
        projections: &[Projection],
        route: Option<&Route>,
        experts: Range<usize>,
        out: Var,
    ) {
        let of = |experts: Range<usize>| -> Vec<Matrix> {
            experts
                .flat_map(|expert| projections.iter().map(move |projection| projection.matrices[expert].clone()))
                .collect()
        };
        let layout = Layout::of(&projections[0].matrices[experts.start]);
        let height: usize = projections.iter().map(|projection| layout.panels(projection.matrices[0].rows())).sum();
        let is_whole = input.width == self.input_format(layout).words(layout.blocks) && input.offset.is_multiple_of(4);
        assert!(is_whole, "the input has exactly the blocks that the shader reads");

        // A bank is some of a matrix's panels, or some of the experts.
        let most_panels = self.most_panels(layout);
        let banks: Vec<_> = match route {
            None => cut(0..height, most_panels).map(|panels| (0..1, panels)).collect(),
            Some(_) => cut(experts, (most_panels / height).max(1)).map(|experts| (experts, 0..height)).collect(),
        };
        for (experts, panels) in banks {
            let out = out.columns(panels.start * LANES..panels.end * LANES);
            let bank = Bank {
                layout,
                matrices: of(experts.clone()),
                panels: panels.start..panels.start + panels.len() * experts.len(),
            };
            let mut params = self.format(layout);
            if self.is_cuda() {
                params = params.numbers([route.is_some().into()]).view(route.map_or(out, |route| route.routes));
            }
            params = params.numbers([layout.blocks]).view(input).view(out).numbers([
                panels.start * LANES,
                panels.len(),
                out.rows.selected.into(),
            ]);
            if let Some(&Route { jobs, order, .. }) = route {
                params = params.view(jobs).view(order).numbers([
                    experts.start,
                    experts.len(),
                    out.rows.times / input.rows.times,
                ]);
            }
            let routed = route.map(|route| [experts.len(), route.experts]);
            let launches = self.launches(projections[0], layout, panels.len(), out.rows, routed);
            let bank = Some(self.banks.place(bank));
            self.dispatch(Dispatch { launches, params, bank, state: None, product: Some(out) });
        }
    }

    /// CUDA's kernels are told the layout of their weights, which a shader has as constants.
    fn format(&self, layout: Layout) -> Params {
        Params::default().words(if self.is_cuda() { layout.for_cuda() } else { Vec::new() })
    }

    fn matmul_shader(&self, first: Projection, layout: Layout, is_routed: bool, tile: &Tile) -> Shader {
        let float_dots = self.input_format(layout) == InputFormat::FloatBlocks;
        let shader = (layout.shader_with(float_dots).with("CUTS_INPUTS", first.cut == Cut::Inputs))
            .with("CUTS_OUTPUTS", first.cut == Cut::Outputs)
            .with("CHANNELS", if first.cut == Cut::Outputs { first.matrices[0].rows() } else { 1 });
        let shader = shader.and(files!("matmul")).with("IS_ROUTED", is_routed).with("HEIGHT", tile.height);
        let parts: usize = if layout.blocks < 32 { 4 } else { 16 };
        match (self.traits.method, tile.panels) {
            (Method::Cooperative, _) => {
                shader.and(files!("cooperative")).with("THREADS", 4 * self.traits.subgroup_width)
            }
            (_, 1) => shader.and(files!("few_rows")).with("PARTS", parts),
            (_, wide) => shader.and(files!("many_rows")).with("PARTS", parts).with("TILE_PANELS", wide),
        }
    }

    /// `routed` counts the experts in this bank, and in the layer. The first launch is for the fewest rows.
    fn launches(
        &self,
        first: Projection,
        layout: Layout,
        panels: usize,
        rows: Rows,
        routed: Option<[usize; 2]>,
    ) -> Vec<Launch> {
        let [own, all] = routed.unwrap_or([1, 1]);
        let per_weight = if self.input_format(layout) == InputFormat::Blocks { 1 } else { PER_FLOAT };
        let launch = |tile: Tile| {
            let (kernel, [tile_panels, readings]): (Kernel, _) = if self.is_cuda() {
                let (kernel, shape) = cuda::kernel_for(layout, &tile);
                (kernel.into(), shape)
            } else {
                (self.matmul_shader(first, layout, routed.is_some(), &tile).into(), [tile.panels, 1])
            };
            let height = tile.height;
            // Routes are not known here, so this is the most jobs that they can make.
            let jobs = move |count: usize| routed.map_or(count.div_ceil(height), |_| count.min(all + count / height));
            let launch = Launch::new(kernel, move |counts| {
                let count = rows.count(counts.rows);
                let readings = if tile.rows.contains(&(count / rows.times)) { readings } else { 0 };
                [panels.div_ceil(tile_panels), jobs(count), readings]
            });
            launch.counted(move |counts, _| {
                let (count, weights) = (rows.count(counts.rows), panels * LANES * layout.blocks * BLOCK);
                Work {
                    arithmetic: per_weight * weights * count.div_ceil(jobs(count)) * own / all,
                    weight_bytes: panels * layout.panel_size() * own / all
                        * (readings * count.div_ceil(jobs(count))).div_ceil(height),
                    state_bytes: 0,
                }
            })
        };
        let reach = routed.map_or(Reach::Dense(panels), |_| Reach::Routed(all / rows.times));
        self.tiles(reach, first.cut).into_iter().map(launch).collect()
    }

    pub(super) fn embed(&mut self, table: &Matrix) -> Var {
        let (layout, out) = (Layout::of(table), self.feed(Feed::Images, table.cols()));
        for panels in cut(0..layout.panels(table.rows()), self.most_panels(layout)) {
            let (kernel, threads): (Kernel, _) = if self.is_cuda() {
                (CudaKernel::new("embed").into(), CUDA_THREADS)
            } else {
                (layout.shader().and(files!("scalars", "embed")).into(), 64)
            };
            let tokens = [panels.start * LANES, panels.len() * LANES];
            let dispatch = Dispatch {
                launches: vec![Launch::new(kernel, move |counts| [layout.blocks.div_ceil(threads), counts.rows[0], 1])],
                params: self.format(layout).numbers([layout.blocks]).view(out).numbers(tokens),
                bank: Some(self.banks.place(Bank { layout, matrices: vec![table.clone()], panels })),
                ..Dispatch::default()
            };
            self.dispatch(dispatch);
        }
        out
    }
}

fn cut(range: Range<usize>, most: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(most).map(move |start| start..range.end.min(start + most))
}

/// In f16, padded to whole rotations.
fn trellis_scales(matrix: &Matrix, of_inputs: bool) -> Vec<u8> {
    if of_inputs {
        return matrix.trellis_group(0).0.input_scales()[..2 * matrix.cols().next_multiple_of(HADAMARD_SIZE)].to_vec();
    }
    let groups = (0..matrix.rows()).step_by(HADAMARD_SIZE).map(|row| matrix.trellis_group(row));
    groups.flat_map(|(trellis, group)| trellis.output_scales(group)).copied().collect()
}
