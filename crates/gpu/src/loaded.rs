//! Compiled plans on the device: their weights, kernels and bindings. None is made anew for a step.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use dewar_program::{StepError, WINDOW_PAGES};
use rayon::prelude::*;

use crate::device::Device;
use crate::plan::{Compiled, Dispatch, Plan};
use crate::state::State;
use crate::stream::{Buffer, Call, Handle, Stream};
use crate::submits::{self, Piece};
use crate::tables::Counts;

pub struct BoundDispatch {
    pub dispatch: Dispatch,
    kernels: Vec<OnceLock<Handle>>,
    params: Buffer,
    /// What `params` started as, without the constants of a long one.
    first_params: Vec<u32>,
    bindings: Option<Handle>,
}

impl BoundDispatch {
    fn new(stream: &dyn Stream, mut dispatch: Dispatch, starts: &[usize]) -> Result<Self, StepError> {
        let words = std::mem::take(&mut dispatch.params).resolve(starts);
        let params = stream.allocate(4 * words.len())?;
        stream.write(params.span(0, 4 * words.len()), bytemuck::cast_slice(&words));
        let kernels = dispatch.launches.iter().map(|_| OnceLock::new()).collect();
        Ok(Self { dispatch, kernels, params, first_params: words[..words.len().min(64)].to_vec(), bindings: None })
    }

    pub fn call(&self, stream: &dyn Stream, piece: &Piece) -> Call<'_> {
        let launch = &self.dispatch.launches[piece.launch];
        Call {
            kernel: self.kernels[piece.launch].get_or_init(|| stream.compile(&launch.kernel)),
            bindings: self.bindings.as_ref().expect("`begin` comes first"),
            grid: piece.grid,
            first_y: launch.work.is_some().then_some(piece.first_y),
        }
    }
}

pub struct Loaded {
    pub device: Arc<Device>,
    pub stream: Arc<dyn Stream>,
    /// Without their dispatches, which are in `lists`.
    pub plans: Vec<Plan>,
    /// For each plan, those of a step and those of a commit.
    lists: Vec<[Vec<BoundDispatch>; 2]>,
    /// As `SplitPlan::extras`.
    pub split_lists: Vec<[Vec<BoundDispatch>; 2]>,
    banks: Vec<Buffer>,
    values: Buffer,
    pub tables: Buffer,
    /// The same with the places of window pages, for the dispatches whose state is in those.
    window_tables: Buffer,
    /// The `State::generation` that the bindings were made for.
    generation: Option<u64>,
}

impl Loaded {
    pub fn new(device: Arc<Device>, stream: Arc<dyn Stream>, compiled: Compiled) -> Result<Self, StepError> {
        let Compiled { mut plans, banks, .. } = compiled;
        let values = stream.allocate(4 * plans.iter().map(|plan| plan.len).max().unwrap_or(0))?;
        // Poisons the buffer with NaN and 1e36, so that a dispatch which reads unwritten values fails its test.
        #[cfg(debug_assertions)]
        stream.write(values.span(0, values.size), &0x7B7B_7B7B_FFFF_FFFF_u64.to_ne_bytes().repeat(values.size / 8));
        let (mut lists, mut split_lists) = (Vec::new(), Vec::new());
        for Plan { dispatches, commit, split_plan, starts, .. } in &mut plans {
            let bound = |dispatch| BoundDispatch::new(&*stream, dispatch, starts);
            let all = |list: &mut Vec<Dispatch>| list.drain(..).map(bound).collect::<Result<Vec<_>, StepError>>();
            lists.push([all(dispatches)?, all(commit)?]);
            for [restage, add] in split_plan.iter_mut().flat_map(|split_plan| &mut split_plan.extras) {
                split_lists.push([all(restage)?, all(add)?]);
            }
        }
        let (tables, window_tables, banks) = (stream.allocate(1 << 16)?, stream.allocate(0)?, banks.upload(&*stream)?);
        Ok(Self { device, stream, plans, lists, split_lists, banks, values, tables, window_tables, generation: None })
    }

    /// Compiles all kernels now. Otherwise each is compiled when a step first needs it.
    pub fn compile_kernels(&self) {
        let all = self.lists.iter().chain(&self.split_lists).flatten().flatten();
        let kernels: HashSet<_> = all.flat_map(|bound| &bound.dispatch.launches).map(|launch| &launch.kernel).collect();
        kernels.into_par_iter().for_each(|kernel| _ = self.stream.compile(kernel));
    }

    /// Uploads a step's tables. The bindings are made again only if those or the state have outgrown their buffers.
    pub fn begin(&mut self, state: &State, tables: &[u32], window_tables: Option<&[u32]>) -> Result<(), StepError> {
        for (buffer, words) in
            [(&mut self.tables, tables)].into_iter().chain(Some(&mut self.window_tables).zip(window_tables))
        {
            if size_of_val(words) > buffer.size {
                (*buffer, self.generation) = (self.stream.allocate((2 * size_of_val(words)).max(1 << 16))?, None);
            }
            self.stream.write(buffer.span(0, size_of_val(words)), bytemuck::cast_slice(words));
        }
        if self.generation.replace(state.generation) != Some(state.generation) {
            for BoundDispatch { dispatch, params, first_params, bindings, .. } in
                self.lists.iter_mut().chain(&mut self.split_lists).flatten().flatten()
            {
                let (bank, state) =
                    (dispatch.bank.map(|bank| &self.banks[bank]), dispatch.state.map(|part| state.buffer(part)));
                let is_windowed = dispatch.state.is_some_and(|part| part.kind == WINDOW_PAGES);
                let tables = if is_windowed { &self.window_tables } else { &self.tables };
                let buffers = [Some(&*params), Some(tables), Some(&self.values), bank, state];
                *bindings = Some(self.stream.bind(buffers, first_params));
            }
        }
        Ok(())
    }

    pub fn list(&self, plan: usize, is_commit: bool) -> &[BoundDispatch] {
        &self.lists[plan][usize::from(is_commit)]
    }

    pub fn cut(&self, list: &[BoundDispatch], counts: &Counts) -> Vec<Vec<Piece>> {
        submits::cut(list.iter().map(|bound| &bound.dispatch), counts, self.device.pace.most_work())
    }

    /// Returns the counted work. It does not wait, and the last of it may not have been submitted.
    pub fn launch(&self, list: &[BoundDispatch], counts: &Counts) -> usize {
        let submits = self.cut(list, counts);
        for pieces in &submits {
            let calls: Vec<_> = pieces.iter().map(|piece| list[piece.dispatch].call(&*self.stream, piece)).collect();
            self.stream.launch(&calls);
        }
        submits.iter().flatten().map(|piece| piece.work.total()).sum()
    }

    /// From the word `start` of the values on.
    pub fn write(&self, start: usize, floats: &[f32]) {
        self.stream.write(self.values.span(4 * start, size_of_val(floats)), bytemuck::cast_slice(floats));
    }

    /// Waits for some ranges of the values, concatenated. Each range is its first word and its size in bytes.
    pub fn read<T>(&self, runs: &[(usize, usize)], mut take: impl FnMut(&[u8]) -> T) -> Result<T, StepError> {
        let runs = runs.iter().filter(|run| run.1 > 0);
        let (spans, mut taken): (Vec<_>, _) =
            (runs.map(|&(start, size)| self.values.span(4 * start, size)).collect(), None);
        self.stream.read(&spans, &mut |bytes| taken = Some(take(bytes)))?;
        Ok(taken.expect("a read that succeeds gives its bytes"))
    }
}
