//! A hash of a program's ops and weights. It keys the disk cache, so the strings and fields hashed here must not
//! change.

use std::collections::HashMap;

use dewar_formats::{Matrix, MatrixId};
use rayon::prelude::*;

use crate::{
    Activation, Attention, Conv, Experts, Function, Glu, KeySharing, Linear, Mask, Ngrams, Op, Program, Routing,
    Scoring,
};

impl Program {
    /// Reads every weight that is held in memory.
    pub fn fingerprint(&self) -> [u8; 32] {
        self.hash_with(Matrix::digest)
    }

    /// Reads no weights. Programs with the same identity have the same fingerprint.
    pub fn identity(&self) -> [u8; 32] {
        self.hash_with(Matrix::identity)
    }

    fn hash_with(&self, digest: fn(&Matrix) -> [u8; 32]) -> [u8; 32] {
        let digests = self.matrices().into_par_iter().map(|matrix| (matrix.id(), digest(matrix))).collect();
        let mut fingerprinter = Fingerprinter { hasher: blake3::Hasher::new(), digests };
        let passes = &self.passes()[..self.short_head().map_or(self.passes().len(), |short| short.pass)];
        for op in self.ops().iter().chain(passes.iter().flat_map(Self::ops)) {
            fingerprinter.op(op).sizes(&op.inputs().iter().map(|input| input.0).collect::<Vec<_>>());
        }
        fingerprinter.hasher.finalize().into()
    }
}

struct Fingerprinter {
    hasher: blake3::Hasher,
    digests: HashMap<MatrixId, [u8; 32]>,
}

impl Fingerprinter {
    /// The names are part of the disk cache's key, so some differ from the ops' names in the code.
    fn op(&mut self, op: &Op) -> &mut Self {
        match op {
            Op::Embed(table) => self.name("embed").matrix(table),
            Op::Lookup(lookup) => {
                self.name("lookup").field(&lookup.table.stamp()).sizes(&[lookup.image_token as usize])
            }
            Op::CrossAttention { layer, shape, .. } => self.name("cross attention").sizes(&[*layer]).attention(shape),
            Op::Norm(_, norm) => self
                .name("norm")
                .floats(&norm.weight)
                .floats(&[norm.epsilon])
                .optional("group", (norm.group != norm.weight.len()).then_some(&[norm.group as f32])),
            Op::Linear(_, linear) => self.name("linear").linear(linear),
            Op::GatedMlp { gate, up, down, glu, .. } => {
                self.name("gated mlp").glu(*glu).linear(gate).linear(up).linear(down)
            }
            Op::Rope(_, rope) => self
                .name("rope")
                .sizes(&[rope.head_dim])
                .floats(&rope.frequencies)
                .optional("lag", (rope.lag > 0).then_some(&[rope.lag as f32]))
                .optional("pinned", rope.is_pinned.then_some(&[]))
                .optional("amplitude", (rope.amplitude != 1.0).then_some(&[rope.amplitude]))
                .optional("temperature", rope.temperature.map(|it| vec![it.beta, it.period as f32]).as_deref()),
            Op::Attention { shape, sinks, .. } => {
                self.name("attention").attention(shape).optional("sinks", sinks.as_deref())
            }
            Op::Indexer { indexer, .. } => {
                self.name("choose").sizes(&[indexer.dim, indexer.block, indexer.budget, indexer.skipped])
            }
            Op::Experts { experts, .. } => self.experts(experts),
            Op::Ngrams(ngrams) => self.ngrams(ngrams),
            Op::Apply(_, function) => self.function(function),
            Op::MambaScan { scan, .. } => self
                .name("scan")
                .sizes(&[scan.heads, scan.head_dim, scan.groups, scan.state_dim])
                .floats(&scan.rate)
                .floats(&scan.dt_bias)
                .floats(&scan.dt_limits)
                .floats(&scan.skip),
            Op::Store { shape, .. } => self.name("store").attention(shape),
            Op::InputEmbeddings(width) => self.name("given").sizes(&[*width]),
            Op::DynamicConv { dynamic_conv, .. } => {
                self.name("blend").sizes(&[dynamic_conv.length]).floats(&dynamic_conv.taps)
            }
            Op::TokenShift(_) => self.name("previous"),
            Op::Join(_) => self.name("join"),
            Op::Conv(_, Conv { taps, length, bias, silu }) => self
                .name(if *silu { "conv" } else { "plain conv" })
                .sizes(&[*length])
                .floats(taps)
                .optional("bias", bias.as_deref()),
            Op::DeltaRule { rule, .. } => self
                .name(match rule.sharing {
                    KeySharing::Grouped => "grouped delta rule",
                    KeySharing::Tiled => "tiled delta rule",
                })
                .sizes(&[rule.key_heads, rule.key_dim, rule.value_heads, rule.value_dim])
                .floats(&rule.rate)
                .floats(&rule.dt_bias),
            Op::Gate { activation: Activation::Sigmoid, .. } => self.name("sigmoid gate"),
            Op::Gate { activation: Activation::Silu, .. } => self.name("silu gate"),
            Op::Add(..) => self.name("add"),
            Op::SelectRows(_) => self.name("select rows"),
            Op::Prefetch { .. } => self.name("prefetch"),
            Op::Send(_) => self.name("send"),
            Op::Receive(_) => self.name("receive"),
        }
    }

    fn field(&mut self, bytes: &[u8]) -> &mut Self {
        self.hasher.update(&(bytes.len() as u64).to_le_bytes()).update(bytes);
        self
    }

    fn name(&mut self, name: &str) -> &mut Self {
        self.field(name.as_bytes())
    }

    fn sizes(&mut self, sizes: &[usize]) -> &mut Self {
        self.field(&sizes.iter().flat_map(|&size| (size as u64).to_le_bytes()).collect::<Vec<_>>())
    }

    fn floats(&mut self, values: &[f32]) -> &mut Self {
        self.field(bytemuck::cast_slice(values))
    }

    fn matrix(&mut self, matrix: &Matrix) -> &mut Self {
        let digest = self.digests[&matrix.id()];
        self.field(&digest)
    }

    /// Hashes an optional field. An absent one adds nothing, so new fields keep old fingerprints valid.
    fn optional(&mut self, name: &str, values: Option<&[f32]>) -> &mut Self {
        match values {
            Some(values) => self.name(name).floats(values),
            None => self,
        }
    }

    fn glu(&mut self, glu: Glu) -> &mut Self {
        match glu {
            Glu::Silu => self,
            Glu::TanhGelu => self.name("geglu"),
            Glu::Clamped { alpha, limit } => self.name("clamped glu").floats(&[alpha, limit]),
        }
    }

    fn experts(&mut self, Experts { routing, glu, gates, ups, downs, biases }: &Experts) -> &mut Self {
        let Routing { top_k, scoring, normalizes, scale, expert_scales } = routing;
        match scoring {
            Scoring::Softmax => self.name("softmax experts"),
            Scoring::Sigmoid { bias } => self.name("sigmoid experts").optional("bias", bias.as_deref()),
        };
        self.sizes(&[*top_k, (*normalizes).into(), ups.len(), gates.is_some().into()]).floats(&[*scale]);
        self.glu(*glu).optional("expert scales", expert_scales.as_deref());
        self.optional("expert biases", biases.as_ref().map(|biases| biases.concat()).as_deref());
        gates.iter().flatten().chain(ups).chain(downs).fold(self, Self::matrix)
    }

    fn ngrams(&mut self, Ngrams { shards, multipliers, heads, end_token }: &Ngrams) -> &mut Self {
        self.name("ngrams").field(bytemuck::cast_slice(multipliers)).sizes(&[*end_token as usize]);
        self.sizes(&heads.iter().flat_map(|rows| [rows.start, rows.end]).collect::<Vec<_>>());
        self.field(shards.iter().map(|(_, shard)| shard.stamp()).collect::<Vec<_>>().as_flattened())
    }

    fn function(&mut self, function: &Function) -> &mut Self {
        match *function {
            Function::Activate { before, activation: Activation::Sigmoid, after } => {
                self.name("sigmoid").floats(&[before, after])
            }
            Function::Activate { before, activation: Activation::Silu, after } => {
                self.name("silu").floats(&[before, after])
            }
            Function::SquaredRelu => self.name("squared relu"),
            Function::Gelu => self.name("gelu"),
            Function::TanhGelu => self.name("tanh gelu"),
            Function::Softplus => self.name("softplus"),
            Function::SoftCap(cap) => self.name("soft cap").floats(&[cap]),
            Function::Clamp(limits) => self.name("clamp").floats(&limits),
            Function::Multiply => self.name("multiply"),
            Function::SubtractMean => self.name("center"),
            Function::Scale(factor) => self.name("scale").floats(&[factor]),
            Function::AddBias(ref values) => self.name("shift").floats(values),
            Function::Columns(ref columns) => self.name("columns").sizes(&[columns.start, columns.end]),
            Function::Mean { parts } => self.name("mean").sizes(&[parts]),
            Function::BroadcastMul => self.name("spread"),
            Function::GateScore { parts } => self.name("agreement").sizes(&[parts]),
        }
    }

    fn attention(&mut self, &Attention { heads, kv_heads, head_dim, mask, latent_start }: &Attention) -> &mut Self {
        self.sizes(&[heads, kv_heads, head_dim]);
        if mask != Mask::default() {
            self.sizes(&[mask.skipped, mask.window.unwrap_or(0), mask.reach as usize]);
        }
        self.optional("latent", latent_start.map(|start| vec![start as f32]).as_deref())
    }

    fn linear(&mut self, linear: &Linear) -> &mut Self {
        self.matrix(&linear.weight).floats(linear.bias.as_deref().unwrap_or_default())
    }
}
