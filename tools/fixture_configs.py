"""The shapes of the models under tests/fixtures, each cut to fit in about 450 KB."""

from __future__ import annotations

from typing import Any

import tiny_configs
from files import Json


def hybrid(model_type: str, class_stem: str, layers: int = 2, **text: Any) -> Json:
    """Linear layers and then one of attention, beside the least of vision towers."""
    shape = {
        "hidden_size": 64,
        "head_dim": 32,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "num_hidden_layers": layers,
        "full_attention_interval": layers,
        "layer_types": ["linear_attention"] * (layers - 1) + ["full_attention"],
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    }
    config = tiny_configs.qwen_hybrid(model_type, class_stem, **shape | text)
    config["vision_config"] |= {"depth": 1, "patch_size": 2, "hidden_size": 8, "intermediate_size": 16, "num_heads": 1}
    return config


def experts(count: int, used: int, width: int, shared: int) -> Json:
    return {
        "num_experts": count,
        "num_experts_per_tok": used,
        "moe_intermediate_size": width,
        "shared_expert_intermediate_size": shared,
    }


NARROW = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
LLAMA, QWEN3 = tiny_configs.LLAMA | NARROW, tiny_configs.QWEN3 | NARROW
TWO_HEADS = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
SMOLLM3 = tiny_configs.SMOLLM3 | TWO_HEADS
GRANITE = tiny_configs.GRANITE | TWO_HEADS | {"num_hidden_layers": 2}
GRANITE_MOE = tiny_configs.GRANITE_MOE | TWO_HEADS | {"num_hidden_layers": 2, "num_local_experts": 5}
QWEN35 = hybrid("qwen3_5", "Qwen3_5", intermediate_size=64, head_dim=64, mtp_num_hidden_layers=0)
QWEN35["vision_config"] |= {"hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
QWEN35_MOE = hybrid("qwen3_5_moe", "Qwen3_5Moe", hidden_size=32, head_dim=64, **experts(5, 2, 64, 96))

# Attention selects blocks from the 33rd token on. Sixteen indexer heads keep their scores off exact zero.
STREAMS: Json = {
    "output_gate_type": "sigmoid",
    "hc_count": 4,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "make_ngram_vocab_size_divisible_by": 128,
    "split_ngram_parts": 4,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
}
# llama.cpp needs the n-gram embedding to be as wide as the model.
QWEN4_EXP = hybrid(
    "qwen4_exp", "Qwen4Exp", hidden_size=32, hc_lowrank=16, ple_layer_ids=[1], ple_embed_dim=32, indexer_head_dim=16,
    **STREAMS, **experts(5, 2, 32, 32),
)  # fmt: skip

MAMBA: Json = {"hidden_size": 64, "head_dim": 32, "mamba_num_heads": 4, "ssm_state_size": 32, "intermediate_size": 96}
NEMOTRON_DENSE = tiny_configs.NEMOTRON_DENSE | MAMBA | {
    "hybrid_override_pattern": "M-M*-",
    "num_hidden_layers": 5,
    "mamba_head_dim": 48,
}  # fmt: skip
NEMOTRON_MOE_BODY = tiny_configs.NEMOTRON_MOE | MAMBA | {
    "layers_block_type": ["mamba", "moe", "attention", "moe"],
    "num_hidden_layers": 4,
    "mamba_head_dim": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 128,
}  # fmt: skip
NEMOTRON_MOE = NEMOTRON_MOE_BODY | {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_latent_size": 32,
    "moe_shared_expert_intermediate_size": 32,
    "num_nextn_predict_layers": 1,
    "mtp_layers_block_type": ["attention", "moe"],
}
FLINT = tiny_configs.FLINT | NARROW | experts(4, 2, 32, 64) | {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 3,
    "layer_types": ["full_attention", "sliding_attention", "full_attention"],
    "no_rope_layer_indices": [0, 2],
    "mlp_only_layers": [0],
}  # fmt: skip

# Packs can afford more experts, and two groups in a row.
QWEN35_MOE_PACK = hybrid("qwen3_5_moe", "Qwen3_5Moe", hidden_size=128, head_dim=64, **experts(8, 3, 64, 64))
NEMOTRON_MOE_PACK = NEMOTRON_MOE_BODY | {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
GRANITE_MOE_PACK = GRANITE_MOE | {"intermediate_size": 64}
FLINT_PACK = FLINT | experts(4, 2, 64, 128) | {"hidden_size": 128, "intermediate_size": 192, "head_dim": 64}
# As in the release, 64 does not divide the width of an n-gram row.
QWEN4_EXP_PACK = hybrid(
    "qwen4_exp", "Qwen4Exp", layers=3, hc_lowrank=64, ple_layer_ids=[2], ple_embed_dim=128, indexer_head_dim=32,
    mtp_num_hidden_layers=0, **STREAMS, **experts(3, 2, 64, 64),
)  # fmt: skip
QWEN35_PACK = hybrid("qwen3_5", "Qwen3_5", hidden_size=128, intermediate_size=192, head_dim=64, mtp_num_hidden_layers=0)
QWEN35_NVFP4 = hybrid("qwen3_5", "Qwen3_5", intermediate_size=160, head_dim=64, mtp_num_hidden_layers=0)
# The linear layer's matrices end in a partial block of 128 on both sides.
QWEN35_MOE_FP8 = hybrid(
    "qwen3_5_moe", "Qwen3_5Moe", hidden_size=160, linear_num_value_heads=6, tie_word_embeddings=True,
    mtp_num_hidden_layers=0, **experts(3, 2, 32, 32),
)  # fmt: skip
NEMOTRON_MOE_NVFP4 = NEMOTRON_MOE_BODY | {"hidden_size": 96}
LLAMA_EXL3 = tiny_configs.LLAMA | {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
