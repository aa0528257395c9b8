//! Mixture of experts (MoE) as a grouped matmul. Rows are sorted by expert, so each expert's weights are read once a
//! step.
//!
//! An *assignment* is one row paired with one of its top-k experts. Intermediate values have a row for each assignment,
//! sorted by expert.

use std::ops::Range;

use dewar_program::Routing;

use super::matmul::Rows;
use super::{Context, GateUp, Matmul, Scratch};
use crate::buffers::Var;
use crate::pool::Pool;
use crate::weights::Slabs;

/// The down projection's panels are short, so a task takes several.
const DOWN_PANELS: usize = 4;

pub struct Moe {
    pub logits: Var,
    pub routing: Routing,
    pub experts: Vec<(GateUp, Matmul)>,
    /// The slab of each.
    pub slabs: Vec<usize>,
    /// The expert's output for each assignment.
    pub results: Var,
    pub out: Var,
}

/// An expert with at least one assignment in this step.
struct ActiveExpert {
    expert: usize,
    assignments: Range<usize>,
    sink_rows: Vec<Range<usize>>,
}

/// Tells the expert cache which slabs a later layer is likely to need.
pub struct Prefetch {
    pub logits: Var,
    pub routing: Routing,
    pub slabs: Vec<usize>,
}

impl Prefetch {
    pub fn run(&self, context: &Context, pool: &mut Pool<Scratch>) {
        let Slabs::Streamed(cache) = context.slabs else { return };
        let route = |row, _: &mut _| {
            // SAFETY: an earlier stage finished the logits.
            let mut routes = self.routing.route(unsafe { context.buffers.read_row(self.logits, row) });
            // The weakest guesses are wrong too often to be worth the disk's time.
            routes.sort_by(|a, b| b.1.total_cmp(&a.1));
            routes.truncate(routes.len() - routes.len() / 4);
            routes
        };
        let mut votes = vec![0.0; self.slabs.len()];
        for (expert, weight) in pool.map(context.buffers.rows(self.logits), route).concat() {
            votes[expert] += weight.abs();
        }
        let mut likely = Vec::from_iter((0..votes.len()).filter(|&expert| votes[expert] > 0.0));
        likely.sort_by(|&a, &b| votes[b].total_cmp(&votes[a]));
        cache.expect(likely.into_iter().map(|expert| self.slabs[expert]).collect());
    }
}

impl Moe {
    pub fn vars(&self) -> Vec<Var> {
        let mut vars: Vec<_> = self.experts.iter().flat_map(|(inner, _)| inner.vars()).collect();
        vars.sort_by_key(|var| var.0);
        vars.dedup();
        [vars, vec![self.logits, self.results, self.out]].concat()
    }

    pub fn loops(&self) -> Vec<(&'static str, usize)> {
        let ((inner, down), top_k) = (&self.experts[0], self.routing.top_k);
        let tasks = [inner.up.weights.panels.div_ceil(inner.task_width()), down.weights.panels.div_ceil(DOWN_PANELS)];
        vec![("experts", top_k * tasks[0]), ("experts", top_k * tasks[1]), ("row-wise ops", 1)]
    }

    pub fn run(&self, context: &Context, pool: &mut Pool<Scratch>) {
        let (buffers, top_k) = (context.buffers, self.routing.top_k);
        // SAFETY: an earlier stage finished the logits.
        let route = |row, _: &mut _| self.routing.route(unsafe { buffers.read_row(self.logits, row) });
        let routes: Vec<(usize, f32)> = pool.map(buffers.rows(self.out), route).concat();
        let mut order: Vec<usize> = (0..routes.len()).collect();
        order.sort_by_key(|&route| routes[route].0);
        let (picks, mut assignment_of): (Vec<_>, _) =
            (order.iter().map(|route| route / top_k).collect(), vec![0; order.len()]);
        order.iter().enumerate().for_each(|(assignment, &route)| assignment_of[route] = assignment);

        let is_sink =
            |assignment: usize| buffers.sink_rows(self.out).iter().any(|run| run.contains(&picks[assignment]));
        let active = |routed: &[usize]| {
            let first = assignment_of[routed[0]];
            let sink_rows = (0..routed.len())
                .filter(|assignment| is_sink(first + assignment))
                .map(|assignment| assignment..assignment + 1)
                .collect();
            ActiveExpert { expert: routes[routed[0]].0, assignments: first..first + routed.len(), sink_rows }
        };
        let active: Vec<ActiveExpert> = order.chunk_by(|&a, &b| routes[a].0 == routes[b].0).map(active).collect();

        let with_slab =
            |slab: usize| active.iter().find(|active| self.slabs[active.expert] == slab).expect("it was asked for");
        match context.slabs {
            Slabs::Resident(ranges) => {
                let all =
                    active.iter().map(|active| (active, &context.weights[ranges[self.slabs[active.expert]].clone()]));
                self.multiply(context, pool, &Vec::from_iter(all), &picks);
            }
            Slabs::Streamed(cache) => {
                let needed = active.iter().map(|active| (self.slabs[active.expert], active.assignments.len()));
                cache.serve(&Vec::from_iter(needed), buffers.rows(self.out), |wave| {
                    let wave = wave.iter().map(|&(slab, weights)| (with_slab(slab), weights));
                    self.multiply(context, pool, &Vec::from_iter(wave), &picks);
                });
            }
        }
        pool.run(buffers.rows(self.out), |row, _| {
            // SAFETY: this task alone has the row.
            let out = unsafe { buffers.write_row(self.out, row) };
            out.fill(0.0);
            for route in row * top_k..(row + 1) * top_k {
                // SAFETY: all assignments are finished.
                context.kernels.add_weighted(
                    unsafe { buffers.read_row(self.results, assignment_of[route]) },
                    routes[route].1,
                    out,
                );
            }
        });
    }

    /// Writes the results of some experts, each given with its slab. `picks` has the row of each assignment.
    fn multiply(
        &self,
        context: &Context,
        pool: &mut Pool<Scratch>,
        active: &[(&ActiveExpert, &[u8])],
        picks: &[usize],
    ) {
        let count = active.iter().map(|(active, _)| self.experts[active.expert].0.task_width()).max().unwrap_or(1);
        let tasks = self.experts[0].0.up.weights.panels.div_ceil(count);
        pool.run(active.len() * tasks, |task, scratch| {
            let (ActiveExpert { expert, assignments, sink_rows }, weights) = active[task / tasks];
            let context = &Context { weights, ..*context };
            let (inner, rows) = (
                &self.experts[*expert].0,
                Rows { range: assignments.clone(), picks: Some(&picks[assignments.clone()]), sink_rows },
            );
            // SAFETY: this task alone has these columns of these assignments.
            unsafe { inner.write(context, &rows, inner.up.task_panels(task % tasks, count), scratch) };
        });
        let (count, panels) = (DOWN_PANELS, self.experts[0].1.weights.panels);
        let tasks = panels.div_ceil(count);
        pool.run(active.len() * tasks, |task, scratch| {
            let (ActiveExpert { expert, assignments, sink_rows }, weights) = active[task / tasks];
            let context = &Context { weights, ..*context };
            let (down, rows) = (&self.experts[*expert].1, Rows { range: assignments.clone(), picks: None, sink_rows });
            // SAFETY: the same.
            unsafe { down.write(context, &rows, down.task_panels(task % tasks, count), scratch, self.results) };
        });
    }
}
