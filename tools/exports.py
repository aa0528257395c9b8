"""Checkpoints as quantization toolkits export them, each with the float32 weights that it stands for."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import exl3
import mlx.core as mx
import numpy as np
import torch
from files import Json, Tensors, write_json
from safetensors.torch import save_file

E4M3_MAX = 448.0
E2M1_MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP8_BLOCK = 128

# A module's tensors by the last part of their names, and the weight that they decode to.
Encoded = tuple[Tensors, torch.Tensor]


@dataclass
class Export:
    stored: Tensors
    decoded: Tensors
    quantization_config: Json = field(default_factory=dict)
    other_files: dict[str, Json] = field(default_factory=dict)

    def encode(self, pattern: str, encoder: Callable[[torch.Tensor], Encoded]) -> list[str]:
        """Replaces the weight of each module whose name ends in `pattern`, and returns those modules."""
        modules = [name.removesuffix(".weight") for name in self.decoded if re.search(rf"({pattern})\.weight$", name)]
        for module in modules:
            parts, self.decoded[f"{module}.weight"] = encoder(self.stored.pop(f"{module}.weight").float())
            self.stored |= {f"{module}.{leaf}": tensor for leaf, tensor in parts.items()}
        return modules


def headroom(shape: tuple[int, ...] = ()) -> torch.Tensor:
    """Sets scales apart, since random weights all have much the same largest value."""
    return 1 + 3 * torch.rand(shape)


def fp8(weight: torch.Tensor) -> Encoded:
    scale = weight.abs().max() / E4M3_MAX * headroom()
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale, "input_scale": headroom()}, codes.float() * scale


def block_fp8(weight: torch.Tensor, dtype: torch.dtype) -> Encoded:
    tops = torch.nn.functional.max_pool2d(weight.abs()[None], FP8_BLOCK, ceil_mode=True)[0]
    scales = (tops / E4M3_MAX * headroom(tops.shape)).to(dtype)
    each = torch.kron(scales.float(), torch.ones(FP8_BLOCK, FP8_BLOCK))[: weight.shape[0], : weight.shape[1]]
    codes = (weight / each).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * each


def nvfp4(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """The packed codes, the groups' scales, the global scale, and what MLX decodes from the first two."""
    overall = weight.abs().max() / (6 * E4M3_MAX) * headroom()
    groups = weight.unflatten(1, (-1, 16)) / overall
    scales = (groups.abs().amax(-1) / 6).to(torch.float8_e4m3fn)
    scaled = (groups / scales.float()[..., None]).flatten(1)
    codes = ((scaled.abs()[..., None] - E2M1_MAGNITUDES).abs().argmin(-1) + 8 * (scaled < 0)).to(torch.uint8)
    packed = codes[:, 0::2] | codes[:, 1::2] << 4
    words, scale_bytes = mx.array(packed.numpy().view(np.uint32)), mx.array(scales.view(torch.uint8).numpy())
    decoded = mx.dequantize(words, scale_bytes, mode="nvfp4", dtype=mx.float32)
    return packed, scales, overall, torch.from_numpy(np.array(decoded))


def modelopt_nvfp4(weight: torch.Tensor) -> Encoded:
    packed, scales, overall, decoded = nvfp4(weight)
    return {"weight": packed, "weight_scale": scales, "weight_scale_2": overall}, decoded * overall


def compressed_nvfp4(weight: torch.Tensor) -> Encoded:
    packed, scales, overall, decoded = nvfp4(weight)
    divisor = (1 / overall)[None]
    parts = {"weight_packed": packed, "weight_scale": scales, "weight_global_scale": divisor}
    return parts | {"input_global_scale": headroom((1,))}, decoded / divisor


def as_modelopt(export: Export) -> None:
    """Nemotron-H in mixed precision: NVFP4 experts and output head, and FP8 around Mamba. Attention stays bf16."""
    layers: Json = {module: {"quant_algo": "FP8"} for module in export.encode("in_proj|out_proj", fp8)}
    for module in export.encode("up_proj|down_proj|lm_head", modelopt_nvfp4):
        layers[module] = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    for name in export.decoded:
        if found := re.fullmatch(r"(.*\.([kv])_proj)\.weight", name):
            export.stored[f"{found[1]}.{found[2]}_scale"] = headroom()
    recipe = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "quantized_layers": layers}
    export.quantization_config = {"quant_method": "modelopt"} | recipe
    export.other_files["hf_quant_config.json"] = {"producer": {"name": "modelopt"}, "quantization": recipe}


def as_compressed_tensors(export: Export) -> None:
    export.encode(r"language_model\..*(_proj|in_proj_qkv|in_proj_z)", compressed_nvfp4)
    weights = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "symmetric": True}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": weights | {"dynamic": "local"}}
    export.quantization_config = {
        "quant_method": "compressed-tensors",
        "format": "nvfp4-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "re:.*visual.*", "re:.*in_proj_[ab]$"],
    }


def as_block_fp8(export: Export) -> None:
    """Qwen's own format, with one tensor per expert. Both types of scale appear."""
    stacks = {name: tensor for name, tensor in export.decoded.items() if ".experts." in name}
    singles: Tensors = {}
    for name, stack in stacks.items():
        stem, _, leaf = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        for index, expert in enumerate(stack):
            for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                singles[f"{stem}.{index}.{part}.weight"] = rows
    for tensors in (export.stored, export.decoded):
        tensors.update(singles)
        for name in stacks:
            del tensors[name]
    export.encode(r"mlp\..*_proj|self_attn\.._proj|in_proj_z", lambda weight: block_fp8(weight, torch.bfloat16))
    export.encode("in_proj_qkv|out_proj", lambda weight: block_fp8(weight, torch.float32))
    export.quantization_config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
        "modules_to_not_convert": ["model.visual", "in_proj_a", "in_proj_b", "mlp.gate", "shared_expert_gate"],
    }


EXL3_KINDS = [
    *[("default", bits) for bits in (2, 3, 8)],
    *[("mcg", bits) for bits in (1, 4, 5)],
    *[("mul1", bits) for bits in (2.5, 4, 6)],
]


def as_exl3(export: Export) -> None:
    """Random trellises of each kind in turn. A real file has one codebook throughout."""
    kinds = itertools.cycle([*EXL3_KINDS, ("mul1", 1.5), ("mul1", 3.5), ("mcg", 7)])

    def encoder(weight: torch.Tensor) -> Encoded:
        book, bits = next(kinds)
        module = exl3.random_module(weight.shape, bits, book, float(weight.std()), torch.default_generator)
        return module, exl3.decode(module)

    export.encode("_proj|lm_head", encoder)
    export.quantization_config = {"quant_method": "exl3", "version": "1.6.5", "bits": 4.0, "head_bits": 2}


def write_exl3_modules(target: Path) -> None:
    """A module of each kind, beside the first rows of its weight."""
    rng, shape = torch.Generator().manual_seed(0), (128, 256)
    modules = {
        f"{book}_k{bits}".replace(".", "_"): exl3.random_module(shape, bits, book, 1.0, rng)
        for book, bits in EXL3_KINDS
    }
    modules["packed_signs"] = {
        "trellis": exl3.random_module(shape, 3, "default", 1.0, rng)["trellis"],
        "su": exl3.random_words((shape[1] // 16,), rng),
        "sv": exl3.random_words((shape[0] // 16,), rng),
    }
    tensors: Tensors = {}
    for name, module in modules.items():
        tensors |= {f"{name}.{leaf}": t for leaf, t in (module | {"decoded": exl3.decode(module)[:4].clone()}).items()}
    save_file(tensors, target)


def save(folder: Path, config: Json, tensors: Tensors) -> None:
    """Replaces the folder's weights and its config."""
    for file in folder.glob("*.safetensors*"):
        file.unlink()
    write_json(folder / "config.json", config)
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors", metadata={"format": "pt"})
