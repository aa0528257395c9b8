//! SigLIP, a plain ViT for square images of one size, with the projector of Gemma 3 or that of SmolVLM.

use dewar_formats::Result;
use dewar_program::{
    Attention, Filter, Function, ImageConfig, ImageMarkup, ImageStyle, Norm, Op, Positions, Program, Sizing, Tower,
    TowerParts,
};

use super::blocks::{self, Block, layer_norm};
use super::processor;
use super::source::{MOST_PATCHES, TowerKind, TowerSource};
use crate::Weights;

pub const GEMMA3: TowerKind = TowerKind {
    projector: "gemma3",
    scopes: &["model.vision_tower.vision_model", "vision_tower.vision_model", "model.vision_tower", "vision_tower"],
    build: gemma3,
};
pub const SMOLVLM: TowerKind =
    TowerKind { projector: "idefics3", scopes: &["model.vision_model", "vision_model"], build: smolvlm };

const GEMMA3_MARKUP: ImageMarkup = ImageMarkup {
    around: "\n\n",
    opening: &["<start_of_image>"],
    placeholder: "<image_soft_token>",
    closing: "<end_of_image>",
    in_template: Some("<start_of_image>"),
};
pub const SMOLVLM_MARKUP: ImageMarkup = ImageMarkup {
    around: "",
    opening: &["<fake_token_around_image>", "<global-img>"],
    placeholder: "<image>",
    closing: "<fake_token_around_image>",
    in_template: Some("<image>"),
};
/// SmolVLM's vocabulary names this many rows and columns of tiles.
const MOST_TILES: usize = 6;

#[derive(Clone, Copy)]
struct Siglip {
    width: usize,
    attention: Attention,
    patch: usize,
    /// The patches along an image's side.
    side: usize,
    epsilon: f32,
}

impl Siglip {
    /// `defaults` are the width, the heads and the patch size.
    fn new(source: &TowerSource, defaults: [usize; 3]) -> Result<Self> {
        let (settings, width) = (&source.settings, source.size_or("hidden_size", defaults[0])?);
        let (heads, patch) =
            (source.size_or("num_attention_heads", defaults[1])?, source.size_or("patch_size", defaults[2])?);
        let pixels = source.size_or("image_size", 224)?;
        let side = pixels / patch;
        source.check([
            (settings.dimension("num_channels")?.is_some_and(|channels| channels != 3), "num_channels"),
            (!width.is_multiple_of(heads), "num_attention_heads"),
            (!(1..=MOST_PATCHES.isqrt()).contains(&side) || side * patch != pixels, "image_size"),
            (settings.text("hidden_act")?.is_some_and(|name| name != "gelu_pytorch_tanh"), "hidden_act"),
        ])?;
        let epsilon = settings.positive("layer_norm_eps")?.unwrap_or(1e-6) as f32;
        Ok(Self { width, attention: blocks::attention(heads, heads, width / heads), patch, side, epsilon })
    }

    fn tower(
        self,
        source: &TowerSource,
        projector: Program,
        image_config: ImageConfig,
        style: ImageStyle,
    ) -> Result<Tower> {
        let (Self { width, attention, patch, side, epsilon }, tower) = (self, &source.tower);
        let convolution = tower.at("embeddings.patch_embedding");
        let bias = Some(convolution.floats("bias", &[width])?);
        let mut passes =
            vec![blocks::patch_embedding(&blocks::patch_weights(&convolution, width, patch)?, width, bias)];
        for index in 0..source.size_or("num_hidden_layers", 12)? {
            let layer = tower.at(&format!("encoder.layers.{index}"));
            passes.push(self.block(&layer, source.size_or("intermediate_size", 3072)?)?);
        }
        let last = passes.last_mut().expect("there is an embedding");
        layer_norm(last, last.output(), &tower.at("post_layernorm"), epsilon)?;
        passes.push(projector);
        // SigLIP's own pooling head has no part in it.
        tower.skip("head");
        let positions = Positions::Square(tower.exact().table("embeddings.position_embedding", side * side, width)?);
        let pixel_mean_std = processor::pixel_mean_std(&source.processor, [0.5; 2])?;
        Ok(Tower::new(TowerParts { passes, attention, image_config, style, patch, positions, pixel_mean_std }))
    }

    fn block(self, layer: &Weights, inner: usize) -> Result<Program> {
        let Self { width, attention, epsilon, .. } = self;
        let projection = |name: &str| layer.linear(&format!("self_attn.{name}"), width, width);
        // Early mmproj files have the MLP's two names the wrong way round.
        let is_swapped = layer.is_gguf() && inner != width && layer.shape("mlp.fc2.weight") == Some(&[inner, width]);
        let [first, second] = if is_swapped { ["mlp.fc2", "mlp.fc1"] } else { ["mlp.fc1", "mlp.fc2"] };
        let block = Block {
            norms: ["layer_norm1", "layer_norm2"].map(|norm| layer.at(norm)),
            epsilon,
            attention,
            rope: None,
            projections: [projection("q_proj")?, projection("k_proj")?, projection("v_proj")?],
            output: projection("out_proj")?,
            mlp: [layer.linear(first, inner, width)?, layer.linear(second, width, inner)?],
        };
        block.build()
    }
}

/// Each token is the mean of its patches.
fn gemma3(source: &TowerSource) -> Result<Tower> {
    let (siglip, is_gguf) = (Siglip::new(source, [768, 12, 16])?, source.root.is_gguf());
    let Siglip { width, patch, side, epsilon, .. } = siglip;
    let tokens = source.model.settings().dimension("mm_tokens_per_image")?.unwrap_or(256);
    let merge = if is_gguf { source.size_or("scale_factor", 4)? } else { side / tokens.isqrt() };
    let is_resized_to = |key| Ok(processor::edge(&source.processor, "size", key)?.is_none_or(|it| it == side * patch));
    source.check([
        (!side.is_multiple_of(merge) || !is_gguf && (side / merge).pow(2) != tokens, "mm_tokens_per_image"),
        (!is_resized_to("height")? || !is_resized_to("width")?, "size"),
    ])?;

    let (projector, mut pass) = (source.outer("multi_modal_projector"), Program::default());
    let patches = pass.push(Op::InputEmbeddings(merge * merge * width));
    let pooled = pass.push(Op::Apply(vec![patches], Function::Mean { parts: merge * merge }));
    let stored = projector.floats("mm_soft_emb_norm.weight", &[width])?;
    let weight = stored.iter().map(|gain| gain + f32::from(!is_gguf)).collect();
    let normed = pass.push(Op::Norm(pooled, Norm { group: width, weight, epsilon }));
    let projection = projector.exact().matrix("mm_input_projection_weight", width, source.outputs()?)?;
    blocks::project_for_gemma(&mut pass, normed, projection.transposed());
    let image_config = ImageConfig {
        side: merge * patch,
        most_pixels: (side * patch).pow(2),
        sizing: Sizing::Square,
        filter: processor::filter(&source.processor, Filter::Bilinear)?,
        markup: &GEMMA3_MARKUP,
    };
    siglip.tower(source, pass, image_config, ImageStyle::Bidirectional)
}

/// Each token is a projection of its patches side by side (a pixel shuffle).
fn smolvlm(source: &TowerSource) -> Result<Tower> {
    let (siglip, processor) = (Siglip::new(source, [1152, 16, 32])?, &source.processor);
    let Siglip { width, patch, side, .. } = siglip;
    let outer = if source.root.is_gguf() { &source.settings } else { source.model.settings() };
    let (merge, tile) = (outer.dimension("scale_factor")?.unwrap_or(2), side * patch);
    let longest = processor::edge(processor, "size", "longest_edge")?.unwrap_or(4 * tile);
    source.check([
        (!side.is_multiple_of(merge), "scale_factor"),
        (processor::edge(processor, "max_image_size", "longest_edge")?.is_some_and(|it| it != tile), "max_image_size"),
        (!(1..=MOST_TILES * tile).contains(&longest), "size"),
    ])?;

    let (whole, mut pass) = (merge * merge * width, Program::default());
    let patches = pass.push(Op::InputEmbeddings(whole));
    let projection = source.outer("connector").linear("modality_projection.proj", source.outputs()?, whole)?;
    pass.push(Op::Linear(patches, projection));
    let own = ImageConfig {
        side: merge * patch,
        most_pixels: longest * longest,
        sizing: Sizing::Tiles { tokens: side / merge, is_cut: processor.flag("do_image_splitting")? != Some(false) },
        filter: processor::filter(processor, Filter::Lanczos)?,
        markup: &SMOLVLM_MARKUP,
    };
    siglip.tower(source, pass, own.within(source.most_pixels.unwrap_or(usize::MAX)), ImageStyle::Causal)
}
