use std::path::{Path, PathBuf};

use dewar_formats::{
    BlockType, Checkpoint, Encoding, Float, HeaderOnlyFile, Matrix, ModelMetadata, Quant, Scheme, read_text,
};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

fn decoded(matrix: &Matrix) -> Vec<f32> {
    let mut weights = vec![0.0; matrix.rows() * matrix.cols()];
    weights.chunks_mut(matrix.cols()).enumerate().for_each(|(row, out)| matrix.decode_row(row, out));
    weights
}

#[test]
fn block_types_decode_as_the_gguf_package_does() {
    let file = Checkpoint::open(&fixture("blocks.gguf")).unwrap();
    for name in BlockType::ALL.map(|(_, kind)| kind.name()) {
        let expected = file.floats(&format!("{name}.decoded"), &[2, 512]).unwrap();
        assert_eq!(decoded(&file.matrix(&name, 2, 512).unwrap()), expected, "{name}");
    }
}

#[test]
fn affine_codes_are_one_little_endian_bit_stream() {
    let mut rng = fastrand::Rng::with_seed(1);
    for bits in [2, 3, 4, 5, 6, 8] {
        let stream: Vec<u8> = (0..2 * 128 * bits / 8).map(|_| rng.u8(..)).collect();
        let (scales, biases) = ([0.5, -2.0, 1.0, -0.25], [1.0, 3.0, -8.0, 0.0]);
        let weight = |index: usize| {
            let bit = |at: usize| u32::from(stream[at / 8] >> (at % 8) & 1);
            let code: u32 = (0..bits).map(|place| bit(index * bits + place) << place).sum();
            scales[index / 64] * code as f32 + biases[index / 64]
        };
        let expected: Vec<f32> = (0..256).map(weight).collect();
        let scheme = Scheme::affine(bits, 64, Float::Bf16);
        let parts = [stream, Float::Bf16.encode(&scales), Float::Bf16.encode(&biases)];
        let matrix = Matrix::from_affine(scheme, 128, parts);
        assert_eq!(decoded(&matrix), expected);
        assert_eq!(decoded(&matrix.select_rows([1, 0])), [&expected[128..], &expected[..128]].concat());
        assert_eq!(decoded(&matrix.split(2)[1]), expected[128..]);
    }
}

#[test]
fn quantizing_on_load_stays_within_half_a_step() {
    let mut rng = fastrand::Rng::with_seed(2);
    let mut weights: Vec<f32> = (0..64 * 32).map(|_| rng.f32() + rng.f32() + rng.f32() - 1.5).collect();
    weights[..32].fill(0.0);
    let matrix = Matrix::from_floats(Float::F32, 64, Float::F32.encode(&weights));
    for (quant, levels) in [(Quant::Bits8, 128.0), (Quant::Bits4, 8.0)] {
        let found = decoded(&matrix.clone().quantized(quant));
        assert_ne!(found, weights);
        for (found, weights) in found.chunks(32).zip(weights.chunks(32)) {
            let step = weights.iter().fold(0.0, |top: f32, weight| top.max(weight.abs())) / levels;
            let squares: f32 = found.iter().zip(weights).map(|(a, b)| (a - b).powi(2)).sum();
            assert!((squares / 32.0).sqrt() <= step / 2.0);
        }
    }
    let ragged = Matrix::from_floats(Float::F32, 16, Float::F32.encode(&weights));
    assert_eq!(ragged.quantized(Quant::Bits4).encoding(), Encoding::Float(Float::F32));
}

#[test]
fn a_gguf_cut_anywhere_says_so() {
    let (whole, folder) = (std::fs::read(fixture("blocks.gguf")).unwrap(), tempfile::tempdir().unwrap());
    let path = folder.path().join("cut.gguf");
    for len in (4..1200).chain([whole.len() / 2, whole.len() - 1]) {
        std::fs::write(&path, &whole[..len]).unwrap();
        let message = Checkpoint::open(&path).err().unwrap().to_string();
        assert!(message.contains("cut.gguf: the file is cut short"), "{len}: {message}");
    }
}

#[test]
fn text_reads_the_same_however_it_was_saved() {
    let (text, folder) = ("{\"name\": \"灯台 🦀\"}", tempfile::tempdir().unwrap());
    let marked = format!("\u{FEFF}{text}");
    let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect::<Vec<u8>>();
    let path = folder.path().join("config.json");
    for bytes in [text.into(), marked.clone().into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        std::fs::write(&path, bytes).unwrap();
        assert_eq!(read_text(&path).unwrap(), text);
    }
    std::fs::write(&path, b"caf\xE9").unwrap();
    assert!(read_text(&path).unwrap_err().to_string().contains("not UTF-8"));
}

#[test]
fn exl3_decodes_as_a_second_decoder_does() {
    let file = Checkpoint::tensors_from_headers(&fixture("exl3.safetensors"), &[]).unwrap();
    let modules: Vec<_> = file.names().filter_map(|name| name.strip_suffix(".trellis")).collect();
    assert!(modules.len() >= 10);
    for module in modules {
        let (matrix, expected) =
            (file.matrix(module, 128, 256).unwrap(), file.floats(&format!("{module}.decoded"), &[4, 256]).unwrap());
        let largest = expected.iter().fold(0.0, |top: f32, weight| top.max(weight.abs()));
        let reversed = matrix.select_rows([3, 2, 1, 0]).decode_rows(0..4).into_iter().rev().flatten().collect();
        for found in [matrix.decode_rows(0..4).concat(), reversed] {
            assert!(
                found.iter().zip(&expected).all(|(found, expected)| (found - expected).abs() < 1e-5 * largest),
                "{module}"
            );
        }
    }
}

#[test]
fn a_header_only_file_needs_the_header_and_no_more() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(fixture("llama/config.json"), folder.path().join("config.json")).unwrap();
    for (source, name, model) in
        [("llama.gguf", "a.gguf", "a.gguf"), ("llama/model.safetensors", "model.safetensors", "")]
    {
        let whole = std::fs::read(fixture(source)).unwrap();
        let header_file = |len: usize| HeaderOnlyFile {
            path: folder.path().join(name),
            size: whole.len() as u64,
            head: whole[..len].into(),
        };
        let enough = (0..whole.len()).step_by(97).find(|&len| header_file(len).holds_header()).unwrap();
        let (header_only, real) = (
            Checkpoint::from_headers(&folder.path().join(model), &[header_file(enough)]).unwrap(),
            Checkpoint::open(&fixture(source.trim_end_matches("/model.safetensors"))).unwrap(),
        );
        assert!(enough.abs_diff(whole.len() - real.stored_bytes()) < 200);
        assert!(
            header_only.stored_bytes() == real.stored_bytes()
                && real.names().all(|name| real.shape(name) == header_only.shape(name))
        );
    }
}

#[test]
fn pythons_infinity_reads_as_null_outside_strings() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("config.json");
    std::fs::write(&path, r#"{"a": "\"Infinity\\", "limit": [-Infinity, 1, Infinity], "b": "Infinity"}"#).unwrap();
    let settings = ModelMetadata::read(&path).unwrap();
    assert_eq!([settings.text("a").unwrap(), settings.text("b").unwrap()], [Some("\"Infinity\\"), Some("Infinity")]);
    assert_eq!(settings.get("limit").unwrap().to_string(), "[null,1,null]");
}
