"""Write the very small models under tests/fixtures, which let `cargo test` run with nothing but Rust.

    make_fixtures.py OUT_DIR [NAME ...]

Expected values come from transformers, mlx-lm, mlx-vlm and the gguf package. Without names, it writes them all.
"""

from __future__ import annotations

import itertools
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import drafts
import exports
import family_configs
import fixture_configs as configs
import gguf
import heads
import images
import make_tiny
import mlx.core as mx
import numpy as np
import saved_weights
import tiny_configs
import tiny_oracles
import tiny_weights
import to_gguf
import torch
import vlm_packs
from files import Json, read_json, read_tensors, write_json
from gguf_layouts import FAMILIES
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

BLOCK_TYPES = [
    "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "Q2_K", "Q3_K",
    "IQ4_NL", "IQ4_XS", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "MXFP4", "NVFP4", "IQ1_S", "IQ1_M",
]  # fmt: skip


def write_blocks(target: Path) -> None:
    """Random blocks of each type, each beside the weights that the gguf package decodes from it."""
    rng, out = np.random.default_rng(0), gguf.GGUFWriter(target, "blocks")
    for name in BLOCK_TYPES:
        kind = gguf.GGMLQuantizationType[name]
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        while True:
            blocks = rng.integers(0, 256, (2, 512 // weights * size), dtype=np.uint8)
            if name == "MXFP4":  # Exponents that real weights have.
                blocks[:, ::size] = 100 + blocks[:, ::size] % 41
            if name == "NVFP4":  # Its four scales have no sign, and 0x7F is not a number.
                blocks.reshape(-1, size)[:, :4] %= 0x7F
            with np.errstate(invalid="ignore"):
                decoded = gguf.dequantize(blocks, kind)
            if np.isfinite(decoded).all():
                break
        out.add_tensor(f"{name}.weight", blocks, raw_dtype=kind)
        out.add_tensor(f"{name}.decoded", decoded)
    to_gguf.finish(out)


def write_floats(config: Json, folder: Path) -> None:
    make_tiny.make_case(folder, config, None, seed=0)
    if config["model_type"] in FAMILIES:
        to_gguf.convert(folder, folder.with_suffix(".gguf"), pre="qwen35")
    if "vision_config" in config:
        write_json(folder / "images.json", images.expected(folder))
    if heads.has_head(config):
        model, ids = (
            tiny_oracles.TransformersOracle(folder, config).model,
            read_json(folder / "expected.json")["prompt_ids"],
        )
        drafts.write(folder, drafts.from_head(model, ids))


def write_saved(config: Json, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    saved_weights.write_checkpoint(folder, config, make_tiny.case_seed(folder.name, 0))
    make_tiny.write_expected(folder, tiny_oracles.TransformersOracle(folder, config), seed=0)
    if (folder / "preprocessor_config.json").exists():
        write_json(folder / "images.json", images.expected(folder))


def write_assistant(folder: Path) -> None:
    """Gemma 4's drafter, for the fixture of its E-series. llama.cpp's converter makes its GGUF."""
    config, target = family_configs.GEMMA4_ASSISTANT, folder.with_name("gemma4")
    model = tiny_oracles.TransformersOracle(target, read_json(target / "config.json")).model
    for attempt in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        saved_weights.write_checkpoint(folder, config, make_tiny.case_seed(folder.name, attempt))
        assistant = tiny_oracles.TransformersOracle(folder, config).model
        drafted = drafts.from_assistant(model, assistant, read_json(target / "expected.json")["prompt_ids"])
        if min(min(draft["top1_margins"]) for draft in drafted) >= 0.05:  # No near-tie.
            break
    drafts.write(folder, drafted)
    converter = Path(__file__).with_name("convert_with_llama_cpp.py")
    subprocess.run([sys.executable, converter, folder.parent, folder], check=True, capture_output=True)


def write_mxfp4(folder: Path) -> None:
    """gpt-oss as it is published. MLX quantizes its experts, and transformers' own decoder gives the weights to run."""
    config = family_configs.CONFIGS["gpt_oss"]
    shutil.rmtree(folder, ignore_errors=True)
    saved_weights.write_checkpoint(folder, config, make_tiny.case_seed(folder.name, 0))
    decoded = {name: tensor.clone() for name, tensor in read_tensors(folder).items()}
    stored = dict(decoded)
    for name in [name for name in decoded if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        codes, scales = mx.quantize(mx.array(stored.pop(name).mT.float().contiguous().numpy()), mode="mxfp4")
        stored[f"{name}_scales"] = torch.from_numpy(np.array(scales))
        stored[f"{name}_blocks"] = torch.from_numpy(np.array(codes).view(np.uint8)).unflatten(-1, (-1, 16))
        decoded[name] = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"]).contiguous()
    exports.save(folder, config, decoded)
    make_tiny.write_expected(folder, tiny_oracles.TransformersOracle(folder, config), seed=0)
    exports.save(folder, config | {"quantization_config": {"quant_method": "mxfp4"}}, stored)


def write_pack(config: Json, pack: tiny_configs.Pack, folder: Path) -> None:
    make_tiny.make_case(folder, config, pack, seed=0)


def write_vlm_pack(config: Json, convert: Callable[[Path, Path], None], folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "source"
        tiny_weights.write_checkpoint(source, config, make_tiny.case_seed(folder.name, 0))
        convert(source, folder)
    make_tiny.write_expected(folder, vlm_packs.VlmOracle(folder), seed=0)


def write_export(config: Json, recipe: Callable[[exports.Export], None], folder: Path) -> None:
    """transformers runs the decoded weights, and the quantized ones then take their place."""
    seed = make_tiny.case_seed(folder.name, 0)
    shutil.rmtree(folder, ignore_errors=True)
    tiny_weights.write_checkpoint(folder, config, seed)
    tensors = {name: tensor.clone() for name, tensor in sorted(read_tensors(folder).items())}
    export = exports.Export(stored=dict(tensors), decoded=dict(tensors))
    torch.manual_seed(seed)
    recipe(export)
    exports.save(folder, config, export.decoded)
    make_tiny.write_expected(folder, tiny_oracles.TransformersOracle(folder, config), seed=0)
    exports.save(folder, config | {"quantization_config": export.quantization_config}, export.stored)
    for name, value in export.other_files.items():
        write_json(folder / name, value)


def write_float_pack(config: Json, pack: tiny_configs.Pack, folder: Path) -> None:
    """mlx-lm writes the pack, and transformers runs the weights that MLX decodes from it."""
    seed = make_tiny.case_seed(folder.name, 0)
    shutil.rmtree(folder, ignore_errors=True)
    tiny_weights.write_pack(folder, config, pack, seed)
    stored, recipe = tiny_weights.read_mlx_tensors(folder), read_json(folder / "config.json")["quantization"]
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "source"
        tiny_weights.write_checkpoint(source, config, seed)
        tensors = read_tensors(source)
        for module in [name.removesuffix(".scales") for name in stored if name.endswith(".scales")]:
            mode = recipe.get(module, recipe)["mode"]
            weight = mx.dequantize(stored[f"{module}.weight"], stored[f"{module}.scales"], mode=mode, dtype=mx.float32)
            name = module.removeprefix("language_model.").replace("model.", "model.language_model.")
            tensors[f"{name}.weight"] = torch.from_numpy(np.array(weight))
        exports.save(source, config, tensors)
        make_tiny.write_expected(folder, tiny_oracles.TransformersOracle(source, config), seed=0)


def mixed_floats(path: str, _module: object) -> bool | Json:
    """nvfp4 by default."""
    if path.endswith(("embed_tokens", "gate_proj", "in_proj_z", "k_proj")):
        return {"bits": 4, "group_size": 32, "mode": "mxfp4"}
    if path.endswith(("lm_head", "down_proj", "in_proj_a", "v_proj")):
        return {"bits": 8, "group_size": 32, "mode": "mxfp8"}
    return True


def mixed_2_3_8(path: str, _module: object) -> bool | Json:
    """Three bits by default, and widths that differ within one expert."""
    if path.endswith(("switch_mlp.gate_proj", "in_proj_z")):
        return {"bits": 2, "group_size": 32, "mode": "affine"}
    if path.endswith(("mlp.gate", "shared_expert_gate", "shared_expert.down_proj", "v_proj", "lm_head")):
        return {"bits": 8, "group_size": 64, "mode": "affine"}
    return True


WRITERS: dict[str, Callable[[Path], None]] = {
    "blocks.gguf": write_blocks,
    "exl3.safetensors": exports.write_exl3_modules,
    "llama": partial(write_floats, configs.LLAMA),
    "smollm3": partial(write_floats, configs.SMOLLM3),
    "granite": partial(write_floats, configs.GRANITE),
    "granitemoe": partial(write_floats, configs.GRANITE_MOE),
    "granitemoe-mlx-4bit": partial(write_pack, configs.GRANITE_MOE_PACK, tiny_configs.Pack(4, 64)),
    "qwen3": partial(write_floats, configs.QWEN3),
    "qwen3_5": partial(write_floats, configs.QWEN35),
    "qwen3_5_moe": partial(write_floats, configs.QWEN35_MOE),
    "qwen4_exp": partial(write_floats, configs.QWEN4_EXP),
    "nemotron_h": partial(write_floats, configs.NEMOTRON_DENSE),
    "nemotron_h_moe": partial(write_floats, configs.NEMOTRON_MOE),
    "flint": partial(write_floats, configs.FLINT),
    "qwen3_5-mlx-4bit": partial(write_pack, configs.QWEN35, tiny_configs.Pack(4, 32)),
    "qwen3_5_moe-mlx-mixed": partial(
        write_pack, configs.QWEN35_MOE_PACK, tiny_configs.Pack(3, 64, mixed_2_3_8, dtype="float16")
    ),
    "nemotron_h_moe-mlx-4bit": partial(write_pack, configs.NEMOTRON_MOE_PACK, tiny_configs.Pack(4, 64)),
    "qwen4_exp-mlx-4bit": partial(write_vlm_pack, configs.QWEN4_EXP_PACK, vlm_packs.as_converted),
    "flint-mlx-4bit": partial(write_vlm_pack, configs.FLINT_PACK, vlm_packs.as_flint_int4),
    "qwen3_5-mlx-fp": partial(
        write_float_pack, configs.QWEN35_PACK, tiny_configs.Pack(4, 16, mixed_floats, mode="nvfp4")
    ),
    "nemotron_h_moe-modelopt": partial(write_export, configs.NEMOTRON_MOE_NVFP4, exports.as_modelopt),
    "qwen3_5-ct-nvfp4": partial(write_export, configs.QWEN35_NVFP4, exports.as_compressed_tensors),
    "qwen3_5_moe-fp8": partial(write_export, configs.QWEN35_MOE_FP8, exports.as_block_fp8),
    "llama-exl3": partial(write_export, configs.LLAMA_EXL3, exports.as_exl3),
    "gpt_oss-mxfp4": write_mxfp4,
    **{name: partial(write_saved, config) for name, config in family_configs.CONFIGS.items()},
    "gemma4_assistant": write_assistant,
}


def main(out_dir: Path, names: list[str]) -> None:
    make_tiny.quiet_single_thread()
    for name in names or WRITERS:
        WRITERS[name](out_dir / name)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        raise SystemExit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2:])
