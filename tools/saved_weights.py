"""Writes a tiny checkpoint with seeded random weights, in the layout that transformers saves its family in."""

from __future__ import annotations

import copy
import math
import re
from pathlib import Path

import torch
import vision_configs
from files import Json, write_json
from safetensors.torch import load_file, save_file
from tiny_text import write_tokenizer
from tiny_weights import draw, model_class

# The norms that multiply by one plus their weight.
ZERO_CENTRED = {
    "qwen3_next": r"(?<!linear_attn\.)norm\.weight",
    "qwen4_text": r"(?<!linear_attn\.)norm\.weight",
    "gemma3": r"(?<!post_layer)norm\.weight",
    "muse_glimmer": r"layernorm\.weight",
}


def draw_for_family(name: str, shape: torch.Size, family: str, rng: torch.Generator) -> torch.Tensor:
    if name.endswith("sinks"):
        return 1 + 3 * torch.rand(shape, generator=rng)
    if name.endswith(("put_min", "put_max")):  # Near enough to clamp some.
        return (1 + torch.rand(shape, generator=rng)) * (1 if name.endswith("max") else -1)
    if name.endswith("position_embedding_table"):
        return torch.randn(shape, generator=rng)
    if name.endswith("_bias") and "dt_bias" not in name:
        return 0.2 * torch.randn(shape, generator=rng)
    if family == "gpt_oss" and ".experts." in name:  # Stored input first, and large enough to be clamped.
        return torch.randn(shape, generator=rng) * (4.0 if "gate_up" in name else 0.2) / math.sqrt(shape[1])
    drawn = draw(name, shape, {"model_type": family}, rng)
    if (
        family == "gemma3" and "post_" in name and "vision" not in name
    ):  # Outweighs the embedding, so a tied head does not echo its input.
        drawn *= 8
    if name.endswith(("mm_input_projection_weight", "embedding_projection.weight")):  # As loud as a scaled embedding.
        drawn *= 3
    if family.startswith("gemma4") and "q_norm" in name:  # Its attention does not scale its scores down.
        drawn /= 4
    return drawn - 1 if re.search(ZERO_CENTRED.get(family, "^$"), name) else drawn


def write_checkpoint(folder: Path, config: Json, seed: int) -> None:
    rng, cls = torch.Generator().manual_seed(seed), model_class(config)
    model = cls(cls.config_class.from_dict(copy.deepcopy(config))).to(torch.bfloat16)
    for name, tensor in sorted(model.state_dict().items()):
        if tensor.is_floating_point():
            tensor.copy_(draw_for_family(name, tensor.shape, config["model_type"], rng))
    model.save_pretrained(folder)
    if config["model_type"] == "gemma3" and "vision_config" in config:
        # The published files have one more scope, which llama.cpp's converter expects.
        saved = load_file(folder / "model.safetensors")
        published = {name.replace("vision_tower.", "vision_tower.vision_model."): saved[name] for name in saved}
        save_file(published, folder / "model.safetensors", metadata={"format": "pt"})
    # As its publisher would write it, which is often an older form than transformers saves.
    write_json(folder / "config.json", config)
    write_tokenizer(folder)
    if config["model_type"] in vision_configs.PROCESSORS:
        vision_configs.add_processor(folder, config["model_type"])
