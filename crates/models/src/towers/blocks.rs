//! The parts that vision transformers (ViT) share.

use dewar_formats::{Float, Matrix, Result};
use dewar_program::{Attention, Function, Linear, Mask, Norm, Op, Program, Reach, Rope, Value};

use crate::Weights;

/// Every patch sees all of them.
pub fn attention(heads: usize, kv_heads: usize, head_dim: usize) -> Attention {
    Attention::new(heads, kv_heads, head_dim).masked(Mask { reach: Reach::Segment, ..Mask::default() })
}

/// 2D RoPE: half of the pairs turn with a patch's place on the first of `axes`, and half on the second.
pub fn axial_rope(head_dim: usize, base: f64, axes: [usize; 2]) -> Rope {
    let quarter = head_dim / 4;
    let frequency = |pair: usize| libm::pow(base, -((pair % quarter) as f64) / quarter as f64) as f32;
    let (frequencies, axes) = (0..2 * quarter).map(|pair| (frequency(pair), axes[pair / quarter])).unzip();
    Rope { axes, ..Rope::new(head_dim, frequencies) }
}

/// A patch convolution's weights as `[output, pixel, colour]`. Only MLX and Gemma 4's folders store them so.
pub fn patch_weights(convolution: &Weights, width: usize, patch: usize) -> Result<Vec<f32>> {
    let area = patch * patch;
    match convolution.shape("weight") {
        Some([_, _]) => convolution.floats("weight", &[width, 3 * area]),
        Some(&[_, rows, _, 3]) if rows != 3 => convolution.floats("weight", &[width, patch, patch, 3]),
        _ => {
            let stored = convolution.floats("weight", &[width, 3, patch, patch])?;
            let source = |at: usize| at / (3 * area) * 3 * area + at % 3 * area + at / 3 % area;
            Ok((0..stored.len()).map(|at| stored[source(at)]).collect())
        }
    }
}

/// A tower's first pass. `weights` are as `patch_weights` gives them.
pub fn patch_embedding(weights: &[f32], width: usize, bias: Option<Vec<f32>>) -> Program {
    let (inputs, mut pass) = (weights.len() / width, Program::default());
    let weight = Matrix::from_floats(Float::F32, inputs, Float::F32.encode(weights));
    let input = pass.push(Op::InputEmbeddings(inputs + width));
    let [pixels, position] =
        [0..inputs, inputs..inputs + width].map(|part| pass.push(Op::Apply(vec![input], Function::Columns(part))));
    let projected = pass.push(Op::Linear(pixels, Linear { weight, bias }));
    pass.push(Op::Add(projected, position));
    pass
}

/// A pre-norm layer with LayerNorms and a plain MLP.
pub struct Block<'a> {
    pub norms: [Weights<'a>; 2],
    pub epsilon: f32,
    pub attention: Attention,
    pub rope: Option<Rope>,
    /// Of the queries, the keys and the values.
    pub projections: [Linear; 3],
    pub output: Linear,
    pub mlp: [Linear; 2],
}

impl Block<'_> {
    pub fn build(self) -> Result<Program> {
        let mut pass = Program::default();
        let stream = pass.push(Op::InputEmbeddings(self.output.weight.rows()));
        let normed = layer_norm(&mut pass, stream, &self.norms[0], self.epsilon)?;
        let [queries, keys, values] = self.projections.map(|linear| pass.push(Op::Linear(normed, linear)));
        let [queries, keys] =
            [queries, keys].map(|value| self.rope.clone().map_or(value, |rope| pass.push(Op::Rope(value, rope))));
        let attended = pass.push(Op::attention([queries, keys, values], self.attention));
        let update = pass.push(Op::Linear(attended, self.output));
        let stream = pass.push(Op::Add(stream, update));
        let normed = layer_norm(&mut pass, stream, &self.norms[1], self.epsilon)?;
        let update = mlp(&mut pass, normed, self.mlp, Function::TanhGelu);
        pass.push(Op::Add(stream, update));
        Ok(pass)
    }
}

pub fn layer_norm(pass: &mut Program, input: Value, norm: &Weights, epsilon: f32) -> Result<Value> {
    let group = pass.shape(input).width;
    let centred = pass.push(Op::Apply(vec![input], Function::SubtractMean));
    let scaled = pass.push(Op::Norm(centred, Norm { group, weight: norm.floats("weight", &[group])?, epsilon }));
    Ok(pass.push(Op::Apply(vec![scaled], Function::AddBias(norm.floats("bias", &[group])?))))
}

pub fn mlp(pass: &mut Program, input: Value, [widening, narrowing]: [Linear; 2], gelu: Function) -> Value {
    let widened = pass.push(Op::Linear(input, widening));
    let activated = pass.push(Op::Apply(vec![widened], gelu));
    pass.push(Op::Linear(activated, narrowing))
}

/// Ends a projector of Gemma's. Its model multiplies all embeddings by the root of their width, but must not an image's.
pub fn project_for_gemma(pass: &mut Program, normed: Value, weight: Matrix) {
    let unscaling = (weight.rows() as f32).sqrt().recip();
    let projected = pass.push(Op::Linear(normed, Linear { weight, bias: None }));
    pass.push(Op::Apply(vec![projected], Function::Scale(unscaling)));
}
