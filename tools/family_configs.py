"""The smallest models of the families whose folders transformers itself saves.

Each has only settings that GGUF can hold too. `tests/suites/test_conversions.py` varies the others.
"""

from __future__ import annotations

from typing import Any

import fixture_configs
import tiny_configs
from files import Json

SLIDING, FULL = "sliding_attention", "full_attention"
SMALL: Json = tiny_configs.COMMON | {
    "dtype": "bfloat16",
    "pad_token_id": tiny_configs.COMMON["bos_token_id"],
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-3,
}
# A short original context makes the scaling matter within the prompt.
YARN: Json = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 64, "beta_fast": 4.0}
EXPERTS: Json = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ALL_SPARSE: Json = {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}


def family(model_type: str, class_stem: str, **settings: Any) -> Json:
    return SMALL | {"architectures": [f"{class_stem}ForCausalLM"], "model_type": model_type} | settings


def without(config: Json, *keys: str) -> Json:
    return {key: value for key, value in config.items() if key not in keys}


def with_vision(model_type: str, class_stem: str, text: Json, vision: Json, **outer: Any) -> Json:
    return {
        "architectures": [f"{class_stem}ForConditionalGeneration"],
        "model_type": model_type,
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": without(text, "architectures"),
        "vision_config": {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        | vision,
    } | outer


GEMMA: Json = {"hidden_activation": "gelu_pytorch_tanh", "sliding_window": 20, "final_logit_softcapping": 12.0}
GEMMA4: Json = family(
    "gemma4_text", "Gemma4", head_dim=32, global_head_dim=64, **GEMMA,
    rope_parameters={
        SLIDING: {"rope_type": "default", "rope_theta": 500.0},
        FULL: {"rope_type": "proportional", "rope_theta": 20000.0, "partial_rotary_factor": 0.25},
    },
)  # fmt: skip
SIGLIP: Json = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48, "image_size": 48, "patch_size": 4}
LATENT: Json = {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "hidden_size": 96,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 64,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.7,
    "rope_theta": 5000.0,
    # As in the two inner norms, for which GGUF has no key.
    "rms_norm_eps": 1e-6,
}
LFM2: Json = {
    "norm_eps": 1e-3,
    "num_hidden_layers": 3,
    "layer_types": ["conv", FULL, "conv"],
    "conv_L_cache": 4,
    "tie_word_embeddings": True,
    "rope_theta": 5000.0,
}
HYBRID: Json = {
    "head_dim": 32,
    "layer_types": ["linear_attention", FULL],
    "full_attention_interval": 2,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
WITHOUT_NGRAMS = {key: it for key, it in fixture_configs.STREAMS.items() if key.startswith(("hc", "indexer", "output"))}

CONFIGS: dict[str, Json] = {
    "qwen2": family(
        "qwen2", "Qwen2", rope_theta=5000.0, rope_scaling=YARN, use_sliding_window=False, sliding_window=32
    ),
    "qwen3_moe": family("qwen3_moe", "Qwen3Moe", head_dim=32, rope_theta=5000.0, **EXPERTS, **ALL_SPARSE),
    "qwen3_next": family(
        "qwen3_next",
        "Qwen3Next",
        rope_theta=5000.0,
        partial_rotary_factor=0.5,
        shared_expert_intermediate_size=32,
        **HYBRID,
        **EXPERTS,
        **ALL_SPARSE,
    ),
    "qwen4": family(
        "qwen4_text",
        "Qwen4",
        hidden_size=32,
        hc_lowrank=16,
        indexer_head_dim=16,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": 5000.0,
            "partial_rotary_factor": 0.25,
            "mrope_section": [2, 1, 1],
        },
        **HYBRID,
        **WITHOUT_NGRAMS,
    ),
    "gemma3": with_vision(
        "gemma3",
        "Gemma3",
        family(
            "gemma3_text",
            "Gemma3",
            hidden_size=32,
            head_dim=32,
            query_pre_attn_scalar=32,
            num_hidden_layers=6,
            rope_theta=20000.0,
            rope_local_base_freq=500.0,
            rope_scaling={"rope_type": "linear", "factor": 8.0},
            tie_word_embeddings=True,
            **without(GEMMA, "final_logit_softcapping"),
        ),
        SIGLIP | {"model_type": "siglip_vision_model", "vision_use_head": False},
        vocab_size=SMALL["vocab_size"],
        mm_tokens_per_image=36,
        image_token_index=504,
        boi_token_index=502,
        eoi_token_index=503,
    ),
    "gemma4": GEMMA4
    | {
        "hidden_size": 32,
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": SMALL["vocab_size"],
        "moe_intermediate_size": 32,
    },
    "gemma4_moe": GEMMA4
    | {
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "layer_types": [SLIDING, FULL],
        "num_kv_shared_layers": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "gpt_oss": family(
        "gpt_oss",
        "GptOss",
        head_dim=32,
        attention_bias=True,
        sliding_window=20,
        layer_types=[SLIDING, FULL],
        num_local_experts=4,
        num_experts_per_tok=2,
        swiglu_limit=7.0,
        rope_theta=5000.0,
        rope_scaling=YARN | {"truncate": False},
    ),
    "mistral": family("mistral", "Mistral", head_dim=32, rope_theta=5000.0, sliding_window=None),
    "ministral3": with_vision(
        "mistral3",
        "Mistral3",
        family(
            "ministral3",
            "Ministral3",
            head_dim=32,
            sliding_window=None,
            rope_parameters=YARN
            | {"rope_theta": 5000.0, "mscale": 1.0, "mscale_all_dim": 0.5, "llama_4_scaling_beta": 0.3},
        ),
        {"model_type": "pixtral", "head_dim": 8, "image_size": 4, "patch_size": 2},
        image_token_index=504,
    ),
    "phi3": family(
        "phi3",
        "Phi3",
        rope_theta=5000.0,
        partial_rotary_factor=0.75,
        original_max_position_embeddings=64,
        sliding_window=90,
        rope_scaling={
            "type": "longrope",
            "short_factor": [1 + pair / 20 for pair in range(12)],
            "long_factor": [1.0 + pair for pair in range(12)],
        },
    ),
    "glm4_moe_lite": family(
        "glm4_moe_lite", "Glm4MoeLite", q_lora_rank=32, n_shared_experts=1, norm_topk_prob=True, **LATENT
    ),
    "deepseek_v2": family(
        "deepseek_v2",
        "DeepseekV2",
        q_lora_rank=None,
        n_shared_experts=2,
        norm_topk_prob=False,
        scoring_func="softmax",
        rope_scaling=YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
        **LATENT,
    ),
    "muse_glimmer": with_vision(
        "muse_glimmer",
        "MuseGlimmer",
        family(
            "muse_glimmer_text",
            "MuseGlimmer",
            hidden_size=32,
            head_dim=32,
            sliding_window=20,
            layer_types=[SLIDING, FULL],
            qk_scale_factor=1.7,
            output_multiplier=0.8,
            final_logit_softcapping=12.0,
            rope_parameters={"rope_type": "default", "rope_theta": 5000.0},
        ),
        {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2},
        out_hidden_size=32,
        projector_hidden_size=8,
    ),
    "laguna": family(
        "laguna",
        "Laguna",
        head_dim=32,
        sliding_window=20,
        layer_types=[FULL, SLIDING],
        mlp_layer_types=["dense", "sparse"],
        num_attention_heads_per_layer=[2, 3],
        gating=True,
        shared_expert_intermediate_size=64,
        moe_routed_scaling_factor=1.7,
        rope_parameters={
            FULL: YARN | {"rope_theta": 5000.0, "partial_rotary_factor": 0.5, "attention_factor": 1.2},
            SLIDING: {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 1.0},
        },
        **EXPERTS,
    ),
    "minimax_m2": family(
        "minimax_m2",
        "MiniMaxM2",
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        rotary_dim=16,
        rope_theta=5000.0,
        num_local_experts=4,
        num_experts_per_tok=2,
        scoring_func="sigmoid",
        shared_intermediate_size=0,
    ),
    "lfm2": without(
        family(
            "lfm2",
            "Lfm2",
            block_dim=64,
            block_ff_dim=70,
            block_auto_adjust_ff_dim=True,
            block_ffn_dim_multiplier=1.2,
            block_multiple_of=32,
            conv_bias=False,
            **LFM2,
        ),
        "rms_norm_eps",
        "intermediate_size",
    ),
    "lfm2_moe": without(
        family(
            "lfm2_moe",
            "Lfm2Moe",
            num_dense_layers=1,
            norm_topk_prob=True,
            use_expert_bias=True,
            conv_bias=False,
            **LFM2,
            **EXPERTS,
        ),
        "rms_norm_eps",
    ),
    "granitemoehybrid": family(
        "granitemoehybrid",
        "GraniteMoeHybrid",
        layer_types=["mamba", "attention"],
        position_embedding_type="nope",
        num_local_experts=4,
        num_experts_per_tok=2,
        shared_intermediate_size=64,
        mamba_n_heads=2,
        mamba_d_head=64,
        mamba_n_groups=2,
        mamba_d_state=16,
        mamba_d_conv=4,
        mamba_expand=2,
        mamba_conv_bias=True,
        mamba_chunk_size=64,
        attention_multiplier=0.25,
        embedding_multiplier=2.5,
        logits_scaling=1.25,
        residual_multiplier=0.6,
    ),
}
GEMMA4_ASSISTANT: Json = {
    "architectures": ["Gemma4AssistantForCausalLM"],
    "model_type": "gemma4_assistant",
    "backbone_hidden_size": CONFIGS["gemma4"]["hidden_size"],
    "tie_word_embeddings": True,
    "text_config": without(GEMMA4, "architectures", "final_logit_softcapping")
    | {
        "hidden_size": 48,
        "num_attention_heads": 3,
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 3,
        "layer_types": [SLIDING, SLIDING, FULL],
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
    },
}
