"""The shapes of the tiny checkpoints, and the recipes of their MLX packs."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.nn as mlx_nn
from files import Json
from tiny_text import END_OF_TEXT, END_OF_TURN, TOKEN_ID, VOCAB_SIZE

COMMON: Json = {
    "vocab_size": VOCAB_SIZE,
    "max_position_embeddings": 4096,
    "attention_bias": False,
    "tie_word_embeddings": False,
    "bos_token_id": END_OF_TEXT,
    "eos_token_id": END_OF_TURN,
}
TRANSFORMER: Json = COMMON | {
    "torch_dtype": "bfloat16",
    "hidden_act": "silu",
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
}
LLAMA: Json = TRANSFORMER | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "head_dim": 64,
    "mlp_bias": False,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    # A short original context makes the frequency scaling matter at 150 tokens.
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}
QWEN3: Json = TRANSFORMER | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "head_dim": 128,
    "rope_theta": 1000000,
    "rope_scaling": None,
    "tie_word_embeddings": True,
}
SMOLLM3: Json = TRANSFORMER | {
    "architectures": ["SmolLM3ForCausalLM"],
    "model_type": "smollm3",
    "num_hidden_layers": 5,
    "no_rope_layers": [1, 1, 1, 0, 1],
    "pad_token_id": END_OF_TEXT,
    "rope_theta": 5000000.0,
    "tie_word_embeddings": True,
}
GRANITE: Json = TRANSFORMER | {
    "architectures": ["GraniteForCausalLM"],
    "model_type": "granite",
    "rope_theta": 1500000.0,
    "attention_multiplier": 0.09,
    "embedding_multiplier": 2.5,
    "logits_scaling": 1.25,
    "residual_multiplier": 0.6,
}
GRANITE_MOE: Json = GRANITE | {
    "architectures": ["GraniteMoeForCausalLM"],
    "model_type": "granitemoe",
    "intermediate_size": 64,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
}
FLINT: Json = TRANSFORMER | {
    "architectures": ["FlintForCausalLM"],
    "model_type": "flint",
    "hidden_size": 128,
    "head_dim": 128,
    "num_hidden_layers": 5,
    "layer_types": ["full_attention"] * 2 + ["sliding_attention"] * 2 + ["full_attention"],
    "no_rope_layer_indices": [0, 1, 4],
    "mlp_only_layers": [0, 1],
    "use_sliding_window": True,
    "sliding_window": 33,
    "rope_theta": 10000.0,
    "softmax_type": "learnable",
    "router_score_function": "sigmoid",
    "norm_topk_prob": True,
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
}
NEMOTRON: Json = COMMON | {
    "architectures": ["NemotronHForCausalLM"],
    "model_type": "nemotron_h",
    "torch_dtype": "bfloat16",
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_num_heads": 8,
    "mamba_head_dim": 80,
    "n_groups": 2,
    "ssm_state_size": 128,
    "conv_kernel": 4,
    "chunk_size": 128,
    "expand": 2,
    "mamba_hidden_act": "silu",
    "mlp_hidden_act": "relu2",
    "layer_norm_epsilon": 1e-5,
    "use_conv_bias": True,
    "use_bias": False,
    "mlp_bias": False,
    "mamba_proj_bias": False,
    "time_step_min": 0.001,
    "time_step_max": 0.1,
    "time_step_floor": 0.0001,
}
NEMOTRON_DENSE: Json = NEMOTRON | {
    "hybrid_override_pattern": "M-MM*-",
    "num_hidden_layers": 6,
    # Written as a bare `Infinity`, which strict JSON parsers refuse.
    "time_step_limit": [0.0, math.inf],
}
NEMOTRON_MOE: Json = NEMOTRON | {
    "layers_block_type": ["mamba", "moe", "mamba", "attention", "moe", "mamba", "moe"],
    "num_hidden_layers": 7,
    "hidden_size": 128,
    "mamba_head_dim": 64,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 128,
    "moe_shared_expert_intermediate_size": 256,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}


def qwen_hybrid(model_type: str, class_stem: str, **text: Any) -> Json:
    """A Qwen3.5-style config: nested text and vision halves, three linear layers in four."""
    sections = {256: [11, 11, 10], 64: [3, 3, 2], 32: [2, 1, 1]}[text["head_dim"]]
    text_config = COMMON | {
        "model_type": f"{model_type}_text",
        "dtype": "bfloat16",
        "eos_token_id": END_OF_TEXT,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "num_hidden_layers": 4,
        "full_attention_interval": 4,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "attn_output_gate": True,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "mamba_ssm_dtype": "float32",
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": sections,
        },
    } | text  # fmt: skip
    return {
        "architectures": [f"{class_stem}ForConditionalGeneration"],
        "model_type": model_type,
        "tie_word_embeddings": text_config["tie_word_embeddings"],
        "image_token_id": TOKEN_ID["<|image_pad|>"],
        "video_token_id": TOKEN_ID["<|video_pad|>"],
        "vision_start_token_id": TOKEN_ID["<|vision_start|>"],
        "vision_end_token_id": TOKEN_ID["<|vision_end|>"],
        "text_config": text_config,
        "vision_config": {
            "model_type": model_type,
            "depth": 2,
            "hidden_size": 32,
            "hidden_act": "gelu_pytorch_tanh",
            "intermediate_size": 48,
            "num_heads": 2,
            "in_channels": 3,
            "patch_size": 16,
            "temporal_patch_size": 2,
            "spatial_merge_size": 2,
            "num_position_embeddings": 36,
            "out_hidden_size": text["hidden_size"],
            "deepstack_visual_indexes": [],
        },
    }


def preprocessor(patch: int) -> Json:
    return {
        "processor_class": "Qwen3VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "size": {"shortest_edge": 16 * patch**2, "longest_edge": 256 * patch**2},
        "patch_size": patch,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
    }


QWEN35 = qwen_hybrid(
    "qwen3_5", "Qwen3_5", hidden_size=256, intermediate_size=256, head_dim=64,
    linear_num_value_heads=6, linear_key_head_dim=32, linear_value_head_dim=64,
    tie_word_embeddings=True,
)  # fmt: skip
QWEN35_MOE = qwen_hybrid(
    "qwen3_5_moe", "Qwen3_5Moe", hidden_size=128, head_dim=256, num_attention_heads=2,
    num_key_value_heads=1, num_experts=8, num_experts_per_tok=3, moe_intermediate_size=64,
    shared_expert_intermediate_size=96,
)  # fmt: skip
# Sixteen indexer heads keep block scores off exact zero, where ties have no defined order.
QWEN4_EXP = qwen_hybrid(
    "qwen4_exp", "Qwen4Exp", hidden_size=128, head_dim=64, linear_num_value_heads=6,
    linear_key_head_dim=64, linear_value_head_dim=64, output_gate_type="sigmoid",
    num_experts=8, num_experts_per_tok=3, moe_intermediate_size=64,
    shared_expert_intermediate_size=64, hc_count=4, hc_lowrank=32, ple_layer_ids=[2],
    ple_embed_dim=128, ple_conv_kernel_size=4, ngram_size=3, heads_per_ngram=2,
    ngram_vocab_size_base=500, make_ngram_vocab_size_divisible_by=128, split_ngram_parts=4,
    indexer_n_heads=16, indexer_kv_heads=1, indexer_head_dim=32, indexer_budget=32,
    indexer_compress_ratio=4, mtp_num_hidden_layers=0,
)  # fmt: skip

# Packs are small enough to afford the published head sizes and several groups per row.
QWEN35_WIDE = qwen_hybrid("qwen3_5", "Qwen3_5", hidden_size=256, intermediate_size=384, head_dim=256)
QWEN35_WIDE_TIED = qwen_hybrid(
    "qwen3_5", "Qwen3_5", hidden_size=256, intermediate_size=384, head_dim=256,
    tie_word_embeddings=True,
)  # fmt: skip
QWEN35_MOE_WIDE = qwen_hybrid(
    "qwen3_5_moe", "Qwen3_5Moe", hidden_size=256, head_dim=256, num_experts=8,
    num_experts_per_tok=3, moe_intermediate_size=128, shared_expert_intermediate_size=256,
)  # fmt: skip
NEMOTRON_MOE_WIDE: Json = NEMOTRON_MOE | {"hidden_size": 256}


@dataclass(frozen=True)
class Pack:
    """How mlx-lm is to quantize a checkpoint."""

    bits: int
    group_size: int
    per_module: Callable[[str, mlx_nn.Module], bool | Json] | None = None
    keep_mtp: bool = False
    mode: str = "affine"
    dtype: str | None = None


def mixed_3_5_6(path: str, _module: mlx_nn.Module) -> bool | Json:
    """Three bits by default, with wider, regrouped and unquantized exceptions."""
    leaf = path.rsplit(".", 1)[-1]
    if leaf in ("in_proj_a", "in_proj_b"):
        return False
    if leaf in ("lm_head", "v_proj") or path.endswith("layers.0.mlp.down_proj"):
        return {"bits": 6, "group_size": 64, "mode": "affine"}
    if leaf in ("embed_tokens", "down_proj", "in_proj_qkv"):
        return {"bits": 5, "group_size": 64, "mode": "affine"}
    if leaf == "out_proj":
        return {"bits": 5, "group_size": 32, "mode": "affine"}
    return True


CASES: dict[str, tuple[Json, Pack | None]] = {
    "llama": (LLAMA, None),
    "smollm3": (SMOLLM3, None),
    "granite": (GRANITE, None),
    "granitemoe": (GRANITE_MOE, None),
    "qwen3": (QWEN3, None),
    "qwen3_5": (QWEN35, None),
    "qwen3_5_moe": (QWEN35_MOE, None),
    "qwen4_exp": (QWEN4_EXP, None),
    "nemotron_h": (NEMOTRON_DENSE, None),
    "nemotron_h_moe": (NEMOTRON_MOE, None),
    "flint": (FLINT, None),
    "qwen3_5-mlx-4bit-g64": (QWEN35_WIDE_TIED, Pack(4, 64)),
    "qwen3_5-mlx-8bit-g128": (QWEN35_WIDE, Pack(8, 128)),
    "qwen3_5-mlx-8bit-g128-mtp": (QWEN35_WIDE_TIED, Pack(8, 128, keep_mtp=True)),
    "qwen3_5-mlx-mixed-3-5-6": (QWEN35_WIDE, Pack(3, 64, mixed_3_5_6)),
    "qwen3_5_moe-mlx-4bit-g64": (QWEN35_MOE_WIDE, Pack(4, 64)),
    "nemotron_h-mlx-4bit-g64": (NEMOTRON_DENSE, Pack(4, 64)),
    "nemotron_h_moe-mlx-4bit-g64": (NEMOTRON_MOE_WIDE, Pack(4, 64)),
}
