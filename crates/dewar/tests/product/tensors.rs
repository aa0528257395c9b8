//! Rewrites a fixture's safetensors files.

use std::path::Path;

use dewar_formats::Float;
use safetensors::tensor::{Dtype, SafeTensors, TensorView};

pub type Tensor = (String, Dtype, Vec<usize>, Vec<u8>);

/// Takes all tensors out of a folder.
pub fn take_tensors(folder: &Path) -> Vec<Tensor> {
    let mut tensors = Vec::new();
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.extension().unwrap() == "safetensors" {
            let bytes = std::fs::read(&path).unwrap();
            let file = SafeTensors::deserialize(&bytes).unwrap();
            tensors.extend(file.iter().map(|(name, t)| (name.into(), t.dtype(), t.shape().into(), t.data().into())));
            std::fs::remove_file(path).unwrap();
        }
    }
    tensors
}

pub fn save(file: &Path, tensors: &[Tensor]) {
    let views =
        tensors.iter().map(|(name, dtype, shape, data)| (name, TensorView::new(*dtype, shape.clone(), data).unwrap()));
    safetensors::serialize_to_file(views, None, file).unwrap();
}

pub fn add_to(tensor: &mut Tensor, offset: f32) {
    let mut values = vec![0.0; tensor.3.len() / 2];
    Float::Bf16.decode(&tensor.3, &mut values);
    tensor.3 = Float::Bf16.encode(&values.iter().map(|value| value + offset).collect::<Vec<_>>());
}
