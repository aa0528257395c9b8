//! The vision encoder of the Qwen3.5 family and of Flash-Next: a ViT with 2D RoPE, and a patch merger.

use dewar_formats::{ModelMetadata, Result};
use dewar_program::{Attention, Filter, Function, ImageConfig, ImageStyle, Op, Positions, Program, Tower, TowerParts};

use super::blocks::{self, Block, layer_norm};
use super::processor;
use super::source::{MOST_PATCHES, TowerKind, TowerSource};
use crate::Weights;
use crate::decoder::Decoder;
use crate::weights::select_outputs;

pub const TOWER: TowerKind =
    TowerKind { projector: "qwen3vl_merger", scopes: &["model.visual", "vision_tower", "visual"], build };

/// The patches along each side of a token.
const MERGE: usize = 2;
const ROPE_BASE: f64 = 10_000.0;
const EPSILON: f32 = 1e-6;

fn build(source: &TowerSource) -> Result<Tower> {
    let TowerSource { tower, settings, processor, .. } = source;
    let size = |key| settings.required(key, ModelMetadata::dimension);
    let (width, heads, patch) = (size("hidden_size")?, size("num_heads")?, size("patch_size")?);
    let (entries, deepstack) = (size("num_position_embeddings")?, settings.numbers("deepstack_visual_indexes")?);
    let rope_theta = settings.section("rope_parameters")?.map_or(Ok(None), |rope| rope.number("rope_theta"))?;
    source.check([
        (settings.dimension("in_channels")?.is_some_and(|channels| channels != 3), "in_channels"),
        (rope_theta.is_some_and(|base| base != ROPE_BASE), "rope_parameters"),
        (size("spatial_merge_size")? != MERGE, "spatial_merge_size"),
        (!width.is_multiple_of(4 * heads), "num_heads"),
        (entries.isqrt().pow(2) != entries, "num_position_embeddings"),
        (settings.text("hidden_act")?.is_some_and(|name| name != "gelu_pytorch_tanh"), "hidden_act"),
        (settings.positive("layer_norm_eps")?.is_some_and(|found| found as f32 != EPSILON), "layer_norm_epsilon"),
        (deepstack.is_some_and(|indexes| !indexes.is_empty()), "deepstack_visual_indexes"),
    ])?;
    let (outputs, attention) = (source.outputs()?, blocks::attention(heads, heads, width / heads));

    let mut passes = vec![embedding(&tower.at("patch_embed.proj"), width, size("temporal_patch_size")?, patch)?];
    for index in 0..size("depth")? {
        passes.push(block(&tower.at(&format!("blocks.{index}")), attention, size("intermediate_size")?)?);
    }
    passes.push(merger(&tower.at("merger"), width, outputs)?);
    let mut tower = Tower::new(TowerParts {
        passes,
        attention,
        image_config: image_config(source, patch)?,
        style: ImageStyle::Mrope,
        patch,
        positions: Positions::Square(tower.exact().table("pos_embed", entries, width)?),
        pixel_mean_std: processor::pixel_mean_std(processor, [0.5; 2])?,
    });
    let rope = Decoder::new(source.config, &Weights::new(source.model, None))?.rope;
    tower.mrope_axes = rope.map(|rope| rope.axes).unwrap_or_default();
    Ok(tower)
}

/// Missing keys get Qwen3.5's published values.
fn image_config(TowerSource { processor, most_pixels, .. }: &TowerSource, patch: usize) -> Result<ImageConfig> {
    let pixels = |key, edge| -> Result<_> {
        Ok(processor.positive(key)?.map(|pixels| pixels as usize).or(processor::edge(processor, "size", edge)?))
    };
    let (least, most) = (pixels("min_pixels", "shortest_edge")?, pixels("max_pixels", "longest_edge")?);
    let own = ImageConfig::nearest(MERGE * patch, least.unwrap_or(1 << 16), most.unwrap_or(usize::MAX));
    let limit = most_pixels.unwrap_or(ImageConfig::USUAL_PIXELS).min(MOST_PATCHES * patch * patch);
    Ok(ImageConfig { filter: processor::filter(processor, Filter::Bicubic)?, ..own.within(limit) })
}

/// The patch embedding. A still image is repeated in every frame, so the Conv3d's weights are summed over time.
fn embedding(projection: &Weights, width: usize, frames: usize, patch: usize) -> Result<Program> {
    let (area, is_mlx) = (patch * patch, matches!(projection.shape("weight"), Some([_, _, _, _, 3])));
    let stored = if projection.is_gguf() {
        // Each frame has a tensor of its own.
        let [first, second] = ["weight", "weight.1"].map(|name| projection.floats(name, &[width, 3, patch, patch]));
        first?.chunks(area).zip(second?.chunks(area)).flat_map(|(first, second)| [first, second].concat()).collect()
    } else if is_mlx {
        projection.floats("weight", &[width, frames, patch, patch, 3])?
    } else {
        projection.floats("weight", &[width, 3, frames, patch, patch])?
    };
    let mut summed = vec![0.0; width * area * 3];
    for (stored, summed) in stored.chunks(3 * frames * area).zip(summed.chunks_mut(3 * area)) {
        for (index, weight) in stored.iter().enumerate() {
            summed[if is_mlx { index % (3 * area) } else { index % area * 3 + index / (frames * area) }] += weight;
        }
    }
    Ok(blocks::patch_embedding(&summed, width, Some(projection.floats("bias", &[width])?)))
}

fn block(block: &Weights, attention: Attention, inner: usize) -> Result<Program> {
    let width = attention.heads * attention.head_dim;
    let fused = block.linear("attn.qkv", 3 * width, width)?;
    let block = Block {
        norms: ["norm1", "norm2"].map(|norm| block.at(norm)),
        epsilon: EPSILON,
        attention,
        rope: Some(blocks::axial_rope(attention.head_dim, ROPE_BASE, [1, 2])),
        projections: [0, width, 2 * width].map(|first| select_outputs(&fused, first..first + width)),
        output: block.linear("attn.proj", width, width)?,
        mlp: [block.linear("mlp.linear_fc1", inner, width)?, block.linear("mlp.linear_fc2", width, inner)?],
    };
    block.build()
}

fn merger(merger: &Weights, width: usize, outputs: usize) -> Result<Program> {
    let (whole, mut pass) = (MERGE * MERGE * width, Program::default());
    let input = pass.push(Op::InputEmbeddings(whole));
    let normed = |first: usize| {
        let patch = pass.push(Op::Apply(vec![input], Function::Columns(first..first + width)));
        layer_norm(&mut pass, patch, &merger.at("norm"), EPSILON)
    };
    let patches = (0..whole).step_by(width).map(normed).collect::<Result<_>>()?;
    let joined = pass.push(Op::Join(patches));
    let mlp = [merger.linear("linear_fc1", whole, whole)?, merger.linear("linear_fc2", outputs, whole)?];
    blocks::mlp(&mut pass, joined, mlp, Function::Gelu);
    Ok(pass)
}
