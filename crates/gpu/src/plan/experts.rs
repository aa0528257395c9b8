//! Plans a mixture of experts (MoE): top-k routing, a sort by expert and grouped matmuls, all on the device.

use dewar_program::{Activation, Experts, Function, Scoring};

use super::matmul::{Cut, Projection, Reach, Tile};
use super::rows::{Instruction, Opcode, numbers};
use super::{Compiler, Dispatch, Launch, Params, Rows, Var};
use crate::kernel::{CudaKernel, Kernel};
use crate::layout::Layout;
use crate::shader::{Shader, files};

/// The assignment of rows to experts.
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
        let (experts, top_k) = (ups.len(), routing.top_k);
        let pairs = Rows { times: top_k, ..input.rows };
        let [order, jobs] = [1, 4].map(|words| self.scratch(words * (1 + self.most_rows(pairs))));
        let route = Route { experts, routes: self.var(pairs, 2), order, jobs };

        let bias = if let Scoring::Sigmoid { bias } = &routing.scoring { bias.as_deref() } else { None };
        let more = numbers([top_k, matches!(routing.scoring, Scoring::Softmax).into(), routing.normalizes.into()]);
        let more = more.floats([&routing.scale]).numbers([bias.is_some().into()]).floats(bias.unwrap_or_default());
        let routing = Instruction::new(Opcode::Route, route.routes, &[logits], more);
        self.push(Instruction { rows: input.rows, width: experts, ..routing });
        if !Layout::of(&ups[0]).is_trellis() {
            self.operand_for(input, Layout::of(&ups[0]));
        }
        self.sort(route);

        let projection = |matrices| Projection { matrices, bias: None, cut: Cut::None };
        let first: Vec<_> = gates.iter().chain([ups]).map(|matrices| projection(&matrices[..])).collect();
        let inner = match self.matmuls(input, &first, Some(&route))[..] {
            [gate, up] => self.gate(up, gate, Activation::Silu),
            ref up => self.apply(up, &Function::SquaredRelu, up[0].width),
        };
        let (outputs, out) =
            (self.matmuls(inner, &[projection(downs)], Some(&route))[0], self.var(input.rows, input.width));
        self.push(Instruction::new(Opcode::Mix, out, &[outputs, route.routes], numbers([top_k])));
        out
    }

    fn sort(&mut self, Route { experts, routes, order, jobs }: Route) {
        let Rows { selected, times: top_k } = routes.rows;
        let launch = |Tile { height, rows, .. }| {
            // CUDA's matmul reads one row's routes as they are.
            let (kernel, least): (Kernel, _) = if self.is_cuda() {
                (CudaKernel::new("sort").with_argument(height).into(), 2)
            } else {
                let shader = Shader::new(files!("scalars", "sort")).with("EXPERTS", experts).with("TOP_K", top_k);
                (shader.with("HEIGHT", height).into(), 1)
            };
            let rows = rows.start.max(least)..rows.end;
            Launch::new(kernel, move |counts| [1, 1, rows.contains(&counts.rows[usize::from(selected)]).into()])
        };
        let launches = self.tiles(Reach::Routed(experts / top_k), Cut::None).into_iter().map(launch).collect();
        let params = Params::of(&[routes, jobs, order]).numbers([selected.into(), top_k]);
        self.dispatch(Dispatch { launches, params, ..Dispatch::default() });
    }
}
