"""Qwen3.5, dense and with experts."""

from __future__ import annotations

import re
from collections.abc import Iterator

import gguf
import torch
from files import Json, Tensors

from gguf_layouts import common

LAYER_NAMES = common.LAYER_NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps.weight" for part in ("gate", "up", "down")},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "fc": "nextn.eh_proj",
    "pre_fc_norm_embedding": "nextn.enorm",
    "pre_fc_norm_hidden": "nextn.hnorm",
    "norm": "nextn.shared_head_norm",
}


def architecture(config: Json) -> str:
    return "qwen35moe" if "num_experts" in config else "qwen35"


def recurrent_blocks(config: Json) -> list[bool]:
    body = [kind == "linear_attention" for kind in config["layer_types"]]
    return body + [False] * config.get("mtp_num_hidden_layers", 0)


def add_settings(out: gguf.GGUFWriter, config: Json, _stored: Tensors) -> None:
    common.add_transformer(out, config)
    out.add_rope_dimension_sections([*config["rope_parameters"]["mrope_section"], 0])
    out.add_full_attention_interval(config["full_attention_interval"])
    out.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    out.add_ssm_state_size(config["linear_key_head_dim"])
    out.add_ssm_group_count(config["linear_num_key_heads"])
    out.add_ssm_time_step_rank(config["linear_num_value_heads"])
    out.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])
    if "num_experts" in config:
        # Only newer converters write this. Dense files go without, so that both forms are tested.
        out.add_array(f"{out.arch}.attention.recurrent_layers", recurrent_blocks(config))
        out.add_expert_count(config["num_experts"])
        out.add_expert_used_count(config["num_experts_per_tok"])
        out.add_expert_feed_forward_length(config["moe_intermediate_size"])
        out.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])


def converted(name: str, tensor: torch.Tensor, config: Json) -> torch.Tensor:
    """Gains gain their one, decays become rates, and value heads repeat the key heads in order."""
    if "linear_attn." not in name:
        return tensor.float() + 1 if "norm" in name else tensor
    if name.endswith("norm.weight"):
        return tensor
    key_heads = config["linear_num_key_heads"]
    heads = (1, key_heads, config["linear_num_value_heads"] // key_heads, -1)
    if "in_proj_qkv" in name or "conv1d" in name:
        keys = 2 * key_heads * config["linear_key_head_dim"]
        return torch.cat([tensor[:keys], common.swap_groups(tensor[keys:], 0, heads)]).squeeze(1)
    tensor = common.swap_groups(tensor, 1 if "out_proj" in name else 0, heads)
    return -tensor.float().exp() if name.endswith("A_log") else tensor


def text_tensors(config: Json, stored: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
    """Converted but not yet renamed, with the MTP head as the last layer."""
    for name, tensor in stored.items():
        name = re.sub(r"^mtp\.(layers\.0\.)?", f"model.layers.{config['num_hidden_layers']}.", name)
        name = name.replace("language_model.", "")
        if name.endswith("gate_up_proj"):
            for part, half in zip(("gate", "up"), tensor.chunk(2, dim=1), strict=True):
                yield name.replace("gate_up", part), half
        elif not name.startswith("model.visual."):
            yield name, converted(name, tensor, config)


def tensors(config: Json, stored: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in text_tensors(config, stored):
        yield common.renamed(name, common.OUTER_NAMES, LAYER_NAMES), tensor
