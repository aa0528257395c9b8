"""GGUF files as llama.cpp's tools write them, against the same files as llama.cpp expands them to F32."""

from pydoc_data.topics import topics

import gguf
import numpy as np
import pytest
from conftest import generated, llama_cpp, run, serve, tool

TEXT = topics["execmodel"]
# What llama-quantize is asked for, and the type of block that this must put in the file.
# Of SmolLM2's matrices only `ffn_down` takes blocks of 256, and the mixes give it more bits than their names say.
SMOL_TYPES = {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "IQ4_NL": "IQ4_NL", "IQ4_XS": "IQ4_XS"}
TINY_TYPES = {
    "Q2_K": "Q2_K",
    "Q3_K_M": "Q3_K",
    "IQ1_S": "IQ1_S",
    "IQ1_M": "IQ1_M",
    "IQ2_XXS": "IQ2_XXS",
    "IQ2_XS": "IQ2_XS",
    "IQ2_M": "IQ2_S",
    "IQ3_XXS": "IQ3_XXS",
    "IQ3_S": "IQ3_S",
}


@pytest.fixture(scope="module")
def tiny_llama():
    """A model whose widths are all multiples of 256, unlike SmolLM2's, and an importance matrix for it."""

    def write(folder):
        # Slow to import, so not while tests are collected.
        import tiny_configs
        import tiny_weights

        model, text, importance = folder / "llama.gguf", folder / "text.txt", folder / "imatrix.gguf"
        config = tiny_configs.LLAMA | {"intermediate_size": 512, "num_hidden_layers": 2}
        tiny_weights.write_checkpoint(folder / "llama", config, seed=0)
        tool("to_gguf.py", folder / "llama", model, "--pre", "qwen35")
        text.write_text(TEXT, encoding="utf-8")
        run(llama_cpp("llama-imatrix"), "-m", model, "-f", text, "-o", importance, "-c", 512, "--chunks", 2, "-t", 2)

    folder = generated("tiny-llama", write)
    return folder / "llama.gguf", folder / "imatrix.gguf"


def quantize(source, kind, block_type, folder, *flags):
    """The quantized file, and its expansion."""
    quantized, expanded = folder / f"{kind}.gguf", folder / "F32.gguf"
    run(llama_cpp("llama-quantize"), *flags, source, quantized, kind, 2)
    assert block_type in {tensor.tensor_type.name for tensor in gguf.GGUFReader(quantized).tensors}
    run(llama_cpp("llama-quantize"), "--allow-requantize", quantized, expanded, "F32", 2)
    return quantized, expanded


def logprobs(model, device):
    with serve(model, "--device", device) as server:
        prompt = server.post("/tokenize", content=TEXT)["tokens"][:96]
        reply = server.post("/v1/completions", prompt=prompt, max_tokens=1, temperature=0, echo=True, logprobs=1)
    return np.array(reply["choices"][0]["logprobs"]["token_logprobs"][1 : len(prompt)])


def assert_cpu_is_close(quantized, wanted):
    errors = np.abs(logprobs(quantized, "cpu") - wanted)
    print(f"{quantized.stem}: cpu's median error is {np.median(errors):.1e}, and its largest {errors.max():.1e}")
    assert np.median(errors) < 0.1
    assert errors.max() < 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", SMOL_TYPES)
def test_smol_in_low_bit_types(smol, kind, tmp_path):
    quantized, expanded = quantize(smol["BF16"], kind, SMOL_TYPES[kind], tmp_path)
    wanted = logprobs(expanded, "reference")
    expanded.unlink()
    assert_cpu_is_close(quantized, wanted)


@pytest.mark.parametrize("kind", TINY_TYPES)
def test_types_that_need_rows_of_256(tiny_llama, kind, tmp_path):
    model, importance = tiny_llama
    quantized, expanded = quantize(model, kind, TINY_TYPES[kind], tmp_path, "--imatrix", importance)
    wanted = logprobs(expanded, "reference")
    assert np.abs(logprobs(quantized, "reference") - wanted).max() < 2e-3
    assert_cpu_is_close(quantized, wanted)


@pytest.mark.parametrize("flags", [[], ["--no-tensor-first-split"]], ids=["even", "settings_alone_first"])
def test_a_split_file_gives_the_same_bits_as_the_whole(smol, flags, tmp_path):
    run(llama_cpp("llama-gguf-split"), "--split-max-tensors", 100, *flags, smol["BF16"], tmp_path / "smol")
    parts = sorted(tmp_path.glob("smol-*-of-*.gguf"))
    assert len(parts) >= 3
    assert logprobs(parts[0], "cpu").tolist() == logprobs(smol["BF16"], "cpu").tolist()
