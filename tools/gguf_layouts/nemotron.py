"""Nemotron-H, dense and with experts."""

from __future__ import annotations

import re
from collections.abc import Iterator

import gguf
import torch
from files import Json, Tensors

from gguf_layouts import common

OUTER_NAMES = {"backbone.embeddings": "token_embd", "backbone.norm_f": "output_norm", "lm_head": "output"}
LAYER_NAMES = {
    "norm": "attn_norm",
    "mixer.in_proj": "ssm_in",
    "mixer.out_proj": "ssm_out",
    "mixer.conv1d": "ssm_conv1d",
    "mixer.A_log": "ssm_a",
    "mixer.D": "ssm_d",
    "mixer.dt_bias": "ssm_dt.bias",
    "mixer.norm": "ssm_norm",
    **{f"mixer.{part}_proj": f"attn_{part}" for part in "qkv"},
    "mixer.o_proj": "attn_output",
    "mixer.gate": "ffn_gate_inp",
    "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
    **{f"mixer.{part}_proj": f"ffn_{part}" for part in ("up", "down")},
    **{f"mixer.experts.0.{part}_proj": f"ffn_{part}_exps" for part in ("up", "down")},
    **{f"mixer.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("up", "down")},
    **{part: f"nextn.{part}" for part in ("enorm", "hnorm", "eh_proj")},
    "second_norm": "post_attention_norm",
    "final_layernorm": "nextn.shared_head_norm",
}
LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}


def pattern(config: Json) -> str:
    return config.get("hybrid_override_pattern") or "".join(LETTERS[kind] for kind in config["layers_block_type"])


def architecture(config: Json) -> str:
    return "nemotron_h_moe" if "E" in pattern(config) else "nemotron_h"


def add_experts(out: gguf.GGUFWriter, config: Json) -> None:
    out.add_expert_count(config["n_routed_experts"])
    out.add_expert_used_count(config["num_experts_per_tok"])
    out.add_expert_group_count(config["n_group"])
    out.add_expert_group_used_count(config["topk_group"])
    out.add_expert_feed_forward_length(config["moe_intermediate_size"])
    out.add_expert_shared_feed_forward_length(config["moe_shared_expert_intermediate_size"])
    out.add_expert_shared_count(config["n_shared_experts"])
    out.add_expert_weights_norm(config["norm_topk_prob"])
    out.add_expert_weights_scale(config["routed_scaling_factor"])
    if config.get("moe_latent_size"):
        out.add_moe_latent_size(config["moe_latent_size"])


def add_settings(out: gguf.GGUFWriter, config: Json, _stored: Tensors) -> None:
    """A block's kind shows only in which of its two sizes is not zero. The MTP head has both."""
    letters, head_layers = pattern(config), config.get("num_nextn_predict_layers", 0)
    width = config["moe_intermediate_size" if "E" in letters else "intermediate_size"]
    blocks = [*letters, *["*E"] * head_layers]
    common.add_blocks(out, len(letters), head_layers)
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_vocab_size(config["vocab_size"])
    out.add_feed_forward_length([width if block.endswith(("-", "E")) else 0 for block in blocks])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv([config["num_key_value_heads"] if "*" in block else 0 for block in blocks])
    out.add_key_length(common.head_dim(config))
    out.add_value_length(common.head_dim(config))
    # Converters have written either key, and older readers need the second.
    out.add_layer_norm_eps(config["layer_norm_epsilon"])
    out.add_layer_norm_rms_eps(config["layer_norm_epsilon"])
    # llama.cpp's converter writes these two, though nothing rotates.
    out.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    out.add_rope_scaling_finetuned(False)
    out.add_ssm_conv_kernel(config["conv_kernel"])
    out.add_ssm_state_size(config["ssm_state_size"])
    out.add_ssm_group_count(config["n_groups"])
    out.add_ssm_inner_size(config["mamba_num_heads"] * config["mamba_head_dim"])
    out.add_ssm_time_step_rank(config["mamba_num_heads"])
    if "E" in letters:
        add_experts(out, config)


def converted(name: str, config: Json, stored: Tensors) -> torch.Tensor:
    tensor = stored[name]
    if ".experts.0." in name:
        each = [name.replace(".experts.0.", f".experts.{index}.") for index in range(config["n_routed_experts"])]
        return torch.stack([stored[expert] for expert in each])
    if re.search(r"[qk]_proj", name):  # Inherited from Llama's converter, and harmless without RoPE.
        return common.pair_rows(tensor, config)
    if name.endswith("A_log"):
        return -tensor.float().exp()[:, None]
    if name.endswith("mixer.D"):
        return tensor.float()[:, None]
    if name.endswith("mixer.norm.weight"):
        return tensor.float().reshape(config["n_groups"], -1)
    return tensor.squeeze(1) if name.endswith("conv1d.weight") else tensor


def tensors(config: Json, stored: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
    for name in stored:
        if not re.search(r"\.experts\.[1-9]", name):
            # The head's two blocks fold into one.
            folded = name.replace("mtp.layers.1.norm.", "mtp.layers.1.second_norm.")
            folded = re.sub(r"^mtp\.layers\.\d", f"backbone.layers.{len(pattern(config))}", folded)
            yield common.renamed(folded, OUTER_NAMES, LAYER_NAMES), converted(name, config, stored)
