"""Llama, SmolLM3 and Qwen3."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import gguf
import torch
from files import Json, Tensors

from gguf_layouts.common import LAYER_NAMES, OUTER_NAMES, add_transformer, head_dim, pair_rows, renamed


def architecture(config: Json) -> str:
    return config["model_type"]


def add_settings(out: gguf.GGUFWriter, config: Json, _stored: Tensors) -> None:
    add_transformer(out, config)


def rope_divisors(config: Json) -> torch.Tensor:
    """Llama 3's rescaling, as the number that each frequency is divided by."""
    scaling, dim = config["rope_scaling"], head_dim(config)
    wavelengths = 2 * math.pi * config["rope_theta"] ** (torch.arange(0, dim, 2) / dim)
    turns = scaling["original_max_position_embeddings"] / wavelengths
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return 1 / (kept + (1 - kept) / scaling["factor"])


def tensors(config: Json, stored: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
    if config.get("rope_scaling"):
        yield "rope_freqs.weight", rope_divisors(config)
    for name, tensor in stored.items():
        if config["model_type"] != "qwen3" and re.search(r"[qk]_proj", name):
            tensor = pair_rows(tensor, config)
        yield renamed(name, OUTER_NAMES, LAYER_NAMES), tensor
