//! Models with real shapes and random Q4_0 weights, as GGUF files that llama.cpp reads too.

use std::fs::File;
use std::io::{BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dewar_formats::{BlockType, Checkpoint};
use dewar_models::Model;
use fastrand::Rng;

const ALIGNMENT: usize = 32;

#[derive(Clone, Copy)]
pub struct Shape {
    pub name: &'static str,
    pub layers: usize,
    vocab: usize,
    hidden: usize,
    /// Of the feed-forward block, or of one expert.
    inner: usize,
    /// The query heads, the KV heads, and their size.
    attention: [usize; 3],
    hybrid: Option<Hybrid>,
}

/// Qwen3.5's MoE: three layers in four are Gated DeltaNet.
#[derive(Clone, Copy)]
struct Hybrid {
    /// The key heads, the value heads, and their size.
    delta: [usize; 3],
    experts: usize,
    top_k: usize,
}

pub const REAL: [Shape; 2] = [
    Shape {
        name: "llama-7b",
        layers: 32,
        vocab: 32_000,
        hidden: 4096,
        inner: 11_008,
        attention: [32, 32, 128],
        hybrid: None,
    },
    Shape {
        name: "35b-a3b",
        layers: 40,
        vocab: 248_320,
        hidden: 2048,
        inner: 512,
        attention: [16, 2, 256],
        hybrid: Some(Hybrid { delta: [16, 32, 128], experts: 256, top_k: 8 }),
    },
];

/// The same kinds, small enough for a software renderer.
pub const TOY: [Shape; 2] = [
    Shape { name: "toy-llama", layers: 2, vocab: 512, hidden: 128, inner: 256, attention: [2, 2, 64], hybrid: None },
    Shape {
        name: "toy-hybrid",
        layers: 4,
        vocab: 512,
        hidden: 64,
        inner: 64,
        attention: [2, 1, 64],
        hybrid: Some(Hybrid { delta: [1, 2, 32], experts: 8, top_k: 2 }),
    },
];

enum Contents {
    /// Q4_0 of this deviation.
    Blocks(f32),
    /// Floats of this deviation.
    Floats(f32),
    Constant(f32),
}

struct Tensor {
    name: String,
    /// The columns come first.
    dims: Vec<usize>,
    contents: Contents,
}

impl Tensor {
    fn size(&self) -> usize {
        let count: usize = self.dims.iter().product();
        if let Contents::Blocks(_) = self.contents { count / 32 * BlockType::Q4_0.size() } else { 4 * count }
    }

    fn bytes(&self, rng: &mut Rng) -> Vec<u8> {
        let mut bytes = vec![0; self.size()];
        match self.contents {
            Contents::Blocks(deviation) => dewar_runtime::fill_random_q4_0(&mut bytes, deviation, rng),
            Contents::Floats(deviation) => {
                bytes.as_chunks_mut().0.fill_with(|| ((rng.f32() - 0.5) * 12f32.sqrt() * deviation).to_le_bytes());
            }
            Contents::Constant(value) => bytes.as_chunks_mut().0.fill(value.to_le_bytes()),
        }
        bytes
    }
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn words(words: &[usize]) -> Vec<u8> {
    words.iter().flat_map(|&word| (word as u32).to_le_bytes()).collect()
}

impl Shape {
    /// The layers after which their kinds repeat.
    fn period(self) -> usize {
        if self.hybrid.is_some() { 4 } else { 2 }
    }

    /// The query heads that share a KV head.
    pub fn group(self) -> usize {
        self.attention[0] / self.attention[1]
    }

    /// One period of the layers, with a small vocabulary. At the real shapes that still overflows a GPU's caches.
    pub fn sample(self) -> Self {
        Self { layers: self.period(), vocab: self.vocab.min(8192), ..self }
    }

    pub fn with_layers(self, layers: usize) -> Self {
        Self { layers, ..self }
    }

    /// As many of the layers as fit in `bytes`, and at least a period.
    pub fn within(self, bytes: usize) -> Self {
        let with = |periods: usize| self.with_layers(periods * self.period());
        let fits = |shape: &Self| shape.tensors().iter().map(Tensor::size).sum::<usize>() <= bytes;
        (1..=self.layers / self.period()).rev().map(with).find(fits).unwrap_or(with(1))
    }

    /// Each key, and its type and value as GGUF stores them.
    fn metadata(self) -> Vec<(String, Vec<u8>)> {
        let architecture = if self.hybrid.is_some() { "qwen35moe" } else { "llama" };
        let number = |value: usize| words(&[4, value]);
        let float = |value: f32| words(&[6, value.to_bits() as usize]);
        let [heads, kv_heads, head_dim] = self.attention;
        let mut own = vec![
            ("block_count", number(self.layers)),
            ("vocab_size", number(self.vocab)),
            ("context_length", number(1 << 16)),
            ("embedding_length", number(self.hidden)),
            ("attention.head_count", number(heads)),
            ("attention.head_count_kv", number(kv_heads)),
            ("attention.key_length", number(head_dim)),
            ("attention.value_length", number(head_dim)),
            ("attention.layer_norm_rms_epsilon", float(1e-6)),
            ("rope.freq_base", float(1e6)),
        ];
        match self.hybrid {
            None => {
                own.extend([("feed_forward_length", number(self.inner)), ("rope.dimension_count", number(head_dim))])
            }
            Some(Hybrid { delta: [key_heads, value_heads, dim], experts, top_k }) => {
                let pairs = head_dim / 8;
                let sections = [pairs.div_ceil(3), (pairs + 1) / 3, pairs / 3, 0];
                own.extend([
                    ("rope.dimension_count", number(2 * pairs)),
                    ("rope.dimension_sections", [words(&[9, 5, sections.len(), 0]), words(&sections)].concat()),
                    ("full_attention_interval", number(self.period())),
                    ("ssm.conv_kernel", number(4)),
                    ("ssm.state_size", number(dim)),
                    ("ssm.group_count", number(key_heads)),
                    ("ssm.time_step_rank", number(value_heads)),
                    ("ssm.inner_size", number(value_heads * dim)),
                    ("expert_count", number(experts)),
                    ("expert_used_count", number(top_k)),
                    ("expert_feed_forward_length", number(self.inner)),
                    ("expert_shared_feed_forward_length", number(self.inner)),
                ]);
            }
        }
        let general = [("general.architecture", architecture), ("tokenizer.ggml.model", "none")];
        let general = general.map(|(key, value)| (key.to_owned(), [words(&[8]), text(value)].concat()));
        general
            .into_iter()
            .chain(own.into_iter().map(|(key, value)| (format!("{architecture}.{key}"), value)))
            .collect()
    }

    fn layer(self, index: usize) -> Vec<(&'static str, Vec<usize>, Contents)> {
        let Self { hidden, inner, attention: [heads, kv_heads, head_dim], .. } = self;
        let matrix = |name, dims: &[usize]| (name, dims.to_vec(), Contents::Blocks((dims[0] as f32).sqrt().recip()));
        let floats = |name, dims: &[usize]| (name, dims.to_vec(), Contents::Floats((dims[0] as f32).sqrt().recip()));
        let constant = |name, len: usize, value| (name, vec![len], Contents::Constant(value));
        let attention = |query_width: usize| {
            [
                matrix("attn_q.weight", &[hidden, query_width]),
                matrix("attn_k.weight", &[hidden, kv_heads * head_dim]),
                matrix("attn_v.weight", &[hidden, kv_heads * head_dim]),
                matrix("attn_output.weight", &[heads * head_dim, hidden]),
            ]
        };
        let mut tensors = vec![constant("attn_norm.weight", hidden, 1.0)];
        let Some(Hybrid { delta: [key_heads, value_heads, dim], experts, .. }) = self.hybrid else {
            tensors.extend(attention(heads * head_dim));
            tensors.extend([
                constant("ffn_norm.weight", hidden, 1.0),
                matrix("ffn_gate.weight", &[hidden, inner]),
                matrix("ffn_up.weight", &[hidden, inner]),
                matrix("ffn_down.weight", &[inner, hidden]),
            ]);
            return tensors;
        };
        if (index + 1).is_multiple_of(self.period()) {
            // The queries come with their output gate.
            tensors.extend(attention(2 * heads * head_dim));
            tensors.extend(["attn_q_norm.weight", "attn_k_norm.weight"].map(|name| constant(name, head_dim, 1.0)));
        } else {
            let channels = (2 * key_heads + value_heads) * dim;
            tensors.extend([
                matrix("attn_qkv.weight", &[hidden, channels]),
                matrix("attn_gate.weight", &[hidden, value_heads * dim]),
                matrix("ssm_alpha.weight", &[hidden, value_heads]),
                matrix("ssm_beta.weight", &[hidden, value_heads]),
                floats("ssm_conv1d.weight", &[4, channels]),
                constant("ssm_a", value_heads, -0.3),
                constant("ssm_dt.bias", value_heads, -1.0),
                constant("ssm_norm.weight", dim, 1.0),
                matrix("ssm_out.weight", &[value_heads * dim, hidden]),
            ]);
        }
        tensors.extend([
            constant("post_attention_norm.weight", hidden, 1.0),
            floats("ffn_gate_inp.weight", &[hidden, experts]),
            floats("ffn_gate_inp_shexp.weight", &[hidden, 1]),
            matrix("ffn_gate_exps.weight", &[hidden, inner, experts]),
            matrix("ffn_up_exps.weight", &[hidden, inner, experts]),
            matrix("ffn_down_exps.weight", &[inner, hidden, experts]),
            matrix("ffn_gate_shexp.weight", &[hidden, inner]),
            matrix("ffn_up_shexp.weight", &[hidden, inner]),
            matrix("ffn_down_shexp.weight", &[inner, hidden]),
        ]);
        tensors
    }

    fn tensors(self) -> Vec<Tensor> {
        let Self { hidden, vocab, .. } = self;
        let ends = [
            // It outweighs what the layers add to every token alike, which keeps the routing even.
            ("token_embd.weight", vec![hidden, vocab], Contents::Blocks(4.0)),
            ("output_norm.weight", vec![hidden], Contents::Constant(1.0)),
            ("output.weight", vec![hidden, vocab], Contents::Blocks(2.0 / (hidden as f32).sqrt())),
        ];
        let layer = |index| {
            let named = move |(name, dims, contents)| Tensor { name: format!("blk.{index}.{name}"), dims, contents };
            self.layer(index).into_iter().map(named)
        };
        let ends = ends.into_iter().map(|(name, dims, contents)| Tensor { name: name.into(), dims, contents });
        ends.chain((0..self.layers).flat_map(layer)).collect()
    }

    fn write(self, path: &Path, has_weights: bool) -> std::io::Result<()> {
        let (tensors, metadata) = (self.tensors(), self.metadata());
        let long = |number: usize| (number as u64).to_le_bytes().to_vec();
        let mut header = [b"GGUF".to_vec(), words(&[3]), long(tensors.len()), long(metadata.len())].concat();
        header.extend(metadata.into_iter().flat_map(|(key, value)| [text(&key), value].concat()));
        let mut offset = 0;
        for tensor @ Tensor { name, dims, contents } in &tensors {
            let (kind, sizes) =
                (2 * usize::from(matches!(contents, Contents::Blocks(_))), dims.iter().flat_map(|&dim| long(dim)));
            header.extend([text(name), words(&[dims.len()]), sizes.collect(), words(&[kind]), long(offset)].concat());
            offset += tensor.size().next_multiple_of(ALIGNMENT);
        }
        let (mut out, mut rng) = (BufWriter::new(File::create(path)?), Rng::with_seed(0));
        let data = tensors.iter().filter(|_| has_weights).map(|tensor| tensor.bytes(&mut rng));
        for part in [header].into_iter().chain(data) {
            out.write_all(&part)?;
            out.write_all(&[0; ALIGNMENT][..part.len().next_multiple_of(ALIGNMENT) - part.len()])?;
        }
        let end = out.stream_position()? + if has_weights { 0 } else { offset as u64 };
        out.into_inner()?.set_len(end)
    }

    fn make(self, folder: &Path, has_weights: bool) -> Result<(Model, PathBuf)> {
        let path = folder.join(format!("{}.gguf", self.name));
        self.write(&path, has_weights).with_context(|| path.display().to_string())?;
        Ok((dewar_models::load(&Checkpoint::open(&path)?, None)?, path))
    }

    /// Writes the model into `folder`, and opens it.
    pub fn model(self, folder: &Path) -> Result<(Model, PathBuf)> {
        self.make(folder, true)
    }

    /// The same as a sparse file, whose weights must not be run.
    pub fn outline(self, folder: &Path) -> Result<Model> {
        Ok(self.make(folder, false)?.0)
    }
}
