//! Guesses the experts that the next layer will choose, by giving its router this layer's hidden state. The residual
//! stream changes little from layer to layer.

use std::collections::HashMap;

use crate::{Function, Op, Program, Value};

/// The ops from the residual stream to a router's logits.
struct Router {
    stream: Value,
    ops: Vec<Value>,
}

impl Program {
    /// A copy with an `Op::Prefetch` for the experts of the first `layers`. No other value changes.
    pub fn with_lookahead(&self, layers: usize) -> Self {
        if self.ops.iter().any(|op| matches!(op, Op::Prefetch { .. })) {
            return self.clone();
        }
        let routed = (0..=self.output().0).map(Value).filter(|&value| self.layer_of(value) < layers);
        let routed = routed.filter_map(|value| match &self.ops[value.0] {
            Op::Experts { logits, experts, .. } => Some((value, self.router(*logits)?, experts)),
            _ => None,
        });
        let routed = Vec::from_iter(routed);
        let pairs: HashMap<_, _> = routed.windows(2).map(|pair| (pair[0].0, (&pair[0].1, &pair[1]))).collect();
        self.rewritten(|new, value, renamed| {
            if let Some((own, (_, next, experts))) = pairs.get(&value)
                && self.shape(own.stream).width == self.shape(next.stream).width
            {
                let mut logits = renamed[own.stream.0];
                if self.shape(next.stream).selected && !self.shape(own.stream).selected {
                    logits = new.push(Op::SelectRows(logits));
                }
                for op in &next.ops {
                    logits = new.push(self.ops[op.0].clone().with_inputs(|_| logits));
                }
                new.push(Op::Prefetch { logits, experts: (*experts).clone() });
            }
            new.push(self.ops[value.0].clone().with_inputs(|input| renamed[input.0]))
        })
    }

    /// `None` if the logits come from elsewhere, as in a part of a pipeline.
    fn router(&self, logits: Value) -> Option<Router> {
        let (mut router, mut has_linear) = (Router { stream: logits, ops: Vec::new() }, false);
        loop {
            let op = &self.ops[router.stream.0];
            match op {
                Op::Linear(..) if !has_linear => has_linear = true,
                Op::Norm(..) | Op::Apply(_, Function::Scale(_) | Function::SoftCap(_)) => {}
                _ => return has_linear.then_some(router),
            }
            router.ops.insert(0, std::mem::replace(&mut router.stream, op.inputs()[0]));
        }
    }

    /// The weights of each layer's router.
    pub fn routers(&self) -> impl Iterator<Item = &dewar_formats::Matrix> {
        let logits =
            self.ops.iter().filter_map(|op| if let Op::Experts { logits, .. } = op { Some(*logits) } else { None });
        logits
            .filter_map(|logits| self.router(logits))
            .flat_map(|router| router.ops)
            .flat_map(|op| self.ops[op.0].matrices())
    }
}
