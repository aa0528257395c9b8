"""Writes a tiny checkpoint with seeded random weights, as published or as an MLX pack."""

from __future__ import annotations

import contextlib
import copy
import io
import math
import re
import tempfile
from pathlib import Path
from typing import Any

import heads
import mlx.core as mx
import mlx.nn as mlx_nn
import mlx_lm
import torch
import transformers
from files import Json, Tensors, write_json
from mlx.utils import tree_flatten
from mlx_vlm.speculative.drafters.qwen3_5_mtp.config import Qwen3_5MTPConfig
from mlx_vlm.speculative.drafters.qwen3_5_mtp.qwen3_5_mtp import Qwen3_5MTPDraftModel
from safetensors.torch import save_file
from tiny_configs import Pack, preprocessor
from tiny_text import write_tokenizer

LOGIT_STD = 3.0
PACK_MTP_PREFIX = "language_model.mtp."


FLOAT32_SUFFIXES = ("linear_attn.A_log", "linear_attn.norm.weight", "e_score_correction_bias")


def model_class(config: Json) -> Any:
    return getattr(transformers, config["architectures"][0])


def published_names(name: str, tensor: torch.Tensor, config: Json) -> Tensors:
    """Map one transformers parameter to the tensor or tensors a release stores it as."""
    family = config["model_type"]
    stem, _, leaf = name.rpartition(".")
    if family == "nemotron_h":
        stem = re.sub(r"^model\.", "backbone.", stem)
    if family == "flint" and leaf == "sinks":
        leaf = "softmax_offset"
    if family in ("nemotron_h", "flint") and stem.endswith(".experts"):
        parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        return {
            f"{stem}.{index}.{part}.weight": rows
            for index, expert in enumerate(tensor)
            for part, rows in zip(parts, expert.chunk(len(parts)), strict=True)
        }
    if family == "granitemoe" and "block_sparse_moe" in stem:
        modules = {"gate_up_proj": "input_linear", "down_proj": "output_linear", "weight": "router.layer"}
        return {f"{stem.rpartition('.')[0]}.{modules[leaf]}.weight": tensor}
    if stem.endswith(".ngram_embedding"):
        shards = tensor.chunk(config["text_config"]["split_ngram_parts"])
        return {f"{stem}.shard_{index}.weight": rows for index, rows in enumerate(shards)}
    return {f"{stem}.{leaf}": tensor}


def inventory(config: Json) -> Tensors:
    """Every tensor of the checkpoint under its published name, with placeholder values."""
    cls = model_class(config)
    state = cls(cls.config_class.from_dict(copy.deepcopy(config))).state_dict()
    if config["tie_word_embeddings"]:
        del state["lm_head.weight"]
    tensors: Tensors = {}
    for name, tensor in state.items():
        tensors |= published_names(name, tensor, config)
    return tensors | heads.inventory(config, tensors) if heads.has_head(config) else tensors


def draw(name: str, shape: torch.Size, config: Json, rng: torch.Generator) -> torch.Tensor:
    """Random values under which the tensor's role, sign and axis order all matter."""

    def normal(std: float) -> torch.Tensor:
        return torch.randn(shape, generator=rng) * std

    def uniform(low: float, high: float) -> torch.Tensor:
        return low + torch.rand(shape, generator=rng) * (high - low)

    def spread(low: float, high: float) -> torch.Tensor:
        return torch.linspace(low, high, shape[0])[torch.randperm(shape[0], generator=rng)]

    leaf = name.rsplit(".", 1)[-1]
    if leaf == "A_log":  # With dt_bias: heads that remember from one token to the whole prompt.
        return spread(-3.0, 1.0)
    if leaf == "dt_bias":
        return spread(-3.0, 0.5)
    if leaf == "D":
        return uniform(0.25, 1.5)
    if leaf == "softmax_offset":
        return spread(1.0, 5.0)
    if leaf in ("bias", "e_score_correction_bias"):
        return normal(0.2)
    if len(shape) == 1:  # A norm gain, in steps of 1/128 so that adding one is exact in bf16.
        zero_centred = "text_config" in config and not re.search(r"visual|linear_attn\.norm", name)
        return (uniform(-0.5, 0.5) * 128).round() / 128 + (0.0 if zero_centred else 1.0)
    if re.search(r"ngram_embedding|pos_embed", name):
        return normal(1.0)
    fan_in = math.prod(shape[1:]) if "patch_embed" in name else shape[-1]
    is_vocabulary = re.search(r"lm_head|embed_tokens|\.embeddings\.", name)
    gain = LOGIT_STD if is_vocabulary else 1.0
    if "mlp.down_proj" in name:  # Outweighs the embedding, so a tied head does not echo its input.
        gain = 2.0
    if "hyper_connection" in name:  # These projections are divided by the stream count.
        gain = 2.0
    if name == "lm_head.weight" and config["model_type"] == "qwen4_exp":
        gain *= 2.0  # Its final mixer halves the hidden state.
    return normal(gain / math.sqrt(fan_in))


def write_weights(folder: Path, tensors: Tensors, config: Json) -> None:
    """One file for the families that are close to Llama; otherwise two shards and an index."""
    family = config["model_type"]
    if family in ("llama", "smollm3", "granite", "granitemoe", "qwen3"):
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        return
    stem = "model.safetensors" if family == "qwen3_5" else "model"
    names = sorted(tensors)
    weight_map: dict[str, str] = {}
    for shard, members in enumerate((names[0::2], names[1::2]), start=1):
        file = f"{stem}-{shard:05}-of-00002.safetensors"
        save_file({n: tensors[n] for n in members}, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(members, file)
    size = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": size}, "weight_map": dict(sorted(weight_map.items()))}
    write_json(folder / "model.safetensors.index.json", index)


def write_checkpoint(folder: Path, config: Json, seed: int) -> None:
    rng = torch.Generator().manual_seed(seed)
    tensors = inventory(config)
    for name, tensor in sorted(tensors.items()):
        if tensor.is_floating_point():  # Integer tensors are hash constants fixed by the config.
            dtype = torch.float32 if name.endswith(FLOAT32_SUFFIXES) else torch.bfloat16
            tensors[name] = draw(name, tensor.shape, config, rng).to(dtype)
    folder.mkdir(parents=True)
    write_json(folder / "config.json", config)
    if "vision_config" in config:
        write_json(folder / "preprocessor_config.json", preprocessor(config["vision_config"]["patch_size"]))
    write_weights(folder, tensors, config)
    write_tokenizer(folder)


def mlx_mtp_head(config: Json) -> Qwen3_5MTPDraftModel:
    text_config = copy.deepcopy(config["text_config"])
    return Qwen3_5MTPDraftModel(Qwen3_5MTPConfig.from_dict({"text_config": text_config}))


def quantize_mtp_head(head: Qwen3_5MTPDraftModel, pack: Pack) -> None:
    """Quantize the head's decoder layer and leave its input projection in bf16."""

    def wanted(path: str, module: mlx_nn.Module) -> bool:
        return path != "fc" and isinstance(module, mlx_nn.Linear)

    mlx_nn.quantize(head, pack.group_size, pack.bits, class_predicate=wanted)


def read_mlx_tensors(folder: Path, prefix: str = "") -> dict[str, mx.array]:
    tensors: dict[str, mx.array] = {}
    for file in sorted(folder.glob("*.safetensors")):
        tensors |= {n: t for n, t in mx.load(str(file)).items() if n.startswith(prefix)}
    mx.eval(tensors)
    return tensors


def graft_mtp_head(source: Path, folder: Path, config: Json, pack: Pack) -> None:
    """Put back the head that mlx-lm drops, named and norm-shifted as oQ packs have it."""
    head = mlx_mtp_head(config)
    head.load_weights(list(head.sanitize(read_mlx_tensors(source, "mtp.")).items()))
    quantize_mtp_head(head, pack)
    tensors = read_mlx_tensors(folder)
    tensors |= {PACK_MTP_PREFIX + name: t for name, t in tree_flatten(head.parameters())}
    mx.save_safetensors(str(folder / "model.safetensors"), tensors, metadata={"format": "mlx"})
    write_json(folder / "model.safetensors.index.json", {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": dict.fromkeys(sorted(tensors), "model.safetensors"),
    })  # fmt: skip


def write_pack(folder: Path, config: Json, pack: Pack, seed: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "source"
        write_checkpoint(source, config, seed)
        with contextlib.redirect_stdout(io.StringIO()):
            mlx_lm.convert(
                str(source),
                str(folder),
                quantize=True,
                q_bits=pack.bits,
                q_group_size=pack.group_size,
                q_mode=pack.mode,
                dtype=pack.dtype,
                quant_predicate=pack.per_module,
            )
        if pack.keep_mtp:
            graft_mtp_head(source, folder, config, pack)
    (folder / "README.md").unlink(missing_ok=True)
