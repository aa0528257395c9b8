"""What the families' layouts share."""

from __future__ import annotations

import re

import gguf
import torch
from files import Json

OUTER_NAMES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def renamed(name: str, outer_names: dict[str, str], layer_names: dict[str, str]) -> str:
    """Looks the module up in one of the tables, and keeps a `.weight` or `.bias` suffix."""
    parts = re.fullmatch(r"(?:\w+\.layers\.(\d+)\.)?(.*?)(\.weight|\.bias)?", name)
    layer, module, suffix = parts.groups("") if parts else ("", name, "")
    stored = (layer_names if layer else outer_names).get(module)
    if stored is None:
        raise ValueError(f"GGUF has no name for {name}")
    return f"blk.{layer}.{stored}{suffix}" if layer else stored + suffix


def head_dim(config: Json) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def swap_groups(tensor: torch.Tensor, axis: int, shape: tuple[int, int, int, int]) -> torch.Tensor:
    """View an axis as `shape`, and swap the middle two parts."""
    return torch.unflatten(tensor, axis, shape).transpose(axis + 1, axis + 2).reshape(tensor.shape)


def pair_rows(tensor: torch.Tensor, config: Json) -> torch.Tensor:
    """Reorders queries or keys for a RoPE that pairs neighbouring rows."""
    return swap_groups(tensor, 0, (-1, 2, head_dim(config) // 2, 1))


def add_blocks(out: gguf.GGUFWriter, layers: int, head_layers: int) -> None:
    """An MTP head is one more block."""
    out.add_block_count(layers + head_layers)
    if head_layers:
        out.add_nextn_predict_layers(head_layers)


def add_transformer(out: gguf.GGUFWriter, config: Json) -> None:
    rope = config.get("rope_parameters", config)
    add_blocks(out, config["num_hidden_layers"], config.get("mtp_num_hidden_layers", 0))
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    if "intermediate_size" in config:
        out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_key_length(head_dim(config))
    out.add_value_length(head_dim(config))
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(float(rope["rope_theta"]))
    out.add_rope_dimension_count(int(head_dim(config) * rope.get("partial_rotary_factor", 1)))
