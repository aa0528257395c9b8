"""Flint."""

from __future__ import annotations

import re
from collections.abc import Iterator

import gguf
import torch
from files import Json, Tensors

from gguf_layouts import common

PARTS = ("gate", "up", "down")
LAYER_NAMES = common.LAYER_NAMES | {
    "self_attn.softmax_offset": "attn_sinks.weight",
    "mlp.gate": "ffn_gate_inp",
    **{f"mlp.experts.0.{part}_proj": f"ffn_{part}_exps" for part in PARTS},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in PARTS},
}


def architecture(_config: Json) -> str:
    return "flint"


def add_settings(out: gguf.GGUFWriter, config: Json, _stored: Tensors) -> None:
    common.add_transformer(out, config)
    out.add_leading_dense_block_count(len(config["mlp_only_layers"]))
    out.add_expert_count(config["num_experts"])
    out.add_expert_used_count(config["num_experts_per_tok"])
    out.add_expert_feed_forward_length(config["moe_intermediate_size"])
    out.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])
    out.add_expert_shared_count(config["shared_expert_intermediate_size"] // config["moe_intermediate_size"])
    out.add_expert_weights_norm(config["norm_topk_prob"])
    out.add_expert_weights_scale(1.0)
    out.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    out.add_sliding_window(config["sliding_window"])
    out.add_sliding_window_pattern([kind == "sliding_attention" for kind in config["layer_types"]])
    turns = [layer not in config["no_rope_layer_indices"] for layer in range(config["num_hidden_layers"])]
    out.add_array("flint.attention.rope_pattern", turns)


def tensors(config: Json, stored: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in stored.items():
        if ".experts.0." in name:
            each = [name.replace(".experts.0.", f".experts.{index}.") for index in range(config["num_experts"])]
            tensor = torch.stack([stored[expert] for expert in each])
        if not re.search(r"\.experts\.[1-9]", name):
            yield common.renamed(name, common.OUTER_NAMES, LAYER_NAMES), tensor
