//! Mixtures of experts. Rows are grouped by expert, so each expert's weights are read once a step.
//!
//! A row's visit to an expert is a *turn*. The values in between have a row for each turn, expert after expert.

use std::ops::Range;

use dewar_program::Routing;

use super::project::Rows;
use super::{Context, Inner, Product, Scratch};
use crate::frame::Var;
use crate::pool::Pool;

pub struct Mixture {
    pub logits: Var,
    pub routing: Routing,
    pub experts: Vec<(Inner, Product)>,
    /// Each turn's result.
    pub results: Var,
    pub out: Var,
}

/// An expert that has turns.
struct Busy {
    expert: usize,
    turns: Range<usize>,
    opening: Vec<Range<usize>>,
}

impl Mixture {
    pub fn vars(&self) -> Vec<Var> {
        let mut vars: Vec<_> = self.experts.iter().flat_map(|(inner, _)| inner.vars()).collect();
        vars.sort_by_key(|var| var.0);
        vars.dedup();
        [vars, vec![self.logits, self.results, self.out]].concat()
    }

    pub fn run(&self, context: &Context, pool: &mut Pool<Scratch>) {
        let (frame, chosen) = (context.frame, self.routing.chosen);
        // SAFETY: an earlier stage finished the logits.
        let route = |row| self.routing.route(unsafe { frame.read_row(self.logits, row) });
        let routes: Vec<(usize, f32)> = (0..frame.rows(self.out)).flat_map(route).collect();
        let mut order: Vec<usize> = (0..routes.len()).collect();
        order.sort_by_key(|&route| routes[route].0);
        let (picks, mut turn_of): (Vec<_>, _) =
            (order.iter().map(|route| route / chosen).collect(), vec![0; order.len()]);
        order.iter().enumerate().for_each(|(turn, &route)| turn_of[route] = turn);

        let opens = |turn: usize| frame.opening(self.out).iter().any(|run| run.contains(&picks[turn]));
        let busy = |routed: &[usize]| {
            let first = turn_of[routed[0]];
            let opening = (0..routed.len()).filter(|turn| opens(first + turn)).map(|turn| turn..turn + 1).collect();
            Busy { expert: routes[routed[0]].0, turns: first..first + routed.len(), opening }
        };
        let busy: Vec<Busy> = order.chunk_by(|&a, &b| routes[a].0 == routes[b].0).map(busy).collect();

        let products = |expert: usize| {
            let (inner, down) = &self.experts[expert];
            inner.gate.iter().chain([&inner.up, down])
        };
        let count = busy
            .iter()
            .flat_map(|busy| products(busy.expert))
            .map(|product| product.weights.unit.panels())
            .max()
            .unwrap_or(1);
        let tasks = self.experts[0].0.up.weights.panels.div_ceil(count);
        pool.run(busy.len() * tasks, |task, scratch| {
            let Busy { expert, turns, opening } = &busy[task / tasks];
            let (inner, rows) =
                (&self.experts[*expert].0, Rows { range: turns.clone(), picks: Some(&picks[turns.clone()]), opening });
            // SAFETY: this task alone has these columns of these turns.
            unsafe { inner.write(context, &rows, inner.up.task_panels(task % tasks, count), scratch) };
        });
        // These panels are short, so a task takes several.
        let (count, panels) = (4, self.experts[0].1.weights.panels);
        let tasks = panels.div_ceil(count);
        pool.run(busy.len() * tasks, |task, scratch| {
            let Busy { expert, turns, opening } = &busy[task / tasks];
            let (down, rows) = (&self.experts[*expert].1, Rows { range: turns.clone(), picks: None, opening });
            // SAFETY: the same.
            unsafe { down.write(context, &rows, down.task_panels(task % tasks, count), scratch, self.results) };
        });
        pool.run(frame.rows(self.out), |row, _| {
            // SAFETY: this task alone has the row.
            let out = unsafe { frame.write_row(self.out, row) };
            out.fill(0.0);
            for route in row * chosen..(row + 1) * chosen {
                // SAFETY: all turns are finished.
                context.kernels.add_weighted(
                    unsafe { frame.read_row(self.results, turn_of[route]) },
                    routes[route].1,
                    out,
                );
            }
        });
    }
}
