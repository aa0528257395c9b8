"""Quantized checkpoints of any size, drawn as bytes and written a piece at a time."""

from __future__ import annotations

import math
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
import numpy as np
import tiny_weights
import to_gguf
import torch
from files import Json, Tensors, read_json, write_json
from gguf_layouts import qwen35
from numpy.typing import NDArray
from safetensors.torch import save_file
from tiny_text import write_tokenizer

# The root mean square of a random block's integers, and where in the block its scale lies.
BLOCKS = {
    "Q4_0": (4.64, 0),
    "Q8_0": (73.9, 0),
    "Q6_K": (1366.0, 208),
    "IQ2_XXS": (53.4, 0),
    "IQ2_XS": (55.9, 0),
    "IQ2_S": (56.4, 0),
    "IQ3_XXS": (142.4, 0),
    "IQ3_S": (140.2, 0),
}
MXFP4_SPREAD = 2.93
MLX_GROUP = 64
SHARD_BYTES = 500_000_000


def write_full_tokenizer(folder: Path, size: int) -> None:
    """The tiny one, filled up with words that can be generated but that no text encodes to."""
    write_tokenizer(folder)
    tokenizer = read_json(folder / "tokenizer.json")
    vocab = tokenizer["model"]["vocab"]
    vocab |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocab |= {f"Ġw{index}": index for index in range(len(vocab), size)}
    write_json(folder / "tokenizer.json", tokenizer)


def outline(config: Json) -> Tensors:
    """The text model's tensors. Those that stay floats are drawn, and the others are only shapes."""
    with torch.device("meta"):
        tensors = {name: tensor for name, tensor in tiny_weights.inventory(config).items() if ".visual." not in name}
    rng = torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if tensor.ndim == 1 or re.search(r"conv1d|gate\.weight", name):
            tensors[name] = tiny_weights.draw(name, tensor.shape, config, rng)
    return tensors


def deviation(role: str, columns: int) -> float:
    """An untied embedding outweighs what the layers add to every token alike, which keeps the routing even."""
    return {"embedding": 4.0, "head": tiny_weights.LOGIT_STD / math.sqrt(columns), "layer": 1 / math.sqrt(columns)}[
        role
    ]


def role_of(name: str, is_tied: bool) -> str:
    if re.search("token_embd|embed_tokens", name):
        return "head" if is_tied else "embedding"
    return "head" if re.match("output|lm_head", name) else "layer"


def random_bytes(count: int, rng: np.random.Generator) -> NDArray[np.uint8]:
    return rng.bit_generator.random_raw(-(-count // 8)).view(np.uint8)[:count]


def random_scales(count: int, size: float, rng: np.random.Generator) -> NDArray[np.float32]:
    """Of both signs, so that the codes' mean cancels."""
    return (rng.choice([-1.2, -1.0, -0.8, 0.8, 1.0, 1.2], count) * size).astype(np.float32)


def random_blocks(
    weights: int, kind: gguf.GGMLQuantizationType, std: float, rng: np.random.Generator
) -> NDArray[np.uint8]:
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random_bytes(weights // block_weights * block_bytes, rng).reshape(-1, block_bytes)
    if kind.name == "MXFP4":
        blocks[:, 0] = 127 + round(math.log2(std / MXFP4_SPREAD))
        return blocks
    spread, at = BLOCKS[kind.name]
    blocks[:, at : at + 2] = random_scales(len(blocks), std / spread, rng).astype(np.float16)[:, None].view(np.uint8)
    return blocks


def write_gguf(config: Json, target: Path, block_type: str) -> None:
    """A Qwen3.5 model. One type throughout, with the output head in Q6_K, as llama-quantize leaves it in Q4_0."""
    text = config["text_config"]
    tensors = dict(qwen35.tensors(text, outline(config)))
    out = gguf.GGUFWriter(target, qwen35.architecture(text))
    out.add_file_type(gguf.LlamaFileType[f"MOSTLY_{block_type}"])
    qwen35.add_settings(out, text, tensors)
    is_tied = config["tie_word_embeddings"]
    finish_gguf(out, tensors, text["vocab_size"], is_tied, lambda _, role: "Q6_K" if role == "head" else block_type)


def finish_gguf(
    out: gguf.GGUFWriter, tensors: Tensors, vocabulary: int, is_tied: bool, block_type: Callable[[str, str], str]
) -> None:
    """A tensor that is only a shape gets random blocks, of the type that its name and its role give."""
    rng = np.random.default_rng(0)
    kinds = {name: gguf.GGMLQuantizationType[block_type(name, role_of(name, is_tied))] for name in tensors}
    out.add_quantization_version(gguf.GGML_QUANT_VERSION)
    with tempfile.TemporaryDirectory() as scratch:
        write_full_tokenizer(Path(scratch), vocabulary)
        to_gguf.add_tokenizer(out, Path(scratch), "qwen35")
    for name, tensor in tensors.items():
        if tensor.is_meta:
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, kinds[name])
            out.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), kinds[name])
        else:
            out.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.nbytes)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    for name, tensor in tensors.items():
        std = deviation(role_of(name, is_tied), tensor.shape[-1])
        out.write_tensor_data(
            random_blocks(tensor.numel(), kinds[name], std, rng) if tensor.is_meta else tensor.numpy()
        )
    out.close()


def mlx_modules(config: Json) -> Iterator[Tensors]:
    rng = np.random.default_rng(0)
    for name, tensor in outline(config).items():
        stored = "language_model." + name.replace("language_model.", "")
        if tensor.is_meta:
            (rows, columns), module = tensor.shape, stored.removesuffix(".weight")
            step = deviation(role_of(name, config["tie_word_embeddings"]), columns) / BLOCKS["Q4_0"][0]
            scales = torch.from_numpy(random_scales(tensor.numel() // MLX_GROUP, step, rng)).reshape(rows, -1)
            yield {
                stored: torch.from_numpy(random_bytes(tensor.numel() // 2, rng).view(np.uint32)).reshape(rows, -1),
                f"{module}.scales": scales.bfloat16(),
                f"{module}.biases": (-7.5 * scales).bfloat16(),
            }
        elif "conv1d" in name:
            yield {stored: tensor.reshape(len(tensor), -1, 1).bfloat16()}
        else:
            is_zero_centred = "norm" in name and "linear_attn" not in name
            yield {stored: tensor if name.endswith("A_log") else (tensor + is_zero_centred).bfloat16()}


def mlx_shards(config: Json) -> Iterator[Tensors]:
    shard: Tensors = {}
    for module in mlx_modules(config):
        if sum(tensor.nbytes for tensor in shard.values()) > SHARD_BYTES:
            yield shard
            shard = {}
        shard |= module
    yield shard


def write_mlx(config: Json, folder: Path) -> None:
    """A dense model in 4 bits, laid out as mlx-lm would."""
    folder.mkdir(parents=True, exist_ok=True)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(mlx_shards(config), start=1):
        file = f"model-{number:05}.safetensors"
        save_file(shard, folder / file, metadata={"format": "mlx"})
        weight_map |= dict.fromkeys(shard, file)
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})
    recipe = {"group_size": MLX_GROUP, "bits": 4, "mode": "affine"}
    text_only = {key: value for key, value in config.items() if key != "vision_config"}
    write_json(folder / "config.json", text_only | {"quantization": recipe, "quantization_config": recipe})
    write_full_tokenizer(folder, config["text_config"]["vocab_size"])
