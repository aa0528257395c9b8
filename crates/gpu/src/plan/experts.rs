//! Mixtures of experts, routed and sorted on the device.

use dewar_program::{Activation, Experts, Function, Scoring};

use super::products::{Cut, Factor, Tile};
use super::rows::{Code, Instruction, numbers};
use super::{Compiler, Dispatch, Launch, Params, Rows, Var};
use crate::layout::Layout;
use crate::shader::{Shader, files};

/// Which rows meet which expert.
#[derive(Clone, Copy)]
pub struct Route {
    pub experts: usize,
    /// A row's experts and their weights.
    pub routes: Var,
    /// The routes' numbers, sorted by expert.
    pub order: Var,
    pub jobs: Var,
}

impl Compiler<'_> {
    pub(super) fn experts(&mut self, input: Var, logits: Var, Experts { routing, gates, ups, downs }: &Experts) -> Var {
        let (experts, chosen) = (ups.len(), routing.chosen);
        let pairs = Rows { times: chosen, ..input.rows };
        let [order, jobs] = [1, 4].map(|words| self.room(words * (1 + self.most_rows(pairs))));
        let route = Route { experts, routes: self.var(pairs, 2), order, jobs };

        let bias = if let Scoring::Sigmoid { bias } = &routing.scoring { bias.as_deref() } else { None };
        let more = numbers([chosen, matches!(routing.scoring, Scoring::Softmax).into(), routing.normalizes.into()]);
        let more = more.floats([&routing.scale]).numbers([bias.is_some().into()]).floats(bias.unwrap_or_default());
        let scores = self.var(input.rows, experts);
        let routing = Instruction::new(Code::Route, route.routes, &[logits, scores], more);
        self.push(Instruction { rows: input.rows, width: experts, ..routing });
        if !Layout::of(&ups[0]).is_trellis() {
            self.operand_for(input, Layout::of(&ups[0]));
        }
        self.sort(route);

        let factor = |matrices| Factor { matrices, bias: None, cut: Cut::None };
        let first: Vec<_> = gates.iter().chain([ups]).map(|matrices| factor(&matrices[..])).collect();
        let inner = match self.products(input, &first, Some(&route))[..] {
            [gate, up] => self.gate(up, gate, Activation::Silu),
            ref up => self.apply(up, &Function::SquaredRelu, up[0].width),
        };
        let (outputs, out) =
            (self.products(inner, &[factor(downs)], Some(&route))[0], self.var(input.rows, input.width));
        self.push(Instruction::new(Code::Mix, out, &[outputs, route.routes], numbers([chosen])));
        out
    }

    fn sort(&mut self, Route { experts, routes, order, jobs }: Route) {
        let Rows { selected, times: chosen } = routes.rows;
        let launch = |Tile { height, rows }| {
            let shader = Shader::new(files!("scalars", "sort")).with("EXPERTS", experts).with("CHOSEN", chosen);
            Launch::new(shader.with("HEIGHT", height), move |counts| {
                [1, 1, rows.contains(&counts.rows[usize::from(selected)]).into()]
            })
        };
        let launches = self.tiles(experts / chosen).into_iter().map(launch).collect();
        let params = Params::of(&[routes, jobs, order]).numbers([selected.into()]);
        self.dispatch(Dispatch { launches, params, ..Dispatch::default() });
    }
}
