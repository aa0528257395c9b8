"""Granite, dense and with experts."""

from __future__ import annotations

import re
from collections.abc import Iterator

import gguf
import torch
from files import Json, Tensors

from gguf_layouts import common, llama

LAYER_NAMES = common.LAYER_NAMES | {
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.gate": "ffn_gate_exps",
    "block_sparse_moe.up": "ffn_up_exps",
    "block_sparse_moe.output_linear": "ffn_down_exps",
}

architecture = llama.architecture


def add_settings(out: gguf.GGUFWriter, config: Json, _stored: Tensors) -> None:
    common.add_transformer(out, config)
    out.add_attention_scale(config["attention_multiplier"])
    out.add_embedding_scale(config["embedding_multiplier"])
    out.add_residual_scale(config["residual_multiplier"])
    out.add_logit_scale(config["logits_scaling"])
    if "num_local_experts" in config:
        out.add_expert_count(config["num_local_experts"])
        out.add_expert_used_count(config["num_experts_per_tok"])


def tensors(config: Json, stored: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in stored.items():
        parts = {name: common.pair_rows(tensor, config) if re.search(r"[qk]_proj", name) else tensor}
        if "input_linear" in name:
            names = [name.replace("input_linear", half) for half in ["gate", "up"]]
            parts = dict(zip(names, tensor.chunk(2, dim=1), strict=True))
        for part, values in parts.items():
            yield common.renamed(part, common.OUTER_NAMES, LAYER_NAMES), values
