//! Gemma 4's vision encoder: layers like its text model's, with 2D RoPE, for images of any shape.

use dewar_formats::Result;
use dewar_program::{
    Attention, Filter, Function, Glu, ImageConfig, ImageMarkup, ImageStyle, Linear, Norm, Op, Positions, Program, Rope,
    Sizing, Tower, TowerParts, Value,
};

use super::source::{MOST_PATCHES, TowerKind, TowerSource};
use super::{blocks, processor};
use crate::weights::select_outputs;
use crate::{Config, Weights};

pub const TOWER: TowerKind = TowerKind { projector: "gemma4v", scopes: &["model.vision_tower", "vision_tower"], build };

const MARKUP: ImageMarkup = ImageMarkup {
    around: "",
    opening: &["<|image>"],
    placeholder: "<|image|>",
    closing: "<image|>",
    in_template: Some("<|image|>"),
};

/// Whether an image's tokens see each other both ways, in the text model's sliding layers. GGUF has no key for it, but
/// only the E-series is published without.
pub fn is_bidirectional(config: &Config) -> Result<bool> {
    Ok(match config.gguf {
        Some(_) => config.settings.integer("hidden_size_per_layer_input")?.is_none_or(|width| width == 0),
        None => config.settings.text("use_bidirectional_attention")?.is_some(),
    })
}

struct Encoder {
    width: usize,
    inner: usize,
    attention: Attention,
    rope: Rope,
    epsilon: f32,
    /// Each linear layer's input and output are clamped to stored limits.
    is_clipped: bool,
}

fn build(source: &TowerSource) -> Result<Tower> {
    let (TowerSource { tower, settings, processor, .. }, encoder) = (source, Encoder::new(source)?);
    let (width, patch, merge) =
        (encoder.width, source.size_or("patch_size", 16)?, source.size_or("pooling_kernel_size", 3)?);
    let (table, tokens) =
        ("patch_embedder.position_embedding_table", processor.dimension("max_soft_tokens")?.unwrap_or(280));
    let entries = tower.shape(table).and_then(|shape| shape.get(1).copied()).unwrap_or(1);
    source.check([
        (settings.text("hidden_activation")?.is_some_and(|name| name != "gelu_pytorch_tanh"), "hidden_activation"),
        (processor.dimension("patch_size")?.is_some_and(|own| own != patch), "patch_size"),
        (processor.dimension("pooling_kernel_size")?.is_some_and(|own| own != merge), "pooling_kernel_size"),
        (tokens.saturating_mul(merge * merge) > MOST_PATCHES || tokens * merge > entries, "max_soft_tokens"),
    ])?;

    let weights = blocks::patch_weights(&tower.at("patch_embedder.input_proj"), width, patch)?;
    let mut passes = vec![blocks::patch_embedding(&weights, width, None)];
    for index in 0..source.size_or("num_hidden_layers", 16)? {
        passes.push(encoder.layer(&tower.at(&format!("encoder.layers.{index}")))?);
    }
    passes.push(encoder.projector(source, merge * merge)?);
    let tables = tower.exact().stack(table, 2, entries, width)?;
    let [columns, rows] = [0, 1].map(|axis| tables[axis].slice_rows(0..tokens * merge));
    let own = ImageConfig {
        side: merge * patch,
        most_pixels: tokens * (merge * patch).pow(2),
        sizing: Sizing::Filling,
        filter: processor::filter(processor, Filter::Bicubic)?,
        markup: &MARKUP,
    };
    // The encoder itself maps its input from between zero and one to between minus one and one.
    let centred = |[mean, deviation]: [f32; 2]| [mean + deviation / 2.0, deviation / 2.0];
    Ok(Tower::new(TowerParts {
        passes,
        attention: encoder.attention,
        image_config: own.within(source.most_pixels.unwrap_or(usize::MAX)),
        style: if is_bidirectional(source.config)? { ImageStyle::Bidirectional } else { ImageStyle::Causal },
        patch,
        positions: Positions::Axial { rows, columns },
        pixel_mean_std: processor::pixel_mean_std(processor, [0.0, 1.0])?.map(centred),
    }))
}

impl Encoder {
    fn new(source: &TowerSource) -> Result<Self> {
        let (settings, first) = (&source.settings, source.tower.at("encoder.layers.0.self_attn"));
        let (width, heads) = (source.size_or("hidden_size", 768)?, source.size_or("num_attention_heads", 12)?);
        // An mmproj has no keys for these.
        let [head_dim, kv_heads] = if first.is_gguf() { [width / heads, heads] } else { [64, 12] };
        let (head_dim, kv_heads) =
            (source.size_or("head_dim", head_dim)?, source.size_or("num_key_value_heads", kv_heads)?);
        let is_clipped =
            settings.flag("use_clipped_linears")?.unwrap_or(first.is_gguf() && first.has("q_proj.input_min"));
        let base = settings.section("rope_parameters")?.map_or(Ok(None), |rope| rope.positive("rope_theta"))?;
        source.check([
            (head_dim == 0 || !head_dim.is_multiple_of(4), "head_dim"),
            (!heads.is_multiple_of(kv_heads), "num_key_value_heads"),
        ])?;
        Ok(Self {
            width,
            inner: source.size_or("intermediate_size", 3072)?,
            attention: blocks::attention(heads, kv_heads, head_dim),
            rope: blocks::axial_rope(head_dim, base.unwrap_or(100.0), [2, 1]),
            epsilon: settings.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            is_clipped,
        })
    }

    fn layer(&self, layer: &Weights) -> Result<Program> {
        let (Attention { heads, kv_heads, head_dim, .. }, attn) = (self.attention, layer.at("self_attn"));
        let (width, mut pass) = (self.width, Program::default());
        let stream = pass.push(Op::InputEmbeddings(width));
        let normed = self.norm(&mut pass, stream, layer.floats("input_layernorm.weight", &[width])?);
        // Each half of a stored head has its own pairs. The op wants the first of all pairs, and then the second.
        let quarter = head_dim / 4;
        let stored = |row: usize| row / head_dim * head_dim + [0, 2, 1, 3][row / quarter % 4] * quarter + row % quarter;
        let mut turned = |name: &str, heads: usize, factor: f32| -> Result<Value> {
            let (module, rows) = (attn.at(&format!("{name}_proj")), heads * head_dim);
            let linear = select_outputs(&linear(&module, rows, width)?, (0..rows).map(stored));
            let projected = self.project(&mut pass, normed, &module, linear)?;
            let gains = attn.floats(&format!("{name}_norm.weight"), &[head_dim])?;
            let normed = self.norm(&mut pass, projected, (0..head_dim).map(|at| gains[stored(at)] * factor).collect());
            Ok(pass.push(Op::Rope(normed, self.rope.clone())))
        };
        // Its scores are not scaled, so the op's division is cancelled.
        let (queries, keys) = (turned("q", heads, (head_dim as f32).sqrt())?, turned("k", kv_heads, 1.0)?);
        let values = self.linear(&mut pass, normed, &attn.at("v_proj"), kv_heads * head_dim)?;
        let values = self.norm(&mut pass, values, vec![1.0; head_dim]);
        let attended = pass.push(Op::attention([queries, keys, values], self.attention));
        let update = self.linear(&mut pass, attended, &attn.at("o_proj"), width)?;
        let update = self.norm(&mut pass, update, layer.floats("post_attention_layernorm.weight", &[width])?);
        let stream = pass.push(Op::Add(stream, update));

        let normed = self.norm(&mut pass, stream, layer.floats("pre_feedforward_layernorm.weight", &[width])?);
        let update = self.mlp(&mut pass, normed, &layer.at("mlp"))?;
        let update = self.norm(&mut pass, update, layer.floats("post_feedforward_layernorm.weight", &[width])?);
        pass.push(Op::Add(stream, update));
        Ok(pass)
    }

    fn mlp(&self, pass: &mut Program, input: Value, mlp: &Weights) -> Result<Value> {
        let ([gate, up, down], &Self { width, inner, .. }) =
            (["gate_proj", "up_proj", "down_proj"].map(|it| mlp.at(it)), self);
        if !self.is_clipped {
            let (gate, up, down) =
                (linear(&gate, inner, width)?, linear(&up, inner, width)?, linear(&down, width, inner)?);
            return Ok(pass.push(Op::GatedMlp { input, gate, up, down, glu: Glu::TanhGelu }));
        }
        let (gates, ups) = (self.linear(pass, input, &gate, inner)?, self.linear(pass, input, &up, inner)?);
        let gates = pass.push(Op::Apply(vec![gates], Function::TanhGelu));
        let gated = pass.push(Op::Apply(vec![ups, gates], Function::Multiply));
        self.linear(pass, gated, &down, width)
    }

    /// Each token is the mean of its `count` patches.
    fn projector(&self, source: &TowerSource, count: usize) -> Result<Program> {
        let (tower, width, mut pass) = (&source.tower, self.width, Program::default());
        let patches = pass.push(Op::InputEmbeddings(count * width));
        let pooled = pass.push(Op::Apply(vec![patches], Function::Mean { parts: count }));
        let mut pooled = pass.push(Op::Apply(vec![pooled], Function::Scale((width as f32).sqrt())));
        if source.settings.flag("standardize")?.unwrap_or(tower.is_gguf() && tower.has("std_bias")) {
            let shifts = tower.floats("std_bias", &[width])?.iter().map(|bias| -bias).collect();
            let shifted = pass.push(Op::Apply(vec![pooled], Function::AddBias(shifts)));
            // A row of constants is made as zeros with a bias.
            let zeros = pass.push(Op::Apply(vec![pooled], Function::Scale(0.0)));
            let scales = pass.push(Op::Apply(vec![zeros], Function::AddBias(tower.floats("std_scale", &[width])?)));
            pooled = pass.push(Op::Apply(vec![shifted, scales], Function::Multiply));
        }
        let normed = self.norm(&mut pass, pooled, vec![1.0; width]);
        let projection = source.outer("embed_vision").matrix("embedding_projection", source.outputs()?, width)?;
        blocks::project_for_gemma(&mut pass, normed, projection);
        Ok(pass)
    }

    fn norm(&self, pass: &mut Program, input: Value, weight: Vec<f32>) -> Value {
        pass.push(Op::Norm(input, Norm { group: weight.len(), weight, epsilon: self.epsilon }))
    }

    fn linear(&self, pass: &mut Program, input: Value, module: &Weights, outputs: usize) -> Result<Value> {
        let linear = linear(module, outputs, pass.shape(input).width)?;
        self.project(pass, input, module, linear)
    }

    fn project(&self, pass: &mut Program, input: Value, module: &Weights, linear: Linear) -> Result<Value> {
        let input = self.clipped(pass, input, module, "input")?;
        let output = pass.push(Op::Linear(input, linear));
        self.clipped(pass, output, module, "output")
    }

    fn clipped(&self, pass: &mut Program, value: Value, module: &Weights, side: &str) -> Result<Value> {
        if !self.is_clipped {
            return Ok(value);
        }
        let limit = |end: &str| module.floats(&format!("{side}_{end}"), &[1]).map(|stored| stored[0]);
        // A GPU may assume infinities away.
        let limits @ [least, most] = [limit("min")?, limit("max")?].map(|limit| limit.clamp(f32::MIN, f32::MAX));
        match least <= most {
            true => Ok(pass.push(Op::Apply(vec![value], Function::Clamp(limits)))),
            false => Err(module.error(&format!("{side}_min"), format!("is {least}, and its most is {most}"))),
        }
    }
}

/// Folders have the weights one level below their limits.
fn linear(module: &Weights, rows: usize, cols: usize) -> Result<Linear> {
    Ok(Linear { weight: module.matrix(if module.is_gguf() { "weight" } else { "linear" }, rows, cols)?, bias: None })
}
